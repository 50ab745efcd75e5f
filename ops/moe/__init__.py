"""`gptoss::mxfp4_moe`, and `_experts`, which is that with what a layer adds: schemas, fakes, gradients and dispatch."""

import contextvars
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import cpu
from ..checks import check_float, check_shape
from ..library import NO_SECOND_DERIVATIVE, Context, Gradient, Gradients, ops, private_op, public_op
from ..mxfp4 import BLOCK
from ..target import has_kernels, without_autocast
from ..vmap import Fold
from . import backward, on_cpu, reference
from . import router as router  # Registers its ops.
from .low_rank import LowRank, by_projection
from .reference import Experts, Projection

TOKEN_AXES = {"x": 0, "indices": 0, "weights": 0}
_sum_is_read = contextvars.ContextVar("sum_is_read", default=True)
sum_is_read = _sum_is_read.get


@contextmanager
def sum_unread() -> Iterator[None]:
    """Meanwhile `_experts` with a residual computes nothing. That ends a layer, whose backward has no use for it."""
    token = _sum_is_read.set(False)
    try:
        yield
    finally:
        _sum_is_read.reset(token)


def _grouped(*flat: Any) -> Experts:
    return Experts(Projection(*flat[:3]), Projection(*flat[3:6]), *flat[6:8])


