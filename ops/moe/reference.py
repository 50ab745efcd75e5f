"""The specification of `mxfp4_moe`. It expands one expert at a time, so it is also the portable implementation."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..mxfp4 import BLOCK, unpack
from ..target import accumulator

# From rows [R or T, K] and each route's expert [R], what to add to a product: [R, N]. It is how LoRA comes in.
Addend = Callable[[Tensor, Tensor], Tensor]
Addends = tuple[Addend | None, Addend | None]  # For gate_up and for down.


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


def reference(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, addends: Addends = (None, None)) -> Tensor:
    gate_up, down, alpha, limit = experts
    dtype = accumulator(x.dtype)

    def project(rows: Tensor, layer: Projection, addend: Addend | None, expert: int) -> Tensor:
        result = rows @ layer.weight(expert, dtype).T + layer.bias[expert]
        return result + addend(rows, indices.new_full(rows.shape[:1], expert)) if addend else result

    out = x.new_zeros(x.shape, dtype=dtype)
    for expert, token, slot in _routes(indices, len(down.bias)):
        hidden = swiglu(project(x[token].to(dtype), gate_up, addends[0], expert), alpha, limit)
        out.index_add_(0, token, project(hidden, down, addends[1], expert) * weights[token, slot, None])
    return out.to(x.dtype)


def product(x: Tensor, indices: Tensor, layer: Projection, transposed: bool) -> Tensor:
    """A row for each route, from x's row for it or for its token. The transposed product has no bias."""
    (count, outputs, blocks), chosen = layer.scales.shape, indices.view(-1, 1)
    out = x.new_zeros(len(chosen), blocks * BLOCK if transposed else outputs)
    for expert, route, _ in _routes(chosen, count):
        rows, weight = x[route // (len(chosen) // len(x))], layer.weight(expert, x.dtype)
        out[route] = rows @ weight if transposed else rows @ weight.T + layer.bias[expert]
    return out


def add_weight_gradient(out: Tensor, inputs: Tensor, d_results: Tensor, chosen: Tensor) -> None:
    """To `out` [E, K, N]. `chosen` is each route's expert, and the others have a row for each route or each token."""
    for expert, route, _ in _routes(chosen[:, None], len(out)):
        rows, d_rows = (x[route // (len(chosen) // len(x))] for x in (inputs, d_results))
        out[expert] += rows.T @ d_rows


def swiglu_backward(
    before: Tensor, d_hidden: Tensor, d_out: Tensor, indices: Tensor, weights: Tensor, experts: Experts
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `before` and `weights`, and the hidden rows times their weights, which `d_hidden` lacks."""
    _, down, alpha, limit = experts
    routed = (indices >= 0) & (indices < len(down.bias))
    share, hidden = (weights * routed).view(-1, 1), swiglu(before, alpha, limit)
    d_bias = (d_out @ down.bias.to(d_out.dtype).T).gather(1, indices.long() * routed)
    d_weights = ((d_hidden * hidden).sum(1).view(weights.shape) + d_bias) * routed
    gate, up = before[:, ::2].clamp(max=limit), before[:, 1::2].clamp(-limit, limit)
    opening = torch.sigmoid(alpha * gate)
    d_gate = (up + 1) * opening * (1 + alpha * gate * (1 - opening)) * (gate == before[:, ::2])
    d_up = gate * opening * (up == before[:, 1::2])
    return (torch.stack([d_gate, d_up], -1) * (d_hidden * share)[..., None]).flatten(1), d_weights, hidden * share
