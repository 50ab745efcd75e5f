"""Tracing a function with Dynamo, once, for every size. The private names of Dynamo that this needs are used here."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import Tensor
from torch.fx import GraphModule

from ..diagnostics.log import first_line
from ..hf.user_code import is_library_code
from ..passes.pattern import fresh_copy

SETTINGS = {
    "specialize_float": True,  # The passes read epsilon, scale, alpha and limit from the graph.
    "suppress_errors": False,
    "optimize_ddp": False,  # It would cut the graph into pieces before the passes see it.
}
TURNED_OFF = "Dynamo is turned off"  # It may be on again for the next call, so this is not remembered.
OPEN_SIZES = (5, 7, 3, 11, 13)  # They differ, so that no pattern takes one for another.
_lock = threading.RLock()  # Dynamo's settings are process-wide in some versions.


class Untraceable(Exception):
    """The message completes "it runs as Python, because ..."."""


class _Traced(Exception):
    """Leaves Dynamo before it builds guards, for which `Watch` stands in."""


@contextmanager
def settings() -> Iterator[None]:
    # Without duck sizing, a batch as large as the length does not tie the two together.
    shapes = torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with _lock, torch._dynamo.config.patch(SETTINGS), shapes, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        yield


def example(shape: Sequence[int | None], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A size of None stays open."""
    tensor = torch.empty(
        [OPEN_SIZES[axis] if size is None else size for axis, size in enumerate(shape)], dtype=dtype, device=device
    )
    torch._dynamo.mark_dynamic(tensor, [axis for axis, size in enumerate(shape) if size is None])
    return tensor


def results(*tensors: Tensor) -> Tensor:
    """Ends a traced function. Dynamo may put a graph's outputs in any order, but not a call's arguments."""
    return torch.ops.gptoss._results(list(tensors))


def _only_traced(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments) if torch.compiler.is_dynamo_compiling() else None


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[GraphModule, list[Any]]:
    """The graph, which returns the arguments of `results`, and what Dynamo would pass it. Nothing is computed."""
    seen: list[Any] = []

    def backend(module: GraphModule, inputs: list[Any]) -> NoReturn:
        own = GraphModule(module, copy.deepcopy(module.graph))  # Dynamo clears its own on the way out.
        seen.extend((own, list(inputs), list(torch._guards.TracingContext.get().traced_code)))
        raise _Traced

    try:
        torch.compile(fresh_copy(_only_traced), backend=backend, fullgraph=True, dynamic=False)(function, *arguments)
    except Exception as error:
        if not seen:
            raise Untraceable(f"Dynamo cannot trace it: {first_line(error)}") from None
    if not seen:
        raise Untraceable(TURNED_OFF)
    module, inputs, traced_code = seen
    seen.clear()
    if foreign := next((code for code in traced_code if not is_library_code(code)), None):
        raise Untraceable(f"it calls {foreign.co_name} in {foreign.co_filename}")
    (end,) = module.graph.find_nodes(op="call_function", target=torch.ops.gptoss._results)
    module.graph.output_node().args = (tuple(end.args[0]),)
    module.graph.erase_node(end)
    return module, inputs
