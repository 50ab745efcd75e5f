"""Rounding a weight to MXFP4 in one pass over it, as `mxfp4.round_into` specifies."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import gdc_wait, launch
from ..mxfp4 import DITHER

COLUMNS = 128


@triton.jit
def _nibbles(values: tl.tensor, inverse: tl.tensor, dither: tl.tensor) -> tl.tensor:
    size = tl.abs(values) * inverse[None, :]
    place = tl.minimum(tl.minimum(size * 2, size + 2), tl.minimum(size * 0.5 + 4, 7))
    below, threshold = place.to(tl.int32), ((dither & 0xFFFF).to(tl.float32) + 0.5) * (1 / 0x10000)
    code = below + (place - below.to(tl.float32) > threshold).to(tl.int32)
    return (code & 7) | tl.where(values.to(tl.int32, bitcast=True) < 0, 8, 0)


@triton.jit
def round_kernel(
    Values: tl.tensor,
    Blocks: tl.tensor,
    Scales: tl.tensor,
    n: tl.tensor,
    blocks_strides: tl.tensor,
    scales_strides: tl.tensor,
    COLUMNS: tl.constexpr,
    DITHER_K: tl.constexpr,
    DITHER_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one block of 32 inputs, for `COLUMNS` outputs of one expert."""
    if OVERLAP:  # The next kernel must not start early: it may fetch these weights before it waits.
        gdc_wait()
    block, expert = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    column, byte = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, 16)[:, None]
    inside = column < n
    Even = Values + ((expert * tl.num_programs(0) + block) * 32 + 2 * byte) * n + column[None, :]
    even, odd = tl.load(Even, inside[None, :], 0).to(tl.float32), tl.load(Even + n, inside[None, :], 0).to(tl.float32)
    # As integers, so that a NaN is the largest.
    bits = tl.maximum(even.to(tl.int32, bitcast=True) & 0x7FFFFFFF, odd.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    largest = tl.max(bits, 0)
    scale = tl.where(largest >= 0x7F800000, 255, tl.maximum(((largest + (1 << 21)) >> 23) - 2, 0))
    inverse = ((254 - tl.minimum(scale, 254)) << 23).to(tl.float32, bitcast=True)
    Bytes = Blocks + expert * blocks_strides[0] + column[None, :] * blocks_strides[1] + block * blocks_strides[2] + byte
    dither = (tl.program_id(0) * 32 + 2 * byte) * DITHER_K + column[None, :] * DITHER_N
    pairs = _nibbles(even, inverse, dither) | (_nibbles(odd, inverse, dither + DITHER_K) << 4)
    tl.store(Bytes, pairs.to(tl.uint8), inside[None, :])
    Scale = Scales + expert * scales_strides[0] + column * scales_strides[1] + block * scales_strides[2]
    tl.store(Scale, scale.to(tl.uint8), inside)


def round_into(blocks: Tensor, scales: Tensor, values: Tensor) -> None:
    experts, n, count = scales.shape
    grid = count, triton.cdiv(n, COLUMNS), experts
    launch(round_kernel, grid, values, blocks, scales, n, blocks.stride()[:3], scales.stride(), COLUMNS, *DITHER)
