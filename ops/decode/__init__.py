"""The ops that only the generation step uses: schemas, fakes and dispatch. They are private and have no gradients.

Each has a kernel for up to `MOST_TOKENS` tokens, where launches and weight reads are the whole cost. With more, it
runs the same steps on PyTorch's own matrix product.
"""

from typing import Any

import torch
from torch import Tensor

from .. import cpu
from ..add_rms_norm import add_rms_norm
from ..target import has_kernels
from . import reference

MOST_TOKENS = 64


def _few_tokens(x: Tensor, *weights: Tensor) -> bool:
    plain = all(w.is_contiguous() and w.dtype == x.dtype for w in weights)
    return has_kernels(x) and plain and 0 < x.numel() <= MOST_TOKENS * x.shape[-1]


def _plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (cpu.linear if cpu.serves_dense(x, weight, bias) else torch.nn.functional.linear)(x, weight, bias)


@torch.library.custom_op("gptoss::_linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`."""
    if _few_tokens(x, weight):
        from . import kernels

        return kernels.linear(x, weight, bias)
    return _plain_linear(x, weight, bias)


@torch.library.custom_op("gptoss::_range_mask", mutates_args=())
def range_mask(start: Tensor, end: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """The stock mask [B, 1, L, keys] for queries that see keys from `start` to before `end`, both [B, L].

    The attention pass reads the ranges and removes this op.
    """
    key = torch.arange(keys, device=start.device)
    hidden = (key < start[:, None, :, None]) | (key >= end[:, None, :, None])
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


@torch.library.custom_op("gptoss::_store", mutates_args=("cache",))
def store(cache: Tensor, slots: Tensor, states: Tensor) -> None:
    """Write keys or values [B, H_kv, L, D] into a cache [B, H_kv, S, D] at `slots` [B, L]."""
    reference.store(cache, slots, states)


@torch.library.custom_op("gptoss::_rope_store", mutates_args=("keys", "values"))
def rope_store(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """Rotate q and k, `_store` k and v, and return q.

    q, k, v and the result are [B, L, heads * D], as the projections give them. cos and sin are [B, L, D/2].
    """
    if has_kernels(q):
        from . import kernels

        return kernels.rope_store(q, k, v, cos, sin, keys, values, slots)
    return reference.rope_store(q, k, v, cos, sin, keys, values, slots)


@torch.library.custom_op("gptoss::_qkv_rope_store", mutates_args=("keys", "values"))
def qkv_rope_store(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
) -> Tensor:
    """`_rope_store` of three projections of x [B, L, hidden], whose weights are read where they lie."""
    if _few_tokens(x, *weights) and keys.shape[-1] % 16 == 0:
        from . import kernels

        return kernels.qkv_rope_store(x, weights, biases, cos, sin, keys, values, slots)
    q, k, v = (_plain_linear(x, *layer) for layer in zip(weights, biases, strict=True))
    return rope_store(q, k, v, cos, sin, keys, values, slots)


@torch.library.custom_op("gptoss::_norm_route", mutates_args=())
def norm_route(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, router: Tensor, bias: Tensor, top_k: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`add_rms_norm`'s results, then the routing weights and indices [B * L, top_k] of its normed rows."""
    if has_kernels(x):
        from . import kernels

        if _few_tokens(x, router) and kernels.norm_fits(x):
            normed, total, logits = kernels.norm_logits(x, residual, weight, eps, router, bias)
        else:
            normed, total = add_rms_norm(x, residual, weight, eps)
            logits = torch.nn.functional.linear(normed.flatten(0, -2), router, bias)
        return normed, total, *kernels.top_k_softmax(logits, top_k, x.dtype)
    normed, total = add_rms_norm(x, residual, weight, eps)
    return normed, total, *reference.top_k_softmax(_plain_linear(normed.flatten(0, -2), router, bias), top_k)


@norm_route.register_fake
def _(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    routes = (x.shape[:-1].numel(), rest[-1])
    return x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(routes), x.new_empty(routes, dtype=torch.int64)


range_mask.register_fake(lambda start, end, keys, dtype: start.new_empty(*start[:, None].shape, keys, dtype=dtype))
linear.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))
rope_store.register_fake(lambda q, *_: q.new_empty(q.shape))
qkv_rope_store.register_fake(lambda x, weights, *_: x.new_empty(*x.shape[:-1], weights[0].shape[0]))
