"""A module that runs as a graph: binding the shared trace to the module's own weights, and keeping that current."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..hf import hooks, user_code
from ..log import Fallback, NotFusedError, refuse_misses, require
from ..ops import cpu
from ..ops.library import without_autograd
from ..ops.packed import Packed
from ..ops.target import has_kernels, implementation, target_of
from ..passes import DISABLED, stock
from ..passes.fusion import Outcome
from ..passes.graph import value_of
from ..state import State
from .canonical import COMPILED, Weight, canonical_copy, describe, own_weights, plain_tensors, weights_of
from .guard import Guard, autocast_dtype
from .kinds import Kind
from .reads import Reads
from .splitting import Cuts, StockGraph
from .traces import Segment, Trace, trace_for
from .tracing import TURNED_OFF, Input, Mode

if TYPE_CHECKING:
    from ..engine.plan import Plan

MOST_STATES = 4
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]  # Of q, k, v, the sinks and the scale.


@dataclass(eq=False)
class BoundGraph:
    """A trace with one module's weights."""

    owner: "CompiledModule"
    trace: Trace
    graph: StockGraph
    weights: tuple[Weight, ...]
    drops_out: bool

    def __post_init__(self) -> None:
        self.whole, self.outcomes = self.segment(0, self.last, Cuts())

    @functools.cached_property
    def identity(self) -> str:
        """`addresses`, for as long as the module's `Guard` holds."""
        return self.addresses()

    def addresses(self) -> str:
        """Differs whenever a CUDA graph of this would be stale."""
        tensors = [part for weight in self.weights if isinstance(weight, Tensor) for part in plain_tensors(weight)]
        numbers = [weight for weight in self.weights if not isinstance(weight, Tensor)]
        return repr((self.trace.number, numbers, [(part.data_ptr(), part.stride()) for part in tensors]))

    def can_capture(self, segment: Segment) -> bool:
        """Stock's experts read their token counts on the host, except through the bf16 grouped product of sm_90."""
        dtype, _, _, device = self.trace.mode.inputs[0]
        like, has_only_our_ops = torch.empty(0, dtype=dtype, device=device), not self.owner.state.options.passes
        # A CPU runs what it records, which a user's op might count.
        if (
            self.drops_out
            or self.trace.mode.autocast
            or not (has_kernels(like) or (cpu.serves(like) and has_only_our_ops))
        ):
            return False
        if all(outcome.status == "fused" for outcome in segment.outcomes if outcome.pass_name == "experts"):
            return True
        return target_of(device).wgmma and dtype == torch.bfloat16

    @functools.cached_property
    def last(self) -> int:
        """The edge at which the module ends."""
        return len(self.graph.edges) - 1

    @functools.cached_property
    def kv_shape(self) -> tuple[int, int]:
        """The heads and the size of its keys."""
        update = next(node for node in self.graph.nodes if node.target is torch.ops.gptoss._cache_update)
        _, heads, _, size = value_of(update.all_input_nodes[0]).shape
        return int(heads), int(size)

    def segment(self, start: int, stop: int, cuts: Cuts) -> tuple[Segment, list[Outcome]]:
        """With its outcomes, under this module's path. Raises `Fallback`."""
        segment = self.trace.segment(start, stop, cuts)
        return segment, self.owner.own(self.trace.kind, segment.outcomes)

    def run(
        self,
        segment: Segment,
        values: Sequence[Tensor],
        shape: Sequence[int],
        attend: Attend | None = None,
        keep: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        device = self.trace.mode.inputs[0].device
        if not self.trace.mode.autocast and autocast_dtype(device):
            with torch.autocast(device.type, enabled=False):
                return self.run(segment, values, shape, attend, keep)
        if torch.is_grad_enabled():
            return segment.run(*self.weights, *values, shape, attend, keep)
        with without_autograd():
            return segment.run(*self.weights, *values, shape, attend, keep)

    @functools.cached_property
    def _order(self) -> tuple[list[int], list[tuple[int, int]]]:
        """Which inputs the whole graph reads, and each result's place among those that it writes, with its axes."""
        results = self.graph.values(self.last, Cuts())
        reads = [self.graph.inputs.index(name) for name in self.whole.reads]
        return reads, [(self.whole.writes.index(value.source), value.dim) for value in results]

    def __call__(self, *inputs: Tensor, attend: Attend | None = None) -> list[Tensor]:
        """The module's results, with no cut."""
        (reads, results), shape = self._order, inputs[0].shape[:-1]
        written = self.run(self.whole, [inputs[place] for place in reads], shape, attend)
        return [with_axes(written[place], dim, shape) for place, dim in results]


def with_axes(x: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """Between the modules of a layer, tokens lie either in rows of this `shape` or end to end."""
    if x.dim() == dim:
        return x
    return x.reshape(-1, x.shape[-1]) if dim == 2 else x.reshape(*shape, x.shape[-1])


@functools.cache
def _class_reads(classes: frozenset[type]) -> Reads:
    return Reads((), classes, ("forward", "__call__"))


class Findings:
    """What is known about a module in one state, for as long as its `guard` holds."""

    def __init__(self, kind: Kind, module: nn.Module) -> None:
        named = dict(module.named_modules(remove_duplicate=False))
        self.known: dict[tuple[str, Mode], BoundGraph | str] = {}
        self.plan: Plan | None = None  # For a layer that is called by itself.
        self.reads: list[Reads] = []
        # The modules inside at whose hooks the graph can be cut.
        self.parts: dict[str, nn.Module] = {path: named[path] for path in kind.parts if path in named}
        self.obstacle = user_code.inside(module, self.parts) or stock.unknown_implementation(module)
        if len(self.parts) < len(kind.parts):
            self.obstacle = "one of its modules is missing"
        if self.obstacle:  # It may be a patch on a class, which will go again.
            self.reads.append(_class_reads(frozenset(filter(None, map(user_code.known_class, named.values())))))
        weights = {f"{path}.{name}": x for path, each in named.items() for name, x in own_weights(each).items()}
        self.packed = [x for x in weights.values() if isinstance(x, Packed)]
        self.dtypes = {x.dtype for name, x in weights.items() if "lora_" not in name}
        self.guard = self.new_guard(module)

    @property
    def has_hooked_parts(self) -> bool:
        return any(map(hooks.has_exit_hooks, self.parts.values()))

    def new_guard(self, module: nn.Module) -> Guard:
        """Hooks on the module itself and on its `parts` are not watched here: they change no trace."""
        named = dict(module.named_modules(remove_duplicate=False))
        return Guard([*named.values()], [named[name] for name in named.keys() - {"", *self.parts}], self.reads)


class CompiledModule:
    """What is known about one module. It lives on the module, and never follows the module into a copy."""

    def __init__(self, state: State, path: str) -> None:
        self.state, self.path = state, path
        self.history: list[Findings] = []  # The latest first.
        self.watched: tuple[Guard, object] | None = None  # For the guards of someone else's `torch.compile`.

    @property
    def found(self) -> Findings:
        """As of the latest `bind`."""
        return self.history[0]

    def __reduce__(self) -> tuple[object, ...]:
        from .. import _revive

        return _revive, ("compiled", self.state, self.path)

    def own(self, kind: Kind, outcomes: list[Outcome]) -> list[Outcome]:
        """A shared graph's outcomes, under this module's path."""
        outcomes = [replace(each, module=self.path + each.module[len(kind.path) :]) for each in outcomes]
        if self.state.options.strict:
            refuse_misses(outcomes)
        return outcomes

    def _look_at(self, kind: Kind, module: nn.Module) -> Findings:
        """Trainers turn adapters and `training` off and on in each step, so a few earlier states are kept."""
        for found in self.history:
            if found.guard.modules[0] is module and found.guard.holds():
                return found if found is self.found else self._remember(found)
        return self._remember(Findings(kind, module))

    def _remember(self, found: Findings) -> Findings:
        earlier = [x for x in self.history if x is not found and x.guard.is_over_same_objects(found.guard)]
        if self.history and not earlier:
            self.state.kept.let_go_of_weights()
        self.history = [found, *earlier][:MOST_STATES]
        return found

    def _bind(self, kind: Kind, module: nn.Module, found: Findings, mode: Mode) -> BoundGraph:
        copy, options, (dtype, _, _, device) = canonical_copy(module), self.state.options, mode.inputs[0]
        if options.invariant and (mode.autocast or (ops := implementation(device, dtype)).startswith("portable")):
            cause = "autocast changes the model's dtype" if mode.autocast else f"the ops run as {ops}"
            raise NotFusedError(f"invariant=True cannot be kept: {cause}")
        trace = trace_for(kind, module, description := describe(copy), mode, options)
        found.reads.append(trace.reads)
        found.guard = found.new_guard(module)
        if trace.obstacle.startswith("Dynamo"):
            self.state.log.warn_once(f"some of the model runs as stock, because {trace.obstacle}")
        if trace.graph is None or trace.reads.foreign:
            raise Fallback(trace.reads.foreign or trace.obstacle)
        drops_out = any(
            inner.training for inner in copy.modules()
        )  # A canonical copy trains only where that is random.
        try:
            return BoundGraph(self, trace, trace.graph, tuple(weights_of(copy).values()), drops_out)
        finally:
            self.state.log.add(trace.number, trace.seconds, kind.name, self.path, description | mode._asdict())

    def bind(self, kind: Kind, module: nn.Module, inputs: tuple[Input, ...]) -> BoundGraph:
        """The graph for the module as it is now. Raises `Fallback`."""
        found = self._look_at(kind, module)
        require(not found.obstacle, found.obstacle)
        if (autocast := autocast_dtype(inputs[0].device)) and {autocast} == found.dtypes | {inputs[0].dtype}:
            autocast = None  # It would change nothing.
        mode = Mode(inputs, autocast, torch.is_grad_enabled() and any(x.requires_grad for x in found.packed))
        if (bound := found.known.get((kind.name, mode))) is None:
            try:
                bound = self._bind(kind, module, found, mode)
            except Fallback as obstacle:
                bound = str(obstacle)
            if bound != TURNED_OFF:
                found.known[kind.name, mode] = bound
        if isinstance(bound, str):
            raise Fallback(bound)
        return bound

    def runs_as_python(self, reason: str, exact: bool) -> None:
        """`exact` if its forward only calls other compiled modules and adds, so that nothing is lost but time."""
        options = self.state.options
        if options.invariant and not exact:
            raise NotFusedError(f"invariant=True cannot be kept: {self.path} would run as stock, because {reason}")
        if options.strict and not exact and self.path != "lm_head" and reason != DISABLED:
            raise NotFusedError(f"{self.path} would run as stock, because {reason}")
        self.state.log.ran[self.path] = reason


def compiled_of(module: nn.Module) -> CompiledModule | None:
    """None if the model was restored while a wrapper held on to our forward. A shallow copy gets one of its own."""
    if (compiled := vars(module).get(COMPILED)) and compiled.history and compiled.found.guard.modules[0] is not module:
        compiled = vars(module)[COMPILED] = CompiledModule(compiled.state, compiled.path)
    return compiled
