"""Choosing and launching the expert kernels. Nothing here waits for the device."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import dot_precision, launch
from ..mxfp4 import BLOCK
from ..target import target_of
from . import few
from .many import moe_many_kernel
from .reference import Experts, Projection
from .routing import TILE_FIELDS, moe_reorder_kernel, moe_sort_kernel, moe_sum_kernel

MOST_SLOTS = 8  # A lone token's down product has a group of warps for each route.


class FewTiles(NamedTuple):
    bands: int
    splits: int
    ahead: int
    prefetch: bool = False
    registers: int | None = None


class ManyTiles(NamedTuple):
    rows: int
    short_rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: str = ""
    registers: int | None = None


class Routes(NamedTuple):
    """Routes grouped by expert. See `moe_sort_kernel`."""

    order: Tensor
    tiles: Tensor


def few_tiles(lone: bool, gated: bool) -> FewTiles:
    return FewTiles(1, 4, 6) if lone else FewTiles(2, 2, 3)


def many_tiles(x: Tensor, load: float, gated: bool) -> ManyTiles:
    """`load` is the mean number of routes to an expert."""
    if x.dtype == torch.float32:
        return ManyTiles(32, 0, 64, 32, 4, 2)
    if not target_of(x.device).hopper:
        return ManyTiles(16, 0, 64, 128, 4, 3) if load <= 16 else ManyTiles(64, 0, 128, 64, 4, 3)
    if load <= 16:
        return ManyTiles(16, 0, 64, 128, 4, 4)
    return ManyTiles(128, 64, 128, 64, 4, 4)


def takes_few_path(x: Tensor, load: float) -> bool:
    return x.dtype == torch.bfloat16 and target_of(x.device).ptx and load <= 4


def sort_routes(indices: Tensor, experts: int, tile_rows: int) -> Routes:
    routes = indices.numel()
    tiles = min(routes, (routes + experts * (tile_rows - 1)) // tile_rows)
    order = indices.new_empty(routes, dtype=torch.int32)
    table = order.new_empty(tiles, TILE_FIELDS.value)
    block, warps = (256, 2) if routes <= 512 else (4096, 16)
    launch(
        moe_sort_kernel, (experts,), indices, order, table, routes, tiles, tile_rows,
        experts, max(triton.next_power_of_2(experts), 32), block, num_warps=warps,
    )  # fmt: skip
    return Routes(order, table)


def _aligned(x: Tensor) -> Tensor:
    """The few-token kernel loads 16 bytes at a time."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _few(
    x: Tensor, indices: Tensor, weights: Tensor, routes: Routes | None, experts: Experts, gated: bool, out: Tensor
) -> None:
    layer = experts.gate_up if gated else experts.down
    (count, n), top_k = layer.bias.shape, indices.shape[1]
    tiles = few_tiles(routes is None, gated)
    slots = 1 if gated or routes else triton.next_power_of_2(top_k)
    groups = len(routes.tiles) if routes else top_k if gated else 1
    launch(
        few.moe_few_kernel, (triton.cdiv(n, tiles.bands * few.ROWS.value), groups),
        x.view(torch.int32), layer.blocks.view(torch.int32), layer.scales, layer.bias, indices, weights,
        *(routes or (None, None)), out, layer.scales.stride(), experts.alpha, experts.limit,
        n, x.shape[1], count, top_k, gated, target_of(x.device).ptx, tiles.bands, slots, tiles.splits, tiles.ahead,
        tiles.prefetch, num_warps=tiles.bands * slots * tiles.splits, **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip


def _many(x: Tensor, top_k: int, routes: Routes, experts: Experts, gated: bool, tiles: ManyTiles, out: Tensor) -> None:
    layer = experts.gate_up if gated else experts.down
    n, trick = layer.bias.shape[1], x.dtype == torch.bfloat16 and target_of(x.device).ptx
    words = layer.blocks.view(torch.int16)
    w = TensorDescriptor.from_tensor(words.view(-1, x.shape[1] // 4), [tiles.columns, tiles.depth // 4]) if "w" in tiles.tma else None
    s = TensorDescriptor.from_tensor(layer.scales.mT, [1, tiles.depth // 32, tiles.columns]) if "s" in tiles.tma else None
    xt = TensorDescriptor.from_tensor(x, [tiles.rows, tiles.depth]) if "x" in tiles.tma and not gated else None
    launch(
        moe_many_kernel, (triton.cdiv(n, tiles.columns) * len(routes.tiles),),
        x, words, layer.scales, layer.bias, *routes, out, layer.scales.stride(), experts.alpha, experts.limit, w, s, xt,
        n, x.shape[1], top_k, gated, trick, dot_precision(x.dtype), *tiles[:4],
        num_warps=tiles.warps, num_stages=tiles.stages, **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip


def in_plane_order(x: Tensor) -> Tensor:
    planes, blocks, step = torch.empty_like(x), x.numel() // BLOCK, 128
    launch(moe_reorder_kernel, (triton.cdiv(blocks, step),), x, planes, blocks, step)
    return planes


def sum_routes(results: Tensor, indices: Tensor, weights: Tensor, experts: int) -> Tensor:
    (tokens, top_k), width, block = indices.shape, results.shape[1], 1024
    out = results.new_empty(tokens, width)
    launch(
        moe_sum_kernel, (tokens, triton.cdiv(width, block)), results, indices, weights, out,
        experts, top_k, width, block,
    )  # fmt: skip
    return out


def forward(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    x, indices, weights = _aligned(x), indices.contiguous(), weights.contiguous()
    gate_up, down = (Projection(_aligned(p.blocks), p.scales, p.bias.contiguous()) for p in experts[:2])
    experts = experts._replace(gate_up=gate_up, down=down)
    (tokens, top_k), count = indices.shape, len(down.bias)
    load = tokens * top_k / count
    hidden = x.new_empty(tokens * top_k, gate_up.bias.shape[1] // 2)
    if takes_few_path(x, load) and tokens == 1 and top_k <= MOST_SLOTS:
        out = torch.empty_like(x)
        _few(x, indices, weights, None, experts, True, hidden)
        _few(hidden, indices, weights, None, experts, False, out)
        return out
    results = x.new_empty(tokens * top_k, x.shape[1])
    if takes_few_path(x, load):
        routes = sort_routes(indices, count, few.TOKENS.value)
        _few(x, indices, weights, routes, experts, True, hidden)
        _few(hidden, indices, weights, routes, experts, False, results)
    else:
        first, second = many_tiles(x, load, True), many_tiles(x, load, False)
        routes = sort_routes(indices, count, first.rows)
        _many(in_plane_order(x), top_k, routes, experts, True, first, hidden)
        _many(hidden, top_k, routes, experts, False, second, results)
    return sum_routes(results, indices, weights, count)
