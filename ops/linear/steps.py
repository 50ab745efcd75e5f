"""The projections and RoPE for any number of tokens, one differentiable step at a time.

A step that runs a kernel is an op of its own, for autograd, tracers and the FLOP counter to see. With gradients off,
steps run only inside a fused op, and so they skip the dispatcher.
"""

import torch
from torch import Tensor

from .. import cpu
from ..library import Context, Gradient, Gradients, needs_gradient, ops, private_op
from ..target import has_kernels
from . import reference
from .reference import Dense

MOST_TOKENS = 64  # For the kernels that only stream the weights.


def _save_product(
    ctx: Context, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, invariant: bool
) -> None:
    ctx.save_for_backward(x if weight.requires_grad else None, weight, scales)


def _product_backward(ctx: Context, wanted: set[str], d_out: Tensor) -> Gradients:
    (x, weight, scales), rows = ctx.saved_tensors, d_out.reshape(-1, d_out.shape[-1])
    return {
        "x": d_out @ Dense(weight, None, scales).widened(d_out.dtype) if "x" in wanted else None,
        "weight": rows.T @ x.reshape(len(rows), -1) if "weight" in wanted else None,
        "bias": rows.sum(0) if "bias" in wanted else None,
    }


@private_op(
    lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]),
    gradient=Gradient(_save_product, _product_backward),
)
def own_product(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, invariant: bool) -> Tensor:
    if not has_kernels(x):
        return cpu.linear(x, weight, bias, scales)
    from . import kernels

    bias, scales = (None if vector is None else vector.contiguous() for vector in (bias, scales))
    return kernels.linear(x, Dense(weight, bias, scales), invariant)


def _takes_own_product(x: Tensor, layer: Dense, invariant: bool) -> bool:
    """cuBLAS is a little faster than our kernel, but its order of summing changes with the number of rows."""
    if has_kernels(x):
        return x.numel() > 0 and (invariant or (layer.scales is not None and x.numel() <= MOST_TOKENS * x.shape[-1]))
    return cpu.serves_dense(x, layer.weight, layer.bias)


def product(x: Tensor, layer: Dense, invariant: bool) -> Tensor:
    """Without the adapter. A weight of another dtype is taken in x's."""
    layer = layer._replace(weight=layer.weight.contiguous())
    if not _takes_own_product(x, layer, invariant):
        return torch.nn.functional.linear(x, layer.widened(x.dtype), layer.bias)
    run = ops._own_product.default if torch.is_grad_enabled() else own_product
    return run(x, layer.weight, layer.bias, layer.scales, invariant)


def linear(x: Tensor, layer: Dense, dropout: float, invariant: bool) -> Tensor:
    result = product(x, layer, invariant)
    if layer.down is None or layer.up is None:
        return result
    narrow = product(torch.nn.functional.dropout(x, dropout) if dropout else x, Dense(layer.down), invariant)
    if _takes_own_product(narrow, up := Dense(layer.up), invariant):
        return result + product(narrow, up, invariant) * layer.scaling
    rows = result.view(-1, result.shape[-1])
    return rows.addmm(narrow.view(len(rows), -1), layer.up.to(x.dtype).T, alpha=layer.scaling).view(result.shape)


def _rotate_backward(ctx: Context, wanted: set[str], d_q: Tensor, d_k: Tensor) -> Gradients:
    cos, sin = ctx.saved_tensors
    d_q, d_k = ops._rotate.default(d_q, d_k, cos, -sin)
    return {"q": d_q, "k": d_k}


@private_op(
    lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)),
    gradient=Gradient(lambda ctx, results, q, k, cos, sin: ctx.save_for_backward(cos, sin), _rotate_backward),
)
def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if has_kernels(q) and q.numel():
        from . import kernels

        return kernels.rope(q, k, cos, sin)
    rotate_one = cpu.rotate if cpu.serves(q) else reference.rotate
    return rotate_one(q, cos, sin), rotate_one(k, cos, sin)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if needs_gradient(cos, sin):
        return reference.rotate(q, cos, sin), reference.rotate(k, cos, sin)
    return (ops._rotate.default if torch.is_grad_enabled() else rotate)(q, k, cos, sin)