def _checked(x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> Experts:
    op = "mxfp4_moe"
    experts = _grouped(*rest)
    if x.dim() != 2 or indices.dim() != 2 or experts.down.blocks.dim() != 4:
        raise ValueError(f"{op}: x must be [tokens, hidden], indices [tokens, top_k] and blocks [E, N, K/32, 16]")
    if not x.is_floating_point() or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op}: x must be float and indices int32 or int64, not {x.dtype} and {indices.dtype}")
    (tokens, hidden), count, inner = x.shape, experts.down.blocks.shape[0], experts.down.blocks.shape[2] * BLOCK
    if hidden % BLOCK:
        raise ValueError(f"{op}: the hidden size must be a multiple of {BLOCK}, not {hidden}")
    check_shape(op, "indices", indices, (tokens, indices.shape[1]), x)
    check_shape(op, "weights", weights, indices.shape, x)
    check_float(op, "weights", weights)
    for name, layer, n, k in (("gate_up", experts.gate_up, 2 * inner, hidden), ("down", experts.down, hidden, inner)):
        check_shape(op, f"{name}_blocks", layer.blocks, (count, n, k // BLOCK, BLOCK // 2), x)
        check_shape(op, f"{name}_scales", layer.scales, (count, n, k // BLOCK), x)
        check_shape(op, f"{name}_bias", layer.bias, (count, n), x)
        check_float(op, f"{name}_bias", layer.bias)
        if not layer.blocks.dtype == layer.scales.dtype == torch.uint8:
            raise TypeError(f"{op}: {name}_blocks and {name}_scales must be uint8")
    return experts


def _forward(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    adapters: Sequence[LowRank | None] = (None, None),
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    first, second = (functools.partial(term.__call__, invariant=invariant) if term else None for term in adapters)
    if has_kernels(x) and indices.numel():
        from . import kernels

        return kernels.forward(x, indices, weights, experts, (first, second), residual, invariant)
    if cpu.serves(x):
        return on_cpu.forward(x, indices, weights, experts, (first, second), residual)
    with without_autocast(x):
        out = reference.reference(x, indices, weights, experts, (first, second))
    return out if residual is None else out.add_(residual)


def _output(x: Tensor, *rest: Any) -> Tensor:
    _checked(x, *rest)
    return x.new_empty(x.shape)


def _save(ctx: Context, out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> None:
    """Also for `_experts`, whose arguments go on after `limit`."""
    packed, (ctx.alpha, ctx.limit, *added) = rest[:6], rest[6:]
    _, factors, ctx.scalings, _ = added or (None, [], [0.0, 0.0], False)
    dense = [like if like.requires_grad else None for like in factors[4:]]
    ctx.save_for_backward(x, indices, weights, *packed, *factors[:4], *dense)


def _backward(ctx: Context, wanted: set[str], d_out: Tensor) -> Gradients:
    x, indices, weights, *tensors = ctx.saved_tensors
    packed, factors, biases_train = tensors[:6], tensors[6:], "gate_up_bias" in wanted or "down_bias" in wanted
    arguments = x, indices, weights, packed, ctx.alpha, ctx.limit, biases_train, factors, ctx.scalings
    found = iter(ops._mxfp4_moe_backward.default(d_out.flatten(0, -2), *arguments))
    names = "x", "weights", *(("gate_up_bias", "down_bias") if biases_train else ())
    by_name = {name: next(found) for name in names}
    return by_name | {"factors": [None if factor is None else next(found) for factor in factors], "residual": d_out}


@public_op(_output, gradient=Gradient(_save, _backward), fold=Fold(TOKEN_AXES, (0,)))
def mxfp4_moe(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_blocks: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor,
    down_blocks: Tensor,
    down_scales: Tensor,
    down_bias: Tensor,
    alpha: float,
    limit: float,
) -> Tensor:
    """Each token's weighted sum over its experts of `down(swiglu(gate_up(x)))`, from packed weights.

    x and the result are [T, H]; indices and weights [T, top_k]. An index outside [0, E) adds nothing.
    gate_up has blocks [E, 2I, H/32, 16], scales [E, 2I, H/32] and bias [E, 2I], gate and up rows alternating.
    down has blocks [E, H, I/32, 16], scales [E, H, I/32] and bias [E, H].
    """
    packed = gate_up_blocks, gate_up_scales, gate_up_bias, down_blocks, down_scales, down_bias
    return _forward(x, indices, weights, _checked(x, indices, weights, *packed, alpha, limit))


def _gradient_outputs(
    d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, packed: list[Tensor], *rest: Any
) -> list[Tensor]:
    _, _, biases_train, factors, _ = rest
    trained = x, weights, *(packed[2::3] if biases_train else ()), *factors
    return [tensor.new_empty(tensor.shape) for tensor in trained if tensor is not None]


@private_op(
    _gradient_outputs,
    gradient=NO_SECOND_DERIVATIVE,
    fold=Fold(TOKEN_AXES | {"d_out": 0}, (0, 0), unless=("biases_train", "factors")),
)
def mxfp4_moe_backward(
    d_out: Tensor,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    packed: list[Tensor],
    alpha: float,
    limit: float,
    biases_train: bool,
    factors: list[Tensor | None],
    scalings: list[float],
) -> list[Tensor]:
    """The gradients of x and the weights, of the biases if they train, and of the factors that there are."""
    experts, adapters = _grouped(*packed, alpha, limit), by_projection(factors, scalings)
    with without_autocast(x):
        return backward.gradients(
            d_out, x, indices, weights, experts, adapters, biases_train, factors[4:] or [None] * 2
        )


def _without_memory(weight: Tensor) -> Tensor:
    return weight.new_empty_strided(weight.shape, [0] * weight.dim())


@private_op(_without_memory, gradient=Gradient(lambda *_: None, lambda ctx, wanted, d_out: {"weight": d_out}))
def gradient_like(weight: Tensor) -> Tensor:
    """A plain tensor with no values, whose gradient becomes that of a packed weight."""
    return _without_memory(weight)


def _sum_output(x: Tensor, *rest: Any) -> Tensor:
    *_, residual, _, _, _ = rest
    return x.new_empty((x if residual is None else residual).shape)


@private_op(_sum_output, gradient=Gradient(_save, _backward))
def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_blocks: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor,
    down_blocks: Tensor,
    down_scales: Tensor,
    down_bias: Tensor,
    alpha: float,
    limit: float,
    residual: Tensor | None,
    factors: list[Tensor | None],
    scalings: list[float],
    invariant: bool,
) -> Tensor:
    """`residual + mxfp4_moe(...)`, in the residual's shape. Each projection has two `factors`: a `LowRank`, or None.

    Two more may follow, from `_gradient_like`. They are never read, and receive the gradients of the packed weights.
    """
    if residual is not None and not sum_is_read():
        return residual.new_empty(residual.shape)
    packed = gate_up_blocks, gate_up_scales, gate_up_bias, down_blocks, down_scales, down_bias
    checked = _checked(x, indices, weights, *packed, alpha, limit)
    rows = None if residual is None else residual.reshape(x.shape)
    out = _forward(x, indices, weights, checked, by_projection(factors, scalings), rows, invariant)
    # Detach, so that callers may edit the result in place.
    return out if residual is None else out.view(residual.shape).detach()
