"""Cutting the routes into tiles inside a program, in its shared memory. That is quicker than a kernel for it.

Thread t takes route t. Every program finds the same tiles: the experts in order, and each one's routes in order.
The tables hold a row of counts for each expert, with a byte for each warp, and then a record for each tile.
"""

import triton
import triton.language as tl

from .. import shared
from ..lanes import count_bits, lanes_alike, read_lane, sum_bytes, sum_up_to_lane
from ..warp import COLUMNS

WARPS = tl.constexpr(16)
MAX_ROUTES = 32 * WARPS.value
RECORD_BYTES = tl.constexpr(64)
EXPERT, COUNT, ROUTES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # A record's 16-bit fields.
TILES = tl.constexpr(31)  # The first record's last field holds the number of tiles.


@triton.constexpr_function
def _count_rows(experts: int) -> int:
    return (experts + 31) // 32 * 32


def table_bytes(experts: int) -> int:
    """Each expert may have one tile that is not full."""
    rows = _count_rows(experts)
    return rows * WARPS.value + (rows + MAX_ROUTES // COLUMNS.value) * RECORD_BYTES.value


@triton.jit
def _field(tables: tl.tensor, tile: tl.tensor, field: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tables + _count_rows(SHAPE.experts) * WARPS + tile * RECORD_BYTES + field * 2


@triton.jit
def read(tables: tl.tensor, tile: tl.tensor, field: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return shared.load(_field(tables, tile, field, SHAPE), 2)


@triton.jit
def clear(tables: tl.tensor, thread: tl.tensor, SHAPE: tl.constexpr) -> None:
    """All warps must meet between this and `cut`."""
    for word in tl.static_range(0, _count_rows(SHAPE.experts) * WARPS // 4, WARPS * 32):
        shared.store(tables + (word + thread) * 4, 0, word + thread < _count_rows(SHAPE.experts) * WARPS // 4, 4)


@triton.jit
def cut(tables: tl.tensor, chosen: tl.tensor, thread: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Fills the records from each route's expert, and returns how many there are. A stray route is in none."""
    WIDTH: tl.constexpr = SHAPE.groups * COLUMNS
    warp, lane, valid = thread // 32, thread % 32, (chosen >= 0) & (chosen < SHAPE.experts)
    expert = tl.where(valid, chosen, 0).to(tl.int32)
    alike = lanes_alike(tl.where(valid, expert, -1))
    rank = count_bits(alike & ((1 << lane) - 1))
    shared.store(tables + expert * WARPS + warp, count_bits(alike), valid & (rank == 0), 1)
    shared.meet()

    counts = shared.load_16_bytes(tables + expert * WARPS)
    rank, count, tile, tiles = rank + sum_bytes(counts, warp), sum_bytes(counts, WARPS), thread * 0, 0
    for first in tl.static_range(0, _count_rows(SHAPE.experts), 32):
        own = (sum_bytes(shared.load_16_bytes(tables + (first + lane) * WARPS), WARPS) + WIDTH - 1) // WIDTH
        ends = tiles + sum_up_to_lane(own)
        tile = tl.where(expert // 32 == first // 32, read_lane(ends - own, expert % 32), tile)
        tiles = read_lane(ends, 31)
    tile, column = tile + rank // WIDTH, rank % WIDTH
    shared.store(_field(tables, tile, EXPERT, SHAPE), expert, valid & (column == 0), 2)
    shared.store(_field(tables, tile, COUNT, SHAPE), tl.minimum(count - rank, WIDTH), valid & (column == 0), 2)
    shared.store(_field(tables, tile, ROUTES + column, SHAPE), thread, valid, 2)
    shared.store(_field(tables, 0, TILES, SHAPE), tiles, thread == 0, 2)
    shared.meet()
    return read(tables, 0, TILES, SHAPE)
