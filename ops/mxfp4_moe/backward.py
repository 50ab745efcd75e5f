"""The expert kernels for gradients: the product with a transposed weight, and SwiGLU's derivative."""

import triton
import triton.language as tl

from ..launch import follow
from .routing import load_tile
from .unpack import HEADROOM, LOG2E, unpack_tile


@triton.jit
def moe_transposed_kernel(
    X: tl.tensor,
    Words: tl.tensor,
    Scales: tl.tensor,
    scale_strides: tl.tuple,
    Order: tl.tensor,
    Tiles: tl.tensor,
    Out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SHARING: tl.constexpr,
    TRICK: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Out[route] [K] is X[route // SHARING] [N] times its expert's weight [N, K]."""
    COLUMN_TILES: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    follow(OVERLAP)
    expert, first, count = load_tile(Tiles, tl.program_id(0) // COLUMN_TILES)
    if count == 0:
        return
    column, row, n = tl.program_id(0) % COLUMN_TILES * COLUMNS, tl.arange(0, ROWS), tl.arange(0, DEPTH)
    route = tl.load(Order + first + tl.minimum(row, count - 1)).to(tl.int64)
    word, block = column // 4 + tl.arange(0, COLUMNS // 4), column // 32 + tl.arange(0, COLUMNS // 32)
    X += (route // SHARING)[:, None] * N + n[None, :]
    Words += (expert.to(tl.int64) * N + n[:, None]) * (K // 4) + word[None, :]
    Scales += expert.to(tl.int64) * scale_strides[0] + n[:, None] * scale_strides[1] + block[None, :] * scale_strides[2]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, N, DEPTH):
        inside = n < (N - done if N % DEPTH else DEPTH)
        words = tl.load(Words + done * (K // 4), inside[:, None] & (word < K // 4)[None, :], 0)
        scales = tl.load(Scales + done * scale_strides[1], inside[:, None] & (block < K // 32)[None, :], 0)
        weights = unpack_tile(words, scales, X.dtype.element_ty, TRICK)
        total = tl.dot(tl.load(X + done, inside[None, :], 0.0), weights, total, input_precision=PRECISION)
    result = (total * (HEADROOM if TRICK else 1.0)).to(Out.dtype.element_ty)
    in_natural_order = result.reshape(ROWS, COLUMNS // 32, 4, 8).permute(0, 1, 3, 2).reshape(ROWS, COLUMNS)
    k = column + tl.arange(0, COLUMNS)
    tl.store(Out + route[:, None] * K + k[None, :], in_natural_order, (row < count)[:, None] & (k < K)[None, :])


@triton.jit
def moe_swiglu_backward_kernel(
    Before: tl.tensor,
    DHidden: tl.tensor,
    DOut: tl.tensor,
    DownBias: tl.tensor,
    Indices: tl.tensor,
    Weights: tl.tensor,
    DWeights: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a route. Overwrites its pre-activations with their gradient. DHidden lacks the routing weight."""
    route, span = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    follow(OVERLAP)
    expert, share = tl.load(Indices + route), tl.load(Weights + route).to(tl.float32)
    routed = (expert >= 0) & (expert < EXPERTS)
    d_share = tl.zeros((BLOCK,), tl.float32)
    for done in range(0, INNER, BLOCK):
        column = 2 * done + tl.arange(0, 2 * BLOCK)
        before = tl.load(Before + route * 2 * INNER + column, column < tl.where(routed, 2 * INNER, 0), 0.0)
        raw_gate, raw_up = before.to(tl.float32).reshape(BLOCK, 2).split()
        d_hidden = tl.load(DHidden + route * INNER + done + span, done + span < tl.where(routed, INNER, 0), 0.0)
        gate, up = tl.minimum(raw_gate, limit), tl.clamp(raw_up, -limit, limit)
        opening = d_hidden.to(tl.float32) / (1 + tl.exp2(gate * (-alpha * LOG2E)))
        closing = 1 / (1 + tl.exp2(gate * (alpha * LOG2E)))
        d_share += opening * gate * (up + 1)
        d_gate = tl.where(gate == raw_gate, opening * (up + 1) * (1 + alpha * gate * closing), 0.0)
        d_before = tl.join(d_gate, tl.where(up == raw_up, opening * gate, 0.0)).reshape(2 * BLOCK) * share
        tl.store(Before + route * 2 * INNER + column, d_before, column < 2 * INNER)
    for done in range(0, HIDDEN, BLOCK):
        inside = done + span < tl.where(routed, HIDDEN, 0)
        d_out = tl.load(DOut + route // TOP_K * HIDDEN + done + span, inside, 0.0).to(tl.float32)
        d_share += d_out * tl.load(DownBias + expert * HIDDEN + done + span, inside, 0.0).to(tl.float32)
    tl.store(DWeights + route, tl.sum(d_share))
