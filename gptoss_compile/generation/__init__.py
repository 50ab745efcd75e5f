"""`generate` for an optimized model: stock's preparation, and then our loop where it gives stock's results."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.generation import GenerationConfig, GenerationMode

from ..hf.overrides import override
from ..hf.user_code import runs_user_code
from ..passes.stock import CACHE_ARGUMENT
from ..state import required_state
from . import batching, dflash, forward, loop, request
from .answer import Answer
from .conditions import NeedsStockLoop, require
from .decoder import Decoder
from .drafts import drafter_for
from .engine import Engine
from .sampler import Sampler
from .speculation import Speculation

INTERRUPTED = "the fast loop, until a callback or a hook changed the model or read the cache"
NOT_FOR_THE_MODEL = {"synced_gpus", "streamer", "inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer"}


def install(model: Any) -> None:
    override(model, "forward", forward.forward)
    override(model, "generate", _generate)
    override(model, "_extract_generation_mode_kwargs", _keep_streamer)
    override(model, "_valid_auto_compile_criteria", _never_compile_again)
    override(model, "_optimize_model_for_decode", _keep_experts_implementation)
    override(model, "create_masks_for_generate", _leave_masks_to_the_graph)
    override(model, "init_continuous_batching", batching.start)
    override(model, "destroy_cached_continuous_batching_manager", batching.stop)


def _keep_streamer(model: Any, stock: Callable[..., Any], custom_generate: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock withholds the streamer and the tokenizer from a custom loop."""
    return stock(None if custom_generate in LOOPS.values() else custom_generate, *args, **kwargs)


def _never_compile_again(*_: Any, **__: Any) -> bool:
    return False


def _keep_experts_implementation(*_: Any) -> contextlib.nullcontext[None]:
    """transformers 5.17 would switch to a form that the experts pass does not match."""
    return contextlib.nullcontext()


def _leave_masks_to_the_graph(*_: Any, attention_mask: Tensor | None, **__: Any) -> Tensor | None:
    """With a static cache, stock would build the whole mask, in memory that grows with the square of the length."""
    return attention_mask


def _generate(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    log = required_state(model.model).log
    given = inspect.signature(type(model).generate).bind(model, *args, **kwargs).arguments
    with log.call():
        if given.get("custom_generate") is not None:
            log.loop = "the custom_generate that was passed"
            return stock(*args, **kwargs)
        # Given a config, stock skips a check that takes milliseconds. It makes that check below.
        config, _ = model._prepare_generation_config(given.get("generation_config") or GenerationConfig())
        config.update(**given.get("kwargs", {}))
        mode = config.get_generation_mode(given.get("assistant_model"))
        if mode not in LOOPS:
            log.loop = f"stock's loop, because the mode is {mode.value}"
            return stock(*args, **kwargs)
        return stock(*args, **kwargs | {"custom_generate": LOOPS[mode]})


def _fast(model: Any, ids: Tensor, processors: Any, criteria: Any, config: Any, given: dict[str, Any]) -> Any:
    """The answer, or None if stock's loop must give it. `given` has that loop's other arguments."""
    state, arguments = required_state(model.model), {name: given[name] for name in given.keys() - NOT_FOR_THE_MODEL}
    streamer, drafter = given.get("streamer"), None
    head = dflash.head_of(config, given.get("assistant_model"))
    try:
        engine, wanted = (
            Engine(model, state),
            request.read(model, ids, config, given.get("synced_gpus", False), arguments),
        )
        require(wanted.cache is arguments[CACHE_ARGUMENT] or not engine.cut, f"the cache is static, and {engine.cut}")
        answer, sampler = Answer(wanted, criteria, config, streamer), Sampler(processors, config)
        if "inputs_tensor" in given:
            require(len(ids) == 1, "there are drafts for several rows")
            require(not engine.cut, f"there are drafts, and {engine.cut}")
            may_read = request.is_callers(wanted.cache) and any(map(runs_user_code, [*processors, *criteria]))
            require(not may_read, "there are drafts, and a processor or criterion may read the cache")
            assistant = given.get("assistant_model")
            drafter = dflash.DFlash(head, engine, wanted.past) if head else drafter_for(config, assistant, given)
        decoder = Decoder(engine, wanted, answer.room, drafter)
    except NeedsStockLoop as reason:
        if head:
            raise ValueError(f"only the fast loop can run this DFlash head, but {reason}") from None
        state.log.loop = f"stock's loop, because {reason}"
        return None
    state.log.loop = "the fast loop, " + ("replaying a CUDA graph" if engine.capturable else "without a CUDA graph")
    state.log.loop += f", cut where {engine.cut}" if engine.cut else ""
    speculation = Speculation(drafter, decoder, sampler, answer) if drafter else None
    loop.run(decoder, sampler, answer, speculation)
    state.log.loop = state.log.loop if decoder.fast else INTERRUPTED
    state.log.loop += f", with {speculation}" if speculation else ""
    return answer.result()


def _sample(
    model: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **given: Any
) -> Any:
    settings = model, ids, logits_processor, stopping_criteria, generation_config
    return type(model)._sample(*settings, **given) if (result := _fast(*settings, given)) is None else result


def _assisted(
    model: Any,
    ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    inputs_tensor: Tensor,
    **given: Any,
) -> Any:
    settings, given["inputs_tensor"] = (
        (model, ids, logits_processor, stopping_criteria, generation_config),
        inputs_tensor,
    )
    return type(model)._assisted_decoding(*settings, **given) if (result := _fast(*settings, given)) is None else result


LOOPS = {
    GenerationMode.GREEDY_SEARCH: _sample,
    GenerationMode.SAMPLE: _sample,
    GenerationMode.ASSISTED_GENERATION: _assisted,
}
