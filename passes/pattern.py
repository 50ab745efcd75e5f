"""Patterns: stock code, traced from the installed transformers and admitted only if our op computes the same."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ..ops import cpu
from .graph import Flow, normalize

TOLERANCE = 1e-4
Draw = Callable[..., Tensor]  # From a shape to normal values.


class Unavailable(Exception):
    """The installed transformers lacks a pattern's code, or computes something else with it."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """This stock code becomes that op.

    example  Small arguments by name. Each number among them is a wildcard, so it must be one that the code lacks.
    stock    Takes them and returns the code to trace, as a function of nothing.
    fused    Takes them and computes the same results with our op.
    sizes    From the tensors' shapes to the sizes that the code spells out. In the example, they must all differ.
    exact    `fused` also rounds as stock does, to the bit.
    """

    example: Callable[[Draw], dict[str, Any]]
    stock: Callable[..., Callable[[], Any]]
    fused: Callable[..., Any]
    sizes: Callable[..., tuple[int, ...]] = lambda **_: ()
    exact: bool = False

    def arguments(self, dtype: torch.dtype) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            return self.example(lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype))


@dataclass(frozen=True)
class Traced:
    flow: Flow
    inputs: dict[str, Node]
    results: list[Node]
    effects: list[Node]  # Writes to inputs.
    scalars: dict[Any, str]
    sizes: tuple[int, ...]
    dtype: torch.dtype


def fresh_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs, and counts recompiles, on the code object. A copy starts with none and frees its own."""
    return types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)


@contextmanager
def outside_any_trace() -> Iterator[None]:
    """For a trace of our own in the middle of someone's compilation, whose contexts and timers it must not touch."""
    timers, torch._dynamo.utils.CHROMIUM_EVENT_LOG = torch._dynamo.utils.CHROMIUM_EVENT_LOG, None
    try:
        with torch._guards.tracing(None), torch._guards.compile_context(None):  # type: ignore[arg-type]
            yield
    finally:
        torch._dynamo.utils.CHROMIUM_EVENT_LOG = timers


def _call(code: Callable[[], Any]) -> Any:
    return code()


def _dynamo_graph(code: Callable[[], Any]) -> tuple[GraphModule, list[Any], list[Node]]:
    """The graph of `code`, its inputs, and the nodes of its results. Nothing is computed."""
    seen: list[Any] = []

    def backend(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        seen.extend((module, inputs))
        count = len(tree_leaves(module.graph.output_node().args))
        return lambda *_: list(torch.arange(count, device="cpu"))

    with outside_any_trace():
        order = torch.compile(fresh_copy(_call), backend=backend, fullgraph=True, dynamic=False)(code)
    module, inputs = seen
    return module, inputs, [module.graph.output_node().args[0][int(index)] for index in tree_leaves(order)]


def _admit(pattern: Pattern, dtype: torch.dtype, tolerance: float) -> None:
    ours, theirs = pattern.arguments(dtype), pattern.arguments(dtype)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), cpu.left_out():
        pairs = tree_leaves((pattern.fused(**ours), ours)), tree_leaves((pattern.stock(**theirs)(), theirs))
    for a, b in zip(*pairs, strict=True):
        if isinstance(a, Tensor) and (a.shape != b.shape or not (a - b).abs().max() <= tolerance * b.abs().max()):
            raise Unavailable("the installed transformers computes something other than our op does")


def _trace(pattern: Pattern, device: torch.device, dtype: torch.dtype) -> Traced:
    _admit(pattern, torch.float32, TOLERANCE)
    if pattern.exact:
        _admit(pattern, torch.bfloat16, 0.0)
    arguments = pattern.arguments(dtype)
    tensors = {name: value.to(device) for name, value in arguments.items() if isinstance(value, Tensor)}
    module, given, results = _dynamo_graph(pattern.stock(**arguments | tensors))
    normalize(module.graph)
    flow = Flow(module.graph)
    nodes = dict(zip(map(id, given), module.graph.find_nodes(op="placeholder"), strict=True))
    inputs = {name: nodes.pop(id(tensor)) for name, tensor in tensors.items()}
    if nodes:
        raise Unavailable("the installed transformers reads a tensor that our op does not take")
    return Traced(
        flow,
        inputs,
        results,
        effects=[writer for writer, tensor in flow.written.items() if tensor.op == "placeholder"],
        scalars={value: name for name, value in arguments.items() if isinstance(value, int | float)},
        sizes=pattern.sizes(**{name: tuple(tensor.shape) for name, tensor in tensors.items()}),
        dtype=dtype,
    )


@functools.cache
def traced(pattern: Pattern, device: torch.device, dtype: torch.dtype) -> Traced | Unavailable:
    """Stock takes different branches by device and dtype, so a pattern is traced for each."""
    try:
        with torch.no_grad():
            return _trace(pattern, device, dtype)
    except Unavailable as refusal:
        return refusal
    except Exception as error:  # Whatever a later transformers does here, the model must still run.
        cause = str(error).strip().partition("\n")[0]
        return Unavailable(f"its pattern cannot be traced from the installed transformers ({cause})")
