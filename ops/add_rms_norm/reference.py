"""The specification of `add_rms_norm`, which is also its portable implementation."""

import torch
from torch import Tensor

from ..target import accumulator


def reference(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    wide = total.to(accumulator(total.dtype))
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    # gpt-oss multiplies by the weight before it rounds. Llama rounds first.
    return (weight * unit).to(total.dtype), total
