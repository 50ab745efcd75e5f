"""A module's stock graph, which all like modules in the process share, and the fused segments that are cut from it."""

import collections
import copy
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from .. import passes
from ..diagnostics.dumps import Dump
from ..hf import user_code
from ..log import Fallback, require
from ..ops.compiling import progress
from ..options import Options
from ..passes import pattern, stock
from ..passes.experts import DENSE
from ..passes.fusion import Outcome
from ..passes.graph import name_parameters
from . import lowering, tracing
from .canonical import Weight, canonical_copy, weights_of
from .kinds import LOSS, Kind
from .reads import Reads, code_under
from .splitting import Cuts, StockGraph
from .tracing import Mode

NOT_EXACT = 'the expert weights are not exact MXFP4, so they stay dense (experts="mxfp4" would round them)'
MAX_TRACES = 128

_traces: collections.OrderedDict[tuple[object, ...], "Trace"] = collections.OrderedDict()
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Segment:
    """The part of a graph between two edges, rewritten."""

    run: Callable[..., tuple[Tensor, ...]]  # Of the weights, the values that it reads, `shape`, `attend` and `keep`.
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    outcomes: list[Outcome]  # With paths as in its `Kind`.
    attends: bool
    number: int

    def fused(self, pass_name: str) -> bool:
        return any(outcome.pass_name == pass_name and outcome.status == "fused" for outcome in self.outcomes)


class Trace:
    """`graph` is None if the module cannot be traced, and `obstacle` then says why."""

    def __init__(self, kind: Kind, module: nn.Module, mode: Mode, options: Options, registered: list[str]) -> None:
        self.kind, self.mode, self.options, self.number, self.seconds = kind, mode, options, next(_numbers), 0.0
        self.segments: dict[tuple[int, int, Cuts, tuple[passes.Pass, ...]], Segment | str] = {}
        self.graph: StockGraph | None = None
        self.obstacle, started = "", time.perf_counter()
        classes = {type(each) for each in canonical_copy(module).modules()}
        codes = code_under(kind.call, *(each.forward for each in classes))
        names = [*registered, stock.ATTENTION_IMPLEMENTATION, stock.EXPERTS_IMPLEMENTATION]
        self.reads = Reads(codes, classes, names)
        try:
            require(not self.reads.foreign, self.reads.foreign)
            with progress(lambda: f"tracing the {kind.name}"), mode.settings():
                # Dynamo leaves its frames to the garbage collector. Each holds its caller's, and so the call's cache
                # and activations, unless a generator's frame cuts that chain.
                graph, traced_codes = next(self._trace(module) for _ in [None])
            self.reads = Reads({*codes, *traced_codes}, classes, names)
            require(not self.reads.foreign, self.reads.foreign)
            for code in traced_codes:
                require(user_code.is_library_code(code), f"it calls {code.co_name} in {code.co_filename}")
            self.graph = graph
        except Fallback as obstacle:
            self.obstacle = str(obstacle)
        self.seconds += time.perf_counter() - started

    def under(self, options: Options) -> "Trace":
        """Options bear on the passes alone, so the stock graph serves them all."""
        other = copy.copy(self)
        other.options, other.number, other.seconds, other.segments = options, next(_numbers), 0.0, {}
        return other

    def _trace(self, module: nn.Module) -> tuple[StockGraph, list[Any]]:
        def traceable(value: Weight) -> Tensor:
            if isinstance(value, Tensor):
                return value.detach().requires_grad_(self.mode.trains_packed and value.requires_grad)
            return torch.tensor(value, device="cpu")  # As a tensor, a number is an input and not a constant.

        canonical = canonical_copy(module, traceable)
        weights = weights_of(canonical)
        traced, given, codes = tracing.trace(self.kind, canonical, self.mode.inputs)
        name_parameters(traced, given, {id(weight): f"{self.kind.path}.{path}" for path, weight in weights.items()})
        return StockGraph(traced, given, [*weights.values()]), codes

    def rewritten(
        self, start: int, stop: int, cuts: Cuts, chosen: tuple[passes.Pass, ...], observe: passes.Observer
    ) -> tuple[GraphModule, list[Outcome], tuple[str, ...]]:
        """The graph between two edges after these passes, what they did, and the names of its results."""
        assert self.graph is not None
        module, writes = self.graph.between(start, stop, cuts)
        with self.mode.settings():
            outcomes = next(passes.run(module, chosen, self.options.disable, observe) for _ in [None])
        not_exact = [o.reason == DENSE and self.options.experts != "dense" for o in outcomes]
        pairs = zip(outcomes, not_exact, strict=True)
        return module, [replace(o, status="declined", reason=NOT_EXACT) if odd else o for o, odd in pairs], writes

    def _segment(self, start: int, stop: int, cuts: Cuts, ours: tuple[passes.Pass, ...]) -> Segment:
        assert self.graph is not None
        options, is_whole = self.options, stop - start == len(self.graph.edges) - 1
        dump = Dump(self.kind.name + ("" if is_whole else " segment"), options.dump_dir)
        module, outcomes, writes = self.rewritten(start, stop, cuts, (*options.passes, *ours), dump.observe)
        dump.finish(outcomes)
        unfused = [o.reason for o in outcomes if o.pass_name == "attention" and o.status != "fused"]
        require(not unfused, "".join(unfused[:1]))
        invariant = options.invariant and self.kind is not LOSS  # The promise is about logits, and there are none.
        lowered, reads, attends = lowering.lower(module, self.graph, invariant)
        return Segment(lowered.forward, reads, writes, outcomes, attends, next(_numbers))

    def segment(self, start: int, stop: int, cuts: Cuts, ours: tuple[passes.Pass, ...] | None = None) -> Segment:
        """After the user's passes and `ours`, which are by default all for its kind. Raises `Fallback`."""
        if (key := (start, stop, cuts, ours or self.kind.passes)) not in self.segments:
            started = time.perf_counter()
            try:
                self.segments[key] = self._segment(*key)
            except Fallback as obstacle:
                self.segments[key] = str(obstacle)
            self.seconds += time.perf_counter() - started
        if isinstance(segment := self.segments[key], str):
            raise Fallback(segment)
        return segment


def trace_for(kind: Kind, module: nn.Module, description: Mapping[str, object], mode: Mode, options: Options) -> Trace:
    """While something that a known trace read is patched, that trace is the result, and its `reads` say so."""
    registered = stock.implementations(module)
    key = kind.name, tuple(description.items()), mode, *registered
    known = [x for (*start, _), x in _traces.items() if tuple(start) == key and (x.reads.hold() or x.reads.foreign)]
    for trace in known:
        if trace.options == options:
            _traces.move_to_end((*key, trace.number))
            return trace
    if not all(trace.reads.hold() for trace in _traces.values()):
        pattern.traced.cache_clear()
    trace = known[0].under(options) if known else Trace(kind, module, mode, options, registered)
    if trace.obstacle != tracing.TURNED_OFF:
        _traces[*key, trace.number] = trace
    if len(_traces) > MAX_TRACES:
        _traces.popitem(last=False)
    return trace
