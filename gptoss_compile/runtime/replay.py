"""Running a function of a few tensors as a CUDA graph, with a bounded number of graphs that share their memory."""

import collections
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..diagnostics.log import Log, first_line
from ..state import State
from . import memory

MOST_TOKENS = 2048  # From here on the device takes longer than the launches do. A backward has twice as many.
MOST_GRAPHS = 256
SCRATCH = 4 << 30  # Bytes that a graph may need.
capturing = threading.RLock()  # A capture takes over the device's random generator, so our sampling waits for it.
Body = Callable[..., list[Tensor]]


@functools.cache
def side_stream(main: torch.cuda.Stream, purpose: str) -> torch.cuda.Stream:
    """Kept, since cuBLAS keeps a workspace for each stream that it sees.

    torch hands out the same 32 streams of each priority in turn, and a capture swallows what another thread launches
    on its stream. So this is none of the default priority, which users and the batching manager take.
    """
    return torch.cuda.Stream(main.device, priority=-1)


def bucket(tokens: int) -> int:
    """Small sizes are exact, since each token reads more experts. Then there are eight between powers of two."""
    unit = 1 << max((tokens - 1).bit_length() - 4, 0)
    return -(-tokens // unit) * unit


def can_replay(tokens: int) -> bool:
    """Not where a graph would hide the ops from someone who is watching them."""
    return tokens <= MOST_TOKENS * (1 + torch.is_grad_enabled()) and not torch._C._len_torch_dispatch_stack()


@dataclass
class _Entry:
    inputs: list[Tensor]
    results: list[Tensor]
    replay: Callable[[], None] | None = None
    failed: bool = False


class Replays:
    """For one stream. Inputs and results are copied at once, so graphs can share buffers and scratch memory."""

    def __init__(self, device: torch.device, log: Log) -> None:
        self.device, self.log, self.lock = device, log, threading.RLock()
        self.pool: Any = None  # The first graph, whose memory the others share.
        self.entries: collections.OrderedDict[Any, _Entry] = collections.OrderedDict()
        self.buffers: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self.settled: list[Tensor | None] = [None, None]  # A buffer, and the input that it still holds.

    def _buffer(self, place: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            if (buffer := self.buffers.get((place, shape, dtype))) is None:
                buffer = self.buffers[place, shape, dtype] = torch.zeros(shape, dtype=dtype, device=self.device)
        return buffer

    def _record(self, body: Callable[[], Any]) -> torch.cuda.CUDAGraph:
        # A capture begins by taking a few bytes. If that failed, freeing the graph would abort the process.
        torch.empty(1, device=self.device)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool and self.pool.pool(), capture_error_mode="thread_local")
        try:
            body()
        finally:
            graph.capture_end()
        return graph

    def _drop_a_graph(self) -> None:
        self._record(lambda: torch.zeros(1, device=self.device))

    def capture(self, body: Callable[[], Any]) -> Callable[[], None]:
        """Freeing another graph would end a capture, so the garbage collector waits."""
        main, collects = torch.cuda.current_stream(self.device), gc.isenabled()
        side = side_stream(main, "capture")
        side.wait_stream(main)
        with capturing, torch.cuda.device(self.device), torch.cuda.stream(side):
            if memory.unreserved(self.device) < SCRATCH:
                torch.cuda.empty_cache()  # A capture can neither use what other calls left cached, nor release it.
            gc.disable()
            try:
                # torch 2.12 to 2.14 free a stream's cuBLAS workspace with any graph from that stream. After this, the
                # capture takes a new one from our own pool, and none from another model's, which may go first.
                self._drop_a_graph()
                graph = self._record(body)
            except RuntimeError:
                self.pool = None
                self._drop_a_graph()  # Only a whole capture frees the generator.
                raise
            finally:
                if collects:
                    gc.enable()
        main.wait_stream(side)
        self.pool = self.pool or graph
        return graph.replay

    def _replay_of(self, body: Body, entry: _Entry) -> Callable[[], None] | None:
        if entry.results and not (entry.replay or entry.failed):
            try:
                entry.replay = self.capture(lambda: torch._foreach_copy_(entry.results, body(*entry.inputs)))
            except RuntimeError as error:
                entry.failed = True
                self.log.warn_once(f"a call runs without a CUDA graph, since its capture failed: {first_line(error)}")
        return entry.replay

    def is_captured(self, key: Any) -> bool:
        return bool((entry := self.entries.get(key)) and entry.replay)

    def run(
        self, key: Any, body: Body, inputs: Sequence[Tensor], sizes: Sequence[int], settled: bool = False
    ) -> list[Tensor]:
        """`body` of the inputs, each lengthened to its size with leftovers. `key` stands for all else that it reads.

        A key is captured when it comes for the second time, so that what never repeats costs nothing. If `settled`,
        nothing writes to the last input, so calls that share it copy it once.
        """
        with self.lock:
            if (entry := self.entries.pop(key, None)) is None:
                shapes = [(size, *x.shape[1:]) for size, x in zip(sizes, inputs, strict=True)]
                entry = _Entry([self._buffer(place, shapes[place], x.dtype) for place, x in enumerate(inputs)], [])
            pairs = zip(entry.inputs, inputs, sizes, strict=True)
            targets = [buffer if size == x.shape[0] else buffer[: x.shape[0]] for buffer, x, size in pairs]
            count = len(inputs) - (self.settled[0] is targets[-1] and self.settled[1] is inputs[-1])
            torch._foreach_copy_(targets[:count], list(inputs[:count]), non_blocking=True)
            self.settled = [targets[-1], inputs[-1]] if settled else [None, None]
            if replay := self._replay_of(body, entry):
                replay()
                results = [buffer.clone() for buffer in entry.results]
            else:
                results = body(*entry.inputs)
                entry.results = [self._buffer(~place, tuple(x.shape), x.dtype) for place, x in enumerate(results)]
            self.entries[key] = entry
            if len(self.entries) > MOST_GRAPHS:
                self.entries.popitem(last=False)
            return results


def replays_of(state: State, device: torch.device) -> Replays:
    key = device, torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else None
    return state.kept.get(key) or state.kept.setdefault(key, Replays(device, state.log))
