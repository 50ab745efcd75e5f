"""The gradient of every expert's dense weight, in one launch that never waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import dot_precision, launch, wait_for_previous
from ..target import target_of


@triton.jit
def moe_weight_gradient_kernel(
    Out: tl.tensor,
    Inputs: tl.tensor,
    DResults: tl.tensor,
    Order: tl.tensor,
    Starts: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    ROUTES_PER_RESULT: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program sums one tile of one expert's gradient over that expert's routes, `STEP` at a time."""
    wait_for_previous(OVERLAP)
    expert = tl.program_id(2).to(tl.int64)
    k, n = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.program_id(0) * TILE + tl.arange(0, TILE)
    first, end = tl.load(Starts + expert), tl.load(Starts + expert + 1)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(first, end, STEP):
        place = start + tl.arange(0, STEP)
        route, mine = tl.load(Order + place, place < end, 0)[:, None], (place < end)[:, None]
        inputs = tl.load(Inputs + route // ROUTES_PER_INPUT * K + k[None, :], mine & (k < K)[None, :], 0)
        d_results = tl.load(DResults + route // ROUTES_PER_RESULT * N + n[None, :], mine & (n < N)[None, :], 0)
        total = tl.dot(tl.trans(inputs), d_results, total, input_precision=PRECISION)
    Tile, inside = Out + (expert * K + k[:, None]) * N + n[None, :], (k < K)[:, None] & (n < N)[None, :]
    tl.store(Tile, (total + tl.load(Tile, inside, 0).to(tl.float32)).to(Out.dtype.element_ty), inside)


def add_weight_gradient(out: Tensor, inputs: Tensor, d_results: Tensor, chosen: Tensor) -> None:
    """As the reference."""
    (count, k, n), (ordered, order) = out.shape, chosen.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count + 1, dtype=chosen.dtype, device=out.device), out_int32=True)
    tile, step = (128, 64) if target_of(out.device).hopper and inputs.itemsize == 2 else (64, 32)
    launch(
        moe_weight_gradient_kernel, (triton.cdiv(n, tile), triton.cdiv(k, tile), count), out, inputs.contiguous(),
        d_results.contiguous(), order, starts, k, n, len(chosen) // len(inputs), len(chosen) // len(d_results),
        tile, step, dot_precision(inputs.dtype), num_warps=tile // 16,
    )  # fmt: skip
