"""The kernels around the expert products: grouping routes by expert before them, and summing routes after.

A route is one (token, slot) pair, numbered token * top_k + slot.
"""

import triton
import triton.language as tl

from ..launch import wait_for_previous
from .unpack import to_plane_order

TILE_FIELDS = tl.constexpr(4)  # Expert, first sorted route, routes, and one unused for alignment.


@triton.jit
def load_tile(Tiles: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """It bypasses L1, because the few-token down product reads its tile before `wait_for_previous`."""
    fields = Tiles + tile * TILE_FIELDS
    expert, first = tl.load(fields, cache_modifier=".cg"), tl.load(fields + 1, cache_modifier=".cg")
    return expert, first, tl.load(fields + 2, cache_modifier=".cg")


@triton.jit(do_not_specialize=["routes", "tiles", "tile_rows", "extra_rows"])
def moe_sort_kernel(
    Indices: tl.tensor,
    Order: tl.tensor,
    Tiles: tl.tensor,
    routes: tl.tensor,
    tiles: tl.tensor,
    tile_rows: tl.tensor,
    extra_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program an expert: lists its routes in `Order`, and cuts them into `Tiles`.

    An expert's last tile may have `extra_rows` more than `tile_rows`. Spare tiles get no routes.
    """
    expert = tl.program_id(0)
    span, bins = tl.arange(0, BLOCK), tl.arange(0, BINS)
    wait_for_previous(OVERLAP, EARLY=True)
    counts = tl.zeros((BINS,), tl.int32)
    for offset in range(0, routes, BLOCK):
        chosen = tl.load(Indices + offset + span, offset + span < routes, -1)
        valid = (chosen >= 0) & (chosen < EXPERTS)
        counts += tl.histogram(tl.where(valid, chosen, 0).to(tl.int32), BINS, valid)
    first = tl.sum(tl.where(bins < expert, counts, 0))
    count = tl.sum(tl.where(bins == expert, counts, 0))
    cuts = tl.where(counts > 0, tl.cdiv(tl.maximum(counts - extra_rows, 1), tile_rows), 0)
    first_tile, own_tiles = tl.sum(tl.where(bins < expert, cuts, 0)), tl.sum(tl.where(bins == expert, cuts, 0))
    used_tiles = tl.sum(cuts)

    for offset in range(0, own_tiles, BINS):
        tile = offset + bins
        fields = Tiles + (first_tile + tile) * TILE_FIELDS
        tl.store(fields, expert, tile < own_tiles)
        tl.store(fields + 1, first + tile * tile_rows, tile < own_tiles)
        tl.store(fields + 2, tl.where(tile == own_tiles - 1, count - tile * tile_rows, tile_rows), tile < own_tiles)
    for offset in range(used_tiles + expert * BINS, tiles, EXPERTS * BINS):
        tl.store(Tiles + (offset + bins) * TILE_FIELDS + 2, 0, offset + bins < tiles)

    for offset in range(0, routes, BLOCK):
        mine = (tl.load(Indices + offset + span, offset + span < routes, -1) == expert).to(tl.int32)
        tl.store(Order + first + tl.cumsum(mine) - 1, offset + span, mine != 0)
        first += tl.sum(mine)


@triton.jit(do_not_specialize=["blocks"])
def moe_reorder_kernel(
    X: tl.tensor, Planes: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    at = block * 32 + tl.arange(0, 32)[None, :]
    wait_for_previous(OVERLAP, EARLY=True)
    tl.store(Planes + at, to_plane_order(tl.load(X + at, block < blocks)), block < blocks)


@triton.jit
def moe_sum_kernel(
    Results: tl.tensor,
    Indices: tl.tensor,
    Weights: tl.tensor,
    Residual: tl.tensor,
    Out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(OVERLAP, EARLY=True)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        route = token * TOP_K + slot
        expert = tl.load(Indices + route)
        result = tl.load(Results + route * WIDTH + columns, columns < WIDTH).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < EXPERTS), result * tl.load(Weights + route).to(tl.float32), 0.0)
    if Residual is not None:  # After the rounding that stock gives the experts' result.
        residual = tl.load(Residual + token * WIDTH + columns, columns < WIDTH)
        total = total.to(residual.dtype).to(tl.float32) + residual.to(tl.float32)
    tl.store(Out + token * WIDTH + columns, total, columns < WIDTH)
