"""Cutting a stack of layers into runs: stretches with no user code in them, each of which can be one CUDA graph.

A run ends where a hook is, and the next is planned only after that hook has run. So a hook may add or remove others.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssDecoderLayer

from ..compile import kinds
from ..compile.guard import Guard
from ..compile.modules import Attend, BoundGraph, compiled_of
from ..compile.reads import Reads
from ..compile.splitting import Cuts, Value
from ..compile.traces import Segment
from ..compile.tracing import Input
from ..hf import hooks, user_code
from ..hf.recording import Recording
from ..log import Fallback, require
from ..passes.fusion import Outcome

if TYPE_CHECKING:
    from ..hf.backbone import Backbone

IDS, POSITIONS, LOGITS = "ids", "positions", "logits"
HIDDEN, COS, SIN, RESULT, QUERIES, KEYS = "hidden", "cos", "sin", "result", "queries", "keys"
BEFORE = -1  # As an edge: the layer has not been looked at yet.
FIRST_RUN = 6  # Layers. The device starts on them while the host looks the others over.


class Setting(NamedTuple):
    """What a run depends on, beside the modules."""

    inputs: tuple[Input, ...]
    recording: Recording
    grad: bool
    autocast: torch.dtype | None
    rotary: nn.Module | None  # It is still to give the angles.
    bound: BoundGraph | None = None  # For one layer whose own hooks its caller sees to.
    pauses: bool = True  # After `FIRST_RUN` layers.
    embedding: nn.Module | None = None  # It is still to give the hidden states.
    ends: tuple[nn.Module, ...] = ()  # The norm and the head, for a run that takes all the layers.


@dataclass(eq=False)
class Place:
    """An edge in a layer, with the cuts up to there. If it is `real`, the layer's other modules are really called."""

    index: int
    edge: int = BEFORE
    bound: Any = None
    cuts: Cuts = field(default_factory=Cuts)
    real: bool = False
    outcomes: tuple[Outcome, ...] = ()
    run: "Run | None" = None  # From here on, once the edge's hooks have run.

    def __post_init__(self) -> None:
        if self.bound:
            graph = self.bound.graph
            self.path, self.leaves, _ = graph.edges[self.edge]
            self.values = self._named(graph.values(self.edge, self.cuts))
            self.names = [value.name for value in self.values]
            self.arguments = self._named(graph.values(graph.place(self.path, False), self.cuts, after=True))

    def _named(self, values: list[Value]) -> list[Value]:
        return [Value(name_in(self.bound, x.name), name_in(self.bound, x.source), x.dim) for x in values]


def name_in(bound: BoundGraph, name: str) -> str:
    """All layers call their inputs and their result the same."""
    result = bound.graph.values(bound.last, Cuts())[0]
    names = dict(zip(bound.graph.inputs, (HIDDEN, COS, SIN), strict=True)) | {
        result.source: RESULT,
        result.name: HIDDEN,
    }
    return names.get(name, name)


@dataclass(frozen=True, slots=True)
class Piece:
    """One layer's part of a run."""

    index: int
    attention: nn.Module
    bound: BoundGraph
    segment: Segment
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_watched: bool  # A hook will be handed the attention weights.
    aliases: tuple[tuple[str, str], ...]  # Values that are recorded, under names that outlive the layer.


