"""The specification of `add_rms_norm` and its gradient, which is also their portable implementation."""

import torch
from torch import Tensor

from ..target import accumulator


def unit_rows(total: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The rows over their root mean square, and its inverse."""
    wide = total.to(accumulator(total.dtype))
    inverse = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return wide * inverse, inverse


def reference(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    # gpt-oss multiplies by the weight before it rounds. Llama rounds first.
    return (weight * unit_rows(total, eps)[0]).to(total.dtype), total


def backward(d_normed: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    unit, inverse = unit_rows(total, eps)
    d_unit = d_normed.to(unit.dtype) * weight
    d_x = inverse * (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True))
    return (d_x if d_total is None else d_x + d_total).to(total.dtype)
