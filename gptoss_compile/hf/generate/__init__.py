"""`generate` for an optimized model: stock's preparation, and then our loop where it gives stock's results."""

import contextlib
import functools
import inspect
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerationConfig, GenerationMode
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from ...compile.reads import StockCode
from ...log import Fallback, require
from ...passes.stock import CACHE_ARGUMENT
from ...state import state_of
from ..cover import stands_aside
from ..patching import Method, replacement
from ..steps import Steps
from ..views import view_of
from . import dflash, request
from .answer import Answer
from .drafts import drafter_for
from .loop import Generation, unseen_runs
from .processors import Processors
from .rows import Scheduled

NOT_FOR_THE_MODEL = {"synced_gpus", "streamer", "inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer"}
PATCHES = ("generate", "_extract_generation_mode_kwargs", "_valid_auto_compile_criteria")
PATCHES += ("_optimize_model_for_decode", "create_masks_for_generate")  # type: ignore[assignment]
CHOICE = StockCode((GenerationMixin, "_sample"), names=("multinomial", "argmax", "softmax"))


@replacement("model._extract_generation_mode_kwargs")
def _keep_streamer(model: Any, stock: Method, custom_generate: object, *args: Any, **kwargs: Any) -> Any:
    """Stock withholds the streamer and the tokenizer from a custom loop."""
    return stock(None if custom_generate in LOOPS.values() else custom_generate, *args, **kwargs)


@replacement("model._valid_auto_compile_criteria")
def _never_compile_again(*_: object, **__: object) -> bool:
    return False


@replacement("model._optimize_model_for_decode")
def _keep_experts_implementation(*_: object) -> contextlib.nullcontext[None]:
    """Stock would switch to a form that copies each token's experts, and that changes the config twice in each call."""
    return contextlib.nullcontext()


@replacement("model.create_masks_for_generate")
def _leave_masks_to_the_forward(*_: object, attention_mask: Tensor | None, **__: object) -> Tensor | None:
    """With a static cache, stock would build the whole mask, in memory that grows with the square of the length."""
    return attention_mask


@replacement("model.generate")
def generate(model: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if stands_aside() or (state := state_of(model.model)) is None:
        return stock(*args, **kwargs)
    given = inspect.signature(type(model).generate).bind(model, *args, **kwargs).arguments
    with state.log.call():
        if given.get("custom_generate") is not None:
            state.log.loop = "the custom_generate that was passed"
            return stock(*args, **kwargs)
        # Given a config, stock skips a check that takes milliseconds. It makes that check below.
        config, _ = model._prepare_generation_config(given.get("generation_config") or GenerationConfig())
        config.update(**given.get("kwargs", {}))
        if (mode := config.get_generation_mode(given.get("assistant_model"))) not in LOOPS:
            state.log.loop = f"stock's loop, because the mode is {mode.value}"
            return stock(*args, **kwargs)
        return stock(*args, **kwargs | {"custom_generate": LOOPS[mode]})


def _read(steps: Steps, ids: Tensor, config: GenerationConfig, given: dict[str, Any]) -> request.Request:
    steps.check_masks()
    arguments = {name: given[name] for name in given.keys() - NOT_FOR_THE_MODEL}
    return request.read(steps.model, ids, config, given.get("synced_gpus", False), arguments)


def _fast(
    stock: str, model: Any, ids: Tensor, processors: Any, criteria: Any, config: Any, given: dict[str, Any]
) -> Any:
    """`stock` names the loop that this stands for, and `given` has that loop's other arguments."""
    steps, drafter, head = Steps(model), None, dflash.head_of(config, given.get("assistant_model"))
    try:
        wanted = _read(steps, ids, config, given)
        CHOICE.check()
        if wanted.cache is not given[CACHE_ARGUMENT]:
            try:
                unseen_runs(steps, wanted, False)
            except Fallback as reason:
                raise Fallback(f"the cache is static, and {reason}") from None
        if "inputs_tensor" in given:
            require(len(ids) == 1, "there are drafts for several rows")
            drafter = (
                dflash.DFlash(head, steps, wanted.past)
                if head
                else drafter_for(config, given.get("assistant_model"), given)
            )
        answer = Answer(wanted, criteria, config, given.get("streamer"))
        generation = Generation(steps, answer, Processors(processors, config, ids.device), drafter)
    except Fallback as reason:
        if head:
            raise ValueError(f"only the fast loop can run this DFlash head, but {reason}") from None
        steps.state.log.loop = f"stock's loop, because {reason}"
    else:
        return generation.result()
    return getattr(type(model), stock)(model, ids, processors, criteria, config, **given)


def _sample(
    model: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **given: Any
) -> Any:
    return _fast("_sample", model, ids, logits_processor, stopping_criteria, generation_config, given)


def _assisted(
    model: Any,
    ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    inputs_tensor: Tensor,
    **given: Any,
) -> Any:
    given["inputs_tensor"] = inputs_tensor
    return _fast("_assisted_decoding", model, ids, logits_processor, stopping_criteria, generation_config, given)


def _shared_prefill(
    model: Any, ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
) -> Any:
    steps = Steps(model)
    try:
        wanted = _read(steps, ids, config, model_kwargs)
        require(wanted.cache is model_kwargs[CACHE_ARGUMENT], "the cache is static")
        unseen_runs(steps, wanted, False)
        rows = Scheduled(steps, wanted, 1, is_seen=True)
    except Fallback as reason:
        steps.state.log.loop = f"stock's loop, because {reason}"
        return model._prefill(ids, config, model_kwargs, **kwargs)
    steps.state.log.loop = "the fast loop, on forked pages, with stock's choice of beams"
    logits = rows.prefill()
    rows.close()
    return MoeCausalLMOutputWithPast(logits=logits[:, None], **{CACHE_ARGUMENT: wanted.cache})


def _beams(
    model: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **given: Any
) -> Any:
    """Stock chooses the beams. The prompt is computed once, and reordering the cache forks its pages."""
    view = view_of(model, _prefill=functools.partial(_shared_prefill, model), _compiled_call_impl=model)
    return type(model)._beam_search(view, ids, logits_processor, stopping_criteria, generation_config, **given)


LOOPS: dict[GenerationMode, Method] = {
    GenerationMode.GREEDY_SEARCH: _sample,
    GenerationMode.SAMPLE: _sample,
    GenerationMode.ASSISTED_GENERATION: _assisted,
    GenerationMode.BEAM_SEARCH: _beams,
    GenerationMode.BEAM_SAMPLE: _beams,
}
