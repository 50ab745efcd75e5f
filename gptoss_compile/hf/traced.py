"""The patched forwards while someone else traces the model. Their tracer follows all of this but what is `decided`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.utils.output_capturing import _active_collector

from ..compile import kinds
from ..compile.traced import decided, graph_of, trace_again, watch
from ..ops.attention import mask as masking
from ..passes.stock import ATTENTION_IMPLEMENTATION, CACHE_ARGUMENT, is_plain_attention
from . import user_code
from .attention import cache_of, updated
from .behaviour import FULL
from .cache import Paged
from .masks import Mask
from .patching import Method, is_inherited
from .recording import record
from .views import IMPLEMENTATION, Proxy

NO_CACHE = (CACHE_ARGUMENT, "past_key_values")


@dataclass(eq=False)
class Ranges:
    """Stands for stock's mask of this `shape`, in memory that is linear in the length. No user code is handed it."""

    arguments: tuple[Any, ...]  # A `masking.Mask`.
    shape: tuple[int, int, int, int]

    def dense(self, like: Tensor) -> Tensor:
        return masking.Mask(*self.arguments).dense(self.shape, like.dtype, like.device)


def serves(mask: object) -> bool:
    """A `Mask` comes from our own route, to a layer that was compiled alone. `Ranges` may outlive a graph break."""
    return isinstance(mask, Ranges) or (torch.compiler.is_compiling() and not isinstance(mask, Mask))


def _release(cache: Cache, *_: object) -> bool:
    return bool([layer.release() for layer in getattr(cache, "layers", ()) if isinstance(layer, Paged)])


def _watch_cache(cache: Cache) -> None:
    _release(cache)


def release(cache: object) -> None:
    """Turn views of our pages back into stock's layers, now and before each later call of the user's graph."""
    if isinstance(cache, Cache) and decided(cache, _watch_cache, _release):
        trace_again()


def _document_starts(positions: Tensor) -> Tensor:
    column = torch.arange(positions.shape[1], device=positions.device)
    return torch.where(positions - positions.roll(1, 1) != 1, column, 0).cummax(1).values


def _ranges(tokens: Tensor, window: int | None, cache: Any, padding: Tensor | None, starts: Tensor | None) -> Ranges:
    """Whether the padding has holes is not known while tracing, and so it always becomes a `key_mask`."""
    rows, length = tokens.shape[:2]
    past, count, first, end, key_mask = 0, length, 0, None, None
    if cache is not None:
        like = [n for n, x in enumerate(cache.layers) if getattr(x, "is_sliding", False) == (window is not None)]
        index = like[0] if like else 0
        past, (count, first) = cache.get_query_offset(index), cache.get_mask_sizes(length, index)
    if not (causal := not isinstance(past, Tensor) and bool(first + count == past + length)):  # A static cache.
        past = past.to(tokens.device) if isinstance(past, Tensor) else past
        end = (torch.arange(1, length + 1, device=tokens.device) + (past - first)).expand(rows, length)
        starts = None if window is None else end - window
    if padding is not None:
        key_mask = torch.nn.functional.pad(padding, (-first, first + count - padding.shape[1]))
        real = key_mask.to(torch.uint8).argmax(1, keepdim=True).expand(rows, length)  # Skips the left padding.
        starts = real if starts is None else starts.maximum(real)
    return Ranges((causal, window if causal else None, starts, end, key_mask), (rows, 1, length, count))


def masks_for(backbone: Any, named: Mapping[str, Any]) -> Any:
    """What `PaddedCall` works out on the host, in torch's ops. Any other mask, and bad input, is left as it is."""
    config, cache, padding, ids = backbone.config, cache_of(named), named.get("attention_mask"), named.get("input_ids")
    tokens, name = named.get("inputs_embeds") if ids is None else ids, config._attn_implementation
    if not isinstance(tokens, Tensor) or tokens.dim() != (3 if ids is None else 2):
        return padding
    (rows, length), positions, starts = tokens.shape[:2], named.get("position_ids"), None
    if padding is not None and not (isinstance(padding, Tensor) and padding.dim() == 2 and padding.shape[0] == rows):
        return padding
    if not (isinstance(cache, Cache) or (cache is None and (padding is None or padding.shape[1] == length))):
        return padding
    if not is_plain_attention(name) or named.get("is_causal", getattr(config, "is_causal", True)) is False:
        return padding
    padding = None if padding is None else padding.to(tokens.device) != 0
    use_cache = config.use_cache if named.get("use_cache") is None else named["use_cache"]
    use_cache = use_cache and not (backbone.gradient_checkpointing and backbone.training and torch.is_grad_enabled())
    packs = cache is None and ("flash" in (name or "") or (padding is None and not use_cache))
    if packs and isinstance(positions, Tensor) and positions.dim() == 2 and positions.shape[1] == length:
        starts = _document_starts(positions).expand(rows, length)
        starts = starts if padding is None else starts * padding.all()
    windows = {kind: None if kind == FULL else config.sliding_window for kind in config.layer_types}
    return {kind: _ranges(tokens, window, cache, padding, starts) for kind, window in windows.items()}


def _has_idle_hook(backbone: Any, *_: object) -> bool:
    """Whether the embeddings' hook asks for a gradient that neither a reentrant checkpoint nor another hook needs."""
    if not backbone.embed_tokens._forward_hooks or any(user_code.GLOBAL_HOOKS):
        return False
    settings = [getattr(vars(x).get("_gradient_checkpointing_func"), "keywords", {}) for x in backbone.layers]
    is_plain = all(each.get("use_reentrant") is False for each in settings)
    return is_plain and not any(map(user_code.around, backbone.modules()))


