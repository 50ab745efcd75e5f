import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from gptoss_compile.ops import compiling
from gptoss_compile.ops.norm.reference import reference


@pytest.fixture
def norm(tmp_path, monkeypatch):
    """The norm's kernel with empty caches, and arguments for it."""
    from gptoss_compile.ops.norm.kernels import add_rms_norm_kernel as kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel, "device_caches", type(kernel.device_caches)(kernel.create_binder))
    return kernel, (*torch.randn(2, 3, 96, device="cuda"), torch.randn(96, device="cuda"), 1e-5)


def check(args):
    torch.testing.assert_close(torch.ops.gptoss.add_rms_norm(*args), reference(*args))


@pytest.mark.gpu
def test_a_rehearsal_loads_a_kernel_without_launching_it(norm, monkeypatch):
    import triton

    (kernel, args), launches = norm, []
    torch.ops.gptoss._rms_norm(args[0], *args[2:])  # The first call on a device launches a probe.
    kernel.device_caches.clear()
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", launches.append)
    with compiling.rehearsal(args[0].device):
        torch.ops.gptoss.add_rms_norm(*args)
    (compiled,) = kernel.device_caches[args[0].device.index][0].values()
    assert compiled.module is not None
    assert not launches
    monkeypatch.setattr(kernel, "compile", lambda *_, **__: pytest.fail("it was compiled again"))
    check(args)
    assert len(launches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("rehearsed", [False, True])
@pytest.mark.parametrize(("suffix", "end"), [("cubin", 0), ("cubin", 20), ("cubin", 2000), ("cubin", -1), ("json", 20)])
def test_a_truncated_kernel_is_rebuilt(norm, tmp_path, suffix, end, rehearsed):
    kernel, args = norm
    check(args)
    (file,) = tmp_path.rglob(f"{kernel.__name__}.{suffix}")
    left = file.write_bytes(file.read_bytes()[:end])
    kernel.device_caches.clear()
    compiling._warn_of_damage.cache_clear()
    if rehearsed:
        with compiling.rehearsal(args[0].device):
            torch.ops.gptoss.add_rms_norm(*args)
    with pytest.warns(UserWarning, match="was rebuilt"):
        check(args)
    assert file.stat().st_size > left


CUT_SHORT = """
import os, pathlib, torch, triton
from compile_for import Driver, GPUTarget
from gptoss_compile.ops import compiling, launch

triton.runtime.driver.set_active(Driver(GPUTarget("cuda", 90, 32)))
kernel, rebuilds = launch.probe_kernel, []
compiling._warn_of_damage = lambda: rebuilds.append(1)
for end in (None, None, 0, 2, 20, 2000, -1):
    for file in pathlib.Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin"):
        file.write_bytes(file.read_bytes()[:end])
    kernel.device_caches.clear()
    compiling.run_repairing(kernel, lambda: kernel.run(torch.empty(1), grid=(1,), warmup=True))
    print(len(rebuilds))
"""


@pytest.mark.oldest
@pytest.mark.slow
def test_a_binary_that_was_cut_short_is_caught_before_the_driver_sees_it(tmp_path):
    here = Path(__file__).parent
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", CUT_SHORT], env=environment, cwd=here, text=True)
    assert printed.split() == ["0", "0", "1", "2", "3", "4", "5"]


def test_an_interrupted_rehearsal_leaves_triton_as_it_was(monkeypatch):
    async_compile = pytest.importorskip("triton.runtime._async_compile")

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(async_compile, "as_completed", interrupt)
    with pytest.raises(KeyboardInterrupt), compiling.rehearsal(torch.device("cuda", 0)):
        assert compiling.is_rehearsal()
    assert async_compile.active_mode.get() is None
    assert not compiling.is_rehearsal()


def test_progress_is_told_while_it_lasts(monkeypatch):
    lines = []
    monkeypatch.setattr(compiling, "PATIENCE", 0.01)
    monkeypatch.setattr(compiling.logger, "warning", lines.append)
    with compiling.progress(lambda: "busy"):
        deadline = time.monotonic() + 10
        while not lines and time.monotonic() < deadline:
            time.sleep(0.01)
    assert lines[0] == "gptoss_compile: busy"


@pytest.mark.slow
def test_a_rehearsal_keeps_what_loads_and_forgets_what_fails():
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("rehearse.py")]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["[]", "[('CompiledKernel', 0)]"], result.stderr[-3000:]
