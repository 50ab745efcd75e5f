"""Compiling a stand-in's graph, and sharing it among all like modules in the process."""

import collections
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss import modeling_gpt_oss

from .. import passes
from ..diagnostics.dumps import Dump
from ..ops.compiling import progress
from ..options import Options
from ..passes.experts import DENSE
from ..passes.fusion import Outcome
from . import lowering, tracing
from .kinds import LOSS, Kind
from .stand_in import stand_in, weights_of

NOT_EXACT = 'the expert weights are not exact MXFP4, so they stay dense (experts="mxfp4" would round them)'
MOST_GRAPHS = 128
_graphs: collections.OrderedDict[Any, "Graph"] = collections.OrderedDict()
_numbers = itertools.count()


class Input(NamedTuple):
    """What a graph fixes about an input."""

    dtype: torch.dtype
    dim: int
    width: int
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Input":
        return cls(x.dtype, x.dim(), x.shape[-1] if x.dim() else 0, x.device)

    def example(self) -> Tensor:
        return tracing.example([*[None] * (self.dim - 1), self.width][: self.dim], self.dtype, self.device)


class Mode(NamedTuple):
    """What a graph depends on, beside its module."""

    inputs: tuple[Input, ...]
    autocast: torch.dtype | None
    trains_packed: bool


@dataclass(eq=False)
class Graph:
    """`run` takes a module's weights, its inputs, `attend` and `keep`. If it is None, `obstacle` says why."""

    run: Callable[..., tuple[Tensor, ...]] | None = None
    obstacle: str = ""
    outcomes: list[Outcome] = field(default_factory=list)  # With paths as in its `Kind`.
    seconds: float = 0.0
    number: int = field(default_factory=lambda: next(_numbers))

    def fused(self, pass_name: str) -> bool:
        return any(outcome.pass_name == pass_name and outcome.status == "fused" for outcome in self.outcomes)


def _in_context(outcome: Outcome, options: Options) -> Outcome:
    if outcome.reason == DENSE and options.experts != "dense":
        return replace(outcome, status="declined", reason=NOT_EXACT)
    return outcome


def build(kind: Kind, module: nn.Module, mode: Mode, options: Options, observe: Callable[..., None]) -> Graph:
    """`observe` sees the graph at each stage."""

    def traceable(value: Any) -> Tensor:
        if isinstance(value, float):  # As a tensor, it is an input and not a constant.
            return torch.tensor(value, device="cpu")
        return value.detach().requires_grad_(mode.trains_packed and value.requires_grad)

    invariant = options.invariant and kind is not LOSS  # The promise is about logits, and there are none.
    graph, device = Graph(), mode.inputs[0].device
    casting = (
        torch.autocast(device.type, mode.autocast, bool(mode.autocast)) if device.type != "meta" else torch.no_grad()
    )
    with tracing.settings(), torch.inference_mode(False), torch.set_grad_enabled(mode.trains_packed), casting:
        copy, inputs = stand_in(module, traceable), [each.example() for each in mode.inputs]
        weights, masks = weights_of(copy), []
        if kind.attends:
            batch, length, _ = inputs[0].shape
            masks.append(inputs[0].new_empty(batch, 1, length, length))
            torch._dynamo.mark_dynamic(masks[0], [0, 2, 3])
        try:
            traced, given = tracing.trace(kind.call, copy, *inputs, *masks)
            lowering.expose_router_logits(traced)
            paths = {id(weight): f"{kind.path}.{path}" for path, weight in weights.items()}
            outcomes = passes.rewrite(traced, given, kind.passes, options.disable, paths, observe)
            graph.outcomes = [_in_context(outcome, options) for outcome in outcomes]
            graph.run = lowering.lower(traced, given, [*weights.values()], inputs, invariant).forward
        except tracing.Untraceable as obstacle:
            graph.obstacle = str(obstacle)
    return graph


def graph_for(kind: Kind, module: nn.Module, description: dict[str, Any], mode: Mode, options: Options) -> Graph:
    # A caller's own `torch.compile` leaves functions there, under names that start so.
    stock_code = tuple(x for name, x in vars(modeling_gpt_oss).items() if callable(x) and not name.startswith("__"))
    chosen = options.disable, options.invariant, options.experts == "dense", options.dump_dir
    key = kind.name, tuple(description.items()), mode, chosen, stock_code
    if (graph := _graphs.pop(key, None)) is None:
        started, dump = time.perf_counter(), Dump(kind.name, options.dump_dir)
        with progress(lambda: f"tracing the {kind.name}"):
            # Dynamo leaves its frames to the garbage collector. Each holds its caller's, and so the call's cache and
            # activations, unless a generator's frame cuts that chain.
            graph = next(build(kind, module, mode, options, dump.observe) for _ in [None])
        dump.finish(graph.outcomes)
        graph.seconds = time.perf_counter() - started
    if graph.obstacle != tracing.TURNED_OFF:
        _graphs[key] = graph
    if len(_graphs) > MOST_GRAPHS:
        _graphs.popitem(last=False)
    return graph
