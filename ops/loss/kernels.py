"""The same steps as kernels, which make no fp32 copy of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, wait_for_previous

BLOCK = tl.constexpr(4096)


@triton.jit
def log_sum_exp_kernel(Logits: tl.tensor, Lse: tl.tensor, WIDTH: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    Logits += tl.program_id(0).to(tl.int64) * WIDTH
    wait_for_previous(OVERLAP)
    row_max, row_sum = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    for done in range(0, WIDTH, BLOCK):
        column = done + tl.arange(0, BLOCK)
        logits = tl.load(Logits + column, column < WIDTH, float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(logits))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(logits - new_max))
        row_max = new_max
    tl.store(Lse + tl.program_id(0), row_max + tl.log(row_sum))


@triton.jit
def logit_gradients_kernel(
    Logits: tl.tensor,
    Lse: tl.tensor,
    Targets: tl.tensor,
    DLosses: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(OVERLAP)
    shares = tl.exp(tl.load(Logits + row * WIDTH + column, column < WIDTH).to(tl.float32) - tl.load(Lse + row))
    gradients = tl.where(column == tl.load(Targets + row), shares - 1, shares) * tl.load(DLosses + row)
    tl.store(Logits + row * WIDTH + column, gradients, column < WIDTH)


def log_sum_exp(logits: Tensor) -> Tensor:
    lse = logits.new_empty(len(logits), dtype=torch.float32)
    launch(log_sum_exp_kernel, (len(logits),), logits, lse, logits.shape[1], num_warps=8)
    return lse


def logit_gradients(logits: Tensor, lse: Tensor, targets: Tensor, d_losses: Tensor) -> Tensor:
    """Overwrites the logits."""
    grid = len(logits), triton.cdiv(logits.shape[1], BLOCK.value)
    launch(logit_gradients_kernel, grid, logits, lse, targets.contiguous(), d_losses.contiguous(), logits.shape[1])
    return logits
