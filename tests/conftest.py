import collections
import functools
import os
import random
import sys
from unittest import mock

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Spares each process half a minute of probing the C++ compiler.

import interpreter

from benchmarks.harness import free_memory
from gptoss_compile.compile import traces
from gptoss_compile.engine.runner import Runner
from gptoss_compile.hf import own_loop
from gptoss_compile.ops import target
from gptoss_compile.passes import fusion, pattern
from gptoss_compile.runtime import cuda_graphs
from gptoss_compile.runtime.cuda_graphs import CudaGraphCache

ROUTES = ["replayed"] if torch.cuda.is_available() else ["direct", "replayed"]


def left_to_the_full_run(cases):
    """Of one test's cases: each takes one of the routes, and `quick_cases` keeps a seeded sample."""
    counts, quick = collections.Counter(), []
    for case in cases:
        params = case.callspec.params if hasattr(case, "callspec") else {}
        counts[route := params.get("route")] += 1
        is_in_turn = route is None or len(params) == 1 or route == ROUTES[counts[route] % len(ROUTES)]
        if is_in_turn and not (case.get_closest_marker("skip") or case.get_closest_marker("slow")):
            quick.append(case)
    if (mark := cases[0].get_closest_marker("quick_cases")) and quick and not torch.cuda.is_available():
        quick = random.Random(0).sample(quick, min(*mark.args, len(quick)))
    return [case for case in cases if case not in quick and not case.get_closest_marker("skip")]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.function].append(item)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    for cases in tests.values():
        for case in left_to_the_full_run(cases):
            case.add_marker(pytest.mark.slow)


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
    """A CPU replays calls as long as a GPU does, so a stale graph fails there too. The list counts the replays."""
    if not torch.cuda.is_available():
        most_tokens = cuda_graphs.most_tokens
        monkeypatch.setattr(cuda_graphs, "most_tokens", lambda _: most_tokens(torch.device("cuda")))
        monkeypatch.setattr(own_loop, "GUESSES_ON", {"cpu"})
    seen, capture = [], CudaGraphCache.capture

    def counted(self, body):
        replay = capture(self, body)
        return lambda: seen.append(1) or replay()

    monkeypatch.setattr(CudaGraphCache, "capture", counted)
    return seen


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    """Each way in which this machine can run a short call."""
    if request.param == "replayed":
        request.getfixturevalue("replays")
    else:
        monkeypatch.setattr(cuda_graphs, "MOST_TOKENS", 0)
    return request.param


@pytest.fixture
def directly():
    """Counts the steps that skip stock's two forwards."""
    with mock.patch.object(Runner, "logits", autospec=True, side_effect=Runner.logits) as counted:
        yield counted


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
