"""Rehearse a kernel for a GPU that need not be here, with a loader that fails once, and print what Triton holds."""

import contextlib
from types import SimpleNamespace

import torch
from compile_for import pretend
from triton.compiler import CompiledKernel

from gptoss_compile.ops import compiling
from gptoss_compile.ops.norm.kernels import add_rms_norm_kernel

failures = [RuntimeError("the image is invalid")]


def load(kernel):
    if failures:
        raise failures.pop()
    kernel.module = 0


pretend("sm_90")
CompiledKernel._init_handles, CompiledKernel.__del__ = load, lambda _: None
torch.cuda.device = lambda _: contextlib.nullcontext()
torch.cuda.current_stream = lambda: SimpleNamespace(query=lambda: True)
x = torch.empty(3, 96)
for _ in range(2):
    with compiling.rehearsal(x.device):
        torch.ops.gptoss.add_rms_norm(x, x, x[0], 1e-5)
        torch.ops.gptoss.add_rms_norm(x, x, x[0], 1e-5)
    print([(type(kernel).__name__, kernel.module) for kernel in add_rms_norm_kernel.device_caches[0][0].values()])
