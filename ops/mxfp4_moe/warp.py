"""Warp-level steps for the few-token kernel, each as PTX and as plain Triton that says what the PTX does.

Every tensor here has exactly one element for each thread of the program, so element i lives in thread i. An int32
holds two bf16. Triton's interpreter runs the plain forms.
"""

import triton
import triton.language as tl

from .unpack import decode_nibble


@triton.jit
def load_16_bytes(Words: tl.tensor, wanted: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """Four int32, which are undefined where they are not wanted."""
    if PTX:
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.u32 p, $5, 0; @p ld.global.v4.b32 {$0, $1, $2, $3}, [$4]; }",
            "=r,=r,=r,=r,l,r",
            [Words.to(tl.int64), wanted.to(tl.int32)],
            dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
    else:
        return tl.load(Words, wanted), tl.load(Words + 1, wanted), tl.load(Words + 2, wanted), tl.load(Words + 3, wanted)


@triton.jit
def stream_16_bytes(Words: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """Four int32 of weights, which are read once and should not push activations out of L1."""
    if PTX:
        return tl.inline_asm_elementwise(
            "ld.global.nc.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4];" if PTX == 1 else
            "ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];" if PTX == 2 else
            "ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];" if PTX == 3 else
            "ld.global.nc.L1::evict_first.L2::128B.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            [Words.to(tl.int64)],
            dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
    else:
        return tl.load(Words), tl.load(Words + 1), tl.load(Words + 2), tl.load(Words + 3)


@triton.jit
def _low(pair: tl.tensor) -> tl.tensor:
    return (pair << 16).to(tl.float32, bitcast=True)


@triton.jit
def _high(pair: tl.tensor) -> tl.tensor:
    return (pair & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _plain_pair(byte: tl.tensor, scale: tl.tensor) -> tl.tensor:
    factor = _low(scale) * 2.0**-63 * 2.0**-63
    low = (decode_nibble(byte) * factor).to(tl.int32, bitcast=True)
    high = (decode_nibble(byte >> 4) * factor).to(tl.int32, bitcast=True)
    return ((low >> 16) & 0xFFFF) | (high & -65536)


@triton.jit
def unpack_word(word: tl.tensor, scale: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """Eight weights over HEADROOM, as four pairs in order. `scale` is a pair of `folded_scale`."""
    if PTX:
        return tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, c, d, l, h, z; mov.b32 z, 0x80008000;
            and.b32 l, $4, 0x0f0f0f0f; shr.u32 h, $4, 4; and.b32 h, h, 0x0f0f0f0f;
            prmt.b32 a, l, h, 0x8480; prmt.b32 b, l, h, 0x8581; prmt.b32 c, l, h, 0x8682; prmt.b32 d, l, h, 0x8783;
            mul.lo.u32 a, a, 0x1040; mul.lo.u32 b, b, 0x1040; mul.lo.u32 c, c, 0x1040; mul.lo.u32 d, d, 0x1040;
            and.b32 a, a, 0x81c081c0; and.b32 b, b, 0x81c081c0; and.b32 c, c, 0x81c081c0; and.b32 d, d, 0x81c081c0;
            mov.b32 h, $5; fma.rn.bf16x2 $0, a, h, z; fma.rn.bf16x2 $1, b, h, z;
            fma.rn.bf16x2 $2, c, h, z; fma.rn.bf16x2 $3, d, h, z; }""",
            "=r,=r,=r,=r,r,r",
            [word, scale],
            dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=True,
            pack=1,
        )
    else:
        return (
            _plain_pair(word, scale),
            _plain_pair(word >> 8, scale),
            _plain_pair(word >> 16, scale),
            _plain_pair(word >> 24, scale),
        )


@triton.jit
def _plain_products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    WARPS: tl.constexpr = a.shape[0] // 32
    a, b = a.reshape(WARPS, 8, 1, 4), b.reshape(WARPS, 1, 8, 4)
    return tl.sum(_low(a) * _low(b) + _high(a) * _high(b), 3).reshape(WARPS * 32, 2)


@triton.jit
def mma(a: tl.tuple, b: tl.tuple, c: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    """A warp's 16 x 16 weights times 8 tokens, added to `c`.

    Lane 4g + t gives four inputs of two weight rows, (a0, a2) and (a1, a3), and the same inputs of token g.
    It gets the first row's sums for tokens 2t and 2t + 1, then the second row's.
    """
    if PTX:
        return tl.inline_asm_elementwise(
            """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
            {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};""",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]],
            dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=False,
            pack=1,
        )
    else:
        c0, c1 = (_plain_products(a[0], b[0]) + _plain_products(a[2], b[1])).split()
        c2, c3 = (_plain_products(a[1], b[0]) + _plain_products(a[3], b[1])).split()
        return c[0] + c0, c[1] + c1, c[2] + c2, c[3] + c3
