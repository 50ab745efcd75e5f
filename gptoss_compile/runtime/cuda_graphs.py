"""Running a function of a few tensors as a CUDA graph, with a bounded number of graphs that share their memory.

On a CPU, a `tape` takes the graph's place.
"""

import collections
import functools
import gc
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..compile.guard import is_watching_ops
from ..log import Log, first_line
from ..state import State
from . import memory, tape

MOST_TOKENS = 2048  # From here on the device takes longer than the launches do. A backward has twice as many.
MOST_CPU_TOKENS = 8  # The same for a CPU, where each graph also keeps all its intermediate values.
MOST_GRAPHS = 1024
MOST_NUMBERS = 1 << 19  # In a step's tables, nearly all of which name a page.
SCRATCH = 4 << 30  # Bytes that a graph may need.
capturing = threading.RLock()  # A capture takes over the device's random generator, so our sampling waits for it.
Body = Callable[[dict[str, Tensor]], dict[str, Tensor]]


@functools.cache
def side_stream(main: torch.cuda.Stream, purpose: str) -> torch.cuda.Stream:
    """Kept, since cuBLAS keeps a workspace for each stream that it sees.

    torch hands out the same 32 streams of each priority in turn, and a capture swallows what another thread launches
    on its stream. So this is none of the default priority, which users take.
    """
    return torch.cuda.Stream(main.device, priority=-1)


