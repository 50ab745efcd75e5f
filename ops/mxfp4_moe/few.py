"""The expert product for a few bf16 tokens, where only the rate of reading weights counts.

A thread loads whole MXFP4 blocks straight into registers and feeds the tensor cores from there, with no shared memory
and no barrier until the end. A product's inputs may come in any order, so the blocks need no shuffling between
threads. A warp takes 16 rows and 8 tokens; warps split the inputs, and for a lone token's down product the routes too.
"""

import triton
import triton.language as tl

from ..launch import follow, prefetch
from .routing import load_tile
from .unpack import HEADROOM, folded_scale, swiglu
from .warp import load_16_bytes, mma, stream_16_bytes, unpack_word

ROWS = tl.constexpr(16)
TOKENS = tl.constexpr(8)


@triton.jit
def _load_blocks(
    Words: tl.tensor, Scales: tl.tensor, strides: tl.tuple, block: tl.tensor, BLOCKS: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """One block of each of a thread's two rows. Past the end it reads the last block again."""
    block = tl.minimum(block, BLOCKS - 1)
    return (
        stream_16_bytes(Words + block * 4, PTX),
        stream_16_bytes(Words + (BLOCKS + block) * 4, PTX),
        tl.load(Scales + block * strides[2]),
        tl.load(Scales + block * strides[2] + strides[1]),
    )


@triton.jit
def _multiply(
    loaded: tl.tuple, Pairs: tl.tensor, wanted: tl.tensor, block: tl.tensor, sums: tl.tuple, BLOCKS: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    upper_scale = tl.where(block < BLOCKS, folded_scale(loaded[2]) * 0x10001, 0)
    lower_scale = tl.where(block < BLOCKS, folded_scale(loaded[3]) * 0x10001, 0)
    Pairs += tl.minimum(block, BLOCKS - 1) * 16
    inputs = ()
    for word in tl.static_range(4):
        inputs += (load_16_bytes(Pairs + word * 4, wanted, PTX),)
    for word in tl.static_range(4):
        x = inputs[word]
        upper = unpack_word(loaded[0][word], upper_scale, PTX)
        lower = unpack_word(loaded[1][word], lower_scale, PTX)
        sums = mma((upper[0], lower[0], upper[1], lower[1]), (x[0], x[1]), sums, PTX)
        sums = mma((upper[2], lower[2], upper[3], lower[3]), (x[2], x[3]), sums, PTX)
    return sums


@triton.jit
def _prefetch_later_group(
    Words: tl.tensor,
    Scales: tl.tensor,
    scale_strides: tl.tuple,
    Indices: tl.tensor,
    Tiles: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BANDS: tl.constexpr,
    LEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Ask L2 for this program's share of the expert `LEAD` groups on, so that memory stays busy while warps unpack."""
    group = tl.minimum(tl.program_id(1) + LEAD, tl.num_programs(1) - 1)
    if Tiles is None:
        expert, count = tl.load(Indices + group, cache_modifier=".cg"), 1
    else:
        expert, _, count = load_tile(Tiles, group)
    wanted = (group == tl.program_id(1) + LEAD) & (count > 0) & (expert >= 0) & (expert < EXPERTS)
    first = tl.program_id(0) * BANDS * ROWS
    rows = tl.where(wanted, tl.minimum(N - first, BANDS * ROWS), 0)
    prefetch(Words + (expert.to(tl.int64) * N + first) * (K // 8), rows * (K // 8), OVERLAP)
    prefetch(Scales + expert.to(tl.int64) * scale_strides[0] + first * (K // 32), rows * (K // 32), OVERLAP)


@triton.jit
def moe_few_kernel(
    Pairs: tl.tensor,
    AllWords: tl.tensor,
    AllScales: tl.tensor,
    Bias: tl.tensor,
    Indices: tl.tensor,
    Weights: tl.tensor,
    Order: tl.tensor,
    Tiles: tl.tensor,
    Out: tl.tensor,
    scale_strides: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    PTX: tl.constexpr,
    BANDS: tl.constexpr,
    SLOTS: tl.constexpr,
    SPLITS: tl.constexpr,
    AHEAD: tl.constexpr,
    LEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Inputs and outputs as in `moe_many_kernel`, but in natural order. Warps are [BANDS, SLOTS, SPLITS].

    Without `Tiles` there is one token: its routes need no sorting, and the down product also sums them.
    """
    BLOCKS: tl.constexpr = K // 32
    STEPS: tl.constexpr = (BLOCKS + 4 * SPLITS - 1) // (4 * SPLITS)
    thread = tl.arange(0, BANDS * SLOTS * SPLITS * 32)
    group, split, band = thread % 32 // 4, thread // 32 % SPLITS, thread // (32 * SPLITS * SLOTS)
    first_row = tl.program_id(0) * BANDS * ROWS
    row = tl.minimum(first_row + band * ROWS + 2 * group, N - 2)
    block = split * 4 + thread % 4

    # The down product starts only once the gated one has seen the routes, so it may load weights before it waits.
    if GATED:
        follow(OVERLAP)
    if Tiles is None:
        slot = tl.program_id(1) if GATED else thread // (32 * SPLITS) % SLOTS
        first = tl.minimum(slot, TOP_K - 1)
        chosen = tl.load(Indices + first, cache_modifier=".cg")
        routed = (slot < TOP_K) & (chosen >= 0) & (chosen < EXPERTS)
        expert = tl.where(routed, chosen, 0).to(tl.int64)
        count = 1
        source = tl.zeros_like(thread) + (0 if GATED else first)
    else:
        expert, first, count = load_tile(Tiles, tl.program_id(1))
        expert = expert.to(tl.int64)
        if count == 0:
            if not GATED:
                follow(OVERLAP)
            return
        source = first + tl.minimum(group, count - 1)
    Words = AllWords + (expert * N + row) * (K // 8)
    Scales = AllScales + expert * scale_strides[0] + row * scale_strides[1]
    loaded = ()
    for step in tl.static_range(min(AHEAD, STEPS)):
        loaded += (_load_blocks(Words, Scales, scale_strides, block + step * 4 * SPLITS, BLOCKS, PTX),)
    if LEAD is not None and (GATED or Tiles is not None):
        _prefetch_later_group(AllWords, AllScales, scale_strides, Indices, Tiles, N, K, EXPERTS, BANDS, LEAD, OVERLAP)
    upper_bias = tl.load(Bias + expert * N + row, split == 0, 0.0).to(tl.float32)
    lower_bias = tl.load(Bias + expert * N + row + 1, split == 0, 0.0).to(tl.float32)
    if not GATED:
        follow(OVERLAP, EARLY=True)
    elif Tiles is not None:
        source = tl.load(Order + source) // TOP_K

    Pairs += source * (K // 2)
    zero = tl.zeros(thread.shape, tl.float32)
    sums = (zero, zero, zero, zero)
    for step in tl.static_range(STEPS):
        if step + AHEAD < STEPS:
            loaded += (_load_blocks(Words, Scales, scale_strides, block + (step + AHEAD) * 4 * SPLITS, BLOCKS, PTX),)
        sums = _multiply(loaded[step], Pairs, group < count, block + step * 4 * SPLITS, sums, BLOCKS, PTX)

    even = tl.join(sums[0] * HEADROOM + upper_bias, sums[2] * HEADROOM + lower_bias)
    if Tiles is None:
        if not GATED:
            even = tl.where(routed[:, None], even * tl.load(Weights + first).to(tl.float32)[:, None], 0.0)
        total = tl.sum(even.reshape(BANDS, SLOTS * SPLITS, 8, 4, 2), 1).reshape(BANDS * 8, 4, 2)
        token = tl.arange(0, 4)[None, :]
        target = tl.program_id(1) + token
    else:
        odd = tl.join(sums[1] * HEADROOM + upper_bias, sums[3] * HEADROOM + lower_bias)
        both = tl.join(even, odd).permute(0, 2, 1)
        total = tl.sum(both.reshape(BANDS, SPLITS, 8, TOKENS, 2), 1).reshape(BANDS * 8, TOKENS, 2)
        token = tl.arange(0, TOKENS)[None, :]
        target = first + token if GATED else tl.load(Order + first + token, token < count, 0)
    upper, lower = total.split()
    pair = first_row // 2 + tl.arange(0, BANDS * 8)[:, None]
    wanted = (token < count) & (pair < N // 2)
    if GATED:
        tl.store(Out + target * (N // 2) + pair, swiglu(upper, lower, alpha, limit), wanted)
    else:
        tl.store(Out + target * N + 2 * pair, upper, wanted)
        tl.store(Out + target * N + 2 * pair + 1, lower, wanted)
