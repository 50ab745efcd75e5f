"""`output_hidden_states` and its like. transformers collects them with hooks, which need not cut a graph."""

import weakref
from collections.abc import Container, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from ..ops.attention.table import NEVER

RECORDING_FLAGS = ("output_router_logits", "output_hidden_states", "output_attentions")
HIDDEN_GRADIENT = (
    "the gradient of router logits stays inside a checkpointed layer, or is summed over rows that begin alike. "
    "To read it, take the logits from a forward hook on the router"
)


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


def guard_gradient(logits: Tensor, result: Tensor | None) -> Tensor:
    """A copy of a router's logits, through which only the auxiliary loss passes. Asking for its gradient is an error.

    `result` is of the layer or the model that they were used in.
    """
    if result is None or not (logits.requires_grad and result.requires_grad):
        return logits
    held = weakref.ref(given := logits.clone())

    def refuse_if(is_asked_for: bool) -> None:
        if is_asked_for:
            raise RuntimeError(HIDDEN_GRADIENT)

    def check(_: Tensor) -> None:
        refuse_if((x := held()) is not None and (x.retains_grad or len(x._backward_hooks or ()) > 1))

    def trace(gradient: Tensor) -> Tensor:
        """If anything still holds either when the backward ends, `autograd.grad` is about to return it."""
        check(own := gradient.clone())
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: refuse_if(gradient._use_count() > 1 or own._use_count() > 1))
        return own

    result.register_hook(check)
    given.register_hook(trace)
    return given
