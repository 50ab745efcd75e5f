"""`generate` for an optimized model: stock's preparation, and then our loop where it gives stock's results."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.generation import GenerationConfig, GenerationMode

from ..hf.overrides import override
from ..state import required_state
from . import batching, loop, request
from .answer import Answer, has_user_code
from .decoder import Decoder
from .engine import Engine, NeedsStockLoop, require
from .sampler import Sampler


def install(model: Any) -> None:
    override(model, "generate", _generate)
    override(model, "_extract_generation_mode_kwargs", _keep_streamer)
    override(model, "_valid_auto_compile_criteria", _never_compile_again)
    override(model, "_optimize_model_for_decode", _keep_experts_implementation)
    override(model, "create_masks_for_generate", _leave_masks_to_the_graph)
    override(model, "init_continuous_batching", batching.start)
    override(model, "destroy_cached_continuous_batching_manager", batching.stop)


def _keep_streamer(model: Any, stock: Callable[..., Any], custom_generate: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock withholds the streamer and the tokenizer from a custom loop."""
    return stock(None if custom_generate is _sample else custom_generate, *args, **kwargs)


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
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            log.loop = f"stock's loop, because the mode is {mode.value}"
            return stock(*args, **kwargs)
        return stock(*args, **kwargs | {"custom_generate": _sample})


def _sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Takes the place of stock's `_sample`."""
    state = required_state(model.model)
    settings = logits_processor, stopping_criteria, generation_config
    calls_back = has_user_code([*logits_processor, *stopping_criteria])
    try:
        engine, wanted = (
            Engine(model, state),
            request.read(model, input_ids, generation_config, synced_gpus, model_kwargs),
        )
        require(not (calls_back and request.is_callers(wanted.cache)), "a processor or criterion may read the cache")
        answer = Answer(wanted, stopping_criteria, generation_config, streamer)
        decoder = Decoder(engine, wanted, answer.room)
    except NeedsStockLoop as reason:
        state.log.loop = f"stock's loop, because {reason}"
    else:
        state.log.loop = "the fast loop, " + ("replaying a CUDA graph" if engine.capturable else "without a CUDA graph")
        loop.run(decoder, Sampler(logits_processor, generation_config), answer, calls_back or streamer is not None)
        return answer.result()
    return type(model)._sample(model, input_ids, *settings, synced_gpus, streamer, **model_kwargs)
