"""The expert product for many tokens: a grouped GEMM with the weights as left operand.

Hopper's tensor cores take the left operand from registers, so unpacked weights never pass through shared memory.
"""

import triton
import triton.language as tl

from ..launch import follow
from .routing import load_tile
from .unpack import HEADROOM, swiglu, to_plane_order, unpack_tile


@triton.jit
def _product(
    pointers: tl.tuple,
    scale_strides: tl.tuple,
    tile: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    TRICK: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WordTiles: tl.tensor,
    ScaleTiles: tl.tensor,
    XTiles: tl.tensor,
) -> None:
    X, Words, Scales, Bias, Order, Out = pointers
    expert, first, count, column = tile
    m = tl.arange(0, BLOCK_M)
    position = first + tl.minimum(m, count - 1)
    route = tl.load(Order + position)
    n = column + tl.arange(0, BLOCK_N)
    if N % BLOCK_N:
        n = tl.max_contiguous(tl.multiple_of(n % N, 32), 32)
    k, word, block = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_K // 4), tl.arange(0, BLOCK_K // 32)
    X += (route // TOP_K if GATED else position).to(tl.int64)[:, None] * K + k[None, :]
    Words += expert.to(tl.int64) * (N * K // 4) + (n[:, None] * (K // 4) + word[None, :])
    Scales += expert.to(tl.int64) * scale_strides[0] + (n[:, None] * scale_strides[1] + block * scale_strides[2])

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for done in range(0, K, BLOCK_K):
        left = K - done if K % BLOCK_K else BLOCK_K
        if WordTiles is not None:
            words = WordTiles.load([expert * N + column, done // 4])
        else:
            words = tl.load(Words + done // 4, (word < left // 4)[None, :], 0)
        if ScaleTiles is not None:
            scales = ScaleTiles.load([expert, done // 32, column]).reshape(BLOCK_K // 32, BLOCK_N).T
        else:
            scales = tl.load(Scales + done // 32 * scale_strides[2], (block < left // 32)[None, :], 0)
        if XTiles is not None:
            x = XTiles.load([first, done])
        else:
            x = tl.load(X + done, (k < left)[None, :], 0.0)
        total = tl.dot(unpack_tile(words, scales, x.dtype, TRICK), x.T, total, input_precision=PRECISION)

    if TRICK:
        total *= HEADROOM
    total = (total + tl.load(Bias + expert * N + n).to(tl.float32)[:, None]).T
    if GATED:
        gate, up = total.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
        hidden = to_plane_order(swiglu(gate, up, alpha, limit).to(Out.dtype.element_ty))
        unit = column // 2 + tl.arange(0, BLOCK_N // 2)
        at = (first + m).to(tl.int64)[:, None] * (N // 2) + unit[None, :]
        tl.store(Out + at, hidden, (m < count)[:, None] & (unit < N // 2)[None, :])
    else:
        unit = column + tl.arange(0, BLOCK_N)
        at = route.to(tl.int64)[:, None] * N + unit[None, :]
        tl.store(Out + at, total, (m < count)[:, None] & (unit < N)[None, :])


@triton.jit
def moe_many_kernel(
    X: tl.tensor,
    Words: tl.tensor,
    Scales: tl.tensor,
    Bias: tl.tensor,
    Order: tl.tensor,
    Tiles: tl.tensor,
    Out: tl.tensor,
    scale_strides: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    WordTiles: tl.tensor,
    ScaleTiles: tl.tensor,
    XTiles: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    TRICK: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SHORT_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """If `GATED`, from tokens to hidden rows in sorted order; else from those to a row for each route.

    X and the hidden rows are in plane order. An expert's last tile runs at `SHORT_M` rows if it fits.
    """
    COLUMNS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    follow(OVERLAP)
    expert, first, count = load_tile(Tiles, tl.program_id(0) // COLUMNS)
    pointers = (X, Words, Scales, Bias, Order, Out)
    tile = (expert, first, count, tl.program_id(0) % COLUMNS * BLOCK_N)
    if count > SHORT_M:
        _product(
            pointers, scale_strides, tile, alpha, limit, N, K, TOP_K, GATED, TRICK, PRECISION, BLOCK_M, BLOCK_N, BLOCK_K, WordTiles, ScaleTiles, XTiles
        )
    elif SHORT_M > 0:  # noqa: SIM102 (the first condition is settled at compile time)
        if count > 0:
            _product(
                pointers, scale_strides, tile, alpha, limit, N, K, TOP_K, GATED, TRICK, PRECISION, SHORT_M, BLOCK_N, BLOCK_K, WordTiles, ScaleTiles, None
            )
