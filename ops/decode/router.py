"""The router of a few tokens: its logits in the norm's kernel, and then top-k with softmax."""

import triton
import triton.language as tl

from ..add_rms_norm.kernel import add_block
from ..launch import follow, prefetch


@triton.jit
def norm_logits_kernel(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    Router: tl.tensor,
    Bias: tl.tensor,
    Normed: tl.tensor,
    Total: tl.tensor,
    Logits: tl.tensor,
    eps: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_E: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program norms a token again for its own few experts: that is quicker than a second kernel."""
    token, first = tl.program_id(1), tl.program_id(0) * BLOCK_E
    columns, expert = tl.arange(0, BLOCK), first + tl.arange(0, BLOCK_E)
    inside = columns < WIDTH
    if token == 0:
        prefetch(Router + first * WIDTH, tl.minimum(EXPERTS - first, BLOCK_E) * WIDTH, OVERLAP)
        prefetch(Weight, tl.where(first == 0, WIDTH, 0), OVERLAP)
        prefetch(Bias, tl.where(first == 0, EXPERTS, 0), OVERLAP)
    follow(OVERLAP, EARLY=True)
    rows = tl.minimum(expert, EXPERTS - 1)
    router = tl.load(Router + rows[:, None] * WIDTH + columns[None, :], inside[None, :], 0.0)
    bias = tl.load(Bias + rows).to(tl.float32)
    weight = tl.load(Weight + columns, inside, 0.0).to(tl.float32)
    total = add_block(X + token * WIDTH, Residual + token * WIDTH, columns, WIDTH)
    normed = weight * (total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps))
    logits = tl.sum(router.to(tl.float32) * normed[None, :], 1) + bias
    tl.store(Logits + token * EXPERTS + expert, logits, expert < EXPERTS)
    tl.store(Total + token * WIDTH + columns, total, inside & (first == 0))
    tl.store(Normed + token * WIDTH + columns, normed, inside & (first == 0))


@triton.jit
def top_k_kernel(
    Logits: tl.tensor,
    Weights: tl.tensor,
    Indices: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """An expert's place is the number that beat it. NaN counts as highest, so every slot gets an expert."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    follow(OVERLAP, EARLY=True)
    logits = tl.load(Logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    logits = tl.where(logits == logits, logits, float("inf"))
    mine, other = logits[:, None], logits[None, :]
    place = tl.sum(((other > mine) | ((other == mine) & (expert[None, :] < expert[:, None]))).to(tl.int32), 1)
    shares = tl.where(place < TOP_K, tl.exp(logits - tl.max(logits)), 0.0)
    tl.store(Weights + token * TOP_K + place, shares / tl.sum(shares), place < TOP_K)
    tl.store(Indices + token * TOP_K + place, expert, place < TOP_K)
