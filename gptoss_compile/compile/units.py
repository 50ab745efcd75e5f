"""A unit is a module that runs as one graph. This binds the graph to the module's weights, and keeps that current."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter

from ..diagnostics.log import NotFusedError, refuse_misses
from ..hf import user_code
from ..ops.library import without_autograd
from ..ops.packed import Packed
from ..ops.target import has_kernels, implementation
from ..passes import DISABLED
from ..passes.fusion import Outcome
from ..state import State
from .graphs import Graph, Input, Mode, graph_for
from .kinds import Kind
from .stand_in import describe, parts_of, stand_in, weights_of
from .tracing import TURNED_OFF
from .watch import Watch


@dataclass(eq=False)
class Bound:
    """A graph with one module's weights."""

    graph: Graph
    weights: tuple[Any, ...]
    outcomes: list[Outcome]  # With the module's own paths.
    recorders: list[Any]  # transformers' hooks on the router inside it.
    dtype: torch.dtype
    device: torch.device
    autocasts: bool
    drops_out: bool

    @functools.cached_property
    def identity(self) -> str:
        """`addresses`, for as long as the unit's `Watch` sees no change."""
        return self.addresses()

    def addresses(self) -> str:
        """Differs whenever a CUDA graph of this would be stale."""
        tensors = [part for weight in self.weights if isinstance(weight, Tensor) for part in parts_of(weight)]
        numbers = [weight for weight in self.weights if not isinstance(weight, Tensor)]
        return repr((self.graph.number, numbers, [(part.data_ptr(), part.stride()) for part in tensors]))

    @functools.cached_property
    def capturable(self) -> bool:
        """Stock's experts read their token counts on the host, except through the bf16 grouped product of sm_90."""
        if self.autocasts or not has_kernels(torch.empty(0, device=self.device)):
            return False
        if all(outcome.status == "fused" for outcome in self.outcomes if outcome.pass_name == "experts"):
            return True
        hopper = not torch.version.hip and torch.cuda.get_device_capability(self.device) == (9, 0)
        return hopper and self.dtype == torch.bfloat16

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        run: Any = self.graph.run
        if not self.autocasts and torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(self.device.type):
            with torch.autocast(self.device.type, enabled=False):
                return self(*arguments)
        if torch.is_grad_enabled():
            results = run(*self.weights, *arguments)
        else:
            with without_autograd():
                results = run(*self.weights, *arguments)
        self.record(results[-1])
        return results

    def record(self, router_logits: Tensor) -> None:
        for hook in self.recorders:
            hook(None, (), (router_logits,))


class Unit:
    def __init__(self, state: State, path: str) -> None:
        self.state, self.path = state, path
        self.watch: Watch | None = None
        self.known: dict[Any, Bound | str] = {}
        self.obstacle, self.packed, self.dtypes = "", list[Packed](), set[torch.dtype]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Unit, (self.state, self.path)

    def _bind(self, kind: Kind, module: nn.Module, mode: Mode) -> Bound | str:
        copy, options, (dtype, _, _, device) = stand_in(module), self.state.options, mode.inputs[0]
        if options.invariant and (mode.autocast or (ops := implementation(device, dtype)).startswith("portable")):
            cause = "autocast changes the model's dtype" if mode.autocast else f"the ops run as {ops}"
            raise NotFusedError(f"invariant=True cannot be kept: {cause}")
        graph = graph_for(kind, module, description := describe(copy), mode, options)
        outcomes = [replace(outcome, module=self.path + outcome.module[len(kind.path) :]) for outcome in graph.outcomes]
        if graph.obstacle != TURNED_OFF:
            self.state.log.add(graph, kind.name, self.path, description | mode._asdict())
        if options.strict:
            refuse_misses(outcomes)
        if graph.run is None:
            unfused = [o.reason for o in outcomes if o.pass_name == "attention" and o.status != "fused"]
            if graph.obstacle.startswith("Dynamo"):
                self.state.log.warn_once(f"some of the model runs as stock, because {graph.obstacle}")
            return next(iter(unfused), graph.obstacle)
        routers = [inner for inner in module.modules() if isinstance(inner, GptOssTopKRouter) and inner is not module]
        recorders = [hook for router in routers for hook in router._forward_hooks.values()]
        drops_out = any(inner.training for inner in copy.modules())  # A stand-in trains only where that is random.
        weights = tuple(weights_of(copy).values())
        return Bound(graph, weights, outcomes, recorders, dtype, device, bool(mode.autocast), drops_out)

    def bind(self, kind: Kind, module: nn.Module, inputs: tuple[Input, ...]) -> Bound | str:
        """The graph for the module as it is now, or why it must run as Python."""
        if self.watch is None or self.watch.changed():
            modules = list(module.modules())  # Its own hooks are not watched: they run outside its forward.
            self.known, self.obstacle, self.watch = {}, user_code.inside(module), Watch(modules, modules[1:])
            self.packed = [p for p in module.parameters() if isinstance(p, Packed)]
            self.dtypes = {p.dtype for name, p in module.named_parameters() if "lora_" not in name}
        if self.obstacle:
            return self.obstacle
        autocast = None
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := inputs[0].device.type):
            autocast = torch.get_autocast_dtype(device)
            autocast = None if {autocast} == self.dtypes | {inputs[0].dtype} else autocast  # It would change nothing.
        key = kind.name, inputs, autocast, torch.is_grad_enabled() and any(p.requires_grad for p in self.packed)
        if (bound := self.known.get(key)) is None:
            bound = self._bind(kind, module, Mode(*key[1:]))
            self.known |= {} if bound == TURNED_OFF else {key: bound}
        return bound

    def runs_as_python(self, reason: str, exact: bool) -> None:
        """`exact` if its forward only calls other units and adds, so that nothing is lost but time."""
        options = self.state.options
        if options.invariant and not exact:
            raise NotFusedError(f"invariant=True cannot be kept: {self.path} would run as stock, because {reason}")
        if options.strict and not exact and self.path != "lm_head" and reason != DISABLED:
            raise NotFusedError(f"{self.path} would run as stock, because {reason}")
        self.state.log.ran[self.path] = reason
