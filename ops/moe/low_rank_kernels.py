"""LoRA on the experts for a few routes. The factors are read where they lie, with any strides."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, wait_for_previous


@triton.jit
def moe_low_rank_kernel(
    Rows: tl.tensor,
    Chosen: tl.tensor,
    Factor: tl.tensor,
    Out: tl.tensor,
    expert_stride: tl.tensor,
    input_stride: tl.tensor,
    output_stride: tl.tensor,
    scaling: tl.tensor,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One route's row times its expert's factor [K, N]. One of the two sizes is small."""
    route, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    wait_for_previous(OVERLAP)  # Not early: the expert kernel after it reads the routes before it waits.
    expert = tl.load(Chosen + route)
    Factor += tl.where((expert >= 0) & (expert < EXPERTS), expert, 0) * expert_stride + n[:, None] * output_stride
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for done in tl.static_range(0, K, BLOCK_K):
        k = done + tl.arange(0, BLOCK_K)[None, :]
        row = tl.load(Rows + route // SHARING * K + k, k < K, 0.0).to(tl.float32)
        acc += row * tl.load(Factor + k * input_stride, (k < K) & (n < N)[:, None], 0.0).to(tl.float32)
    tl.store(Out + route * N + n, tl.sum(acc, 1) * scaling, n < N)


def _product(rows: Tensor, chosen: Tensor, factor: Tensor, scaling: float) -> Tensor:
    count, k, n = factor.shape
    out, depth = rows.new_empty(len(chosen), n, dtype=torch.float32), min(triton.next_power_of_2(k), 1024)
    launch(
        moe_low_rank_kernel, (triton.cdiv(n, 1024 // depth), len(chosen)), rows, chosen, factor, out, *factor.stride(),
        scaling, count, len(chosen) // len(rows), k, n, depth, 1024 // depth,
    )  # fmt: skip
    return out


def forward(rows: Tensor, chosen: Tensor, left: Tensor, right: Tensor, scaling: float) -> Tensor:
    return _product(_product(rows.contiguous(), chosen, left, float(scaling)), chosen, right, 1.0)
