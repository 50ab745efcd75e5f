"""The Triton kernel of `add_rms_norm`: one program a row."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import follow, launch, prefetch

WIDEST_BLOCK = 8192  # Wider rows are read twice, a block at a time.


@triton.jit
def add_block(X: tl.tensor, Residual: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The sum in fp32, after the rounding that stock's add gives it."""
    x = tl.load(X + columns, columns < WIDTH, 0.0)
    residual = tl.load(Residual + columns, columns < WIDTH, 0.0)
    return (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype).to(tl.float32)


@triton.jit
def add_rms_norm_kernel(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    Normed: tl.tensor,
    Total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    X += row * x_stride
    Residual += row * residual_stride
    Normed += row * WIDTH
    Total += row * WIDTH
    columns = tl.arange(0, BLOCK)
    prefetch(Weight, tl.where(row == 0, WIDTH, 0), OVERLAP)
    follow(OVERLAP, EARLY=True)
    if WIDTH <= BLOCK:
        weight = tl.load(Weight + columns, columns < WIDTH).to(tl.float32)
        total = add_block(X, Residual, columns, WIDTH)
        tl.store(Total + columns, total, columns < WIDTH)
        inverse = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
        tl.store(Normed + columns, weight * (total * inverse), columns < WIDTH)
    else:
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            total = add_block(X, Residual, start + columns, WIDTH)
            squares += total * total
        inverse = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
        for start in range(0, WIDTH, BLOCK):
            at = start + columns
            total = add_block(X, Residual, at, WIDTH)
            tl.store(Total + at, total, at < WIDTH)
            tl.store(Normed + at, tl.load(Weight + at, at < WIDTH).to(tl.float32) * (total * inverse), at < WIDTH)


def as_rows(x: Tensor) -> Tensor:
    """`x` as [rows, width] with adjacent columns: a view where there is one."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def forward(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
    x, residual = as_rows(x), as_rows(residual)
    rows, width = x.shape
    block = min(triton.next_power_of_2(width), WIDEST_BLOCK)
    launch(
        add_rms_norm_kernel, (rows,), x, residual, weight.contiguous(), normed, total,
        x.stride(0), residual.stride(0), eps, width, block, num_warps=min(max(block // 256, 1), 16),
    )  # fmt: skip
    return normed, total
