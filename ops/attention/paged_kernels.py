"""One kernel for any mix of prefill and decode over any paged cache, so one CUDA graph serves every such batch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, prefetch_lines, wait_for_previous
from ..target import target_of
from . import empty_result, table
from .kernels import MOST_SPLITS, PROGRAMS_PER_PROCESSOR, SMALLEST_DOT, merge, precision_of
from .softmax import LOG2E, LOWEST, NO_KEY, attend_tile, load_sinks, load_vectors, store_vectors
from .table import Pages

ROW, FIRST, PAST, COUNT, ORIGIN, STOP, FIELDS = map(tl.constexpr, range(table.FIELDS + 1))
PAGE_SIZE = tl.constexpr(table.PAGE_SIZE)
MOST_TOKENS_FOR_SHORT_TILES = 1024  # Such a mixed batch is mostly decoding, where a sequence has one query.
FEW_TOKENS = 16  # Up to here every program starts at once, so a window is quickest as one tile.


@dataclass(frozen=True)
class Shape:
    """What the kernels are compiled for."""

    heads: int
    kv_heads: int
    head: int
    block_d: int
    alignment: int  # Bytes, of a head's vector.
    table_stride: int  # Between the entries of the block table.
    rows: int = 0
    keys: int = 0
    precision: str = "ieee"
    invariant: bool = False
    stores: bool = False


@triton.jit
def _cache_of(KvPointers: tl.tensor, kv_head: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The addresses of a head's keys and values."""
    offset = kv_head * tl.load(KvPointers + 2) * SIZE
    return tl.load(KvPointers) + offset, tl.load(KvPointers + 1) + offset


