"""Tracing a module with Dynamo, once, for every size, with a marker at each edge of its parts."""

import copy
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import Tensor, nn
from torch.fx import GraphModule

from ..log import Fallback, first_line, require
from ..passes.pattern import fresh_copy
from .kinds import ATTENTION_PATH, Kind

SETTINGS = {
    "specialize_float": True,  # The passes read epsilon, scale, alpha and limit from the graph.
    "suppress_errors": False,
    "optimize_ddp": False,  # It would cut the graph into pieces before the passes see it.
}
TURNED_OFF = "Dynamo is turned off"  # It may be on again for the next call, so this is not remembered.
OPEN_SIZES = (5, 7, 3, 11, 13)  # They differ, so that no pattern takes one for another.

_lock = threading.RLock()  # Dynamo's settings are process-wide in some versions.


class Input(NamedTuple):
    """What a graph fixes about an input."""

    dtype: torch.dtype
    dim: int
    width: int
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Input":
        return cls(x.dtype, x.dim(), x.shape[-1] if x.dim() else 0, x.device)

    @classmethod
    def hidden(cls, like: Tensor) -> "Input":
        """Hidden states [B, L, width] with the dtype, the width and the device of this tensor."""
        return cls(like.dtype, 3, like.shape[-1], like.device)

    def example(self) -> Tensor:
        """Every size but the width stays open."""
        shape = [*OPEN_SIZES[: self.dim - 1], self.width] if self.dim else []
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        torch._dynamo.mark_dynamic(tensor, list(range(self.dim - 1)))
        return tensor


class Mode(NamedTuple):
    """What a graph depends on, beside its module."""

    inputs: tuple[Input, ...]
    autocast: torch.dtype | None = None
    trains_packed: bool = False

    @contextmanager
    def settings(self) -> Iterator[None]:
        """For tracing the module, and for the passes, which trace their patterns."""
        # Without duck sizing, a batch as large as the length does not tie the two together.
        shapes = torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        device = "cpu" if self.inputs[0].device.type == "meta" else self.inputs[0].device.type
        casting = torch.autocast(device, self.autocast, bool(self.autocast))
        with _lock, torch._dynamo.config.patch(SETTINGS), shapes, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
            with torch.inference_mode(False), torch.set_grad_enabled(self.trains_packed), casting:
                yield


class _Traced(Exception):
    """Leaves Dynamo before it builds guards, for which `Guard` stands in."""


def _marked(values: Sequence[Tensor], path: str, leaves: bool) -> tuple[Tensor, ...]:
    return tuple([torch.ops.gptoss._boundary(x, path, leaves) for x in values])


def _between_markers(forward: Callable[..., Any], path: str, *args: Tensor, **kwargs: Any) -> Any:
    if path == ATTENTION_PATH:  # Its weights are left out, so that they can be fused away.
        kwargs["hidden_states"] = _marked([kwargs["hidden_states"]], path, False)[0]
        return _marked(forward(**kwargs)[:1], path, True)[0], None
    result = forward(*_marked(args, path, False))
    return _marked(result, path, True) if isinstance(result, tuple) else _marked([result], path, True)[0]


def _only_traced(call: Callable[..., Any], module: nn.Module, inputs: list[Tensor], masks: list[Tensor]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None
    result = call(module, *_marked(inputs, "", False), *masks)
    return _marked(result if isinstance(result, tuple) else [result], "", True)


def trace(kind: Kind, module: nn.Module, inputs: Sequence[Input]) -> tuple[GraphModule, list[Any], list[CodeType]]:
    """Of a canonical copy: its graph, what Dynamo would pass that, and the code that it ran. Nothing is computed."""
    examples, masks, seen = [each.example() for each in inputs], list[Tensor](), list[Any]()
    if kind.attends:
        batch, length, _ = examples[0].shape
        masks.append(examples[0].new_empty(batch, 1, length, length))
        torch._dynamo.mark_dynamic(masks[0], [0, 2, 3])
    for path in kind.parts:
        part = module.get_submodule(path)
        part.forward = functools.partial(_between_markers, part.forward, path)

    def backend(traced: GraphModule, given: list[Any]) -> NoReturn:
        own = GraphModule(traced, copy.deepcopy(traced.graph))  # Dynamo clears its own on the way out.
        seen.extend((own, list(given), list(torch._guards.TracingContext.get().traced_code)))
        raise _Traced

    try:
        compiled = torch.compile(fresh_copy(_only_traced), backend=backend, fullgraph=True, dynamic=False)
        compiled(kind.call, module, examples, masks)
    except Exception as error:
        if not seen:
            raise Fallback(f"Dynamo cannot trace it: {first_line(error)}") from None
    require(seen, TURNED_OFF)
    traced, given, codes = seen
    seen.clear()
    return traced, given, codes
