"""One kernel for any mix of prefill and decode over any cache, so that a CUDA graph of it serves every such batch."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, prefetch_lines, wait_for_previous
from ..target import target_of
from . import empty_result, table
from .kernels import MOST_SPLITS, PROGRAMS_PER_PROCESSOR, SMALLEST_DOT, merge, precision_of
from .softmax import LOG2E, LOWEST, NO_KEY, attend_tile, load_sinks, load_vectors, store_vectors
from .table import Slots

ROW, FIRST, PAST, COUNT, ORIGIN, STOP, FIELDS = map(tl.constexpr, range(table.FIELDS + 1))
MOST_TOKENS_FOR_SHORT_TILES = 1024  # Such a mixed batch is mostly decoding, where a sequence has one query.


@dataclass(frozen=True)
class Shape:
    """What the kernels are compiled for."""

    heads: int
    kv_heads: int
    head: int
    block_d: int
    alignment: int  # Bytes, of a head's vector.
    slot_stride: int
    ring: int
    page_size: int
    rows: int = 0
    keys: int = 0
    precision: str = "ieee"
    invariant: bool = False
    stores: bool = False


@triton.jit
def _cache_of(
    Where: tl.tensor, row: tl.tensor, kv_head: tl.tensor, SIZE: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """The addresses of a head's keys and values, in the row if there are no pages."""
    offset = (kv_head * tl.load(Where + 2) + row * tl.load(Where + 3) * SHAPE.slot_stride) * SIZE
    return tl.load(Where) + offset, tl.load(Where + 1) + offset


