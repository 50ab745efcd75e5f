"""Running a function of a few tensors as a CUDA graph, with a bounded number of graphs that share their memory."""

import collections
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..state import State

MOST_TOKENS = 2048  # From here on the device takes longer than the launches do.
MOST_GRAPHS = 256
capturing = threading.RLock()  # A capture takes over the device's random generator, so our sampling waits for it.
_side_streams: dict[torch.device, torch.cuda.Stream] = {}  # cuBLAS keeps a workspace for each stream that it sees.


def bucket(tokens: int) -> int:
    """Small sizes are exact, since each token reads more experts. Then there are eight between powers of two."""
    unit = 1 << max((tokens - 1).bit_length() - 4, 0)
    return -(-tokens // unit) * unit


def can_replay(tokens: int) -> bool:
    """Not where a graph would hide the ops from someone who is watching them."""
    return tokens <= MOST_TOKENS and not torch.is_grad_enabled() and not torch._C._len_torch_dispatch_stack()


@dataclass
class _Entry:
    buffers: list[Tensor]  # The inputs, and then the result.
    replay: Callable[[], None] | None = None


class Replays:
    """For one stream. Inputs and results are copied at once, so graphs can share buffers and scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool, self.lock = device, None, threading.RLock()
        self.entries: collections.OrderedDict[Any, _Entry] = collections.OrderedDict()
        self.buffers: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()

    def _buffer(self, place: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            if (buffer := self.buffers.get((place, shape, dtype))) is None:
                buffer = self.buffers[place, shape, dtype] = torch.zeros(shape, dtype=dtype, device=self.device)
        return buffer

    def capture(self, body: Callable[[], Any]) -> Callable[[], None]:
        side = _side_streams.get(self.device) or _side_streams.setdefault(self.device, torch.cuda.Stream(self.device))
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        side.wait_stream(main)
        with capturing, torch.cuda.device(self.device), torch.cuda.stream(side):
            graph.capture_begin(self.pool and self.pool.pool(), capture_error_mode="thread_local")
            try:
                body()
            finally:
                graph.capture_end()
        main.wait_stream(side)
        self.pool = self.pool or graph  # type: ignore[assignment]
        return graph.replay

    def run(self, key: Any, body: Callable[..., Tensor], inputs: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        """`body` of the inputs, each lengthened to its size with leftovers. `key` stands for all else that it reads.

        A key is captured when it comes for the second time, so that what never repeats costs nothing.
        """
        with self.lock:
            entry = self.entries.pop(key, None)
            if entry is None:
                shapes = [(size, *x.shape[1:]) for size, x in zip(sizes, inputs, strict=True)]
                entry = _Entry([self._buffer(place, shapes[place], x.dtype) for place, x in enumerate(inputs)])
            static = entry.buffers[: len(inputs)]
            targets = [
                buffer if len(buffer) == len(x) else buffer[: len(x)] for buffer, x in zip(static, inputs, strict=True)
            ]
            torch._foreach_copy_(targets, list(inputs), non_blocking=True)
            if len(entry.buffers) == len(inputs):
                result = body(*static)
                entry.buffers[len(inputs) :] = [self._buffer(-1, tuple(result.shape), result.dtype)]
            else:
                entry.replay = entry.replay or self.capture(lambda: entry.buffers[-1].copy_(body(*static)))
                entry.replay()
                result = entry.buffers[-1].clone()
            self.entries[key] = entry
            if len(self.entries) > MOST_GRAPHS:
                self.entries.popitem(last=False)
            return result


def replays_of(state: State, device: torch.device) -> Replays:
    key = device, torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else None
    return state.kept.get(key) or state.kept.setdefault(key, Replays(device))