@dataclass(eq=False)
class Run:
    embedding: Any = None
    rotary: Any = None
    pieces: list[Piece] = field(default_factory=list)
    ends: list[BoundGraph] = field(default_factory=list)
    records: list[tuple[int | None, nn.Module, str]] = field(default_factory=list)  # A layer's index, or a router.
    ran: dict[str, list[Outcome]] = field(default_factory=dict)
    calls_layer: bool = False  # The layer at `stop` must be really called.
    guard: Guard | None = None
    fits: object = None  # The backbone whose cache its layers are known to fit.
    stop: Place = field(init=False)

    def close(self, stop: Place) -> None:
        embedding, rotary, pieces, self.stop = self.embedding, self.rotary, self.pieces, stop
        reads = [IDS if embedding else HIDDEN, POSITIONS] if rotary else []
        written = [HIDDEN, COS, SIN] if embedding else [COS, SIN] if rotary else []
        for piece in pieces:
            reads += [name for name in piece.reads if name not in written]
            written += piece.writes
        # The latest result is recorded as the very tensor that the next hook may change.
        latest = max((piece.index for piece in pieces if HIDDEN in piece.writes), default=BEFORE)
        self.records = [(index, module, HIDDEN if index == latest else name) for index, module, name in self.records]
        writes = [name for name in (HIDDEN, COS, SIN) if name in written] + [name for *_, name in self.records]
        writes += [name for piece in pieces[-1:] for name in (*piece.writes, *(QUERIES, KEYS) * piece.is_watched)]
        self.reads, self.writes = [*dict.fromkeys(reads)], [LOGITS] if self.ends else [*dict.fromkeys(writes)]
        self.attending = [piece for piece in pieces if piece.segment.attends]
        self.cache_indices: list[int] = [piece.attention.layer_idx for piece in self.attending]  # type: ignore[misc]
        self.can_capture = all(x.bound.can_capture(x.segment) for x in pieces)
        self.can_capture &= bool(pieces) and not stop.real
        angles = rotary and (rotary.inv_freq.data_ptr(), rotary.inv_freq.dtype, rotary.attention_scaling)
        table = embedding and (embedding.weight.data_ptr(), embedding.weight.shape, embedding.weight.stride())
        graphs = [(x.segment.number, x.bound.identity) for x in pieces], [x.identity for x in self.ends]
        # Equal for runs that compute the same. `Guard` has seen to it that the addresses are current.
        self.identity = repr((table, angles, self.cache_indices, self.writes, graphs))

    def fits_cache(self, backbone: "Backbone", kind: str | None = None) -> bool:
        """Whether its layers are as the config says. One that is called by itself brings the `kind` of its mask."""
        if self.fits != (backbone, kind):
            kinds = dict(enumerate(backbone.kinds))
            for piece, index in zip(self.attending, self.cache_indices, strict=True):
                is_in_place = kinds.get(index) == kind if kind else index == piece.index
                if not is_in_place or piece.bound.kv_shape != backbone.kv_shape:
                    return False
            self.fits = backbone, kind
        return True

    def compute(
        self,
        values: dict[str, Tensor],
        shape: Sequence[int],
        attend: Callable[[Piece], Attend],
        keep: Tensor | None = None,
    ) -> None:
        """`keep` is for the last piece."""
        if self.embedding:
            values[HIDDEN] = self.embedding.forward(values[IDS][..., 0])
        if self.rotary:
            values[COS], values[SIN] = self.rotary.forward(values[HIDDEN], values[POSITIONS][..., 0])
        for piece in self.pieces:
            inputs, segment = [values[name] for name in piece.reads], piece.segment
            kept = keep if piece is self.pieces[-1] else None
            results = piece.bound.run(segment, inputs, shape, attend(piece) if segment.attends else None, kept)
            values.update(zip(piece.writes, results, strict=True))
            for alias, name in piece.aliases:
                values[alias] = values[name]
        if self.ends:
            norm, head = self.ends
            (values[LOGITS],) = head(*norm(values[HIDDEN]))


class Plan:
    """The runs of these layers, for as long as they stay as they are. `reads` is of the code for the angles."""

    def __init__(self, layers: Sequence[Any], reads: Sequence[Reads] = ()) -> None:
        self.layers, self.reads = layers, reads
        self.places: dict[object, Place] = {}

    def start(self, index: int, setting: Setting) -> Place:
        return self.places.get((index, setting)) or self.places.setdefault((index, setting), Place(index))

    def at(
        self, before: Place, edge: int, setting: Setting, cuts: Cuts, real: bool, outcomes: Sequence[Outcome] = ()
    ) -> Place:
        """A later edge in the same layer."""
        key = before.index, edge, before.bound.trace, cuts, real, setting
        if (place := self.places.get(key)) is None:
            place = self.places[key] = Place(before.index, edge, before.bound, cuts, real)
        place.bound, place.outcomes = before.bound, (*before.outcomes, *outcomes)
        return place

    def run_from(self, place: Place, setting: Setting) -> Run | None:
        """None if a layer that has begun is no longer what was traced."""
        if not (place.run and place.run.guard and place.run.guard.holds()):
            place.run = _Planner(self, setting, place.edge == BEFORE and place.index == 0).plan(place)
        return place.run


