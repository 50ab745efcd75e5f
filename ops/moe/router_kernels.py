"""The router of a few tokens: its logits in the norm's kernel, and then top-k with softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..compiling import is_rehearsal
from ..launch import launch, prefetch, wait_for_previous
from ..norm.kernels import add_block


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
    Rounded: tl.tensor,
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
    wait_for_previous(OVERLAP, EARLY=True)
    rows = tl.minimum(expert, EXPERTS - 1)
    router = tl.load(Router + rows[:, None] * WIDTH + columns[None, :], inside[None, :], 0.0)
    bias = tl.load(Bias + rows).to(tl.float32)
    weight = tl.load(Weight + columns, inside, 0.0).to(tl.float32)
    total = add_block(X, Residual, token * WIDTH + columns, token * WIDTH + columns, inside)
    normed = weight * (total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps))
    logits = tl.sum(router.to(tl.float32) * normed[None, :], 1) + bias
    tl.store(Logits + token * EXPERTS + expert, logits, expert < EXPERTS)
    tl.store(Rounded + token * EXPERTS + expert, logits, expert < EXPERTS)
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
    wait_for_previous(OVERLAP, EARLY=True)
    logits = tl.load(Logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    logits = tl.where(logits == logits, logits, float("inf"))
    mine, other = logits[:, None], logits[None, :]
    place = tl.sum(((other > mine) | ((other == mine) & (expert[None, :] < expert[:, None]))).to(tl.int32), 1)
    shares = tl.where(place < TOP_K, tl.exp(logits - tl.max(logits)), 0.0)
    tl.store(Weights + token * TOP_K + place, shares / tl.sum(shares), place < TOP_K)
    tl.store(Indices + token * TOP_K + place, expert, place < TOP_K)


def norm_logits(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, router: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The normed sum, the sum, and the logits in x's dtype and in fp32."""
    (experts, width), tokens = router.shape, x.shape[:-1].numel()
    normed, total, rounded = x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(tokens, experts)
    logits, step = torch.empty_like(rounded, dtype=torch.float32), 1 if tokens <= 8 else 4
    launch(
        norm_logits_kernel, (triton.cdiv(experts, step), tokens),
        *(t.contiguous() for t in (x, residual, weight, router, bias)), normed, total, logits, rounded, eps,
        experts, width, triton.next_power_of_2(width), step, num_warps=4 if tokens > 1 and width <= 4096 else 8,
    )  # fmt: skip
    return normed, total, rounded, logits


def top_k_softmax(logits: Tensor, top_k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights, indices = (logits.new_empty(tokens, top_k, dtype=kind) for kind in (dtype, torch.int64))
    launch(top_k_kernel, (tokens,), logits, weights, indices, experts, top_k, num_warps=1 if experts <= 32 else 8)
    return weights, indices.zero_() if is_rehearsal() else indices  # PyTorch's kernels would trip over garbage.
