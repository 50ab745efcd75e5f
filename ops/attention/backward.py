"""The attention kernels for gradients. Each recomputes the weights from the log-sum-exp, so memory stays linear.

Tensors are dense here: Q, DOut, Out and DQ [B, L, H, D], K, V, DK and DV [B, H_kv, S, D], Start and End [B, L], and
the row statistics [B, H, L].
"""

import triton
import triton.language as tl

from ..launch import wait_for_previous
from .softmax import LOG2E, NO_KEY, load_vectors, mask_scores, readable, store_vectors


@triton.jit(do_not_specialize=["queries", "keys"])
def attention_dq_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    KeyMask: tl.tensor,
    Bias: tl.tensor,
    DOut: tl.tensor,
    Lse: tl.tensor,
    Delta: tl.tensor,
    bias_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    Out: tl.tensor,
    DQ: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Also writes Delta, each row's sum of weight times its gradient, which is exact where dOut . Out is rounded."""
    wait_for_previous(OVERLAP)
    SPAN: tl.constexpr = BLOCK_M // PACKED
    tile, batch = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(2).to(tl.int64)
    first_head, row = tl.program_id(1) * PACKED, tl.arange(0, BLOCK_M)
    live = tile * SPAN + row // PACKED < queries
    query = tl.minimum(tile * SPAN + row // PACKED, queries - 1).to(tl.int64)
    head = (first_head + row % PACKED).to(tl.int64)
    rows, statistics = ((batch * queries + query) * HEADS + head) * HEAD, (batch * HEADS + head) * queries + query
    bias_rows = batch * bias_strides.batch + head * bias_strides.head + query * bias_strides.token
    first_key = (batch * (HEADS // GROUP) + first_head // GROUP) * keys
    q, d_out = load_vectors(Q + rows, live, HEAD, BLOCK_D), load_vectors(DOut + rows, live, HEAD, BLOCK_D)
    rounded_delta = tl.sum(d_out.to(tl.float32) * load_vectors(Out + rows, live, HEAD, BLOCK_D).to(tl.float32), 1)
    lse = tl.load(Lse + statistics)
    start, end = tl.load(Start + batch * queries + query), tl.load(End + batch * queries + query)
    high = tl.max(end)
    delta, d_q = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for offset in range(tl.minimum(tl.min(tl.where(start < end, start, NO_KEY)), high), high, BLOCK_N):
        key = offset + tl.arange(0, BLOCK_N)
        wanted = readable(KeyMask, batch * keys, key, high)
        k = load_vectors(K + (first_key + key) * HEAD, wanted, HEAD, BLOCK_D)
        v = load_vectors(V + (first_key + key) * HEAD, wanted, HEAD, BLOCK_D)
        visible = (key[None, :] >= start[:, None]) & (key[None, :] < end[:, None])
        if KeyMask is not None:
            visible &= wanted[None, :]
        scores = tl.dot(q, k.T, input_precision=PRECISION) * (scale * LOG2E)
        weights = tl.exp2(mask_scores(scores, visible, Bias, bias_rows, key, bias_strides.key) - lse[:, None])
        d_weights = tl.dot(d_out, v.T, input_precision=PRECISION)
        delta += tl.sum(weights * d_weights, 1)
        d_scores = weights * (d_weights - rounded_delta[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision=PRECISION)
    tl.store(Delta + statistics, delta, live)
    store_vectors(DQ + rows, d_q * scale, live, HEAD)


@triton.jit(do_not_specialize=["queries", "keys"])
def attention_dkv_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    KeyMask: tl.tensor,
    Bias: tl.tensor,
    DOut: tl.tensor,
    Lse: tl.tensor,
    Delta: tl.tensor,
    bias_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    FirstQuery: tl.tensor,
    LastQuery: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a tile of keys. Only queries from its `FirstQuery` to before its `LastQuery` can see any."""
    wait_for_previous(OVERLAP)
    kv_head, batch = tl.program_id(1), tl.program_id(2).to(tl.int64)
    key = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    key_rows, wanted = (
        ((batch * (HEADS // GROUP) + kv_head) * keys + key) * HEAD,
        readable(KeyMask, batch * keys, key, keys),
    )
    k, v = load_vectors(K + key_rows, wanted, HEAD, BLOCK_D), load_vectors(V + key_rows, wanted, HEAD, BLOCK_D)
    first = tl.load(FirstQuery + batch * tl.num_programs(0) + tl.program_id(0))
    last = tl.load(LastQuery + batch * tl.num_programs(0) + tl.program_id(0))
    d_k, d_v = tl.zeros((BLOCK_N, BLOCK_D), tl.float32), tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for step in range(tl.cdiv(tl.maximum(last - first, 0), BLOCK_M) * GROUP):
        query, head = first + step // GROUP * BLOCK_M + tl.arange(0, BLOCK_M), kv_head * GROUP + step % GROUP
        live, token = query < last, batch * queries + query
        q = load_vectors(Q + (token * HEADS + head) * HEAD, live, HEAD, BLOCK_D)
        d_out = load_vectors(DOut + (token * HEADS + head) * HEAD, live, HEAD, BLOCK_D)
        lse = tl.load(Lse + (batch * HEADS + head) * queries + query, live, 0.0)
        delta = tl.load(Delta + (batch * HEADS + head) * queries + query, live, 0.0)
        start, end = tl.load(Start + token, live, 0), tl.load(End + token, live, 0)
        visible = (key[:, None] >= start[None, :]) & (key[:, None] < end[None, :])
        if KeyMask is not None:
            visible &= wanted[:, None]
        scores = tl.dot(k, q.T, input_precision=PRECISION) * (scale * LOG2E)
        bias_keys = (
            batch * bias_strides.batch + head.to(tl.int64) * bias_strides.head + key.to(tl.int64) * bias_strides.key
        )
        weights = tl.exp2(mask_scores(scores, visible, Bias, bias_keys, query, bias_strides.token) - lse[None, :])
        d_v = tl.dot(weights.to(v.dtype), d_out, d_v, input_precision=PRECISION)
        d_scores = tl.where(visible, weights * (tl.dot(v, d_out.T, input_precision=PRECISION) - delta[None, :]), 0.0)
        d_k = tl.dot(d_scores.to(k.dtype), q, d_k, input_precision=PRECISION)
    store_vectors(DK + key_rows, d_k * scale, key < keys, HEAD)
    store_vectors(DV + key_rows, d_v, key < keys, HEAD)
