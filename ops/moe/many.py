"""The expert product for many tokens: a grouped GEMM with the weights as left operand.

Hopper's tensor cores take the left operand from registers, so unpacked weights never pass through shared memory.
Unpacking costs the same for one token as for a full tile, so an expert's last few routes join the tile before them.

They read those registers late, and ptxas before 13.3 reuses them once a loop goes round (triton-lang/triton#9433). So
each turn of the loop ends by waiting for the tensor cores.
"""

import triton
import triton.language as tl

from ..launch import wait_for_previous
from .sorting import load_tile
from .unpack import HEADROOM, swiglu, to_plane_order, unpack_tile, unpack_transposed


@triton.jit
def _inputs(X: tl.tensor, Order: tl.tensor, position: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Pointers to the first inputs of the routes at `position` in the sorted order."""
    row = tl.load(Order + tl.minimum(position, end - 1)) // SHAPE.sharing
    return X + row.to(tl.int64)[:, None] * SHAPE.k + tl.arange(0, SHAPE.depth)[None, :]


@triton.jit
def _finish(
    total: tl.tensor, bias: tl.tensor, position: tl.tensor, tile: tl.tuple, outputs: tl.tuple, SHAPE: tl.constexpr
) -> None:
    COLUMNS: tl.constexpr = total.shape[0]
    Order, Out, Addend, alpha, limit = outputs
    _expert, _first, end, column = tile
    wanted, unit = position < end, column + tl.arange(0, COLUMNS)
    route = tl.load(Order + position, wanted).to(tl.int64)[:, None]
    at, inside = route * SHAPE.n + unit[None, :], wanted[:, None] & (unit < SHAPE.n)[None, :]
    total *= HEADROOM if SHAPE.bf16_bits else 1.0
    if SHAPE.transposed:
        total = total.reshape(COLUMNS // 16, 2, 8, position.shape[0]).permute(0, 2, 1, 3).reshape(total.shape).T
    else:
        total = (total + bias[:, None]).T
    if Addend is not None:
        total += tl.load(Addend + at, inside).to(tl.float32)
    if SHAPE.gated:
        gate, up = total.reshape(position.shape[0], COLUMNS // 2, 2).split()
        hidden = to_plane_order(swiglu(gate, up, alpha, limit).to(Out.dtype.element_ty))
        pair = column // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        tl.store(Out + route * (SHAPE.n // 2) + pair, hidden, wanted[:, None] & (pair < SHAPE.n // 2))
    else:
        tl.store(Out + at, total, inside)


@triton.jit
def _drained(number: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The same number. Triton moves what a load depends on to the loop's end, so this waits after the other loads."""
    if SHAPE.drains_late:
        return tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0; mov.b32 $0, $1;", "=r,r", [number], tl.int32, is_pure=True, pack=1
        )
    else:
        return number


