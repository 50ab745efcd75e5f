"""Warp-level steps for the few-token kernel, each as PTX and as plain Triton that says what the PTX does.

Every tensor here has exactly one element for each thread of the program, so element i lives in thread i. An int32
holds two bf16. Triton's interpreter runs the plain forms.
"""

import triton
import triton.language as tl

from .unpack import UNPACK, decode_nibble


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
            "ld.global.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            [Words.to(tl.int64)],
            dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
    else:
        return tl.load(Words), tl.load(Words + 1), tl.load(Words + 2), tl.load(Words + 3)


@triton.jit
def pin_loads(PTX: tl.constexpr) -> None:
    """Keep the loads before this point from being moved to their first use, as ptxas would to save registers.

    The instruction only signals a profiler's counter, but ptxas moves no load across it.
    """
    if PTX:
        tl.inline_asm_elementwise("pmevent 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def _low(pair: tl.tensor) -> tl.tensor:
    return (pair << 16).to(tl.float32, bitcast=True)


@triton.jit
def _high(pair: tl.tensor) -> tl.tensor:
    return (pair & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _plain_pair(word: tl.tensor, scale: tl.tensor) -> tl.tensor:
    factor = _low(scale) * 2.0**-63 * 2.0**-63
    low = (decode_nibble(word) * factor).to(tl.int32, bitcast=True)
    high = (decode_nibble(word >> 16) * factor).to(tl.int32, bitcast=True)
    return ((low >> 16) & 0xFFFF) | (high & -65536)


@triton.jit
def unpack_word(word: tl.tensor, scale: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """Eight weights over HEADROOM, as the pairs (0, 4), (1, 5), (2, 6) and (3, 7). `scale` is a pair of `folded_scale`."""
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
