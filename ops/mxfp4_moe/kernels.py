"""Choosing and launching the expert kernels. Nothing here waits for the device."""

from dataclasses import dataclass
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


class FewTiles(NamedTuple):
    bands: int  # Of 16 rows, for each program.
    splits: int  # Warps that share a band's inputs.
    ahead: int  # How many loads of weights are on their way.
    registers: int | None = None


@dataclass(frozen=True)
class FewShape:
    """What the kernels in `few` are compiled for."""

    n: int
    k: int
    experts: int
    top_k: int
    gated: bool
    ptx: bool
    steps: int
    bands: int
    splits: int
    ahead: int


class ManyTiles(NamedTuple):
    rows: int
    short_rows: int  # A smaller tile for an expert's last routes, or 0.
    extra_rows: int  # How many more its last tile may take instead.
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None


@dataclass(frozen=True)
class Shape:
    """What `moe_many_kernel` is compiled for."""

    n: int
    k: int
    sharing: int  # Routes for each row of the input, or 0 if it has a row for each, in sorted order.
    gated: bool
    transposed: bool
    trick: bool
    tma: bool
    precision: str
    rows: int
    short_rows: int
    extra_rows: int
    columns: int
    depth: int


class Routes(NamedTuple):
    """Routes grouped by expert. See `moe_sort_kernel`."""

    order: Tensor
    tiles: Tensor


def few_tiles(lone: bool, gated: bool) -> FewTiles:
    if lone:
        return FewTiles(1, 4, 6) if gated else FewTiles(1, 4, 3)
    return FewTiles(2, 4, 3)


def many_tiles(x: Tensor, load: float) -> ManyTiles:
    """`load` is the mean number of routes to an expert."""
    if x.dtype == torch.float32:
        return ManyTiles(32, 0, 0, 64, 32, 4, 2)
    if x.dtype != torch.bfloat16 or not target_of(x.device).hopper:
        return ManyTiles(16, 0, 0, 64, 128, 4, 3) if load <= 16 else ManyTiles(64, 16, 16, 128, 64, 4, 2)
    if load <= 16:
        return ManyTiles(32, 16, 0, 128, 128, 4, 3)
    if load <= 192:
        return ManyTiles(64, 32, 16, 128, 64, 4, 4)
    return ManyTiles(256, 64, 32, 128, 64, 8, 4)


def takes_few_path(x: Tensor, load: float) -> bool:
    return x.dtype == torch.bfloat16 and target_of(x.device).ptx and load <= 4


def sort_routes(indices: Tensor, experts: int, tile_rows: int, extra_rows: int = 0) -> Routes:
    routes = indices.numel()
    tiles = min(routes, (routes + experts * (tile_rows - 1)) // tile_rows)
    order = indices.new_empty(routes, dtype=torch.int32)
    table = order.new_empty(tiles, TILE_FIELDS.value)
    block, warps = (256, 2) if routes <= 512 else (4096, 16)
    launch(
        moe_sort_kernel, (experts,), indices, order, table, routes, tiles, tile_rows, extra_rows,
        experts, max(triton.next_power_of_2(experts), 32), block, num_warps=warps,
    )  # fmt: skip
    return Routes(order, table)


def _aligned(x: Tensor) -> Tensor:
    """The few-token kernel loads 16 bytes at a time."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _few(x: Tensor, indices: Tensor, routes: Routes | None, experts: Experts, gated: bool, out: Tensor) -> None:
    layer = experts.gate_up if gated else experts.down
    (count, n), top_k = layer.bias.shape, indices.shape[1]
    tiles = few_tiles(routes is None, gated)
    groups = len(routes.tiles) if routes else top_k
    steps = triton.cdiv(x.shape[1] // BLOCK, 4 * tiles.splits)
    tiles = tiles._replace(ahead=min(tiles.ahead, steps * tiles.bands))
    launch(
        few.moe_few_kernel if routes else few.moe_lone_kernel, (triton.cdiv(n, tiles.bands * few.ROWS.value), groups),
        x.view(torch.int32), layer.blocks.view(torch.int32), layer.scales, layer.scales.stride(), layer.bias,
        *(routes or (indices,)), out, experts.alpha, experts.limit,
        FewShape(n, x.shape[1], count, top_k, gated, target_of(x.device).ptx, steps, *tiles[:3]),
        num_warps=tiles.splits, **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip


def many(
    x: Tensor,
    sharing: int,
    routes: Routes,
    layer: Projection,
    tiles: ManyTiles,
    out: Tensor,
    activation: tuple[float, float] | None = None,
    transposed: bool = False,
) -> Tensor:
    """`activation` is SwiGLU's alpha and limit. A transposed product goes from the layer's outputs to its inputs."""
    target, scales, (count, rows, blocks, _) = target_of(x.device), layer.scales, layer.blocks.shape
    words, n = (layer.blocks, blocks * BLOCK) if transposed else (layer.blocks.view(torch.int16), rows)
    trick = x.dtype == torch.bfloat16 and target.ptx
    # Triton pipelines a load as small as the scales' only through the copy engine.
    tma = trick and target.hopper and scales.mT.is_contiguous() and scales.data_ptr() % 16 == 0
    if tma:
        down, across = (tiles.depth, tiles.columns) if transposed else (tiles.columns, tiles.depth)
        words = TensorDescriptor.from_tensor(words.view(count * rows, -1), [down, across // 2 // words.element_size()])
        scales = TensorDescriptor.from_tensor(scales.mT.view(-1).view(count, blocks, rows), [1, across // BLOCK, down])
    launch(
        moe_many_kernel, (triton.cdiv(n, tiles.columns) * len(routes.tiles),),
        x, words, scales, layer.scales.stride(), layer.bias, *routes, out, *(activation or (0.0, 0.0)),
        Shape(n, x.shape[1], sharing, bool(activation), transposed, trick, tma, dot_precision(x.dtype), *tiles[:5]),
        num_warps=tiles.warps, num_stages=tiles.stages, **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip
    return out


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


def dense_experts(experts: Experts) -> Experts:
    gate_up, down = (Projection(_aligned(p.blocks), p.scales, p.bias.contiguous()) for p in experts[:2])
    return experts._replace(gate_up=gate_up, down=down)


def plan(x: Tensor, indices: Tensor, experts: int) -> Routes | None:
    """The routes cut into tiles for the path that `run` will take. A lone token's need no sorting."""
    load = indices.numel() / experts
    if not takes_few_path(x, load):
        tiles = many_tiles(x, load)
        return sort_routes(indices, experts, tiles.rows, tiles.extra_rows)
    return None if len(x) == 1 else sort_routes(indices, experts, few.COLUMNS.value)


def run(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, routes: Routes | None) -> Tensor:
    count, top_k = len(experts.down.bias), indices.shape[1]
    hidden = x.new_empty(indices.numel(), experts.gate_up.bias.shape[1] // 2)
    results = x.new_empty(indices.numel(), x.shape[1])
    if routes is None or takes_few_path(x, indices.numel() / count):
        _few(x, indices, routes, experts, True, hidden)
        _few(hidden, indices, routes, experts, False, results)
    else:
        tiles = many_tiles(x, indices.numel() / count)
        many(in_plane_order(x), top_k, routes, experts.gate_up, tiles, hidden, (experts.alpha, experts.limit))
        many(hidden, 0, routes, experts.down, tiles, results)
    return sum_routes(results, indices, weights, count)


def forward(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    x, indices, weights, experts = _aligned(x), indices.contiguous(), weights.contiguous(), dense_experts(experts)
    return run(x, indices, weights, experts, plan(x, indices, len(experts.down.bias)))
