"""The backbone's forward: the stock code, with the arguments set up for ours."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GptOssModel
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from ..compile.units import Unit
from ..diagnostics.log import NotFusedError
from ..hf import adapters, user_code
from ..hf.backbone import LAYER_KINDS, behaviour
from ..hf.overrides import is_inherited
from ..passes.stock import ATTENTION_IMPLEMENTATION
from ..state import State, state_of
from ..weights import experts as weights
from . import parts
from .attention import cache_of
from .cache import is_uneven
from .call import Call
from .cover import UNIT, as_stock, cover, is_transformed, stands_aside
from .layers import cover_layers
from .mask import masks_of
from .warm_up import warm_up

ARGUMENTS = tuple(inspect.signature(GptOssModel.forward).parameters)[1:-1]
FROZEN = 'packed experts are frozen, so training leaves them as they are. To train them, pass experts="qat" or "dense"'
STOCK_MASKS = "stock builds the masks, in memory that grows with the square of the length, because"


def _cover_end(module: Any, state: State, path: str, kind: type) -> None:
    if type(adapters.base_of(module)) is kind:
        cover(module, state, path, parts.forward)
    elif module is not None and state.options.invariant:
        raise NotFusedError(f"invariant=True cannot be kept: {path} is a {type(module).__name__}")


def cover_head(head: Any, state: State) -> None:
    _cover_end(head, state, "lm_head", torch.nn.Linear)


def cover_model(backbone: Any, state: State, head: Any = None) -> None:
    """Before each call, since modules may have been replaced."""
    cover_layers(backbone, state)
    _cover_end(backbone.norm, state, "norm", gpt_oss.GptOssRMSNorm)
    cover_head(head, state)


def stock_behaviour(backbone: Any) -> Any:
    forward = type(backbone).forward
    code = forward, gpt_oss.create_causal_mask, gpt_oss.create_sliding_window_causal_mask
    if forward is not GptOssModel.forward or not all(map(user_code.is_library_function, code)):
        return None
    with as_stock():
        return found if (found := behaviour(*code)).known else None


def _call(backbone: Any, state: State, stock: Any, named: dict[str, Any]) -> Call | None:
    """None where the masks are the caller's or stock's to make. Bad input is left to stock too."""
    config, cache, padding = backbone.config, cache_of(named), named.get("attention_mask")
    ids, embeddings = named.get("input_ids"), named.get("inputs_embeds")
    tokens = embeddings if ids is None else ids
    if not isinstance(tokens, Tensor) or tokens.dim() != 2 + (ids is None) or not tokens.numel():
        return None
    shape = tokens.shape[0], tokens.shape[1]
    if padding is not None and not (type(padding) is Tensor and padding.dim() == 2 and len(padding) == shape[0]):
        return None
    if (cache is None and padding is not None and padding.shape[1] != shape[1]) or not isinstance(cache, Cache | None):
        return None
    if config._attn_implementation != ATTENTION_IMPLEMENTATION or not set(config.layer_types) <= set(LAYER_KINDS):
        return None
    causal = named.get("is_causal", getattr(config, "is_causal", True)) is not False
    if not causal or (tokens.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    if not (is_inherited(backbone, stock) and (found := stock_behaviour(backbone))):
        state.log.warn_once(f"{STOCK_MASKS} the backbone's forward is wrapped, or is not one that we know")
        return None
    if is_uneven(cache, len(backbone.layers)):
        state.log.warn_once(f"{STOCK_MASKS} the cache's layers differ in length")
        return None
    use_cache = config.use_cache if named.get("use_cache") is None else named["use_cache"]
    use_cache = use_cache and not (backbone.gradient_checkpointing and backbone.training and torch.is_grad_enabled())
    # Flash attention keeps documents apart, and so does eager attention after transformers 5.17.
    packs = "flash" in (state.original.attention or "") or (found.packs and padding is None and not use_cache)
    positions = named.get("position_ids")
    fitting = isinstance(positions, Tensor) and positions.shape in (shape, (1, shape[1]))
    return Call(backbone, state, shape, cache, padding, positions if packs and fitting and cache is None else None)


@torch.compiler.disable
def _forward(backbone: Any, state: State, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    named = dict(**dict(zip(ARGUMENTS, args, strict=False)), **kwargs)
    if backbone.training and torch.is_grad_enabled() and weights.trains_around_frozen(backbone):
        state.log.warn_once(FROZEN)
    cover_model(backbone, state)
    with state.log.call():
        like = named.get("inputs_embeds")
        like = next(backbone.embed_tokens.parameters()) if like is None else like
        if len(args) > len(ARGUMENTS) or like.is_meta or (call := _call(backbone, state, stock, named)) is None:
            return stock(*args, **kwargs)
        cached = not torch.is_grad_enabled() and (cache_of(named) is not None or named.get("use_cache") is not False)
        warm_up(backbone, state, like, [call.shape], cached)
        if (
            state.options.invariant
            and named.get("position_ids") is None
            and (padding := named.get("attention_mask")) is not None
        ):
            named["position_ids"] = ((padding != 0).cumsum(1) - 1).clamp(min=0)[:, call.past :]  # As `generate` does.
        with masks_of(call, like) as named["attention_mask"]:
            return stock(**named)


def forward(backbone: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Other compilers' graphs break around this."""
    state = state_of(backbone)
    # To torch 2.11's Dynamo `is_exporting()` is always true, and only that version's flag tells.
    exports = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    if state and state.options.invariant and not torch.compiler.is_dynamo_compiling() and is_transformed():
        raise NotFusedError("invariant=True cannot be kept under torch.func or forward-mode AD, which run stock's code")
    if state is None or (exports if torch.compiler.is_dynamo_compiling() else stands_aside()):
        return stock(*args, **kwargs)
    return _forward(backbone, state, stock, args, kwargs)


def forget(backbone: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Behind `.to()`. What we keep would hold the old weights, and the old device's memory."""
    if state := state_of(backbone):
        state.kept.clear()
    for module in backbone.modules():
        if unit := vars(module).get(UNIT):
            vars(module)[UNIT] = Unit(unit.state, unit.path)
    return stock(*args, **kwargs)
