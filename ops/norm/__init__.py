"""`gptoss::add_rms_norm`, and `_rms_norm` for a norm with no add before it: schemas, fakes, gradients and dispatch."""

from typing import Any

import torch
from torch import Tensor

from .. import cpu
from ..checks import check_float, check_shape
from ..library import refuse_second_derivative
from ..target import has_kernels
from . import reference


def _check(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    check_shape("add_rms_norm", "residual", residual, x.shape, x)
    check_shape("add_rms_norm", "weight", weight, x.shape[-1:], x)
    check_float("add_rms_norm", "weight", weight)
    if not x.is_floating_point() or residual.dtype != x.dtype:
        raise TypeError(f"add_rms_norm: x and residual must share a float dtype, not {x.dtype} and {residual.dtype}")


def forward(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Without the op's checks and gradient."""
    if has_kernels(x) and x.numel():
        from . import kernels

        return kernels.forward(x, residual, weight, eps)
    if cpu.serves(x):
        return cpu.add_rms_norm(x, residual, weight, eps)
    normed, total = reference.reference(x, residual, weight, eps)
    return normed.contiguous(), total.contiguous()


@torch.library.custom_op("gptoss::add_rms_norm", mutates_args=())
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(x + residual) * weight, x + residual)`.

    x, residual and both results are [..., width]. weight is [width], of any float dtype.
    """
    _check(x, residual, weight)
    return forward(x, residual, weight, eps)


@add_rms_norm.register_fake
def _(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    _check(x, residual, weight)
    return x.new_empty(x.shape), x.new_empty(x.shape)


@torch.library.custom_op("gptoss::_rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _check(x, x, weight)
    return forward(x, None, weight, eps)[0]


@torch.library.custom_op("gptoss::_rms_norm_backward", mutates_args=())
def _backward(d_normed: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    if has_kernels(total) and total.numel():
        from . import kernels

        if kernels.fits_one_block(total):
            return kernels.backward(d_normed, d_total, total, weight, eps)
    return reference.backward(d_normed, d_total, total, weight, eps).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(output[1] if isinstance(output, tuple) else inputs[0], inputs[-2])
    ctx.eps = inputs[-1]


def _gradients(ctx: Any, d_normed: Tensor, d_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
    total, weight = ctx.saved_tensors
    d_x, d_weight = _backward(d_normed, d_total, total, weight, ctx.eps), None
    if ctx.needs_input_grad[-2]:
        d_weight = (d_normed * reference.unit_rows(total, ctx.eps)[0]).sum_to_size(weight.shape).to(weight.dtype)
    return *[d_x] * (len(ctx.needs_input_grad) - 2), d_weight, None


rms_norm.register_fake(lambda x, *_: x.new_empty(x.shape))
_backward.register_fake(lambda d_normed, d_total, total, *_: total.new_empty(total.shape))
add_rms_norm.register_autograd(_gradients, setup_context=_save)
rms_norm.register_autograd(_gradients, setup_context=_save)
_backward.register_autograd(refuse_second_derivative)
