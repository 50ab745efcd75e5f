"""The specification of `mxfp4_moe`. It expands one expert at a time, so it is also the portable implementation."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..mxfp4 import unpack
from ..target import accumulator


class Projection(NamedTuple):
    """One linear layer of every expert."""

    blocks: Tensor
    scales: Tensor
    bias: Tensor

    def weight(self, expert: int, dtype: torch.dtype) -> Tensor:
        return unpack(self.blocks[expert], self.scales[expert], dtype)


class Experts(NamedTuple):
    gate_up: Projection
    down: Projection
    alpha: float
    limit: float


def swiglu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = gate_up[..., ::2].clamp(max=limit), gate_up[..., 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def _routes(indices: Tensor, experts: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert that was chosen, with the token and the slot of each route to it."""
    for expert in indices.unique().tolist():
        if 0 <= expert < experts:
            token, slot = torch.where(indices == expert)
            yield expert, token, slot


def reference(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    gate_up, down, alpha, limit = experts
    dtype = accumulator(x.dtype)
    out = x.new_zeros(x.shape, dtype=dtype)
    for expert, token, slot in _routes(indices, len(down.bias)):
        hidden = swiglu(x[token].to(dtype) @ gate_up.weight(expert, dtype).T + gate_up.bias[expert], alpha, limit)
        result = (hidden @ down.weight(expert, dtype).T + down.bias[expert]) * weights[token, slot, None]
        out.index_add_(0, token, result)
    return out.to(x.dtype)


def product(x: Tensor, indices: Tensor, layer: Projection, transposed: bool, out: Tensor) -> Tensor:
    """One layer without its bias, for `_mxfp4_linear`."""
    for expert, row, _ in _routes(indices, len(layer.blocks)):
        weight = layer.weight(expert, accumulator(x.dtype))
        out[row] = (x[row].to(weight.dtype) @ (weight if transposed else weight.T)).to(x.dtype)
    return out


def backward(
    d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, the routing weights and both biases."""
    gate_up, down, alpha, limit = experts
    dtype, inputs = accumulator(x.dtype), (x, weights, gate_up.bias, down.bias)
    d_x, d_weights, d_gate_up_bias, d_down_bias = (t.new_zeros(t.shape, dtype=dtype) for t in inputs)
    for expert, token, slot in _routes(indices, len(down.bias)):
        first, share, d_result = gate_up.weight(expert, dtype), weights[token, slot, None], d_out[token].to(dtype)
        before = x[token].to(dtype) @ first.T + gate_up.bias[expert]
        d_hidden = d_result @ down.weight(expert, dtype)
        d_share = (d_hidden * swiglu(before, alpha, limit)).sum(-1) + d_result @ down.bias[expert].to(dtype)
        gate, up = before[:, ::2].clamp(max=limit), before[:, 1::2].clamp(-limit, limit)
        opening = torch.sigmoid(alpha * gate)
        d_gate = (up + 1) * opening * (1 + alpha * gate * (1 - opening)) * (gate == before[:, ::2])
        d_up = gate * opening * (up == before[:, 1::2])
        d_before = (torch.stack([d_gate, d_up], -1) * (d_hidden * share)[..., None]).flatten(1)
        d_x.index_add_(0, token, d_before @ first)
        d_weights[token, slot] = d_share
        d_gate_up_bias[expert], d_down_bias[expert] = d_before.sum(0), (d_result * share).sum(0)
    return (
        d_x.to(x.dtype),
        d_weights.to(weights.dtype),
        d_gate_up_bias.to(gate_up.bias.dtype),
        d_down_bias.to(down.bias.dtype),
    )
