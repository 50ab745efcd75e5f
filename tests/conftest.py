import collections
import functools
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

import graph_simulator
import interpreter

from benchmarks.harness import free_memory
from gptoss_compile.compile import traces
from gptoss_compile.ops import target
from gptoss_compile.passes import fusion, pattern
from gptoss_compile.runtime.cuda_graphs import CudaGraphCache

ROUTES = ["replayed"] if torch.cuda.is_available() else ["direct", "replayed"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    counts = collections.Counter()
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        route = getattr(item, "callspec", None) and item.callspec.params.get("route")
        if route and len(ROUTES) > 1 and len(item.callspec.params) > 1:  # A test's cases take the routes in turn.
            counts[key := (item.function, route)] += 1
            if ROUTES[counts[key] % 2] != route:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def card_given_back(request):
    """Workers share the card, so none may keep what its largest test took."""
    yield
    if request.node.get_closest_marker("gpu"):
        free_memory(torch.device("cuda"))


@pytest.fixture
def replays(monkeypatch):
    """Short calls run as CUDA graphs, simulated without a GPU. The list gets an entry for each replay."""
    if not torch.cuda.is_available():
        graph_simulator.install(monkeypatch)
    seen, capture = [], CudaGraphCache.capture

    def counted(self, body):
        replay = capture(self, body)
        return lambda: seen.append(1) or replay()

    monkeypatch.setattr(CudaGraphCache, "capture", counted)
    return seen


@pytest.fixture(params=ROUTES)
def route(request):
    """Each way in which this machine can run a short call."""
    if request.param == "replayed":
        request.getfixturevalue("replays")
    return request.param


@pytest.fixture
def retraced(monkeypatch):
    """No graph or pattern is shared with other tests."""
    monkeypatch.setattr(traces, "_traces", type(traces._traces)())
    fresh = functools.cache(pattern.traced.__wrapped__)
    for module in (pattern, fusion):
        monkeypatch.setattr(module, "traced", fresh)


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
