"""`output_hidden_states` and its like. transformers collects them with hooks, which need not cut a graph."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from ..ops.attention.table import NEVER


class Recording(NamedTuple):
    """What the forward on this thread collects."""

    layers: Container[int]
    routers: bool
    attentions: bool

    @classmethod
    def now(cls, taps: Iterable[int] = ()) -> "Recording":
        wanted = _active_collector.get() or ()
        layers = range(NEVER) if "hidden_states" in wanted else frozenset(taps)
        return cls(layers, "router_logits" in wanted, "attentions" in wanted)


def is_recording() -> bool:
    return bool(_active_collector.get())


def record(module: nn.Module, given: Tensor | None, result: Tensor) -> None:
    """For a module that was not called, and has no other forward hooks."""
    for hook in [*module._forward_hooks.values()]:
        hook(module, (given,), result)
