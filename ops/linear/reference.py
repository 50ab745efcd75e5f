"""The specifications of the projections and of RoPE, which are also their portable implementations."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear


class Dense(NamedTuple):
    """A linear layer. Its weight [N, K] is float, or int8 with `scales`. LoRA adds `x @ down.T @ up.T * scaling`."""

    weight: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scaling: float = 0.0

    def widened(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.weight.to(dtype)
        wide = self.weight.new_empty(self.weight.shape, dtype=dtype)  # A product in fp32 would take twice the memory.
        return torch.mul(self.weight, self.scales.float()[:, None], out=wide)


def reference(x: Tensor, layer: Dense) -> Tensor:
    result = linear(x, layer.widened(x.dtype), layer.bias)
    if layer.down is None or layer.up is None:
        return result
    return (result + linear(linear(x.to(layer.down.dtype), layer.down), layer.up) * layer.scaling).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [B, L, heads * D], and cos and sin [B or 1, L, D/2]."""
    first, second = x.unflatten(-1, (-1, 2, cos.shape[-1])).unbind(3)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(2)
