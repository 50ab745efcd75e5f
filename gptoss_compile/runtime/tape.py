"""What a CUDA graph is on a CPU: the list of calls that a function made, to make again on the same memory.

Streaming the weights pushes Python out of the caches, so that it would take a fifth of a decode step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..ops import cpu

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten.new_empty_strided}
ON_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _writes(op: Any, args: Sequence[Any]) -> bool:
    return any(x is not None and name.is_write for name, x in zip(op._schema.arguments, args, strict=False))


def _again(call: Callable[[], Any], recorded: list[Any]) -> None:
    for old, new in zip(recorded, tree_leaves(call()), strict=True):
        if isinstance(old, Tensor):
            old.copy_(new)


class _Tape(TorchDispatchMode):
    """Of an op of ours that only allocates and calls C++, it keeps those calls. Any other op is called again whole."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.memory: list[Tensor] = []  # The C++ calls hold only its addresses.
        self.is_only_cpp = self.is_repeatable = True

    def run(self, function: Callable[[], Any]) -> Any:
        with self, cpu.recorded(self.calls):
            return function()

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        call = functools.partial(op, *args, **kwargs or {})
        if op is aten._foreach_copy_.default:  # To the graph's buffers, which a capture must leave as they are.
            result = None
        elif op.namespace == "gptoss":
            result = (inner := _Tape()).run(functools.partial(op.redispatch, ON_CPU, *args, **kwargs or {}))
            if inner.is_only_cpp:
                self.calls += inner.calls
                self.memory += inner.memory
                return result
            self.is_repeatable &= not _writes(op, args)  # The next step may have another cache.
        elif op.overloadpacket in ALLOCATIONS:
            self.memory.append(result := call())
            return result
        else:
            result = call()
            if op.is_view and tree_leaves(result)[0].untyped_storage() is args[0].untyped_storage():  # `to` may copy.
                return result
        self.calls.append(functools.partial(_again, call, tree_leaves(result)))
        self.is_only_cpp = False
        self.is_repeatable &= torch.Tag.data_dependent_output not in op.tags
        return result

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self.calls:
                call()


def record(body: Callable[[], object]) -> Callable[[], None]:
    """`body` runs meanwhile, but for its `_foreach_copy_`."""
    (tape := _Tape()).run(body)
    if not tape.is_repeatable:
        raise RuntimeError("Python reads one of its values, or writes to the cache")
    return tape.replay
