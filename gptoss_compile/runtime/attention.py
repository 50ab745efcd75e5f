"""The forward of `self_attn`, and what a layer's graph shares with it: checking the inputs and choosing `attend`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from ..compile import kinds
from ..compile.graphs import Input
from ..compile.units import Bound, Unit
from ..diagnostics.log import NotFusedError
from ..hf import user_code
from ..hf.views import IMPLEMENTATION, ConfigView, view_of
from ..ops.attention import mask as masking
from ..passes import DISABLED, attention, pattern
from ..passes.fusion import Outcome
from ..passes.stock import ATTENTION_IMPLEMENTATION, CACHE_ARGUMENT
from .batch import Attend
from .call import through_cache
from .cover import OTHER_ARGUMENTS, are_plain, obstacle, unit_of
from .mask import Mask

ARGUMENTS = ("hidden_states", "position_embeddings", "attention_mask", CACHE_ARGUMENT, "past_key_values")


def attention_inputs(named: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor] | None:
    """The hidden states, cos and sin, if they and the mask are of the shapes that the kernels trust."""
    hidden, angles, mask = named.get("hidden_states"), named.get("position_embeddings"), named.get("attention_mask")
    if not (isinstance(angles, tuple) and len(angles) == 2 and are_plain(hidden, *angles) and hidden.dim() == 3):  # type: ignore[union-attr]
        return None
    (cos, sin), shape = angles, hidden.shape[:2]  # type: ignore[union-attr]
    if cos.shape != sin.shape or cos.shape[:-1] not in (shape, (1, shape[1])):
        return None
    if isinstance(mask, Mask) and mask.built is None:
        return (hidden, cos, sin) if mask.call.shape == shape else None  # type: ignore[return-value]
    usable = mask is None or (isinstance(mask, Tensor) and mask.dim() == 4 and not mask.requires_grad)
    usable = usable and (mask is None or cache_of(named) is not None or mask.shape[3] in (1, shape[1]))
    return (hidden, cos, sin) if usable else None  # type: ignore[return-value]


def cache_of(named: dict[str, Any]) -> Any:
    cache = named.get(CACHE_ARGUMENT)
    return named.get("past_key_values") if cache is None else cache


def why_stock_attention(module: Any, named: dict[str, Any]) -> str:
    config, mask = module.config, named.get("attention_mask")
    usual = mask.call.recorded["output_attentions"] if type(mask) is Mask else config.output_attentions
    if named.get("output_attentions", usual):
        return attention.WEIGHTS_WANTED
    if config._attn_implementation != ATTENTION_IMPLEMENTATION:
        return f"the attention implementation was set to {config._attn_implementation}"
    cache = cache_of(named)
    return "" if cache is None or isinstance(cache, gpt_oss.Cache) else f"the cache is a {type(cache).__name__}"


def attend_for(module: Any, unit: Unit, named: dict[str, Any], cache: Any) -> Attend:
    mask, hidden = named.get("attention_mask"), named["hidden_states"]
    extra = {name: value for name, value in named.items() if name not in ARGUMENTS}
    if isinstance(mask, Mask) and mask.built is None:
        return mask.call.attend(mask.kind, cache, module.layer_idx, hidden, extra)
    if unit.state.options.invariant:
        raise NotFusedError("invariant=True cannot be kept: the mask is not a 2-D one, or user code has read it")
    bias = mask.built if isinstance(mask, Mask) else mask
    bias = bias if bias is None or bias.is_floating_point() else bias.to(hidden.dtype)
    return functools.partial(through_cache, masking.Mask(False, bias=bias), cache, module.layer_idx, extra)


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **__: Any) -> tuple[Tensor, None]:
    return module.attend(q, k, v, module.sinks, float(scaling)).transpose(1, 2), None


def _why_stock_inside(module: Any, unit: Unit, hidden: Tensor) -> str:
    """With user code in a projection, the op can still take the place of stock's function, if the pattern is known."""
    if "attention" in unit.state.options.disable:
        return DISABLED
    if module.training and module.attention_dropout:
        return attention.DROPOUT
    admitted = pattern.traced(attention.Attention.patterns[0], hidden.device, hidden.dtype)
    plain = all(
        map(user_code.is_library_function, (type(module).forward, gpt_oss.eager_attention_forward, gpt_oss.repeat_kv))
    )
    return "" if plain and isinstance(admitted, pattern.Traced) else "the attention function is not stock's"


def forward(module: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Behind `self_attn`. A hook or a wrapper on it is handed the attention weights, which only stock computes."""
    if not (unit := unit_of(module)):
        return stock(*args, **kwargs)
    named = dict(zip(ARGUMENTS[:4], args, strict=False), **kwargs)
    watched = user_code.is_active(module._forward_hooks) or not user_code.has_stock_forward(module)
    reason = attention.WEIGHTS_WANTED if watched else obstacle(module, stock) or why_stock_attention(module, named)
    if not reason and (inputs := attention_inputs(named)):
        bound = unit.bind(kinds.ATTENTION, module, tuple(map(Input.of, inputs)))
        if isinstance(bound, Bound):
            unit.state.log.ran[unit.path] = bound.outcomes
            return bound(*inputs, attend_for(module, unit, named, cache_of(named)))[0], None
        if not (reason := bound if unit.state.options.invariant else _why_stock_inside(module, unit, inputs[0])):
            unit.state.log.ran[unit.path] = [Outcome("attention", unit.path, "fused")]
            config = ConfigView(module.config, "_attn_implementation")
            view = view_of(module, config=config, attend=attend_for(module, unit, named, cache_of(named)))
            return type(module).forward(view, inputs[0], inputs[1:], None)
    unit.runs_as_python(reason or OTHER_ARGUMENTS, exact=False)
    if (
        type(mask := kwargs.get("attention_mask")) is Mask
        and mask.built is None
        and user_code.has_stock_forward(module)
    ):
        kwargs["attention_mask"] = mask.anew()  # Stock only reads it, so the other layers need not.
    return stock(*args, **kwargs)


AttentionInterface.register(IMPLEMENTATION, _attention)
