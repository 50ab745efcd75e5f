"""Warp-level steps for the few-token kernels, each as PTX and as plain Triton that says what the PTX does.

Every tensor here has exactly one element for each thread of the program, so element i lives in thread i. An int32
holds two bf16. Triton's interpreter runs the plain forms.
"""

import triton
import triton.language as tl

ROWS = tl.constexpr(16)  # Of weights, in one `mma`.
COLUMNS = tl.constexpr(8)  # Tokens.


@triton.jit
def load_16_bytes(Words: tl.tensor, wanted: tl.tensor, PTX: tl.constexpr, ZEROS: tl.constexpr = False) -> tl.tuple:
    """Four int32. Where they are not wanted they are undefined, or in PTX `ZEROS`."""
    if PTX:
        CLEAR: tl.constexpr = "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;" if ZEROS else ""
        return tl.inline_asm_elementwise(
            f"{{ .reg .pred p; setp.ne.u32 p, $5, 0; {CLEAR} @p ld.global.v4.b32 {{$0, $1, $2, $3}}, [$4]; }}",
            "=r,=r,=r,=r,l,r",
            [Words.to(tl.int64), wanted.to(tl.int32)],
            dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
    else:
        return (
            tl.load(Words, wanted),
            tl.load(Words + 1, wanted),
            tl.load(Words + 2, wanted),
            tl.load(Words + 3, wanted),
        )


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
