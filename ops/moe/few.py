"""The expert product for a few bf16 tokens, where only the rate of reading weights counts.

A thread loads whole MXFP4 blocks straight into registers and feeds the tensor cores from there, with no shared memory
and no barrier until the end. A product's inputs may come in any order, so the blocks need no shuffling between
threads. A warp takes bands of 16 rows and 8 columns of inputs. Warps split the inputs.

Loads return in order, so even an input that is in L1 waits behind every weight on its way. Inputs are therefore
loaded as far ahead as weights. A single token fills the 8 columns with its inputs for 8 steps, and loads them once.
"""

import triton
import triton.language as tl

from ..launch import wait_for_previous
from ..warp import COLUMNS, ROWS, load_16_bytes, mma, pin_loads, stream_16_bytes
from .sorting import load_tile
from .unpack import HEADROOM, folded_scale, in_unpacked_order, load_addends, store_pair, unpack_word


@triton.jit
def _band_rows(band: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """The first of each thread's two rows. Past the end it is the last pair again."""
    group = tl.arange(0, SHAPE.splits * 32) % 32 // 4
    return tl.minimum((tl.program_id(0) * SHAPE.bands + band) * ROWS + 2 * group, SHAPE.n - 2)


@triton.jit
def _load_weights(layer: tl.tuple, first_block: tl.tensor, ITEM: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """One block of each of a thread's rows. Items run through the bands, and then on to the next step."""
    Words, Scales, strides = layer
    BLOCKS: tl.constexpr = SHAPE.k // 32
    row = _band_rows(ITEM % SHAPE.bands, SHAPE)
    block = tl.minimum(first_block + ITEM // SHAPE.bands * 4 * SHAPE.splits, BLOCKS - 1)
    Words += (row * BLOCKS + block) * 4
    Scales += row * strides.output + block * strides.block
    upper, lower = stream_16_bytes(Words, SHAPE.ptx), stream_16_bytes(Words + BLOCKS * 4, SHAPE.ptx)
    return upper, lower, tl.load(Scales), tl.load(Scales + strides.output)


@triton.jit
def _load_inputs(
    Pairs: tl.tensor, wanted: tl.tensor, first_block: tl.tensor, step: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    Pairs += tl.minimum(first_block + step * 4 * SHAPE.splits, SHAPE.k // 32 - 1) * 16
    inputs = ()
    for word in tl.static_range(4):
        inputs += (load_16_bytes(Pairs + word * 4, wanted, SHAPE.ptx),)
    return inputs


@triton.jit
def _multiply(weights: tl.tuple, inputs: tl.tuple, inside: tl.tensor, sums: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    upper_scale = tl.where(inside, folded_scale(weights[2]) * 0x10001, 0)
    lower_scale = tl.where(inside, folded_scale(weights[3]) * 0x10001, 0)
    for word in tl.static_range(4):
        x = in_unpacked_order(inputs[word], PTX)
        upper = unpack_word(weights[0][word], upper_scale, PTX)
        lower = unpack_word(weights[1][word], lower_scale, PTX)
        sums = mma((upper[0], lower[0], upper[1], lower[1]), (x[0], x[1]), sums, PTX)
        sums = mma((upper[2], lower[2], upper[3], lower[3]), (x[2], x[3]), sums, PTX)
    return sums


@triton.jit
def _store(
    total: tl.tensor, route: tl.tensor, wanted: tl.tensor, band: tl.constexpr, outputs: tl.tuple, SHAPE: tl.constexpr
) -> None:
    """`total` is [8 pairs of rows, tokens, 2]."""
    pair = (tl.program_id(0) * SHAPE.bands + band) * (ROWS // 2) + tl.arange(0, ROWS // 2)[:, None]
    wanted &= pair < SHAPE.n // 2
    store_pair(total.split(), load_addends(outputs[1], route, pair, wanted, SHAPE), route, pair, wanted, outputs, SHAPE)


@triton.jit
def _start(
    layer: tl.tuple, Bias: tl.tensor, first_block: tl.tensor, biased: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The first weights, and each band's biases in the threads that add them."""
    BANDS: tl.constexpr = SHAPE.bands
    AHEAD: tl.constexpr = SHAPE.ahead
    weights, biases = (), ()
    for item in tl.static_range(AHEAD):
        weights += (_load_weights(layer, first_block, item, SHAPE),)
    for band in tl.static_range(BANDS):
        row = _band_rows(band, SHAPE)
        biases += ((tl.load(Bias + row, biased, 0.0), tl.load(Bias + row + 1, biased, 0.0)),)
    return weights, biases


@triton.jit
def moe_single_kernel(
    Pairs: tl.tensor,
    Words: tl.tensor,
    Scales: tl.tensor,
    scale_strides: tl.tuple,
    Bias: tl.tensor,
    Indices: tl.tensor,
    Out: tl.tensor,
    Addend: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    SHAPE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token, whose routes need no sorting."""
    STEPS: tl.constexpr = SHAPE.steps
    BANDS: tl.constexpr = SHAPE.bands
    AHEAD: tl.constexpr = SHAPE.ahead
    ITEMS: tl.constexpr = STEPS * BANDS
    thread = tl.arange(0, SHAPE.splits * 32)
    first_block, column = thread // 32 * 4 + thread % 4, thread % 32 // 4
    route, inputs = tl.program_id(1), ()
    # The down product starts only once the gated one has seen the routes, so it may load weights before it waits.
    if SHAPE.gated:
        wait_for_previous(OVERLAP)
    chosen = tl.load(Indices + route, cache_modifier=".cg")
    if SHAPE.gated:
        for step in tl.static_range(0, STEPS, COLUMNS):
            inputs += (_load_inputs(Pairs, step + column < STEPS, first_block, step + column, SHAPE),)
    expert = tl.where((chosen >= 0) & (chosen < SHAPE.experts), chosen, 0).to(tl.int64)  # The sum drops a stray route.
    layer = (Words + expert * (SHAPE.n * SHAPE.k // 8), Scales + expert * scale_strides.expert, scale_strides)
    weights, biases = _start(layer, Bias + expert * SHAPE.n, first_block, first_block == 0, SHAPE)
    if not SHAPE.gated:
        wait_for_previous(OVERLAP, EARLY=True)
        Pairs += route * (SHAPE.k // 2)
        for step in tl.static_range(0, STEPS, COLUMNS):
            inputs += (_load_inputs(Pairs, step + column < STEPS, first_block, step + column, SHAPE),)

    zero = tl.zeros(thread.shape, tl.float32)
    totals = ()  # An item adds to the entry of its number, and appends the result.
    for _ in tl.static_range(BANDS):
        totals += ((zero, zero),)
    for item in tl.static_range(ITEMS):
        if item + AHEAD < ITEMS:
            weights += (_load_weights(layer, first_block, item + AHEAD, SHAPE),)
        pin_loads(SHAPE.ptx)
        inside = first_block + item // BANDS * 4 * SHAPE.splits < SHAPE.k // 32
        sums = _multiply(weights[item], inputs[item // (BANDS * 8)], inside, (zero, zero, zero, zero), SHAPE.ptx)
        mine = thread % 4 == item // BANDS // 2 % 4  # The lanes that hold this step's column.
        upper = totals[item][0] + tl.where(mine, sums[item // BANDS % 2], 0.0)
        totals += ((upper, totals[item][1] + tl.where(mine, sums[2 + item // BANDS % 2], 0.0)),)

    for band in tl.static_range(BANDS):
        last, bias = totals[ITEMS + band], tl.join(biases[band][0], biases[band][1])
        pair = tl.join(last[0], last[1]) * HEADROOM + bias
        total = tl.sum(tl.sum(pair.reshape(SHAPE.splits, 8, 4, 2), 2, keep_dims=True), 0)
        _store(total, route, tl.full((1, 1), 1, tl.int1), band, (Out, Addend, alpha, limit), SHAPE)


@triton.jit
def moe_few_kernel(
    Pairs: tl.tensor,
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
    """Inputs and outputs as in `moe_many_kernel`, but in natural order. `SHAPE` is a `kernels.FewShape`."""
    STEPS: tl.constexpr = SHAPE.steps
    BANDS: tl.constexpr = SHAPE.bands
    AHEAD: tl.constexpr = SHAPE.ahead
    ITEMS: tl.constexpr = STEPS * BANDS
    thread, token = tl.arange(0, SHAPE.splits * 32), tl.arange(0, COLUMNS)[None, :]
    first_block, column = thread // 32 * 4 + thread % 4, thread % 32 // 4
    if SHAPE.gated:
        wait_for_previous(OVERLAP)
    expert, first, count = load_tile(Tiles, tl.program_id(1))
    if count == 0:
        if not SHAPE.gated:
            wait_for_previous(OVERLAP)
        return
    source = tl.load(Order + first + tl.minimum(column, count - 1), cache_modifier=".cg")
    target = tl.load(Order + first + token, token < count, 0, cache_modifier=".cg")
    expert = expert.to(tl.int64)
    layer = (Words + expert * (SHAPE.n * SHAPE.k // 8), Scales + expert * scale_strides.expert, scale_strides)
    weights, biases = _start(layer, Bias + expert * SHAPE.n, first_block, thread < 32, SHAPE)
    if not SHAPE.gated:
        wait_for_previous(OVERLAP, EARLY=True)
    Pairs += source // (SHAPE.top_k if SHAPE.gated else 1) * (SHAPE.k // 2)

    zero = tl.zeros(thread.shape, tl.float32)
    inputs, sums = (), ()  # An item adds to the entry of `sums` of its number, and appends the result.
    for item in tl.static_range(0, AHEAD, BANDS):
        inputs += (_load_inputs(Pairs, column < count, first_block, item // BANDS, SHAPE),)
    for _ in tl.static_range(BANDS):
        sums += ((zero, zero, zero, zero),)
    for item in tl.static_range(ITEMS):
        if item + AHEAD < ITEMS:
            if (item + AHEAD) % BANDS == 0:
                inputs += (_load_inputs(Pairs, column < count, first_block, (item + AHEAD) // BANDS, SHAPE),)
            weights += (_load_weights(layer, first_block, item + AHEAD, SHAPE),)
        pin_loads(SHAPE.ptx)
        inside = first_block + item // BANDS * 4 * SHAPE.splits < SHAPE.k // 32
        sums += (_multiply(weights[item], inputs[item // BANDS], inside, sums[item], SHAPE.ptx),)

    for band in tl.static_range(BANDS):
        last, bias = sums[ITEMS + band], tl.join(biases[band][0], biases[band][1])
        both = tl.join(tl.join(last[0], last[2]) * HEADROOM + bias, tl.join(last[1], last[3]) * HEADROOM + bias)
        total = tl.sum(both.permute(0, 2, 1).reshape(SHAPE.splits, 8, COLUMNS, 2), 0)
        _store(total, target, token < count, band, (Out, Addend, alpha, limit), SHAPE)
