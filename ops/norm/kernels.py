"""The Triton kernels of the norms: one program a row."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, prefetch, wait_for_previous

WIDEST_BLOCK = 8192  # Wider rows are read twice, a block at a time.


@triton.jit
def add_block(X: tl.tensor, Residual: tl.tensor, at: tl.tensor, residual_at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The sum in fp32, after the rounding that stock's add gives it."""
    x = tl.load(X + at, inside, 0.0)
    if Residual is not None:
        x = (x.to(tl.float32) + tl.load(Residual + residual_at, inside, 0.0).to(tl.float32)).to(x.dtype)
    return x.to(tl.float32)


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
    """Residual and Total may both be None."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x_row, residual_row = row * x_stride, row * residual_stride
    prefetch(Weight, tl.where(row == 0, WIDTH, 0), OVERLAP)
    wait_for_previous(OVERLAP, EARLY=True)
    squares = tl.zeros((BLOCK,), tl.float32)
    if WIDTH > BLOCK:
        for start in range(0, WIDTH, BLOCK):
            part = add_block(
                X, Residual, x_row + start + columns, residual_row + start + columns, start + columns < WIDTH
            )
            squares += part * part
    for done in tl.static_range(0, WIDTH, BLOCK):
        at = done + columns
        weight = tl.load(Weight + at, at < WIDTH).to(tl.float32)
        total = add_block(X, Residual, x_row + at, residual_row + at, at < WIDTH)
        if Total is not None:
            tl.store(Total + row * WIDTH + at, total, at < WIDTH)
        inverse = tl.rsqrt(tl.sum(squares if WIDTH > BLOCK else total * total) / WIDTH + eps)
        tl.store(Normed + row * WIDTH + at, weight * (total * inverse), at < WIDTH)


@triton.jit
def rms_norm_backward_kernel(
    DNormed: tl.tensor,
    DTotal: tl.tensor,
    Total: tl.tensor,
    Weight: tl.tensor,
    DX: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    wait_for_previous(OVERLAP)
    total = tl.load(Total + at, inside, 0.0).to(tl.float32)
    d_unit = tl.load(DNormed + at, inside, 0.0).to(tl.float32) * tl.load(Weight + columns, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    unit = total * inverse
    d_x = inverse * (d_unit - unit * (tl.sum(d_unit * unit) / WIDTH))
    if DTotal is not None:
        d_x += tl.load(DTotal + at, inside, 0.0).to(tl.float32)
    tl.store(DX + at, d_x, inside)


def fits_one_block(x: Tensor) -> bool:
    return x.shape[-1] <= WIDEST_BLOCK


def _as_rows(x: Tensor) -> Tensor:
    """`x` as [rows, width] with adjacent columns: a view where there is one."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _tiles(width: int) -> dict[str, int]:
    block = min(triton.next_power_of_2(width), WIDEST_BLOCK)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def forward(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, rows = x.new_empty(x.shape), _as_rows(x)
    total, added = (None, None) if residual is None else (x.new_empty(x.shape), _as_rows(residual))
    launch(
        add_rms_norm_kernel, (len(rows),), rows, added, weight.contiguous(), normed, total,
        rows.stride(0), 0 if added is None else added.stride(0), eps, **_tiles(x.shape[-1]),
    )  # fmt: skip
    return normed, x if total is None else total


def backward(d_normed: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    d_x, inputs = total.new_empty(total.shape), (d_normed, d_total, total, weight)
    dense = (None if tensor is None else tensor.contiguous() for tensor in inputs)
    launch(rms_norm_backward_kernel, (total.shape[:-1].numel(),), *dense, d_x, eps, **_tiles(total.shape[-1]))
    return d_x
