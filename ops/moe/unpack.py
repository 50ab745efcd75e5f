"""Turning MXFP4 bits into floats inside a kernel, and the activation between the two products.

The bf16 trick: a nibble `s e e m` spread to bits 15, 8, 7 and 6 of a bf16 reads as its value times 2^-126, zero and
the subnormal included. Shifts and one select move the signs of a byte's two nibbles away from their magnitudes, and the
mask 0x81c0 then takes each out. A multiplication applies the scale. All of 2^126 would overflow the scale, so 2^32 of
it is left for the accumulator. That is exact for scale bytes 33 to 160 (2^-94 to 2^33). Smaller scales fade to zero and
larger ones give NaN.
"""

import triton
import triton.language as tl

HEADROOM = tl.constexpr(2.0**32)
FOLDED_EXPONENT = tl.constexpr(126 - 32)
LOG2E = tl.constexpr(1.4426950408889634)
# From a word and two scales to four pairs of bf16: each nibble of the low half with the same one of the high half.
UNPACK = tl.constexpr(
    """{ .reg .b32 a, b, c, d, h, z; mov.b32 z, 0x80008000; shl.b32 a, $4, 2; shl.b32 b, $4, 8; shr.u32 c, $4, 6;
    lop3.b32 b, a, b, 0x88008800, 0xd8; lop3.b32 d, c, $4, 0x88008800, 0xd8; shl.b32 a, b, 4; shl.b32 c, d, 4;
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
def _factors(scales: tl.tensor, BF16_BITS: tl.constexpr) -> tl.tensor:
    if BF16_BITS:
        return folded_scale(scales).to(tl.int16)
    else:
        return tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _planes(words: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr, BF16_BITS: tl.constexpr) -> tl.tuple:
    """The weights in each of an int16's four nibbles, over HEADROOM if `BF16_BITS`."""
    if BF16_BITS:
        return tl.inline_asm_elementwise(
            UNPACK,
            "=r,=r,=r,=r,r,r",
            [words, factors],
            dtype=(tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=2,
        )
    else:
        planes = ()
        for plane in tl.static_range(4):
            planes += ((decode_nibble(words.to(tl.int32) >> 4 * plane) * factors).to(DTYPE),)
        return planes


@triton.jit
def unpack_tile(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, BF16_BITS: tl.constexpr) -> tl.tensor:
    """int16 words [N, K/4] and scales [N, K/32] to weights [N, K] in plane order.

    Plane order puts element 4j + p of a block at 8p + j. It leaves each weight in the thread whose word held it.
    """
    N: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    factors = tl.broadcast_to(_factors(scales, BF16_BITS)[:, :, None], (N, BLOCKS, 8)).reshape(N, BLOCKS * 8)
    p0, p1, p2, p3 = _planes(words, factors, DTYPE, BF16_BITS)
    planes = tl.join(tl.join(p0, p2), tl.join(p1, p3))
    return planes.reshape(N, BLOCKS, 8, 4).permute(0, 1, 3, 2).reshape(N, BLOCKS * 32)


@triton.jit
def unpack_transposed(pairs: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, BF16_BITS: tl.constexpr) -> tl.tensor:
    """Bytes [K/2, N] and scales [K/32, N] to weights [K, N], with element 2j + p of every 16 in row 8p + j."""
    N: tl.constexpr = pairs.shape[1]
    BLOCKS: tl.constexpr = scales.shape[0]
    factors = tl.broadcast_to(_factors(scales, BF16_BITS)[:, None, :], (BLOCKS, 16, N)).reshape(BLOCKS * 16, N)
    planes = _planes(pairs.to(tl.int16), factors, DTYPE, BF16_BITS)
    return tl.join(planes[0], planes[1]).reshape(BLOCKS * 2, 8, N, 2).permute(0, 3, 1, 2).reshape(BLOCKS * 32, N)


@triton.jit
def to_plane_order(rows: tl.tensor) -> tl.tensor:
    """Reorder activations [M, K] to meet `unpack_tile`'s weights."""
    M: tl.constexpr = rows.shape[0]
    K: tl.constexpr = rows.shape[1]
    return rows.reshape(M, K // 32, 8, 4).permute(0, 1, 3, 2).reshape(M, K)


@triton.jit
def _plain_pair(word: tl.tensor, scale: tl.tensor) -> tl.tensor:
    factor = (scale << 16).to(tl.float32, bitcast=True) * 2.0**-63 * 2.0**-63
    low = (decode_nibble(word) * factor).to(tl.int32, bitcast=True)
    high = (decode_nibble(word >> 16) * factor).to(tl.int32, bitcast=True)
    return ((low >> 16) & 0xFFFF) | (high & -65536)


@triton.jit
def unpack_word(word: tl.tensor, scale: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """Eight weights over HEADROOM, in pairs: (0, 4), (1, 5), (2, 6), (3, 7). `scale` is a pair of `folded_scale`."""
    if PTX:
        return tl.inline_asm_elementwise(
            UNPACK,
            "=r,=r,=r,=r,r,r",
            [word, scale],
            dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=True,
            pack=1,
        )
    else:
        return (
            _plain_pair(word, scale),
            _plain_pair(word >> 4, scale),
            _plain_pair(word >> 8, scale),
            _plain_pair(word >> 12, scale),
        )


@triton.jit
def in_unpacked_order(x: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    """Eight inputs, paired as `unpack_word` pairs weights."""
    if PTX:
        return tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, c; prmt.b32 a, $4, $6, 0x5410; prmt.b32 b, $4, $6, 0x7632; prmt.b32 c, $5, $7, 0x5410;
            prmt.b32 $3, $5, $7, 0x7632; mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; }""",
            "=r,=r,=r,=r,r,r,r,r",
            [x[0], x[1], x[2], x[3]],
            dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=True,
            pack=1,
        )
    else:
        return (
            (x[0] & 0xFFFF) | (x[2] << 16),
            ((x[0] >> 16) & 0xFFFF) | (x[2] & -65536),
            (x[1] & 0xFFFF) | (x[3] << 16),
            ((x[1] >> 16) & 0xFFFF) | (x[3] & -65536),
        )


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    return gate * (up + 1) / (1 + tl.exp2(gate * (-alpha * LOG2E)))


@triton.jit
def load_addends(
    Addend: tl.tensor, route: tl.tensor, pair: tl.tensor, wanted: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """For a route's outputs `2 * pair` and the next."""
    if Addend is None:
        return 0.0, 0.0
    else:
        Addend += route * SHAPE.n + 2 * pair
        return tl.load(Addend, wanted).to(tl.float32), tl.load(Addend + 1, wanted).to(tl.float32)


@triton.jit
def store_pair(
    sums: tl.tuple,
    addends: tl.tuple,
    route: tl.tensor,
    pair: tl.tensor,
    wanted: tl.tensor,
    outputs: tl.tuple,
    SHAPE: tl.constexpr,
) -> None:
    """A route's outputs `2 * pair` and the next, which if gated become one."""
    Out, _Addend, alpha, limit = outputs
    upper, lower = sums[0] + addends[0], sums[1] + addends[1]
    if SHAPE.gated:
        tl.store(Out + route * (SHAPE.n // 2) + pair, swiglu(upper, lower, alpha, limit), wanted)
    else:
        tl.store(Out + route * SHAPE.n + 2 * pair, upper, wanted)
        tl.store(Out + route * SHAPE.n + 2 * pair + 1, lower, wanted)
