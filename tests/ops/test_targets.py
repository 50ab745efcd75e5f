import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gptoss_compile import ops
from gptoss_compile.ops.target import target_of

SHARED_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
PARTS = {  # Of compile_for.py, and the files whose kernels each must reach.
    "attention": ["attention/decode.py", "attention/prefill.py", "attention/backward.py"],
    "paged": ["attention/paged_kernels.py", "sampling/*.py"],
    "projections": ["linear/*.py"],
    "norms": ["norm/*.py", "loss/*.py", "moe/router_kernels.py"],
    "experts": ["moe/[!r]*.py", "packed/kernels.py"],
}
STREAMED = "moe_streamed_kernel"
IN_PTX = {"moe_few_kernel", "moe_single_kernel", STREAMED}
STREAMING = {"paged_attention_kernel", "qkv_kernel", "linear_kernel", STREAMED}


def kernels_in(*patterns):
    files = [file for pattern in patterns for file in Path(ops.__file__).parent.glob(pattern)]
    return {
        name for file in files for name in re.findall(r"@(?:triton|gluon)\.jit.*\ndef (\w+_kernel)\(", file.read_text())
    }


KERNELS = kernels_in("**/*.py")


def compiled_for(target, part, *options):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), target, part, *options]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    replaced = {"moe_few_kernel" if target == "sm_90" else STREAMED}
    unused = replaced if target.startswith("sm_") and "fp32" not in options else IN_PTX
    assert {kernel["name"] for kernel in compiled} >= kernels_in(*PARTS[part]) - unused
    assert [kernel for kernel in compiled if kernel["shared"] > 1024 * SHARED_KIB[target]] == []
    return compiled


def test_the_parts_have_every_kernel():
    assert kernels_in(*(file for files in PARTS.values() for file in files)) == KERNELS - {"probe_kernel"}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("variants", ["some", pytest.param("all", marks=pytest.mark.slow)])
def test_every_kernel_compiles_for_hopper_and_fits(part, variants):
    for kernel in compiled_for("sm_90", part, variants):
        assert not kernel["hazard"], kernel
        if kernel["name"] == STREAMED:  # With fewer, its multipliers would wait for registers for ever.
            assert kernel["registers"] == 128, kernel
        if kernel["name"] in STREAMING:
            assert kernel["spilled"] == 0, kernel
            assert 16 in kernel["copies"] or kernel["vectors"] > kernel["scalars"], kernel


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    ("target", "dtype"),
    [*((name, "bf16") for name in SHARED_KIB if name != "sm_90"), ("sm_89", "fp32"), ("sm_90", "fp32")],
)
def test_every_kernel_compiles_elsewhere_and_fits(target, dtype, part):
    assert not any(kernel.get("hazard") for kernel in compiled_for(target, part, dtype))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on the PATH")
def test_no_kernel_reads_or_writes_out_of_bounds():
    sanitizer = ["compute-sanitizer", "--target-processes=application-only", "--launch-timeout=0", "--error-exitcode=1"]
    command = [*sanitizer, sys.executable, Path(__file__).with_name("odd_sizes.py")]
    own_allocations = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=os.environ | own_allocations, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(result.stdout.split()) >= KERNELS - (set() if target_of(torch.device("cuda")).hopper else {STREAMED})
