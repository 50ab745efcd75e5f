import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gptoss_compile import ops

SHARED_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
SOURCE = "".join(file.read_text() for file in Path(ops.__file__).parent.rglob("*.py"))
KERNELS = set(re.findall(r"def (\w+_kernel)\(", SOURCE))


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=() if name == "sm_90" else pytest.mark.slow) for name in SHARED_KIB]
)
def test_every_kernel_compiles_and_fits(target):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), target]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = re.findall(r"^(\w+) (\d+)$", result.stdout, re.MULTILINE)
    unused = set() if target.startswith("sm_") else {"moe_few_kernel", "moe_lone_kernel"}  # They are written in PTX.
    assert {name for name, _ in compiled} == KERNELS - unused
    assert [name for name, shared in compiled if int(shared) > 1024 * SHARED_KIB[target]] == []


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on the PATH")
def test_no_kernel_reads_or_writes_out_of_bounds():
    sanitizer = ["compute-sanitizer", "--target-processes=application-only", "--launch-timeout=0", "--error-exitcode=1"]
    command = [*sanitizer, sys.executable, Path(__file__).with_name("odd_sizes.py")]
    own_allocations = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=os.environ | own_allocations, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(result.stdout.split()) >= KERNELS