def bucket(tokens: int) -> int:
    """Small sizes are exact, since each token reads more experts. Then there are eight between powers of two."""
    unit = 1 << max((tokens - 1).bit_length() - 4, 0)
    return -(-tokens // unit) * unit


def most_tokens(device: torch.device) -> int:
    grad = torch.is_grad_enabled()
    return min(MOST_CPU_TOKENS, MOST_TOKENS) * (not grad) if device.type == "cpu" else MOST_TOKENS * (1 + grad)


def can_replay(tokens: int, device: torch.device) -> bool:
    """Not where a graph would hide the ops from someone who is watching them."""
    return tokens <= most_tokens(device) and not is_watching_ops()


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """From each second to each first, in one launch for each dtype. A plain copy is quicker to launch and to run."""
    groups: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for pair in pairs:
        groups.setdefault(pair[0].dtype, []).append(pair)
    for group in groups.values():
        targets, sources = zip(*group, strict=True)
        if len(group) == 1 and targets[0].is_cuda:
            targets[0].copy_(sources[0])
        else:
            torch._foreach_copy_(targets, sources)


class Buffer:
    """Memory that graphs read or write: [1, size, ...] or [size, width]. The next graph may write over it."""

    def __init__(self, memory: Tensor, shape: Sequence[int]) -> None:
        self.memory, self.whole = memory, memory[: math.prod(shape)].view(shape)
        self.shape: Sequence[int] = ()

    def holding(self, shape: Sequence[int]) -> "Buffer":
        """Set `part` to the tokens of rows of this shape, and `rest` to those that only fill the bucket."""
        if shape != self.shape:
            with torch.inference_mode(False):
                tokens = self.whole if self.whole.dim() == 2 else self.whole[0]
                part, self.rest = tokens.tensor_split([math.prod(shape)])
                self.shape, self.part = shape, part if tokens is self.whole else part.unflatten(0, shape)
        return self


@dataclass
class _Entry:
    inputs: dict[str, Buffer]
    results: dict[str, Buffer] = field(default_factory=dict)
    replay: Callable[[], None] | None = None
    has_failed: bool = False


class CudaGraphCache:
    """For one stream, and one user at a time. Values of one name share a buffer, and graphs share scratch memory."""

    def __init__(self, device: torch.device, log: Log) -> None:
        self.device, self.log = device, log
        self.pool: torch.cuda.CUDAGraph | None = None  # The first graph, whose memory the others share.
        self.entries: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
        self.buffers: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()
        self.memories: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        with torch.inference_mode(False):
            self.numbers = torch.zeros(MOST_NUMBERS, dtype=torch.int64, device=device)
        self.loaded: Hashable = None

    def load(self, key: Hashable, numbers: Callable[[], Tensor]) -> None:
        """Put these at the start of `numbers`, unless they are there."""
        if key != self.loaded:
            source, self.loaded = numbers(), key
            self.numbers[: len(source)].copy_(source, non_blocking=True)

    def has(self, key: Hashable) -> bool:
        return bool((entry := self.entries.get(key)) and entry.replay)

    def _buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        room = 1 << (math.prod(shape) - 1).bit_length()
        with torch.inference_mode(False):
            if (memory := self.memories.get((name, room, dtype))) is None:
                memory = self.memories[name, room, dtype] = torch.zeros(room, dtype=dtype, device=self.device)
            return self.buffers.setdefault((name, *shape, dtype), Buffer(memory, shape))

    def _input(self, name: str, x: Tensor | Buffer, size: int) -> Buffer:
        x = x.whole if isinstance(x, Buffer) else x
        return self._buffer(name, (size, x.shape[1]) if x.dim() == 2 else (1, size, *x.shape[2:]), x.dtype)

    def _record(self, body: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # A capture begins by taking a few bytes. If that failed, freeing the graph would abort the process.
        torch.empty(1, device=self.device)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool.pool() if self.pool else None, capture_error_mode="thread_local")
        try:
            body()
        finally:
            graph.capture_end()
        return graph

    def _drop_a_graph(self) -> None:
        self._record(lambda: torch.zeros(1, device=self.device))

    def capture(self, body: Callable[[], object]) -> Callable[[], None]:
        """Freeing another graph would end a capture, so the garbage collector waits."""
        if self.device.type == "cpu":
            return tape.record(body)
        main, collects = torch.cuda.current_stream(self.device), gc.isenabled()
        side = side_stream(main, "capture")
        with capturing, torch.cuda.device(self.device), torch.cuda.stream(side):
            side.wait_stream(main)  # Under the lock, since another thread may be capturing on that stream.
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

    def _compute(self, body: Body, entry: _Entry) -> None:
        results = body({name: buffer.whole for name, buffer in entry.inputs.items()})
        entry.results = entry.results or {name: self._buffer(name, x.shape, x.dtype) for name, x in results.items()}
        _copy((entry.results[name].whole, x) for name, x in results.items())

    def _new_entry(
        self, key: Hashable, inputs: Mapping[str, Tensor | Buffer], names: Iterable[str], size: int
    ) -> _Entry:
        entry = self.entries[key] = _Entry({name: self._input(name, inputs[name], size) for name in names})
        if len(self.entries) > MOST_GRAPHS:
            self.entries.popitem(last=False)
        return entry

    def _capture(self, body: Body, entry: _Entry) -> None:
        try:
            entry.replay = self.capture(functools.partial(self._compute, body, entry))
        except RuntimeError as error:
            entry.has_failed = True
            self.log.warn_once(f"a call is not replayed, since its capture failed: {first_line(error)}")

    def run(
        self,
        key: Hashable,
        body: Body,
        inputs: Mapping[str, Tensor | Buffer],
        shape: Sequence[int],
        size: int,
        names: Sequence[str] = (),
    ) -> dict[str, Buffer]:
        """`body` of the inputs with these `names`, or of all. They hold rows of this shape, and zeros fill up `size`.

        `key` stands for all else that it reads. It is captured when it comes for the second time, so that what never
        repeats costs nothing.
        """
        entry, pairs = self.entries.get(key) or self._new_entry(key, inputs, names or inputs, size), []
        self.entries.move_to_end(key)
        if entry.results and not (entry.replay or entry.has_failed):
            self._capture(body, entry)
        for name, buffer in entry.inputs.items():
            if (x := inputs[name]) is not buffer:
                pairs.append((buffer.holding(shape).part, x.holding(shape).part if isinstance(x, Buffer) else x))
                if size > shape[0] * shape[1]:
                    buffer.rest.zero_()
        _copy(pairs)
        if entry.replay:
            entry.replay()
        else:
            self._compute(body, entry)
        return entry.results


class Lease:
    """One of the model's graph caches, from when it is first needed. Another thread or a nested call gets another."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.graphs: CudaGraphCache | None = None

    def on(self, device: torch.device) -> CudaGraphCache:
        if self.graphs is None:
            stream = torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else None
            self.free = self.state.kept.graphs.setdefault((device, stream), [])
            try:
                self.graphs = self.free.pop()
            except IndexError:
                self.graphs = CudaGraphCache(device, self.state.log)
        return self.graphs

    def close(self) -> None:
        if self.graphs:
            self.free.append(self.graphs)
            self.graphs = None
