import weakref

import pytest
import torch

from benchmarks.harness import free_memory
from gptoss_compile.log import Log
from gptoss_compile.runtime.cuda_graphs import CudaGraphCache

pytestmark = pytest.mark.gpu


def captured(body, x):
    graphs = CudaGraphCache(x.device, Log())

    def run():
        return graphs.run("key", lambda values: {"y": body(values["x"])}, {"x": x}, (1, len(x)), len(x))["y"].whole

    run(), run()
    assert graphs.entries["key"].replay
    return run


def test_a_graph_outlives_those_of_another_model(monkeypatch):
    """Freeing a graph frees cuBLAS's workspace here, as it does in torch 2.12 to 2.14."""
    stock, clear = torch.cuda.CUDAGraph, torch._C._cuda_clearCublasWorkspaces

    def clearing():
        weakref.finalize(graph := stock(), clear)
        return graph

    clear()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", clearing)
    x, weight = (torch.randn(shape, device="cuda").bfloat16() for shape in ((16, 65536), (65536, 64)))
    first, second = (captured(lambda x: x @ weight, x) for _ in range(2))  # So long a sum is split, in the workspace.
    del first
    free_memory(x.device)
    assert torch.equal(second(), x @ weight)


def test_no_stream_of_a_users_is_captured():
    seen = []
    captured(lambda x: seen.append(torch.cuda.current_stream()) or x + 1, torch.ones(4, 1, device="cuda"))
    assert seen[1] not in [seen[0], *(torch.cuda.Stream() for _ in range(64))]
