"""Turning MXFP4 bits into floats inside a kernel, and the activation between the two products.

The bf16 trick: a nibble `s e e m` spread to bits 15, 8, 7 and 6 of a bf16 reads as its value times 2^-126, zero and
the subnormal included. Multiplying by 0x1040 and masking with 0x81c0 does that for two nibbles at once. One more
multiplication applies the scale. All of 2^126 would overflow the scale, so 2^32 of it is left for the accumulator.
That is exact for scale bytes 33 to 160 (2^-94 to 2^33). Smaller scales fade to zero and larger ones give NaN.
"""

import triton
import triton.language as tl

HEADROOM = tl.constexpr(2.0**32)
FOLDED_EXPONENT = tl.constexpr(126 - 32)
LOG2E = tl.constexpr(1.4426950408889634)
# From a word and two scales to four pairs of bf16: each nibble of the low half with the same one of the high half.
UNPACK = tl.constexpr(
    """{ .reg .b32 a, b, c, d, h, z; mov.b32 z, 0x80008000; shr.u32 h, $4, 8;
    and.b32 a, $4, 0x000f000f; and.b32 b, $4, 0x00f000f0; and.b32 c, h, 0x000f000f; and.b32 d, h, 0x00f000f0;
    mul.lo.u32 a, a, 0x1040; mul.lo.u32 b, b, 0x104; mul.lo.u32 c, c, 0x1040; mul.lo.u32 d, d, 0x104;
    and.b32 a, a, 0x81c081c0; and.b32 b, b, 0x81c081c0; and.b32 c, c, 0x81c081c0; and.b32 d, d, 0x81c081c0;
    mov.b32 h, $5; fma.rn.bf16x2 $0, a, h, z; fma.rn.bf16x2 $1, b, h, z;
    fma.rn.bf16x2 $2, c, h, z; fma.rn.bf16x2 $3, d, h, z; }"""
)


@triton.jit
def folded_scale(scale: tl.tensor) -> tl.tensor:
    """The bits of the bf16 that takes a spread nibble to its weight over HEADROOM."""
    return tl.minimum(scale.to(tl.int32) + FOLDED_EXPONENT, 255) << 7


@triton.jit
def decode_nibble(nibble: tl.tensor) -> tl.tensor:
    """The plain unpack, for targets and dtypes without the trick: bits 0 to 3 of an int32, as fp32."""
    code = nibble & 7
    bits = tl.where(code < 2, code * (126 << 23), (code + 252) << 22) | ((nibble & 8) << 28)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def unpack_tile(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, TRICK: tl.constexpr) -> tl.tensor:
    """int16 words [N, K/4] and scales [N, K/32] to weights [N, K] in plane order, over HEADROOM if `TRICK`.

    Plane order puts element 4j + p of a block at 8p + j. It leaves each weight in the thread whose word held it.
    """
    N: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    if TRICK:
        scales = folded_scale(scales).to(tl.int16)
        scales = tl.broadcast_to(scales[:, :, None], (N, BLOCKS, 8)).reshape(N, BLOCKS * 8)
        p0, p1, p2, p3 = tl.inline_asm_elementwise(
            UNPACK,
            "=r,=r,=r,=r,r,r",
            [words, scales],
            dtype=(tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=2,
        )
    else:
        powers = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        powers = tl.broadcast_to(powers[:, :, None], (N, BLOCKS, 8)).reshape(N, BLOCKS * 8)
        wide = words.to(tl.int32)
        p0 = (decode_nibble(wide) * powers).to(DTYPE)
        p1 = (decode_nibble(wide >> 4) * powers).to(DTYPE)
        p2 = (decode_nibble(wide >> 8) * powers).to(DTYPE)
        p3 = (decode_nibble(wide >> 12) * powers).to(DTYPE)
    planes = tl.join(tl.join(p0, p2), tl.join(p1, p3))
    return planes.reshape(N, BLOCKS, 8, 4).permute(0, 1, 3, 2).reshape(N, BLOCKS * 32)


@triton.jit
def to_plane_order(rows: tl.tensor) -> tl.tensor:
    """Reorder activations [M, K] to meet `unpack_tile`'s weights."""
    M: tl.constexpr = rows.shape[0]
    K: tl.constexpr = rows.shape[1]
    return rows.reshape(M, K // 32, 8, 4).permute(0, 1, 3, 2).reshape(M, K)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    return gate * (up + 1) / (1 + tl.exp2(gate * (-alpha * LOG2E)))