def embedded(backbone: Any, named: dict[str, Any]) -> dict[str, Any]:
    """The arguments, past the hook that checkpointing puts on the embeddings, at which Dynamo would break the graph."""
    wants_states = named.get("output_hidden_states", backbone.config.output_hidden_states)
    if named.get("input_ids") is None or named.get("inputs_embeds") is not None or wants_states:
        return named
    if not (backbone.training and decided(backbone, _has_idle_hook, _has_idle_hook)):
        return named
    return named | {"input_ids": None, "inputs_embeds": backbone.embed_tokens.forward(named["input_ids"])}


@dataclass(eq=False)
class Attend:
    """The `attend` of a layer's graph."""

    named: Mapping[str, Any]
    index: int

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor:
        mask, dtype = self.named["attention_mask"], v.dtype  # Autocast leaves q and k wider.
        q, k, v = [x if x.dtype == dtype else x.to(dtype) for x in (q, *updated(self.named, self.index, k, v))]
        if isinstance(mask, Ranges) and k.shape[2] == mask.shape[3]:
            return torch.ops.gptoss.sink_attention(q, k, v, sinks, scale, *mask.arguments)
        bias = mask.dense(q) if isinstance(mask, Ranges) else mask
        return torch.ops.gptoss.sink_attention(q, k, v, sinks, scale, False, bias=bias)


def _is_wanted(name: str) -> bool:
    wanted = _active_collector.get()
    return wanted is not None and name in wanted


def _are_tensors(inputs: tuple[Any, ...]) -> bool:
    """torch.func and forward-mode AD get stock's code, as they do on our own route."""
    return all(isinstance(x, Tensor) for x in inputs) and not torch._C._are_functorch_transforms_active()


def _attention_inputs(named: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor] | None:
    """The hidden states, cos and sin, if they and the mask are such as our ops take."""
    hidden, angles, mask = named.get("hidden_states"), named.get("position_embeddings"), named.get("attention_mask")
    is_bias = isinstance(mask, Tensor) and mask.dim() == 4 and mask.is_floating_point() and not mask.requires_grad
    if _is_wanted("attentions") or not (is_bias or isinstance(mask, Ranges)):
        return None
    if not (isinstance(angles, tuple) and len(angles) == 2 and _are_tensors((hidden, *angles))):
        return None
    hidden, (cos, sin) = named["hidden_states"], angles
    fits = hidden.dim() == cos.dim() == 3 and cos.shape == sin.shape and cos.shape[1] == hidden.shape[1]
    return (hidden, cos, sin) if fits and (cos.shape[0] == 1 or cos.shape[0] == hidden.shape[0]) else None


def layer_result(layer: Any, stock: Method, named: dict[str, Any], checkpoint: Callable[..., Any] | None) -> Any:
    """None if the layer must run as Python."""
    inputs, routers = _attention_inputs(named), _is_wanted("router_logits")
    if inputs is None or not is_inherited(layer, stock):
        return None
    if (run := graph_of(layer, kinds.LAYER, inputs, routers)) is None:
        return None
    if checkpoint is not None:
        named = {name: value for name, value in named.items() if name not in NO_CACHE}
    attend = Attend(named, layer.self_attn.layer_idx)

    def body(hidden: Tensor) -> tuple[Tensor, ...]:
        return tuple(run(hidden, *inputs[1:], attend=attend)[:2])

    results = body(inputs[0]) if checkpoint is None else checkpoint(body, inputs[0])
    if routers:
        record(layer.mlp.router, None, results[1])
    return results[0]


def part_result(module: nn.Module, kind: kinds.Kind, inputs: tuple[Any, ...]) -> Any:
    """None if the part must run as Python."""
    if kind is kinds.MLP and _is_wanted("router_logits"):
        return None
    if not _are_tensors(inputs) or (run := graph_of(module, kind, inputs)) is None:
        return None
    results = run(*inputs)
    return tuple(results) if len(results) > 1 else results[0]


def _reads_weights(module: nn.Module, *_: object) -> bool:
    return user_code.is_active(module._forward_hooks) or any(user_code.GLOBAL_HOOKS)


def attention_results(module: Any, stock: Method, named: dict[str, Any], is_known: Callable[..., bool]) -> Any:
    """Where its weights may be read, attention is stock's eager one. `is_known` decides on the attention function."""
    inputs, mask = _attention_inputs(named), named.get("attention_mask")
    if not is_inherited(module, stock):
        return stock(**named)
    if inputs is not None and decided(module, _reads_weights, _reads_weights) is False:
        if (run := graph_of(module, kinds.ATTENTION, inputs)) is not None:
            return run(*inputs, attend=Attend(named, module.layer_idx))[0], None
        if decided(module, watch, is_known, inputs):
            proxy = Proxy(module, config=Proxy(module.config, _attn_implementation=IMPLEMENTATION))
            return type(module).forward(proxy, **named | {"attention_mask": Attend({"attention_mask": mask}, 0)})
    if not isinstance(mask, Ranges):
        return stock(**named)
    proxy = Proxy(module, config=Proxy(module.config, _attn_implementation=ATTENTION_IMPLEMENTATION))
    return type(module).forward(proxy, **named | {"attention_mask": mask.dense(named["hidden_states"])})
