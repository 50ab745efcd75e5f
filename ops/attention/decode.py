"""The attention kernels for a few queries: a program takes one query, one KV head and one split of its keys.

Splits are cut from the query's own range, on the device, so the time follows the filled part of a cache and not its
size.
"""

import triton
import triton.language as tl

from ..launch import wait_for_previous
from .softmax import LOG2E, LOWEST, attend_tile, key_range, load_sinks, load_vectors, readable, store_vectors


@triton.jit(do_not_specialize=["queries", "keys", "window"], do_not_specialize_on_alignment=["Start", "End"])
def attention_decode_kernel(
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
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes Out [B, L, H, splits, D] and Lse [B, H, L, splits]. The sink belongs to the first split."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    batch, query = token // queries, tl.program_id(0) % queries
    live = tl.arange(0, BLOCK_M) < GROUP
    head = kv_head * GROUP + tl.minimum(tl.arange(0, BLOCK_M), GROUP - 1)
    K += batch * k_strides.batch + kv_head * k_strides.head
    V += batch * v_strides.batch + kv_head * v_strides.head
    q_rows = batch * q_strides.batch + head * q_strides.head + query.to(tl.int64) * q_strides.token
    bias_rows = batch * bias_strides.batch + head * bias_strides.head + query.to(tl.int64) * bias_strides.token
    wait_for_previous(OVERLAP, EARLY=True)
    q = load_vectors(Q + q_rows, live, HEAD, BLOCK_D)
    row_max = tl.where(split == 0, load_sinks(Sinks, head), LOWEST)
    row_sum = tl.full((BLOCK_M,), 1.0, tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)

    start, end = key_range(Start, End, batch, query, queries, keys, window, CAUSAL)
    share = tl.cdiv(tl.maximum(end - start, 0), splits * BLOCK_N) * BLOCK_N
    start += split * share
    end = tl.minimum(end, start + share)
    for offset in range(start, end, BLOCK_N):
        key = offset + tl.arange(0, BLOCK_N)
        wanted = readable(KeyMask, batch * keys, key, end)
        Keys, Values = K + key.to(tl.int64) * k_strides.token, V + key.to(tl.int64) * v_strides.token
        visible, bias_at = live[:, None] & wanted[None, :], (bias_rows, key, bias_strides.key)
        row_max, row_sum, acc = attend_tile(
            q, Keys, Values, wanted, visible, Bias, bias_at, scale * LOG2E, (row_max, row_sum, acc), HEAD, PRECISION
        )

    store_vectors(Out + ((token * HEADS + head) * splits + split) * HEAD, acc / row_sum[:, None], live, HEAD)
    tl.store(Lse + ((batch * HEADS + head) * queries + query) * splits + split, row_max + tl.log2(row_sum), live)


@triton.jit(do_not_specialize=["queries", "splits"])
def attention_merge_kernel(
    Parts: tl.tensor,
    PartLse: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    queries: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = token * HEADS + head
    lse_row = (token // queries * HEADS + head) * queries + token % queries
    split, d = tl.arange(0, MOST_SPLITS), tl.arange(0, BLOCK_D)
    wait_for_previous(OVERLAP, EARLY=True)
    lse = tl.load(PartLse + lse_row * splits + split, split < splits, float("-inf"))
    parts = load_vectors(Parts + (row * splits + split) * HEAD, split < splits, HEAD, BLOCK_D)
    row_max = tl.max(lse)
    weights = tl.exp2(lse - row_max)
    row_sum = tl.sum(weights)
    tl.store(Out + row * HEAD + d, tl.sum(parts * weights[:, None], 0) / row_sum, d < HEAD)
    tl.store(Lse + lse_row, row_max + tl.log2(row_sum))
