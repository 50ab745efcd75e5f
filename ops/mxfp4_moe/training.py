"""Launching the kernels that training needs: the gradients of `mxfp4_moe`, and one product on its own."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..launch import dot_precision, launch
from ..mxfp4 import BLOCK
from ..target import target_of
from . import kernels
from .backward import moe_swiglu_backward_kernel, moe_transposed_kernel
from .reference import Experts, Projection

CHUNK = 8192  # Tokens. Each takes about 120 kB of scratch memory at gpt-oss's width.


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def transposed_tiles(x: Tensor) -> Tiles:
    if x.dtype == torch.bfloat16 and target_of(x.device).hopper:
        return Tiles(256, 128, 64, 8, 3)
    return Tiles(64, 64, 32, 4, 2)


def product(x: Tensor, indices: Tensor, layer: Projection, out: Tensor) -> Tensor:
    """Write each route's result to its row of `out`, if it has an expert. A row of x serves a row of `indices`."""
    tiles = kernels.many_tiles(x, indices.numel() / len(layer.blocks))
    routes = kernels.sort_routes(indices, len(layer.blocks), tiles.rows, tiles.extra_rows)
    # `order` ends in unwritten entries if some routes have no expert.
    in_order = kernels.in_plane_order(x)[routes.order.clamp(0, indices.numel() - 1) // indices.shape[1]]
    kernels.many(in_order, 1, routes, Experts(layer, layer, 0.0, 0.0), False, tiles, out)
    return out


def transposed_product(x: Tensor, indices: Tensor, layer: Projection, out: Tensor) -> Tensor:
    """As `product`, from the layer's outputs to its inputs, with no bias."""
    tiles, (count, n, blocks, _) = transposed_tiles(x), layer.blocks.shape
    routes, trick = kernels.sort_routes(indices, count, tiles.rows), x.dtype == torch.bfloat16 and target_of(x.device).ptx
    launch(
        moe_transposed_kernel, (triton.cdiv(blocks * BLOCK, tiles.columns) * len(routes.tiles),),
        x, layer.blocks.view(torch.int16), layer.scales, layer.scales.stride(), *routes, out,
        n, blocks * BLOCK, indices.shape[1], trick, dot_precision(x.dtype), *tiles[:3],
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


def _chunk(d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> tuple[Tensor, ...]:
    gate_up, down, alpha, limit = experts
    (count, hidden), inner, routes = down.bias.shape, gate_up.bias.shape[1] // 2, indices.numel()
    before = product(x, indices, gate_up, x.new_empty(routes, 2 * inner))
    d_hidden, d_weights = transposed_product(d_out, indices, down, x.new_empty(routes, inner)), torch.empty_like(weights)
    launch(
        moe_swiglu_backward_kernel, (routes,), before, d_hidden, d_out, down.bias, indices, weights, d_weights,
        alpha, limit, count, indices.shape[1], hidden, inner, 1024,
    )  # fmt: skip
    d_routes = transposed_product(before, indices.view(-1, 1), gate_up, x.new_empty(routes, hidden))
    d_x = kernels.sum_routes(d_routes, indices, torch.ones_like(weights), count)
    chosen = (indices[..., None] == torch.arange(count, device=x.device)).to(x.dtype)
    return d_x, d_weights, chosen.view(routes, count).T @ before, (chosen * weights[..., None]).sum(1).T.to(x.dtype) @ d_out


def backward(d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    experts = kernels.dense_experts(experts)
    chunks = zip(*(t.contiguous().split(CHUNK) for t in (d_out, x, indices, weights)), strict=True)
    d_x, d_weights, *d_biases = zip(*(_chunk(*chunk, experts) for chunk in chunks), strict=True)
    d_gate_up, d_down = (torch.stack(parts).sum(0).to(layer.bias.dtype) for parts, layer in zip(d_biases, experts[:2], strict=True))
    return torch.cat(d_x), torch.cat(d_weights), d_gate_up, d_down
