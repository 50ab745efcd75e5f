"""The private ops for dense projections and RoPE: schemas, fakes and dispatch.

For a few tokens, where launches and weight reads are the whole cost, each is one kernel. With more, or with gradients,
it runs as `steps`. If `invariant`, a row's bits do not depend on the other rows. On a CPU they never do.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import norm
from ..library import ops, private_op
from ..target import has_kernels
from . import steps
from .reference import Dense
from .steps import MOST_TOKENS

MOST_RANK = 64


def takes_one_kernel(x: Tensor, layers: Sequence[Dense], dropout: float = 0.0, invariant: bool = False) -> bool:
    if dropout or not (has_kernels(x) and 0 < x.numel() <= MOST_TOKENS * x.shape[-1]):
        return False
    tensors = [tensor for layer in layers for tensor in layer[:5] if tensor is not None]
    kinds = {(layer.weight.dtype, *(None if t is None else t.dtype for t in layer[1:3])) for layer in layers}
    adapters = {(len(down), down.dtype, up.dtype) for *_, down, up, _ in layers if down is not None and up is not None}
    adaptable = not adapters or (len(adapters) == 1 and min(adapters)[0] <= MOST_RANK and not invariant)
    return adaptable and len(kinds) == 1 and all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in tensors)


def _linear_steps(x: Tensor, *rest: Any) -> Tensor:
    return steps.linear(x, Dense(*rest[:6]), *rest[6:])


@private_op(lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]), _linear_steps)
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
    scaling: float,
    dropout: float,
    invariant: bool,
) -> Tensor:
    """`F.linear` by a `Dense` layer. `dropout` is for the adapter's input."""
    layer = Dense(weight, bias, scales, down, up, scaling)
    if takes_one_kernel(x, [layer], dropout, invariant):
        from . import kernels

        return kernels.linear(x, layer, invariant)
    return steps.linear(x, layer, dropout, invariant)


@private_op(lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)), steps.rope)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate q and k, which are [B, L, heads * D] as the projections give them. cos and sin are [B or 1, L, D/2]."""
    return steps.rope(q, k, cos, sin)


def _qkv_steps(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    x = x if gain is None else ops._rms_norm.default(x, gain, eps)
    q, k, v = (steps.linear(x, layer, *rest[6:]) for layer in map(Dense, *rest[:6]))
    return *steps.rope(q, k, cos, sin), v


@private_op(lambda x, *rest: tuple(x.new_empty(*x.shape[:-1], weight.shape[0]) for weight in rest[4]), _qkv_steps)
def qkv_rope(
    x: Tensor,
    gain: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    scales: list[Tensor | None],
    downs: list[Tensor | None],
    ups: list[Tensor | None],
    scalings: list[float],
    dropout: float,
    invariant: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Three `_linear` of x [B, L, hidden], and `_rope` of the first two. With a `gain`, `_rms_norm` comes first."""
    fields = weights, biases, scales, downs, ups, scalings
    layers = list(map(Dense, *fields))
    one_kernel = takes_one_kernel(x, layers, dropout, invariant) and cos.shape[-1] % 8 == 0
    one_kernel &= len(weights[1]) == len(weights[2])
    if gain is not None and not (one_kernel and x.shape[:-1].numel() == 1 and not invariant):
        x, gain = norm.forward(x, None, gain, eps)[0], None
    if one_kernel:
        from . import kernels

        return kernels.qkv_rope(x, gain, eps, cos, sin, layers, invariant)
    return _qkv_steps(x, None, eps, cos, sin, *fields, dropout, invariant)  # type: ignore[return-value]
