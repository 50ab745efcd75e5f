"""Running a step as a CUDA graph."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class Recorder:
    """Each graph takes over the memory of the one before it, which must not be replayed again."""

    def __init__(self) -> None:
        self.latest: dict[torch.device, torch.cuda.CUDAGraph] = {}

    def run_and_record(self, body: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], Tensor]]:
        """The result of `body`, and a function that does the same again. That one overwrites its previous result."""
        side, main, graph = _side_stream(device), torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
        previous = self.latest.pop(device, None)
        # Autocast's cached copies of weights would be freed while the graph still read them.
        uncached = torch.autocast("cuda", None, torch.is_autocast_enabled("cuda"), cache_enabled=False)
        side.wait_stream(main)
        with torch.cuda.device(device), torch.cuda.stream(side), uncached:
            try:
                result = body()  # Outside the capture, so that kernels compile and libraries allocate.
                graph.capture_begin(previous.pool() if previous else None, capture_error_mode="thread_local")
                try:
                    recorded = body()
                finally:
                    graph.capture_end()
            finally:
                main.wait_stream(side)
        self.latest[device] = graph

        def replay() -> Tensor:
            graph.replay()
            return recorded

        return result, replay
