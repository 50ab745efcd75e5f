"""`gptoss::add_rms_norm`: schema, fake, gradient and dispatch."""

from typing import Any

import torch
from torch import Tensor

from ..checks import check_shape
from ..target import accumulator, has_kernels
from .reference import reference


def _check(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    check_shape("add_rms_norm", "residual", residual, x.shape, x)
    check_shape("add_rms_norm", "weight", weight, x.shape[-1:], x)
    if not x.is_floating_point() or residual.dtype != x.dtype:
        raise TypeError(f"add_rms_norm: x and residual must share a float dtype, not {x.dtype} and {residual.dtype}")


@torch.library.custom_op("gptoss::add_rms_norm", mutates_args=())
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(x + residual) * weight, x + residual)`.

    x, residual and both results are [..., width]. weight is [width], of any float dtype.
    """
    _check(x, residual, weight)
    if has_kernels(x) and x.numel():
        from . import kernel

        return kernel.forward(x, residual, weight, eps)
    normed, total = reference(x, residual, weight, eps)
    return normed.contiguous(), total.contiguous()


@add_rms_norm.register_fake
def _(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    _check(x, residual, weight)
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], inputs[2])
    ctx.eps = inputs[3]


def _backward(ctx: Any, d_normed: Tensor, d_total: Tensor) -> tuple[Tensor | None, ...]:
    """Plain PyTorch: Inductor makes one Triton kernel of it, and drops the weight's part when that is frozen."""
    total, weight = ctx.saved_tensors
    wide = total.to(accumulator(total.dtype))
    inverse = torch.rsqrt(wide.square().mean(-1, keepdim=True) + ctx.eps)
    unit, d_unit = wide * inverse, d_normed.to(wide.dtype) * weight
    d_x = (d_total + inverse * (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True))).to(total.dtype)
    d_weight = (d_normed * unit).sum_to_size(weight.shape).to(weight.dtype) if ctx.needs_input_grad[2] else None
    return d_x, d_x, d_weight, None


add_rms_norm.register_autograd(_backward, setup_context=_save)
