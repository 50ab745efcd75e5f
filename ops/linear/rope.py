"""RoPE inside a kernel, and as one."""

import triton
import triton.language as tl

from ..launch import wait_for_previous


@triton.jit
def rotate(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The multiply-adds are spelled out, so that every kernel rounds alike."""
    first, second, cos, sin = first.to(tl.float32), second.to(tl.float32), cos.to(tl.float32), sin.to(tl.float32)
    return tl.fma(first, cos, second * -sin), tl.fma(second, cos, first * sin)


@triton.jit
def _rotate_heads(
    X: tl.tensor, Out: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr
) -> None:
    head, d = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], tl.arange(0, cos.shape[1])[None, :]
    at, wanted = (tl.program_id(0).to(tl.int64) * HEADS + head) * (2 * HALF) + d, (head < HEADS) & (d < HALF)
    first, second = rotate(tl.load(X + at, wanted), tl.load(X + at + HALF, wanted), cos, sin)
    tl.store(Out + at, first, wanted)
    tl.store(Out + at + HALF, second, wanted)


@triton.jit(do_not_specialize=["angles"])
def rope_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    RotatedQ: tl.tensor,
    RotatedK: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a token. The rows of Cos and Sin repeat after `angles`."""
    d = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    at = (tl.program_id(0) % angles).to(tl.int64) * HALF + d
    wait_for_previous(OVERLAP, EARLY=True)
    cos, sin = tl.load(Cos + at, d < HALF), tl.load(Sin + at, d < HALF)
    _rotate_heads(Q, RotatedQ, cos, sin, HEADS, HALF)
    _rotate_heads(K, RotatedK, cos, sin, KV_HEADS, HALF)
