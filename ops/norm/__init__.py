"""`gptoss::add_rms_norm`, and `_rms_norm` for a norm with no add before it: schemas, fakes, gradients and dispatch."""

from torch import Tensor

from .. import cpu
from ..checks import check_float, check_shape
from ..library import NO_SECOND_DERIVATIVE, Context, Gradient, Gradients, ops, private_op, public_op
from ..target import has_kernels
from ..vmap import Fold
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


def _outputs(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    _check(x, residual, weight)
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _save(ctx: Context, total: Tensor, weight: Tensor, eps: float) -> None:
    ctx.save_for_backward(total, weight)
    ctx.eps = eps


def _backward(ctx: Context, wanted: set[str], d_normed: Tensor, d_total: Tensor | None = None) -> Gradients:
    total, weight = ctx.saved_tensors
    d_x, d_weight = ops._rms_norm_backward.default(d_normed, d_total, total, weight, ctx.eps), None
    if "weight" in wanted:
        d_weight = (d_normed * reference.unit_rows(total, ctx.eps)[0]).sum_to_size(weight.shape).to(weight.dtype)
    return {"x": d_x, "residual": d_x, "weight": d_weight}


@public_op(
    _outputs,
    gradient=Gradient(lambda ctx, results, x, residual, weight, eps: _save(ctx, results[1], weight, eps), _backward),
    fold=Fold({"x": None, "residual": None}, (None, None)),
)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(x + residual) * weight, x + residual)`.

    x, residual and both results are [..., width]. weight is [width], of any float dtype.
    """
    _check(x, residual, weight)
    return forward(x, residual, weight, eps)


@private_op(
    lambda x, *_: x.new_empty(x.shape),
    gradient=Gradient(lambda ctx, normed, x, weight, eps: _save(ctx, x, weight, eps), _backward),
    fold=Fold({"x": None}, (None,)),
)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _check(x, x, weight)
    return forward(x, None, weight, eps)[0]


@private_op(
    lambda d_normed, d_total, total, *_: total.new_empty(total.shape),
    gradient=NO_SECOND_DERIVATIVE,
    fold=Fold({"d_normed": None, "d_total": None, "total": None}, (None,)),
)
def rms_norm_backward(d_normed: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    if has_kernels(total) and total.numel():
        from . import kernels

        if kernels.fits_one_block(total):
            return kernels.backward(d_normed, d_total, total, weight, eps)
    return reference.backward(d_normed, d_total, total, weight, eps).contiguous()