@triton.jit
def _weights(
    layer: tl.tuple, tile: tl.tuple, n: tl.tensor, done: tl.tensor, DTYPE: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """[columns, depth], for the outputs `n` and the inputs from `done`."""
    DEPTH: tl.constexpr = SHAPE.depth
    Words, Scales, strides, _Bias = layer
    expert, _first, _end, column = tile
    if SHAPE.tma:
        words = Words.load([expert * SHAPE.n + column, done // 4])
        scales = Scales.load([expert, _drained(done, SHAPE) // 32, column]).reshape(DEPTH // 32, SHAPE.columns).T
    else:
        left = SHAPE.k - done if SHAPE.k % DEPTH else DEPTH
        word, block = tl.arange(0, DEPTH // 4), tl.arange(0, DEPTH // 32)
        Words += (expert.to(tl.int64) * SHAPE.n + n[:, None]) * (SHAPE.k // 4)
        Scales += expert.to(tl.int64) * strides.expert + n[:, None] * strides.output
        words = tl.load(Words + done // 4 + word[None, :], (word < left // 4)[None, :], 0)
        scales = tl.load(Scales + (done // 32 + block[None, :]) * strides.block, block < left // 32, 0)
    return unpack_tile(words, scales, DTYPE, SHAPE.bf16_bits)


@triton.jit
def _transposed_weights(
    layer: tl.tuple, tile: tl.tuple, done: tl.tensor, DTYPE: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """As `_weights`, where the product's inputs are the layer's outputs."""
    COLUMNS: tl.constexpr = SHAPE.columns
    Bytes, Scales, strides, _Bias = layer
    expert, _first, _end, column = tile
    if SHAPE.tma:
        pairs = Bytes.load([expert * SHAPE.k + done, column // 2]).T
        scales = Scales.load([expert, column // 32, _drained(done, SHAPE)]).reshape(COLUMNS // 32, SHAPE.depth)
    else:
        row = tl.minimum(done + tl.arange(0, SHAPE.depth), SHAPE.k - 1)[None, :]
        pair, block = column // 2 + tl.arange(0, COLUMNS // 2), column // 32 + tl.arange(0, COLUMNS // 32)
        Bytes += (expert.to(tl.int64) * SHAPE.k + row) * (SHAPE.n // 2)
        Scales += expert.to(tl.int64) * strides.expert + row * strides.output
        pairs = tl.load(Bytes + pair[:, None], (pair < SHAPE.n // 2)[:, None], 0)
        scales = tl.load(Scales + block[:, None] * strides.block, (block < SHAPE.n // 32)[:, None], 0)
    return unpack_transposed(pairs, scales, DTYPE, SHAPE.bf16_bits)


@triton.jit
def _product(
    X: tl.tensor, layer: tl.tuple, tile: tl.tuple, outputs: tl.tuple, SHAPE: tl.constexpr, HEIGHT: tl.constexpr
) -> None:
    ROWS: tl.constexpr = triton.next_power_of_2(HEIGHT + 1) // 2
    EXTRA: tl.constexpr = HEIGHT - ROWS
    N: tl.constexpr = SHAPE.n
    K: tl.constexpr = SHAPE.k
    COLUMNS: tl.constexpr = SHAPE.columns
    DEPTH: tl.constexpr = SHAPE.depth
    expert, first, end, column = tile
    n = tl.max_contiguous(tl.multiple_of((column + tl.arange(0, COLUMNS)) % N, 32), 32)
    k, position = tl.arange(0, DEPTH), first + tl.arange(0, ROWS)
    Inputs = _inputs(X, outputs[0], position, end, SHAPE)
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    if EXTRA:
        extra_position = first + ROWS + tl.arange(0, EXTRA)
        ExtraInputs = _inputs(X, outputs[0], extra_position, end, SHAPE)
        extra_total = tl.zeros((COLUMNS, EXTRA), tl.float32)

    for done in range(0, K, DEPTH):
        left = K - done if K % DEPTH else DEPTH
        x = tl.load(Inputs + done, (k < left)[None, :], 0.0)
        if EXTRA:
            extra_x = tl.load(ExtraInputs + done, (k < left)[None, :], 0.0)
        if SHAPE.transposed:
            weights = _transposed_weights(layer, tile, done, X.dtype.element_ty, SHAPE)
        else:
            weights = _weights(layer, tile, n, done, X.dtype.element_ty, SHAPE)
        total = tl.dot(weights, x.T, total, input_precision=SHAPE.precision)
        if EXTRA:
            extra_total = tl.dot(weights, extra_x.T, extra_total, input_precision=SHAPE.precision)
        if SHAPE.drains:
            tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)

    bias = 0.0 if SHAPE.transposed else tl.load(layer[3] + expert * N + n).to(tl.float32)
    _finish(total, bias, position, tile, outputs, SHAPE)
    if EXTRA:
        _finish(extra_total, bias, extra_position, tile, outputs, SHAPE)


@triton.jit
def moe_many_kernel(
    X: tl.tensor,
    Words: tl.tensor,
    Scales: tl.tensor,
    scale_strides: tl.tuple,
    Bias: tl.tensor,
    Order: tl.tensor,
    Tiles: tl.tensor,
    Out: tl.tensor,
    Addend: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    SHAPE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Out has a row for each route, as has Addend, which joins the bias. `SHAPE` is a `kernels.Shape`.

    If gated, Out is in plane order, and so is X unless the product is transposed.
    """
    COLUMN_TILES: tl.constexpr = (SHAPE.n + SHAPE.columns - 1) // SHAPE.columns
    wait_for_previous(OVERLAP)
    expert, first, count = load_tile(Tiles, tl.program_id(0) // COLUMN_TILES)
    layer, outputs = (Words, Scales, scale_strides, Bias), (Order, Out, Addend, alpha, limit)
    tile = (expert, first, first + count, tl.program_id(0) % COLUMN_TILES * SHAPE.columns)
    HEIGHTS: tl.constexpr = SHAPE.heights
    for size in tl.static_range(len(HEIGHTS)):
        if count > (HEIGHTS[size - 1] if size else 0) and count <= HEIGHTS[size]:
            _product(X, layer, tile, outputs, SHAPE, HEIGHTS[size])
