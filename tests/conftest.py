import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Spares each process half a minute of probing the C++ compiler.

import interpreter

from gptoss_compile.compile import compiler
from gptoss_compile.ops import target


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def lowering(request, monkeypatch):
    if not request.node.get_closest_marker("inductor"):
        monkeypatch.setattr(compiler, "inductor", lambda module, inputs, log: module.forward)


@pytest.fixture
def through_autograd(request, lowering, monkeypatch):
    """Checkpointing takes effect where the graph is split into forward and backward."""
    if not request.node.get_closest_marker("inductor"):
        monkeypatch.setattr(compiler, "inductor", lambda *a: torch._dynamo.lookup_backend("aot_eager")(*a[:2]))


@pytest.fixture
def kernel_device(monkeypatch):
    """A device on which the ops run their Triton kernels: the GPU, or else the CPU through Triton's interpreter."""
    if torch.cuda.is_available():
        return "cuda"
    interpreter.correct(monkeypatch)
    stock = target.has_kernels
    for name, module in list(sys.modules.items()):
        if name.startswith("gptoss_compile.ops.") and getattr(module, "has_kernels", None) is stock:
            monkeypatch.setattr(module, "has_kernels", lambda x: x.dtype in target.KERNEL_DTYPES)
    return "cpu"


@pytest.fixture(params=["portable", "kernels"])
def device(request):
    """A device for each implementation of an op."""
    return request.getfixturevalue("kernel_device") if request.param == "kernels" else "cpu"


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