class _Planner:
    """Makes one run."""

    def __init__(self, plan: Plan, setting: Setting, is_first: bool) -> None:
        self.owner, self.setting = plan, setting
        self.run = Run(setting.embedding, setting.rotary) if is_first else Run()
        self.modules: list[nn.Module] = [x for x in (self.run.embedding, self.run.rotary) if x]
        self.reads: list[Reads] = [*plan.reads] if self.run.rotary else []

    def _graph(self, kind: kinds.Kind, module: nn.Module, inputs: tuple[Input, ...]) -> BoundGraph:
        if (compiled := compiled_of(module)) is None:
            raise Fallback(f"it is not a stock {kind.name}")
        try:
            return compiled.bind(kind, module, inputs)
        except Fallback:
            self.modules += module.modules()
            raise
        finally:
            self.reads += compiled.found.reads

    def _bind(self, layer: Any) -> BoundGraph:
        if not self.setting.bound:
            require(type(layer) is GptOssDecoderLayer and not user_code.wrapper_of(layer), "it is wrapped")
            require(not (layer.gradient_checkpointing and layer.training), "it is checkpointed")
        return self._graph(kinds.LAYER, layer, self.setting.inputs)

    def _next_cut(self, place: Place, parts: dict[str, nn.Module]) -> tuple[int, Cuts]:
        """The next edge at which Python runs, and the cuts up to there."""
        graph, read, recording = place.bound.graph, set(place.cuts.read), self.setting.recording
        for stop in range(place.edge + 1, place.bound.last):
            path, leaves, _ = graph.edges[stop]
            module, is_attention = parts[path], path == kinds.ATTENTION_PATH
            is_hooked = hooks.has_exit_hooks(module) or (is_attention and recording.attentions)
            if place.real or (is_hooked and leaves) or (hooks.has_entry_hooks(module) and not leaves):
                return stop, Cuts(place.cuts.replaced | {stop}, frozenset({*read, stop}))
            if is_hooked and (hooks.takes_kwargs(module) or not is_attention):
                read.add(stop)  # The forward hook gets the arguments. Attention's are all keywords.
            elif leaves and path == kinds.ROUTER_PATH and recording.routers:
                read.add(stop)
        return place.bound.last, Cuts(place.cuts.replaced, frozenset(read))

    def _guard_between(self, bound: BoundGraph, start: int, stop: int, layer: nn.Module) -> None:
        graph, parts = bound.graph, bound.owner.found.parts
        apart = [x for path, x in parts.items() if graph.place(path, False) > stop or graph.place(path, True) <= start]
        outside = {inner for module in apart for inner in module.modules()}
        self.modules += [module for module in layer.modules() if module not in outside]

    def _add_piece(self, place: Place, layer: Any) -> Place:
        bound, run, recording, index = place.bound, self.run, self.setting.recording, place.index
        parts = (
            {path: layer.get_submodule(path) for path in kinds.LAYER.parts} if place.real else bound.owner.found.parts
        )
        stop, cuts = self._next_cut(place, parts)
        segment, outcomes = bound.segment(place.edge, stop, cuts)
        self._guard_between(bound, place.edge, stop, layer)
        end, aliases = self.owner.at(place, stop, self.setting, cuts, place.real, outcomes), []
        reads, writes = (tuple(name_in(bound, name) for name in names) for names in (segment.reads, segment.writes))
        if recording.routers and place.edge < (edge := bound.graph.place(kinds.ROUTER_PATH, True)) < stop:
            aliases.append((f"{index}.logits", bound.graph.values(edge, cuts)[0].source))
            run.records.append((None, parts[kinds.ROUTER_PATH], aliases[-1][0]))
        if stop == bound.last:
            run.ran[bound.owner.path] = [*end.outcomes]
            if self.setting.bound or not hooks.has_exit_hooks(layer):
                writes, end = (
                    tuple(HIDDEN if x == RESULT else x for x in writes),
                    self.owner.start(index + 1, self.setting),
                )
                if index in recording.layers and not self.setting.bound:
                    aliases.append((f"{index}.result", HIDDEN))
                    run.records.append((index, layer, aliases[-1][0]))
        attention = parts[kinds.ATTENTION_PATH]
        is_watched = segment.attends and (recording.attentions or hooks.has_exit_hooks(attention))
        run.pieces.append(Piece(index, attention, bound, segment, reads, writes, is_watched, tuple(aliases)))
        return end

    def _add_layer(self, place: Place) -> Place:
        """Raises `Fallback`."""
        self.modules.append(layer := self.owner.layers[place.index])
        entry = self.owner.at(Place(place.index, 0, self._bind(layer)), 0, self.setting, Cuts(), False)
        return entry if hooks.has_entry_hooks(layer) and not self.setting.bound else self._add_piece(entry, layer)

    def _add_ends(self) -> None:
        """Launching them takes longer than they run. Raises `Fallback`."""
        self.modules += [inner for module in self.setting.ends for inner in module.modules()]
        pairs = zip((kinds.NORM, kinds.HEAD), self.setting.ends, strict=True)
        ends = [self._graph(kind, module, self.setting.inputs[:1]) for kind, module in pairs]
        require(all(x.can_capture(x.whole) for x in ends), "they cannot be replayed")
        self.run.ends = ends
        self.run.ran |= {x.owner.path: x.outcomes for x in ends}

    def plan(self, place: Place) -> Run | None:
        layers, run = self.owner.layers, self.run
        if place.edge != BEFORE:
            try:
                if not place.real:
                    require((bound := self._bind(layers[place.index])).trace is place.bound.trace, "it has changed")
                    place.bound = bound
                place = self._add_piece(place, layers[place.index])
            except Fallback:
                if place.real:
                    raise
                return None
        pause = FIRST_RUN if self.setting.pauses else None
        while place.edge == BEFORE and place.index < len(layers) and not (run.pieces and place.index == pause):
            try:
                place = self._add_layer(place)
            except Fallback:
                run.calls_layer = True
                break
        if self.setting.ends and run.rotary and place.index == len(layers):
            with contextlib.suppress(Fallback):
                self._add_ends()
        run.close(place)
        run.guard = Guard(self.modules, self.modules, self.reads)
        return run
