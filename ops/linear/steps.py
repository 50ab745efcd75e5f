"""The projections and RoPE for any number of tokens, one differentiable step at a time."""

from typing import Any

import torch
from torch import Tensor

from .. import cpu
from ..library import needs_gradient
from ..target import has_kernels
from . import reference
from .reference import Dense

MOST_TOKENS = 64  # For the kernels that only stream the weights.


def _own_product(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, invariant: bool) -> Tensor:
    if not has_kernels(x):
        return cpu.linear(x, weight, bias, scales)
    from . import kernels

    bias, scales = (None if vector is None else vector.contiguous() for vector in (bias, scales))
    return kernels.linear(x, Dense(weight, bias, scales), invariant)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, invariant: bool
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, scales)
        return _own_product(x, weight, bias, scales, invariant)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, scales), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, d_out.reshape(-1, d_out.shape[-1])
        return (
            d_out @ Dense(weight, None, scales).widened(d_out.dtype) if wanted[0] else None,
            rows.T @ x.reshape(len(rows), -1) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
            None,
        )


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
    return (_Product.apply if needs_gradient(x, *layer[:2]) else _own_product)(x, *layer[:3], invariant)


def linear(x: Tensor, layer: Dense, dropout: float, invariant: bool) -> Tensor:
    result = product(x, layer, invariant)
    if layer.down is None or layer.up is None:
        return result
    narrow = product(torch.nn.functional.dropout(x, dropout) if dropout else x, Dense(layer.down), invariant)
    if _takes_own_product(narrow, up := Dense(layer.up), invariant):
        return result + product(narrow, up, invariant) * layer.scaling
    rows = result.view(-1, result.shape[-1])
    return rows.addmm(narrow.view(len(rows), -1), layer.up.to(x.dtype).T, alpha=layer.scaling).view(result.shape)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if has_kernels(q) and q.numel():
        from . import kernels

        return kernels.rope(q, k, cos, sin)
    rotate = cpu.rotate if cpu.serves(q) else reference.rotate
    return rotate(q, cos, sin), rotate(k, cos, sin)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotate(q, k, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *rope(d_q, d_k, cos, -sin), None, None


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if needs_gradient(cos, sin):
        return reference.rotate(q, cos, sin), reference.rotate(k, cos, sin)
    return (_Rope.apply if needs_gradient(q, k) else _rotate)(q, k, cos, sin)
