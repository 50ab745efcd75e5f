"""Launching the kernels that training needs: the gradients of `mxfp4_moe`, and one product on its own."""

import torch
from torch import Tensor

from ..launch import launch
from . import kernels
from .backward import moe_swiglu_backward_kernel
from .reference import Experts, Projection

CHUNK = 8192  # Tokens. Each takes about 120 kB of scratch memory at gpt-oss's width.


def _plan(x: Tensor, indices: Tensor, experts: int) -> tuple[kernels.Routes, kernels.ManyTiles]:
    tiles = kernels.many_tiles(x, indices.numel() / experts)
    return kernels.sort_routes(indices, experts, tiles.rows, tiles.extra_rows), tiles


def product(x: Tensor, indices: Tensor, layer: Projection, transposed: bool, out: Tensor) -> Tensor:
    """Write each row's result to its row of `out`, if it has an expert."""
    routes, tiles = _plan(x, indices, len(layer.blocks))
    return kernels.many(x if transposed else kernels.in_plane_order(x), 1, routes, layer, tiles, out, None, transposed)


def _chunk(d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> tuple[Tensor, ...]:
    gate_up, down, alpha, limit = experts
    (count, hidden), inner, routes = down.bias.shape, gate_up.bias.shape[1] // 2, indices.numel()
    (order, tiles), top_k, d_weights = _plan(x, indices, count), indices.shape[1], torch.empty_like(weights)
    before = kernels.many(kernels.in_plane_order(x), top_k, order, gate_up, tiles, x.new_empty(routes, 2 * inner))
    d_hidden = kernels.many(d_out, top_k, order, down, tiles, x.new_empty(routes, inner), transposed=True)
    launch(
        moe_swiglu_backward_kernel, (routes,), before, d_hidden, d_out, down.bias, indices, weights, d_weights,
        alpha, limit, count, top_k, hidden, inner, 1024,
    )  # fmt: skip
    d_routes = kernels.many(before, 1, order, gate_up, tiles, x.new_empty(routes, hidden), transposed=True)
    d_x = kernels.sum_routes(d_routes, indices, torch.ones_like(weights), count)
    chosen = (indices[..., None] == torch.arange(count, device=x.device)).to(x.dtype)
    return (
        d_x,
        d_weights,
        chosen.view(routes, count).T @ before,
        (chosen * weights[..., None]).sum(1).T.to(x.dtype) @ d_out,
    )


def backward(
    d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    experts = kernels.dense_experts(experts)
    chunks = zip(*(t.contiguous().split(CHUNK) for t in (d_out, x, indices, weights)), strict=True)
    d_x, d_weights, *d_biases = zip(*(_chunk(*chunk, experts) for chunk in chunks), strict=True)  # type: ignore[call-arg]
    d_gate_up, d_down = (
        torch.stack(parts).sum(0).to(layer.bias.dtype) for parts, layer in zip(d_biases, experts[:2], strict=True)
    )
    return torch.cat(d_x), torch.cat(d_weights), d_gate_up, d_down
