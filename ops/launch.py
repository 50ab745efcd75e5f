"""Launching Triton kernels so that each overlaps the one before it.

A decode step is some 200 kernels of a few microseconds. With programmatic dependent launch a kernel starts while its
predecessor still runs, and may fetch weights meanwhile. The rule for every kernel: call `wait_for_previous` in every
program before reading an activation or writing anything.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .compiling import is_rehearsal, run_repairing
from .target import target_of


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument, which is a tensor."""
    overlap = target_of(args[0].device).overlap
    if overlap:
        options["launch_pdl"] = True
    run = functools.partial(
        kernel.run, *args, grid=grid, warmup=is_rehearsal(), OVERLAP=overlap, enable_fp_fusion=True, **options
    )
    with torch.cuda.device_of(args[0]):
        run_repairing(kernel, run)


def dot_precision(dtype: torch.dtype) -> str:
    """fp32 products use TF32 only when torch's own would."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr, EARLY: tl.constexpr = False) -> None:
    """Wait for the previous kernel's results, and let the next one start: before the wait if `EARLY`."""
    if OVERLAP:
        if EARLY:
            gdc_launch_dependents()
        gdc_wait()
        if not EARLY:
            gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Ask for `count` elements at `start` to be brought into L2. It reads nothing, so it need not wait."""
    if OVERLAP:
        first = (start.to(tl.int64) + 15) & -16
        size = (((start + count).to(tl.int64) - first) & -16).to(tl.int32)
        tl.inline_asm_elementwise(
            """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;
            @p cp.async.bulk.prefetch.L2.global [$1], $2; }""",
            "=&r,l,r",
            [first, size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_lines(Lines: tl.tensor, wanted: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """As `prefetch`, for the cache line at each pointer."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, 0; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
            "=&r,l,r",
            [Lines.to(tl.int64), wanted.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def probe_kernel(Out: tl.tensor) -> None:
    tl.store(Out, 1)
