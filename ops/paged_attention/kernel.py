"""One kernel for any mix of prefill and decode, so that a CUDA graph of it serves every batch of that many tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import dot_precision, follow, launch
from ..sink_attention.kernels import SMALLEST_DOT, merge
from ..sink_attention.softmax import LOG2E, LOWEST, NO_KEY, accumulate, load_rows, load_sinks
from ..target import target_of
from .reference import Pages

MOST_TOKENS_FOR_SHORT_TILES = 1024  # Such a batch is mostly decoding, where a request has one query.
SPLITS, MOST_TOKENS_TO_SPLIT = 16, 64  # A few long requests would leave most of the device idle.


@triton.jit(do_not_specialize=["tokens", "window"])
def paged_attention_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Sinks: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Starts: tl.tensor,
    First: tl.tensor,
    Past: tl.tensor,
    Table: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    RING: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A tile is a few queries of one request times the heads of one KV head. The program of its first token runs it.

    Out and Lse are as in `attention_decode_kernel`. Only the earlier keys are split.
    """
    SPAN: tl.constexpr = BLOCK_M // GROUP
    KV_HEADS: tl.constexpr = HEADS // GROUP
    token, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    follow(OVERLAP, EARLY=True)
    first = tl.load(First + token).to(tl.int32)
    if (token - first) % SPAN != 0:
        return
    past, row = tl.load(Past + token).to(tl.int32), tl.arange(0, BLOCK_M)
    Starts += tl.load(Table + token)
    query, head = token + row // GROUP, kv_head * GROUP + row % GROUP
    live = tl.load(First + query, (row < SPAN * GROUP) & (query < tokens), -1) == first
    q = load_rows(Q, (query.to(tl.int64) * HEADS + head) * HEAD, live, HEAD, BLOCK_D)
    peak = tl.where(split == 0, load_sinks(Sinks, head), LOWEST)
    mass = tl.full((BLOCK_M,), 1.0, tl.float32)
    mixed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    scale *= LOG2E

    start = tl.maximum(past + token - first + 1 - window, 0)
    share = tl.cdiv(tl.maximum(past - start, 0), splits * BLOCK_N) * BLOCK_N
    start += split * share
    end = tl.minimum(past, start + share)
    for offset in range(start, end, BLOCK_N):
        key = offset + tl.arange(0, BLOCK_N)
        place, visible = key % window if RING else key, (key < end)[None, :]
        slot = tl.load(Starts + place // PAGE, key < end, 0) + place % PAGE
        k = load_rows(Keys, (slot * KV_HEADS + kv_head) * HEAD, key < end, HEAD, BLOCK_D)
        v = load_rows(Values, (slot * KV_HEADS + kv_head) * HEAD, key < end, HEAD, BLOCK_D)
        if RING:
            visible = visible & ((past + query - first)[:, None] - key[None, :] < window)
        scores = tl.where(visible, tl.dot(q, k.T, input_precision=PRECISION), float("-inf"))
        peak, mass, mixed = accumulate(scores, scale, v, peak, mass, mixed, PRECISION)

    last = tl.where(split == 0, tl.max(tl.where(live, query, 0)) + 1, 0)
    for offset in range(tl.maximum(first, token + 1 - window), last, BLOCK_N):
        new = offset + tl.arange(0, BLOCK_N)
        rows, distance = (kv_head.to(tl.int64) * tokens + new) * HEAD, query[:, None] - new[None, :]
        new_k, new_v = load_rows(K, rows, new < last, HEAD, BLOCK_D), load_rows(V, rows, new < last, HEAD, BLOCK_D)
        products = tl.dot(q, new_k.T, input_precision=PRECISION)
        products = tl.where((distance >= 0) & (distance < window), products, float("-inf"))
        peak, mass, mixed = accumulate(products, scale, new_v, peak, mass, mixed, PRECISION)

    d, out_rows = tl.arange(0, BLOCK_D), ((query.to(tl.int64) * HEADS + head) * splits + split) * HEAD
    tl.store(Out + out_rows[:, None] + d[None, :], mixed / mass[:, None], live[:, None] & (d < HEAD)[None, :])
    tl.store(Lse + (head * tokens + query) * splits + split, peak + tl.log2(mass), live)


def tiles(q: Tensor) -> tuple[int, int]:
    """Keys at a time, and stages."""
    return (64, 3) if q.dtype != torch.float32 and target_of(q.device).hopper else (32, 2)


def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, pages: Pages, out: Tensor) -> None:
    (_, heads, tokens, head), group = q.shape, q.shape[1] // k.shape[1]
    splits = SPLITS if tokens <= MOST_TOKENS_TO_SPLIT and not pages.window else 1
    lse = q.new_empty(heads, tokens, splits, dtype=torch.float32)
    parts, (keys, stages) = lse.new_empty(tokens, heads, splits, head) if splits > 1 else out, tiles(q)
    rows = SMALLEST_DOT if tokens <= MOST_TOKENS_FOR_SHORT_TILES else 64
    launch(
        paged_attention_kernel, (tokens * k.shape[1], splits),
        *(x.contiguous() for x in (q.transpose(1, 2), k, v, sinks, *pages[:6])), parts, lse,
        tokens, pages.window or NO_KEY.value, scale, heads, group, head, pages.size, bool(pages.window),
        dot_precision(q.dtype), max(triton.next_power_of_2(head), SMALLEST_DOT),
        max(triton.next_power_of_2(group), rows), keys, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        merge(parts, lse, out, lse.new_empty(heads, tokens))