@triton.jit
def _slot_bytes(
    Pages: tl.tensor, row: tl.tensor, column: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    slot = column % SHAPE.ring if SHAPE.ring else column
    if Pages is not None:
        slot = tl.load(Pages + row + slot // SHAPE.page_size, wanted, 0) + slot % SHAPE.page_size
    return slot.to(tl.int64) * (SHAPE.slot_stride * SIZE)


@triton.jit
def _pointers(addresses: tl.tensor, Like: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    ALIGNMENT: tl.constexpr = SHAPE.alignment
    return tl.multiple_of(addresses.to(Like.dtype), ALIGNMENT)


@triton.jit
def _store(
    K: tl.tensor,
    V: tl.tensor,
    Where: tl.tensor,
    Fields: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    wanted: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """For tokens of the sequence whose fields these are. `token` and `kv_head` are vectors."""
    SIZE: tl.constexpr = K.dtype.element_ty.primitive_bitwidth // 8
    row, new, count = tl.load(Fields + ROW), token - tl.load(Fields + FIRST), tl.load(Fields + COUNT)
    wanted &= (new < count) & (new >= count - (SHAPE.ring if SHAPE.ring else count))
    keys, values = _cache_of(Where, row, kv_head, SIZE, SHAPE)
    slot = _slot_bytes(None, row, (tl.load(Fields + PAST) + new).to(tl.int32), wanted, SIZE, SHAPE)
    at = (token.to(tl.int64) * SHAPE.kv_heads + kv_head) * SHAPE.head
    k, v = (
        load_vectors(K + at, wanted, SHAPE.head, SHAPE.block_d),
        load_vectors(V + at, wanted, SHAPE.head, SHAPE.block_d),
    )
    store_vectors(_pointers(keys + slot, K, SHAPE), k, wanted, SHAPE.head)
    store_vectors(_pointers(values + slot, K, SHAPE), v, wanted, SHAPE.head)


@triton.jit(do_not_specialize_on_alignment=["Table", "Where"])
def store_kernel(
    K: tl.tensor, V: tl.tensor, Table: tl.tensor, Where: tl.tensor, SHAPE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """One program a token."""
    token, kv_head = tl.program_id(0), tl.arange(0, triton.next_power_of_2(SHAPE.kv_heads))
    wait_for_previous(OVERLAP)
    _store(K, V, Where, Table + token * FIELDS, token + 0 * kv_head, kv_head, kv_head < SHAPE.kv_heads, SHAPE)


@triton.jit(do_not_specialize=["tokens", "step", "window"], do_not_specialize_on_alignment=["Table", "Where", "Pages"])
def paged_attention_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Sinks: tl.tensor,
    Table: tl.tensor,
    Where: tl.tensor,
    Pages: tl.tensor,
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
    if Where is not None:
        old_keys, old_values = _cache_of(Where, row, kv_head, SIZE, SHAPE)
        soon = (base + n >= low) & (base + n < tl.minimum(past, high))
        ahead = _slot_bytes(Pages, row, base + n, soon, SIZE, SHAPE)
        prefetch_lines(old_keys + ahead, soon, OVERLAP)
        prefetch_lines(old_values + ahead, soon, OVERLAP)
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
        at = ((first + key - past).to(tl.int64) * SHAPE.kv_heads + kv_head) * SHAPE.head
        Keys, Values = K + at, V + at
        if Where is not None:
            slot = _slot_bytes(Pages, row, key, wanted & (key < past), SIZE, SHAPE)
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
        _store(K, V, Where, Fields, own, kv_head + 0 * own, own <= last, SHAPE)


def tiles(q: Tensor, length: int, invariant: bool) -> tuple[int, int, int]:
    """Rows, keys at a time, and stages."""
    short = length <= 8 if length else q.shape[0] * q.shape[2] <= MOST_TOKENS_FOR_SHORT_TILES
    rows = SMALLEST_DOT if short and not invariant else 64
    if q.dtype == torch.float32 or not target_of(q.device).hopper:
        return rows, 32, 2
    return rows, 64, 3


def _shape(heads: int, k: Tensor, slots: Slots | None, *tile: int | str) -> Shape:
    head = k.shape[3]
    size, block = head * k.element_size(), max(triton.next_power_of_2(head), SMALLEST_DOT)
    layout = (slots.keys.stride(1), slots.ring, slots.page_size) if slots else (0, 0, 0)
    return Shape(heads, k.shape[1], head, block, min(size & -size, 16), *layout, *tile)  # type: ignore[arg-type]


def _by_token(x: Tensor) -> Tensor:
    x = x.transpose(1, 2).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def store(k: Tensor, v: Tensor, fields: Tensor, slots: Slots) -> None:
    launch(store_kernel, (len(fields),), _by_token(k), _by_token(v), fields, slots.where, _shape(0, k, slots))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    scale: float,
    fields: Tensor,
    window: int | None,
    slots: Slots | None,
    length: int,
    invariant: bool,
    stores: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and the base-2 log-sum-exp [H, tokens]."""
    if scale <= 0:  # The kernel takes a tile's maximum before it scales it.
        q, scale = q * scale, 1.0
    (_, heads, _, head), tokens, kv_heads = q.shape, len(fields), k.shape[1]
    rows, keys, stages = tiles(q, length, invariant)
    if slots and slots.pages is not None and stages > 2:
        stages += 2  # Looking up a page is a load before the keys', and Triton shares the stages between the two.
    rows = max(rows, triton.next_power_of_2(heads // kv_heads))
    span = rows // (heads // kv_heads)
    step = span if length and (length % span == 0 or length == tokens) else 1
    programs = triton.cdiv(tokens, step) * kv_heads
    # A few long sequences would leave most of the device idle.
    room = PROGRAMS_PER_PROCESSOR * target_of(q.device).processors // programs
    splits = 1 if invariant or window or not slots else max(min(room, MOST_SPLITS), 1)
    out, lse = empty_result(q), q.new_empty(heads, tokens, dtype=torch.float32)
    parts = (lse.new_empty(tokens, heads, splits, head), lse.new_empty(heads, tokens, splits)) if splits > 1 else None
    launch(
        paged_attention_kernel, (programs, splits), *map(_by_token, (q, k, v)), sinks.contiguous(), fields,
        slots and slots.where, slots and slots.pages, *(parts or (out, lse)), tokens, step, window or NO_KEY.value,
        scale, _shape(heads, k, slots, rows, keys, precision_of(q), invariant, stores), num_stages=stages,
    )  # fmt: skip
    if parts:
        merge(*parts, out, lse, tokens)
    return out, lse
