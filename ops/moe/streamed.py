"""The expert product for batched decoding on Hopper: one program for each processor streams its share of the weights.

A band of 16 rows is contiguous, so one bulk copy brings it into a ring in shared memory. Memory is fastest when
neighbouring addresses are read together, so programs form teams, and in each round a team takes adjacent bands. The
rounds of all tiles are shared out evenly among the teams. A program's warps have three roles:

- The fetcher refills a stage of the ring once it has been read.
- Each multiplier keeps a slice of the tile's inputs in registers, and leaves its partial sums in the stage.
- Each finisher adds up the partial sums of one group of 8 routes, and stores the results.

A stage has two barriers. `full` opens when its band has arrived and its old sums have been read, and `done` when every
multiplier has left new sums. The kernel is Gluon because Triton cannot lay out shared memory, so it has no interpreter.
Tensors have one element for each thread, as in `warp.py`, and `SHAPE` is a `kernels.StreamShape`.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .. import shared
from ..lanes import warp_number
from ..launch import prefetch, wait_for_previous
from ..warp import COLUMNS, ROWS, load_16_bytes, mma, pin_loads
from . import shared_tiles
from .shared_tiles import COUNT, EXPERT, ROUTES, WARPS
from .unpack import HEADROOM, folded_scale, in_unpacked_order, load_addends, store_pair, unpack_word

MULTIPLIERS = tl.constexpr(12)  # The four warps before them are the fetcher and the finishers.
STEP = tl.constexpr(4 * MULTIPLIERS.value)  # Blocks of a row: one for each of the four lanes that share it.
# A program takes all of a processor's registers, even if it needs fewer: two on one would leave another idle.
REGISTERS, MULTIPLIER_REGISTERS, OTHER_REGISTERS = 128, tl.constexpr(152), tl.constexpr(56)
INPUT_REGISTERS = 96  # Of a multiplier's. Each step of each group takes 16.
GUESSED_ROUNDS = tl.constexpr(3)
SHARED_BYTES, BARRIER_BYTES = 227 * 1024, tl.constexpr(128)
SUMS_BYTES = tl.constexpr(MULTIPLIERS.value * 32 * 16)  # Of one group.


def ring(k: int, groups: int, experts: int) -> tuple[int, int, int]:
    """Its offset, after the barriers and the tables of tiles; the bytes of a stage; and how many stages there are."""
    offset = BARRIER_BYTES.value + shared_tiles.table_bytes(experts)
    stage_bytes = triton.cdiv(ROWS.value * (k // 2 + k // 32) + groups * SUMS_BYTES.value, 128) * 128
    return offset, stage_bytes, min((SHARED_BYTES - offset) // stage_bytes, 4)


def max_groups(k: int, experts: int) -> int:
    """Of 8 routes in a tile: as many as registers and shared memory hold, which may be none."""
    in_registers = min(INPUT_REGISTERS // (16 * triton.cdiv(k // 32, STEP.value)), 3)
    return sum(ring(k, groups, experts)[2] >= 3 for groups in range(1, in_registers + 1))


@gluon.jit
def _stage(turn: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """For a program's nth band: its barriers and their phase, and the addresses of its weights, scales and sums."""
    slot, base = turn % SHAPE.stages, shared.base()
    words = base + SHAPE.ring_offset + slot * SHAPE.stage_bytes
    scales = words + ROWS * SHAPE.k // 2
    return base + slot * 16, base + slot * 16 + 8, turn // SHAPE.stages & 1, words, scales, scales + SHAPE.k // 2


