"""`gptoss::mxfp4_moe`: schema, fake, gradient and dispatch."""

from typing import Any

import torch
from torch import Tensor

from .. import cpu
from ..checks import check_shape
from ..mxfp4 import BLOCK
from ..target import has_kernels, without_autocast
from . import linear as linear  # Registers it.
from . import on_cpu, reference
from .reference import Experts, Projection


def _checked(x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> Experts:
    op = "mxfp4_moe"
    experts = Experts(Projection(*rest[:3]), Projection(*rest[3:6]), *rest[6:])
    if x.dim() != 2 or indices.dim() != 2 or experts.down.blocks.dim() != 4:
        raise ValueError(f"{op}: x must be [tokens, hidden], indices [tokens, top_k] and blocks [E, N, K/32, 16]")
    if not x.is_floating_point() or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op}: x must be float and indices int32 or int64, not {x.dtype} and {indices.dtype}")
    (tokens, hidden), count, inner = x.shape, experts.down.blocks.shape[0], experts.down.blocks.shape[2] * BLOCK
    if hidden % BLOCK:
        raise ValueError(f"{op}: the hidden size must be a multiple of {BLOCK}, not {hidden}")
    check_shape(op, "indices", indices, (tokens, indices.shape[1]), x)
    check_shape(op, "weights", weights, indices.shape, x)
    for name, layer, n, k in (("gate_up", experts.gate_up, 2 * inner, hidden), ("down", experts.down, hidden, inner)):
        check_shape(op, f"{name}_blocks", layer.blocks, (count, n, k // BLOCK, BLOCK // 2), x)
        check_shape(op, f"{name}_scales", layer.scales, (count, n, k // BLOCK), x)
        check_shape(op, f"{name}_bias", layer.bias, (count, n), x)
        if not layer.blocks.dtype == layer.scales.dtype == torch.uint8:
            raise TypeError(f"{op}: {name}_blocks and {name}_scales must be uint8")
    return experts


@torch.library.custom_op("gptoss::mxfp4_moe", mutates_args=())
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
    experts = _checked(x, indices, weights, *packed, alpha, limit)
    if has_kernels(x) and indices.numel():
        from . import kernels

        return kernels.forward(x, indices, weights, experts)
    with without_autocast(x):
        return (on_cpu.forward if cpu.serves(x) else reference.reference)(x, indices, weights, experts)


@mxfp4_moe.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    _checked(x, *rest)
    return x.new_empty(x.shape)


@torch.library.custom_op("gptoss::_mxfp4_moe_backward", mutates_args=())
def _backward(
    d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, packed: list[Tensor], alpha: float, limit: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    experts = Experts(Projection(*packed[:3]), Projection(*packed[3:]), alpha, limit)
    with without_autocast(x):
        if has_kernels(x) and indices.numel():
            from . import training

            return training.backward(d_out, x, indices, weights, experts)
        return reference.backward(d_out, x, indices, weights, experts)


@_backward.register_fake
def _(d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, packed: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in (x, weights, packed[2], packed[5]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:9])
    ctx.scalars = inputs[9:]


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, indices, weights, *packed = ctx.saved_tensors
    d_x, d_weights, d_gate_up_bias, d_down_bias = _backward(d_out, x, indices, weights, packed, *ctx.scalars)
    return d_x, None, d_weights, None, None, d_gate_up_bias, None, None, d_down_bias, None, None


mxfp4_moe.register_autograd(_gradients, setup_context=_save)
