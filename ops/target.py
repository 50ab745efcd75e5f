"""What a device can run: the one place that asks."""

import functools
import os
from dataclasses import dataclass

import torch

from . import cpu

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
GENERAL_TILES = "GPTOSS_COMPILE_GENERAL_TILES"  # If set, any NVIDIA card runs what one of compute capability 8.0 does.


@dataclass(frozen=True)
class Target:
    """The features of a GPU that kernels and their tile choices depend on."""

    capability: int = 0  # NVIDIA's compute capability times ten; 0 for ROCm and Triton's interpreter
    processors: int = 8
    wgmma: bool = False  # Whether Triton compiles for Hopper, whatever the tiles.

    @property
    def ptx(self) -> bool:
        """Inline PTX, with bf16 tensor cores."""
        return self.capability >= 80

    @property
    def overlap(self) -> bool:
        """Programmatic dependent launch and bulk prefetch."""
        return self.capability >= 90

    @property
    def hopper(self) -> bool:
        """The chip that tiles are tuned on. Others get tiles that fit in 64 KiB of shared memory."""
        return self.capability == 90


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target()
    card = torch.cuda.get_device_properties(device)
    capability = 0 if torch.version.hip else 10 * card.major + card.minor
    used = min(capability, 80) if os.environ.get(GENERAL_TILES) else capability
    return Target(used, card.multi_processor_count, capability == 90)


def _why_triton_fails(device: torch.device) -> str:
    """It needs a C compiler, Python's headers and a cache that it can write. Trying is the one test of them all."""
    try:
        from .compiling import run_repairing
        from .launch import probe_kernel

        with torch.cuda.device(device):  # Triton 3.9 warns about a launch that leaves the fusion to its default.
            run = functools.partial(probe_kernel[(1,)], enable_fp_fusion=True)
            run_repairing(probe_kernel, lambda: run(torch.empty(1, dtype=torch.int32, device=device)))
    except Exception as error:
        return f"Triton cannot build a kernel ({type(error).__name__}: {str(error).strip()[:200]})"
    return ""


@functools.cache
def why_no_kernels(device: torch.device) -> str:
    """What keeps the Triton kernels off an accelerator, or "" if nothing does or it is none."""
    if device.type in ("cpu", "meta"):
        return ""
    if device.type != "cuda":
        cause = f"there are kernels for CUDA, ROCm and the CPU, but none for {device.type}"
    elif not (torch.version.hip or target_of(device).ptx):
        cause = f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    else:
        cause = _why_triton_fails(device)
    return cause and f"{cause}, so the ops run their portable implementations, which are slower"


def has_kernels(x: torch.Tensor) -> bool:
    """Whether the Triton kernels serve this tensor. If not, the portable implementation does."""
    return x.is_cuda and x.dtype in KERNEL_DTYPES and not why_no_kernels(x.device)


def implementation(device: torch.device, dtype: torch.dtype) -> str:
    """What the ops run on such tensors, in words."""
    if cpu.serves(x := torch.empty(0, dtype=dtype, device=device)):
        return "C++ on cpu"
    if not has_kernels(x):
        return f"portable PyTorch on {device.type}"
    tiles = "tiles tuned for it" if target_of(device).hopper and dtype == torch.bfloat16 else "general tiles"
    return f"Triton on {torch.cuda.get_device_name(device)}, with {tiles}"


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def without_autocast(x: torch.Tensor) -> torch.autocast:
    """A caller's autocast reaches inside an op, where it would narrow the portable forms' fp32 products."""
    return torch.autocast(x.device.type, enabled=False)
