"""The attention kernel for many queries.

A tile's rows are a few queries times the heads that share a KV head. Those heads have one mask, so a tile spans few
positions, and little is wasted at a window's edges or on the diagonal.
"""

import triton
import triton.language as tl

from ..launch import wait_for_previous
from .softmax import (
    LOG2E,
    NO_KEY,
    accumulate,
    attend_tile,
    key_range,
    load_sinks,
    load_vectors,
    readable,
    store_vectors,
)

SCAN = tl.constexpr(2048)


@triton.jit
def _has_hidden_key(KeyMask: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    hidden = tl.zeros((SCAN,), tl.int32)
    for offset in range(start, end, SCAN):
        key = offset + tl.arange(0, SCAN)
        hidden |= (tl.load(KeyMask + key, key < end, 1) == 0).to(tl.int32)
    return tl.max(hidden) > 0


@triton.jit(do_not_specialize=["queries", "keys", "window"], do_not_specialize_on_alignment=["Start", "End"])
def attention_prefill_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Sinks: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    KeyMask: tl.tensor,
    Bias: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    bias_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KTiles: tl.tensor,
    VTiles: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EDGE_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_previous(OVERLAP)
    SPAN: tl.constexpr = BLOCK_M // PACKED
    tiles = tl.cdiv(queries, SPAN)
    # Last queries first: they see the most keys, and the short tiles then fill the tail.
    tile = tiles - 1 - tl.program_id(0) % tiles
    first_head = tl.program_id(0) // tiles % (HEADS // PACKED) * PACKED
    batch = (tl.program_id(0) // tiles // (HEADS // PACKED)).to(tl.int64)
    kv_head = (first_head // GROUP).to(tl.int64)
    row = tl.arange(0, BLOCK_M)
    live = tile * SPAN + row // PACKED < queries
    query = tl.minimum(tile * SPAN + row // PACKED, queries - 1)
    head = (first_head + row % PACKED).to(tl.int64)
    K += batch * k_strides.batch + kv_head * k_strides.head
    V += batch * v_strides.batch + kv_head * v_strides.head
    q_rows = batch * q_strides.batch + head * q_strides.head + query.to(tl.int64) * q_strides.token
    bias_rows = batch * bias_strides.batch + head * bias_strides.head + query.to(tl.int64) * bias_strides.token
    q = load_vectors(Q + q_rows, live, HEAD, BLOCK_D)

    # Some row sees keys in [low, high). Every row sees all of [inner_low, inner_high), so those tiles need no mask.
    start, end = key_range(Start, End, batch, query, queries, keys, window, CAUSAL)
    high = tl.max(tl.where(start < end, end, 0))
    low = tl.minimum(tl.min(tl.where(start < end, start, NO_KEY)), high)
    left_tiles = tl.cdiv(tl.maximum(tl.max(start) - low, 0), EDGE_N)
    inner_low = low + left_tiles * EDGE_N
    inner_tiles = tl.maximum(tl.min(end) - inner_low, 0) // BLOCK_N
    if KeyMask is not None:
        inner_tiles *= 1 - _has_hidden_key(KeyMask + batch * keys, inner_low, tl.min(end)).to(tl.int32)
    if Bias is not None:
        inner_tiles = 0
    inner_high = inner_low + inner_tiles * BLOCK_N

    scale *= LOG2E
    row_max = load_sinks(Sinks, head)
    row_sum = tl.full((BLOCK_M,), 1.0, tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for edge in range(tl.cdiv(high - low - inner_tiles * BLOCK_N, EDGE_N)):
        key = low + edge * EDGE_N + tl.where(edge < left_tiles, 0, inner_tiles * BLOCK_N) + tl.arange(0, EDGE_N)
        wanted = readable(KeyMask, batch * keys, key, high)
        Keys, Values = K + key.to(tl.int64) * k_strides.token, V + key.to(tl.int64) * v_strides.token
        visible = (key[None, :] >= start[:, None]) & (key[None, :] < end[:, None])
        if KeyMask is not None:
            visible &= wanted[None, :]
        bias_at = (bias_rows, key, bias_strides.key)
        row_max, row_sum, acc = attend_tile(
            q, Keys, Values, wanted, visible, Bias, bias_at, scale, (row_max, row_sum, acc), HEAD, PRECISION
        )
    for offset in range(inner_low, inner_high, BLOCK_N):
        if KTiles is not None:
            at = [batch.to(tl.int32), kv_head.to(tl.int32), offset, 0]
            k = KTiles.load(at).reshape(BLOCK_N, BLOCK_D)
            v = VTiles.load(at).reshape(BLOCK_N, BLOCK_D)
        else:
            inner = (offset + tl.arange(0, BLOCK_N)).to(tl.int64)
            k = load_vectors(K + inner * k_strides.token, tl.full((BLOCK_N,), 1, tl.int1), HEAD, BLOCK_D)
            v = load_vectors(V + inner * v_strides.token, tl.full((BLOCK_N,), 1, tl.int1), HEAD, BLOCK_D)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        row_max, row_sum, acc = accumulate(scores, scale, v, row_max, row_sum, acc, PRECISION)

    store_vectors(Out + ((batch * queries + query) * HEADS + head) * HEAD, acc / row_sum[:, None], live, HEAD)
    tl.store(Lse + (batch * HEADS + head) * queries + query, row_max + tl.log2(row_sum), live)
