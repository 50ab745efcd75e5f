"""Exchanges between the lanes of a warp, as PTX on int32. Tensors have one element for each thread."""

import triton
import triton.language as tl


@triton.jit
def _int32(PTX: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    tensors = [tl.cast(operand, tl.int32) for operand in operands]
    return tl.inline_asm_elementwise(PTX, "=r" + ",r" * len(operands), tensors, tl.int32, is_pure=False, pack=1)


@triton.jit
def warp_number() -> tl.tensor:
    """As a scalar. The shuffle shows ptxas that a warp's threads agree on it."""
    return read_lane(_int32("mov.u32 $0, %tid.x;", ()) >> 5, 0)


@triton.jit
def read_lane(value: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return _int32("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", (value, lane))


@triton.jit
def lanes_alike(value: tl.tensor) -> tl.tensor:
    """A bit for each lane of the warp that has the same value."""
    return _int32("match.any.sync.b32 $0, $1, -1;", (value,))


@triton.jit
def count_bits(value: tl.tensor) -> tl.tensor:
    return _int32("popc.b32 $0, $1;", (value,))


@triton.jit
def sum_up_to_lane(value: tl.tensor) -> tl.tensor:
    """Over this lane and those before it."""
    for step in tl.static_range(5):
        value += _int32(
            "{ .reg .pred p; shfl.sync.up.b32 $0|p, $1, $2, 0, -1; selp.b32 $0, $0, 0, p; }", (value, 1 << step)
        )
    return value


@triton.jit
def sum_bytes(words: tl.tuple, count: tl.tensor) -> tl.tensor:
    """Of the first `count` bytes."""
    total = 0
    for word in tl.static_range(len(words)):
        ones = _int32("shr.u32 $0, 0x01010101, $1;", (8 * tl.maximum(4 * word + 4 - count, 0),))
        total = _int32("dp4a.u32.u32 $0, $1, $2, $3;", (words[word], ones, total))
    return total