@triton.jit
def _slot_bytes(
    Blocks: tl.tensor, row: tl.tensor, column: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Negative where a column has no page."""
    page = tl.load(Blocks + (row + column // PAGE_SIZE) * SHAPE.table_stride, wanted, 0)
    return (page * PAGE_SIZE + column % PAGE_SIZE).to(tl.int64) * (SHAPE.head * SIZE)


@triton.jit
def _pointers(addresses: tl.tensor, Like: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    ALIGNMENT: tl.constexpr = SHAPE.alignment
    return tl.multiple_of(addresses.to(Like.dtype), ALIGNMENT)


@triton.jit
def _store(
    K: tl.tensor,
    V: tl.tensor,
    KvPointers: tl.tensor,
    Blocks: tl.tensor,
    Fields: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    wanted: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """For tokens of the sequence whose fields these are. `token` and `kv_head` are vectors."""
    SIZE: tl.constexpr = K.dtype.element_ty.primitive_bitwidth // 8
    row, new, count = tl.load(Fields + ROW), token - tl.load(Fields + FIRST), tl.load(Fields + COUNT)
    wanted &= new < count
    keys, values = _cache_of(KvPointers, kv_head, SIZE)
    slot = _slot_bytes(Blocks, row, (tl.load(Fields + PAST) + new).to(tl.int32), wanted, SIZE, SHAPE)
    wanted &= slot >= 0
    at = (token.to(tl.int64) * SHAPE.kv_heads + kv_head) * SHAPE.head
    k, v = (
        load_vectors(K + at, wanted, SHAPE.head, SHAPE.block_d),
        load_vectors(V + at, wanted, SHAPE.head, SHAPE.block_d),
    )
    store_vectors(_pointers(keys + slot, K, SHAPE), k, wanted, SHAPE.head)
    store_vectors(_pointers(values + slot, K, SHAPE), v, wanted, SHAPE.head)


@triton.jit(do_not_specialize_on_alignment=["Table", "KvPointers", "Blocks"])
def store_kernel(
    K: tl.tensor,
    V: tl.tensor,
    Table: tl.tensor,
    KvPointers: tl.tensor,
    Blocks: tl.tensor,
    SHAPE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a token."""
    token, kv_head = tl.program_id(0), tl.arange(0, triton.next_power_of_2(SHAPE.kv_heads))
    wait_for_previous(OVERLAP)
    _store(
        K, V, KvPointers, Blocks, Table + token * FIELDS, token + 0 * kv_head, kv_head, kv_head < SHAPE.kv_heads, SHAPE
    )


@triton.jit(
    do_not_specialize=["tokens", "step", "window"], do_not_specialize_on_alignment=["Table", "KvPointers", "Blocks"]
)
def paged_attention_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Sinks: tl.tensor,
    Table: tl.tensor,
    KvPointers: tl.tensor,
    Blocks: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    tokens: tl.tensor,
    step: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A tile is a few queries of one sequence times the heads of one KV head. The program of its first token runs it.

    Every `step`-th token has programs. Out and Lse are as in `attention_decode_kernel`. The tables come from the host
    or from PyTorch's kernels, which overlap nothing, so they are read before the wait.
    """
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    ROWS: tl.constexpr = SHAPE.rows
    BLOCK_D: tl.constexpr = SHAPE.block_d
    PRECISION: tl.constexpr = SHAPE.precision
    SPAN: tl.constexpr = ROWS // GROUP
    SIZE: tl.constexpr = K.dtype.element_ty.primitive_bitwidth // 8
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # The last queries see the most keys, so they start first.
    token, kv_head = program // SHAPE.kv_heads * step, program % SHAPE.kv_heads
    split, splits, Fields = tl.program_id(1), tl.num_programs(1), Table + token * FIELDS
    first, past = tl.load(Fields + FIRST).to(tl.int32), tl.load(Fields + PAST).to(tl.int32)
    row, origin, stop = (
        tl.load(Fields + ROW),
        tl.load(Fields + ORIGIN).to(tl.int32),
        tl.load(Fields + STOP).to(tl.int32),
    )
    if (token - first) % SPAN != 0:
        wait_for_previous(OVERLAP, EARLY=True)
        return
    m, n = tl.arange(0, SHAPE.rows), tl.arange(0, SHAPE.keys)
    query, head = token + m // GROUP, kv_head * GROUP + m % GROUP
    live = tl.load(Table + query * FIELDS + FIRST, (m < SPAN * GROUP) & (query < tokens), -1) == first
    after, last = past + query - first + 1, tl.max(tl.where(live, query, 0))
    start, end = tl.maximum(after - window, origin), tl.minimum(after, stop)
    low, high = tl.maximum(past + token - first + 1 - window, origin), tl.minimum(past + last - first + 1, stop)
    # A tile in which a query sees nothing changes none of its bits, so it is enough that tiles count from the origin.
    base = low - (low - origin) % SHAPE.keys if SHAPE.invariant else low
    share = tl.cdiv(tl.maximum(high - base, 0), splits * SHAPE.keys) * SHAPE.keys
    base += split * share
    high = tl.minimum(high, base + share)
    if KvPointers is not None:
        old_keys, old_values = _cache_of(KvPointers, kv_head, SIZE)
        soon = (base + n >= low) & (base + n < tl.minimum(past, high))
        ahead = _slot_bytes(Blocks, row, base + n, soon, SIZE, SHAPE)
        prefetch_lines(old_keys + ahead, soon, OVERLAP)
        prefetch_lines(old_values + ahead, soon, OVERLAP)
        row_of_k = first - past
    else:
        row_of_k = row
    prefetch_lines(Sinks + head, m == 0, OVERLAP)
    wait_for_previous(OVERLAP, EARLY=True)

    vector = query.to(tl.int64) * SHAPE.heads + head
    q = load_vectors(Q + vector * SHAPE.head, live, SHAPE.head, SHAPE.block_d)
    row_max = tl.where(split == 0, load_sinks(Sinks, head), LOWEST)
    row_sum = tl.full((ROWS,), 1.0, tl.float32)
    acc = tl.zeros((ROWS, BLOCK_D), tl.float32)
    for offset in range(base, high, SHAPE.keys):
        key = offset + n
        wanted = (key >= low) & (key < high)
        at = ((row_of_k + key).to(tl.int64) * SHAPE.kv_heads + kv_head) * SHAPE.head
        Keys, Values = K + at, V + at
        if KvPointers is not None:
            slot = _slot_bytes(Blocks, row, key, wanted & (key < past), SIZE, SHAPE)
            Keys = _pointers(tl.where(key < past, old_keys + slot, Keys.to(tl.int64)), K, SHAPE)
            Values = _pointers(tl.where(key < past, old_values + slot, Values.to(tl.int64)), K, SHAPE)
        visible = (key[None, :] >= start[:, None]) & (key[None, :] < end[:, None])
        row_max, row_sum, acc = attend_tile(
            q, Keys, Values, wanted, visible, None, (), scale * LOG2E, (row_max, row_sum, acc), SHAPE.head, PRECISION
        )

    store_vectors(Out + (vector * splits + split) * SHAPE.head, acc / row_sum[:, None], live, SHAPE.head)
    tl.store(Lse + (head * tokens + query) * splits + split, row_max + tl.log2(row_sum), live)
    if SHAPE.stores and split == splits - 1:
        own = token + tl.arange(0, triton.next_power_of_2(SPAN))
        _store(K, V, KvPointers, Blocks, Fields, own, kv_head + 0 * own, own <= last, SHAPE)


class Tiles(NamedTuple):
    rows: int
    keys: int
    stages: int


def tiles_for(q: Tensor, window: int | None, length: int, invariant: bool, paged: bool, stores: bool) -> Tiles:
    tokens = q.shape[0] * q.shape[2]
    short = length <= 8 if length else tokens <= MOST_TOKENS_FOR_SHORT_TILES
    rows = SMALLEST_DOT if short and not invariant else 64
    if q.dtype == torch.float32 or not target_of(q.device).hopper:
        return Tiles(rows, 32, 2)
    if window and stores and not invariant and tokens <= FEW_TOKENS:
        return Tiles(rows, 128, 2)
    # Looking up a page is a load before the keys', and Triton shares the stages between the two.
    return Tiles(rows, 64, 5 if paged else 3)


def _shape(heads: int, k: Tensor, pages: Pages | None, *tile: int | str) -> Shape:
    head = k.shape[3]
    size, block = head * k.element_size(), max(triton.next_power_of_2(head), SMALLEST_DOT)
    stride = pages.block_table.stride(0) if pages else 0
    return Shape(heads, k.shape[1], head, block, min(size & -size, 16), stride, *tile)  # type: ignore[arg-type]


def _by_token(x: Tensor) -> Tensor:
    x = x.transpose(1, 2).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def store(k: Tensor, v: Tensor, fields: Tensor, pages: Pages) -> None:
    cache = pages.kv_pointers, pages.block_table
    launch(store_kernel, (len(fields),), _by_token(k), _by_token(v), fields, *cache, _shape(0, k, pages))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    scale: float,
    fields: Tensor,
    window: int | None,
    pages: Pages | None,
    length: int,
    invariant: bool,
    stores: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and the base-2 log-sum-exp [H, tokens]."""
    if scale <= 0:  # The kernel takes a tile's maximum before it scales it.
        q, scale = q * scale, 1.0
    (_, heads, _, head), tokens, kv_heads = q.shape, len(fields), k.shape[1]
    tiles = tiles_for(q, window, length, invariant, pages is not None, stores)
    rows = max(tiles.rows, triton.next_power_of_2(heads // kv_heads))
    span = rows // (heads // kv_heads)
    step = span if length and (length % span == 0 or length == tokens) else 1
    programs = triton.cdiv(tokens, step) * kv_heads
    # A few long sequences would leave most of the device idle.
    room = PROGRAMS_PER_PROCESSOR * target_of(q.device).processors // programs
    splits = 1 if invariant or window or not pages else max(min(room, MOST_SPLITS), 1)
    out, lse = empty_result(q), q.new_empty(heads, tokens, dtype=torch.float32)
    parts = (lse.new_empty(tokens, heads, splits, head), lse.new_empty(heads, tokens, splits)) if splits > 1 else None
    launch(
        paged_attention_kernel, (programs, splits), *map(_by_token, (q, k, v)), sinks.contiguous(), fields,
        pages and pages.kv_pointers, pages and pages.block_table, *(parts or (out, lse)), tokens, step,
        window or NO_KEY.value, scale,
        _shape(heads, k, pages, rows, tiles.keys, precision_of(q), invariant, stores),
        num_stages=tiles.stages,
    )  # fmt: skip
    if parts:
        merge(*parts, out, lse, tokens)
    return out, lse
