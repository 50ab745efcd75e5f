"""One layer's attention in one forward: which kernel and cache serve it, and its weights for whoever reads them."""

import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from ..log import NotFusedError, require
from ..ops.attention import mask as masking
from ..ops.target import has_kernels
from ..passes.stock import CACHE_ARGUMENT
from .lazy import Lazy
from .masks import Mask, call_of

ARGUMENTS = ("hidden_states", "position_embeddings", "attention_mask", CACHE_ARGUMENT, "past_key_values")
CACHE_NAMES = {CACHE_ARGUMENT, "past_key_values"}
OTHER_ARGUMENTS = "it was called with other arguments than stock gives it"
Seen = tuple[Tensor, Tensor, Tensor]  # The queries, all the keys, and the sinks.


def are_plain(*inputs: Any) -> bool:
    return all(type(x) in (Tensor, nn.Parameter) and x.numel() for x in inputs)


def cache_of(named: Mapping[str, Any]) -> Any:
    cache = named.get(CACHE_ARGUMENT)
    return named.get("past_key_values") if cache is None else cache


def updated(named: Mapping[str, Any], index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """All the keys and values, once a layer that was called with these arguments has stored its new ones."""
    if (cache := cache_of(named)) is None:
        return k, v
    extra = {name: value for name, value in named.items() if name not in ARGUMENTS}
    return cache.update(k, v, index, **({"kwargs": extra} if CACHE_ARGUMENT == "cache" else {}))


def inputs_of(named: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states, cos and sin. Raises `Fallback` unless they and the mask have shapes that kernels trust."""
    hidden, angles, mask = named.get("hidden_states"), named.get("position_embeddings"), named.get("attention_mask")
    require(isinstance(angles, tuple) and len(angles) == 2 and are_plain(hidden, *angles), OTHER_ARGUMENTS)
    hidden, (cos, sin), cache = named["hidden_states"], named["position_embeddings"], cache_of(named)
    shape = hidden.shape[:2]
    require(hidden.dim() == 3 and cos.shape == sin.shape and cos.shape[:-1] in (shape, (1, shape[1])), OTHER_ARGUMENTS)
    require(isinstance(cache, Cache | None), f"the cache is a {type(cache).__name__}")
    if call := call_of(mask):
        require(call.shape == shape, OTHER_ARGUMENTS)
    elif mask is not None:
        require(isinstance(mask, Tensor) and mask.dim() == 4 and not mask.requires_grad, OTHER_ARGUMENTS)
        require(cache is not None or mask.shape[3] in (1, shape[1]), OTHER_ARGUMENTS)
    return hidden, cos, sin


def _weights(scale: float, mask: Tensor | None, q: Tensor, keys: Tensor, sinks: Tensor) -> Tensor:
    module = types.SimpleNamespace(num_key_value_groups=q.shape[1] // keys.shape[1], sinks=sinks, training=False)
    mask = mask.peek() if isinstance(mask, Lazy) else mask
    return gpt_oss.eager_attention_forward(module, q, keys, keys[..., :1], mask, scaling=scale)[1]


class _Weights(torch.autograd.Function):
    """The fused op's backward covers what reaches the weights from the output, so this passes on only the rest."""

    @staticmethod
    def forward(ctx: Any, weights: Callable[..., Tensor], link: list[Lazy], *seen: Tensor) -> Tensor:
        ctx.weights, ctx.link = weights, link
        ctx.save_for_backward(*seen)
        q, keys, _ = detached = [x.detach() for x in seen]
        return Lazy(lambda: weights(*detached), (*q.shape[:3], keys.shape[2]), q.dtype, q.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        covered = ctx.link.pop() if ctx.link else None
        if isinstance(gradient, Lazy) and gradient.built is None:
            return (None,) * 5
        seen = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            weights = ctx.weights(*seen)
        return (
            None,
            None,
            *torch.autograd.grad(weights, seen, gradient if covered is None else gradient - covered.make()),
        )


class _Link(torch.autograd.Function):
    """Gives the weights their gradient from the output, for `retain_grad` and for hooks on them."""

    @staticmethod
    def forward(ctx: Any, link: list[Lazy], out: Tensor, values: Tensor, weights: Tensor) -> Tensor:
        ctx.link = link
        ctx.save_for_backward(values)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (values,) = ctx.saved_tensors

        def make() -> Tensor:
            return d_out @ values.repeat_interleave(d_out.shape[1] // values.shape[1], 1).transpose(2, 3)

        ctx.link[:] = [Lazy(make, (*d_out.shape[:3], values.shape[2]), d_out.dtype, d_out.device)]
        return None, d_out, None, ctx.link[0]


class _Source:
    """What the weights are computed from. It is copied only if somebody keeps them unread."""

    def __init__(self, seen: Callable[[], Seen]) -> None:
        self.seen: Callable[[], Seen] | None = seen
        self.kept: list[Tensor] = []
        self.reader: Callable[[], Lazy | None] = lambda: None

    def get(self) -> list[Tensor]:
        if self.seen:
            (q, keys, sinks), self.seen = self.seen(), None
            self.kept = [q, keys, sinks.detach().clone()]
        return self.kept

    def forget(self, _: object = None) -> None:
        self.seen, self.kept, self.reader = None, [], lambda: None

    def settle(self) -> None:
        if (reader := self.reader()) is not None and reader.built is None:
            self.get()
        else:
            self.forget()


class Attention:
    """It is the `attend` of the layer's graph. If it is `watched`, `weights` then stands for stock's second result."""

    def __init__(self, module: Any, named: Mapping[str, Any], invariant: bool, watched: bool = False) -> None:
        self.module, self.named, self.invariant, self.watched = module, named, invariant, watched
        self.mask: Any = named.get("attention_mask")
        self.cache, self.index = cache_of(named), module.layer_idx
        self.weights: Tensor | None = None
        self.source: _Source | None = None

    def _update(self, *new: Tensor) -> tuple[Tensor, ...]:
        call = call_of(self.mask)
        given = map(call.for_cache, new) if call and self.cache is not None else new
        cached = updated(self.named, self.index, *given)
        return tuple(map(call.for_attention, cached, new)) if call else cached

    def _over_pages(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor | None:
        if not (call := call_of(self.mask)) or self.cache is None or self.index >= len(call.backbone.kinds):
            return None
        fits = (k.shape[0], k.shape[2]) == call.shape and k.shape[1::2] == call.backbone.kv_shape and k.shape == v.shape
        fits = fits and q.dtype == k.dtype == v.dtype and call.backbone.kinds[self.index] == self.mask.kind
        if not (fits and (batch := call.batch(self.cache, [self.index], k))):
            return None
        out = batch.attend(self.index, call.backbone.windows[self.index])(q, k, v, sinks, scale)
        call.advance([self.index])
        if self.watched:
            self.saw(lambda: (q, call.keys(self.index, k), sinks), q.shape[1], q.dtype, scale)
        return out

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor:
        if not (call := call_of(self.mask)):
            if self.invariant:
                raise NotFusedError(
                    "invariant=True cannot be kept: the mask is not a 2-D one, or user code has read it"
                )
            bias = self.mask.built if isinstance(self.mask, Mask) else self.mask
            bias = bias if bias is None or bias.is_floating_point() else bias.to(q.dtype)
            return torch.ops.gptoss.sink_attention.default(q, k, v, sinks, scale, *masking.Mask(False, bias=bias))
        if self.invariant and call.holes is not None:
            raise NotFusedError("invariant=True cannot be kept: the mask has holes")
        if self.invariant and has_kernels(q):
            if not (batch := call.alone(k)):
                raise NotFusedError("invariant=True cannot be kept: the cache is no DynamicCache, or takes gradients")
            if self.cache is not None and getattr(self.cache, "is_compileable", False):
                k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]  # A static cache returns its empty slots too.
            return batch.attend(0, call.backbone.window_of[self.mask.kind])(q, k, v, sinks, scale)
        return torch.ops.gptoss.sink_attention.default(q, k, v, sinks, scale, *call.masking(self.mask.kind, q.device))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor:
        if (out := self._over_pages(q, k, v, sinks, scale)) is not None:
            return out
        dtype = v.dtype  # Autocast leaves q and k wider.
        q, k, v = (x.to(dtype) for x in (q, *self._update(k, v)))
        out = self._attend(q, k, v, sinks, scale)
        if self.watched and out.requires_grad:
            link: list[Lazy] = []
            self.weights = _Weights.apply(functools.partial(_weights, scale, self.mask), link, q, k, sinks)
            return _Link.apply(link, out, v, self.weights)
        if self.watched:
            self.saw(lambda: (q, k if self.cache is None else k.clone(), sinks), q.shape[1], q.dtype, scale)
        return out

    def saw(self, seen: Callable[[], Seen], heads: int, dtype: torch.dtype, scale: float) -> None:
        """Set `weights`. What `seen` gives is good only until `settle`, or the end of the call."""
        mask, self.source = self.mask, (source := _Source(seen))
        if type(mask) is Mask and not mask.call.is_finished:
            rows, _, length, keys = mask.shape
            mask.call.at_end.append(source.settle)
        else:
            (rows, _, length, _), keys = source.get()[0].shape, source.get()[1].shape[2]
        shape, device = (rows, heads, length, keys), self.module.sinks.device
        self.weights = Lazy(lambda: _weights(scale, mask, *source.get()), shape, dtype, device)
        source.reader = weakref.ref(self.weights, source.forget)

    def take_weights(self, are_wanted: bool) -> Tensor | None:
        weights, self.weights = self.weights, None
        return weights.build() if are_wanted and isinstance(weights, Lazy) and not weights.requires_grad else weights

    def settle(self) -> None:
        self.weights = None
        if self.source:
            self.source.settle()