@gluon.jit
def _read(tile: tl.tensor, field: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return shared_tiles.read(shared.base() + BARRIER_BYTES, tile, field, SHAPE)


@gluon.jit
def _share(tiles: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """This team's range among the rounds of all tiles."""
    rounds, team = tiles * (SHAPE.n // ROWS // SHAPE.team), tl.program_id(0) // SHAPE.team
    return rounds * team // SHAPE.teams, rounds * (team + 1) // SHAPE.teams


@gluon.jit
def _rounds(tile: tl.tensor, start: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """A share's first round in a tile, one past its last, and what to add to a round for its turn in the ring."""
    ROUNDS: tl.constexpr = SHAPE.n // ROWS // SHAPE.team
    return tl.maximum(start - tile * ROUNDS, 0), tl.minimum(end - tile * ROUNDS, ROUNDS), tile * ROUNDS - start


@gluon.jit
def _first_row(round: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Of this program's band."""
    return (round * SHAPE.team + tl.program_id(0) % SHAPE.team) * ROWS


@gluon.jit
def _fetch(layer: tl.tuple, tile: tl.tensor, rounds: tl.tuple, lane: tl.tensor, SHAPE: tl.constexpr) -> None:
    Blocks, Scales, Bias = layer
    first, stop, turn = rounds
    expert = _read(tile, EXPERT, SHAPE).to(tl.int64)
    Blocks += expert * (SHAPE.n * SHAPE.k // 2)
    Scales += expert * (SHAPE.n * SHAPE.k // 32)
    prefetch(Bias + expert * SHAPE.n + first * SHAPE.team * ROWS, (stop - first) * SHAPE.team * ROWS, True)
    for round in range(first, stop):
        full, done, phase, words, scales, _sums = _stage(turn + round, SHAPE)
        row = _first_row(round, SHAPE)
        shared.wait(done, phase ^ 1)
        earlier = _stage(turn + round + SHAPE.stages - SHAPE.in_flight, SHAPE)
        shared.wait(earlier[0], earlier[2] ^ 1)  # For the band `in_flight` turns ago, if there was one.
        shared.copy_in_bulk(words, Blocks + row * (SHAPE.k // 2), ROWS * SHAPE.k // 2, full)
        for before in tl.static_range(0, tl.constexpr(SHAPE.k // 32), 32):
            piece = before + lane  # 16 scales: those of one block if they are transposed.
            at = piece * SHAPE.n + row if SHAPE.transposed_scales else piece * 16 + row * (SHAPE.k // 32)
            shared.copy_16_bytes(scales + piece * 16, Scales + at, piece < SHAPE.k // 32)
        shared.arrive_after_copies(full)


@gluon.jit
def _load_inputs(
    Pairs: tl.tensor, tile: tl.tensor, count: tl.tensor, thread: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """By group, step and word of weights. They are zeros past the last route and past the last block."""
    STEPS: tl.constexpr = (SHAPE.k // 32 + STEP - 1) // STEP
    block, column = thread // 32 * 4 + thread % 4, thread % 32 // 4
    loaded, inputs = (), ()
    for group in tl.static_range(tl.constexpr(SHAPE.groups)):
        route = _read(tile, ROUTES + tl.minimum(group * COLUMNS + column, count - 1), SHAPE)
        Source = Pairs + route // SHAPE.sharing * (SHAPE.k // 2) + block * 16
        for step in tl.static_range(STEPS):
            wanted = (group * COLUMNS + column < count) & (block + step * STEP < SHAPE.k // 32)
            for word in tl.static_range(4):
                loaded += (load_16_bytes(Source + step * STEP * 16 + word * 4, wanted, True, ZEROS=True),)
    for item in tl.static_range(len(loaded)):
        inputs += (in_unpacked_order(loaded[item], True),)
    return inputs


@gluon.jit
def _load_scales(scales: tl.tensor, block: tl.tensor, row: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Of a row and the next, as `unpack_word` takes them."""
    if SHAPE.transposed_scales:
        both = shared.load(scales + block * ROWS + row, 2)
        upper, lower = both & 255, both >> 8
    else:
        at = scales + row * (SHAPE.k // 32) + block
        upper, lower = shared.load(at, 1), shared.load(at + SHAPE.k // 32, 1)
    return folded_scale(upper) * 0x10001, folded_scale(lower) * 0x10001


@gluon.jit
def _multiply(Pairs: tl.tensor, tile: tl.tensor, rounds: tl.tuple, thread: tl.tensor, SHAPE: tl.constexpr) -> None:
    STEPS: tl.constexpr = (SHAPE.k // 32 + STEP - 1) // STEP
    GROUPS: tl.constexpr = SHAPE.groups
    first, stop, turn = rounds
    count, row, zero = _read(tile, COUNT, SHAPE), thread % 32 // 4 * 2, (thread * 0).to(tl.float32)
    inputs = _load_inputs(Pairs, tile, count, thread, SHAPE)
    for round in range(first, stop):
        full, done, phase, words, scales, results = _stage(turn + round, SHAPE)
        sums = ()  # A product adds to its group's last entry, and appends the result.
        for _ in tl.static_range(GROUPS):
            sums += ((zero, zero, zero, zero),)
        shared.wait(full, phase)
        for step in tl.static_range(STEPS):
            block = tl.minimum(thread // 32 * 4 + thread % 4 + step * STEP, SHAPE.k // 32 - 1)
            at = words + row * (SHAPE.k // 2) + block * 16
            upper_words = shared.load_16_bytes(at)
            lower_words = shared.load_16_bytes(at + SHAPE.k // 2)
            upper_scale, lower_scale = _load_scales(scales, block, row, SHAPE)
            for word in tl.static_range(4):
                upper = unpack_word(upper_words[word], upper_scale, True)
                lower = unpack_word(lower_words[word], lower_scale, True)
                for half in tl.static_range(0, 4, 2):
                    weights = upper[half], lower[half], upper[half + 1], lower[half + 1]
                    for group in tl.static_range(GROUPS):
                        x = inputs[(group * STEPS + step) * 4 + word]
                        sums += (mma(weights, (x[half], x[half + 1]), sums[len(sums) - GROUPS], True),)
        for group in tl.static_range(GROUPS):
            if group == 0 or count > group * COLUMNS:
                shared.store_16_bytes(results + group * SUMS_BYTES + thread * 16, sums[len(sums) - GROUPS + group])
        shared.arrive(done)


@gluon.jit
def _finish(
    Bias: tl.tensor, outputs: tl.tuple, tile: tl.tensor, rounds: tl.tuple, thread: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """A thread has two rows of two routes."""
    first, stop, turn = rounds
    count, column = _read(tile, COUNT, SHAPE), thread // 32 * COLUMNS + thread % 4 * 2
    left = _read(tile, ROUTES + tl.minimum(column, count - 1), SHAPE)
    right = _read(tile, ROUTES + tl.minimum(column + 1, count - 1), SHAPE)
    Bias += _read(tile, EXPERT, SHAPE) * SHAPE.n
    used = (warp_number() - 1) * COLUMNS < count
    for round in range(first, stop):
        full, done, phase, _words, _scales, results = _stage(turn + round, SHAPE)
        if used:
            pair = _first_row(round, SHAPE) // 2 + thread % 32 // 4
            upper, lower = tl.load(Bias + 2 * pair).to(tl.float32), tl.load(Bias + 2 * pair + 1).to(tl.float32)
            left_addends = load_addends(outputs[1], left, pair, column < count, SHAPE)
            right_addends = load_addends(outputs[1], right, pair, column + 1 < count, SHAPE)
            shared.wait(done, phase)
            at = results + thread // 32 * SUMS_BYTES + thread % 32 * 16
            total = 0.0, 0.0, 0.0, 0.0
            for warp in tl.static_range(MULTIPLIERS):
                pin_loads(warp % 3 == 0)  # Or all loads come first, and spill.
                part = shared.load_16_bytes(at + warp * 32 * 16)
                part = [word.to(tl.float32, bitcast=True) for word in part]
                total = total[0] + part[0], total[1] + part[1], total[2] + part[2], total[3] + part[3]
            shared.arrive(full)
            left_sums = total[0] * HEADROOM + upper, total[2] * HEADROOM + lower
            right_sums = total[1] * HEADROOM + upper, total[3] * HEADROOM + lower
            store_pair(left_sums, left_addends, left, pair, column < count, outputs, SHAPE)
            store_pair(right_sums, right_addends, right, pair, column + 1 < count, outputs, SHAPE)
        else:
            shared.wait(done, phase)
            shared.arrive(full)


@gluon.jit
def _guess(Blocks: tl.tensor, routes: tl.tensor, SHAPE: tl.constexpr) -> None:
    """Memory is idle until the routes are known, so bring the bands into L2 that come first if each expert has a tile.

    Otherwise another program finds them there, if their expert is hit at all.
    """
    start, end = _share(SHAPE.experts, SHAPE)
    for round in tl.static_range(GUESSED_ROUNDS):
        size = tl.where((start + round < end) & (2 * routes >= SHAPE.experts), ROWS * SHAPE.k // 2, 0)
        prefetch(Blocks + _first_row(start + round, SHAPE).to(tl.int64) * (SHAPE.k // 2), size, True)


@gluon.jit(do_not_specialize=["routes"])
def moe_streamed_kernel(
    Pairs: tl.tensor,
    Blocks: tl.tensor,
    Scales: tl.tensor,
    Bias: tl.tensor,
    Indices: tl.tensor,
    Out: tl.tensor,
    Addend: tl.tensor,
    routes: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    SHAPE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Inputs and outputs as in `moe_few_kernel`."""
    ROUNDS: tl.constexpr = SHAPE.n // ROWS // SHAPE.team
    BYTES: tl.constexpr = SHAPE.ring_offset + SHAPE.stages * SHAPE.stage_bytes
    ARRIVALS: tl.constexpr = 1 + 32 + SHAPE.groups  # At `full`: the bulk copy, the fetcher's lanes and the finishers.
    memory = gl.allocate_shared_memory(gl.int64, [BYTES // 8, 1], mbarrier.MBarrierLayout())
    for slot in tl.static_range(tl.constexpr(SHAPE.stages)):
        mbarrier.init(memory.index(2 * slot), ARRIVALS)
        mbarrier.init(memory.index(2 * slot + 1), MULTIPLIERS)
    thread, warp = gl.arange(0, WARPS * 32, gl.BlockedLayout([1], [32], [WARPS], [0])), warp_number()
    if SHAPE.gated:
        _guess(Blocks, routes, SHAPE)
    shared_tiles.clear(shared.base() + BARRIER_BYTES, thread, SHAPE)
    shared.publish_barriers()
    # The down product starts only once the gated one has seen the routes, so it may fetch weights before it waits.
    if SHAPE.gated:
        wait_for_previous(OVERLAP)
    chosen = tl.load(Indices + thread, thread < routes, -1, cache_modifier=".cg")
    start, end = _share(shared_tiles.cut(shared.base() + BARRIER_BYTES, chosen, thread, SHAPE), SHAPE)
    first, stop = start // ROUNDS, (end + ROUNDS - 1) // ROUNDS

    if warp >= WARPS - MULTIPLIERS:
        shared.set_registers("inc", MULTIPLIER_REGISTERS)
        gdc_wait()
        for tile in range(first, stop):
            _multiply(Pairs, tile, _rounds(tile, start, end, SHAPE), thread - (WARPS - MULTIPLIERS) * 32, SHAPE)
    else:
        shared.set_registers("dec", OTHER_REGISTERS)
        if warp == 0:
            for tile in range(first, stop):
                _fetch((Blocks, Scales, Bias), tile, _rounds(tile, start, end, SHAPE), thread, SHAPE)
            gdc_launch_dependents()
            shared.wait_for_copies()
        elif warp <= SHAPE.groups:
            for stage in tl.static_range(tl.constexpr(SHAPE.stages)):
                shared.arrive(_stage(stage, SHAPE)[0])
            gdc_wait()
            for tile in range(first, stop):
                _finish(Bias, (Out, Addend, alpha, limit), tile, _rounds(tile, start, end, SHAPE), thread - 32, SHAPE)
