"""A layer of a short training step as two CUDA graphs: its forward, and its forward again with the backward.

Launching the backward's kernels one by one takes several times as long as running them. Running the forward again
costs far less, and needs no memory between the two, as under checkpointing.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..compile.units import Bound
from ..ops import linear
from ..ops.library import refuse_second_derivative
from ..ops.moe import sum_unread
from .batch import Batch
from .call import Call
from .replay import bucket, replays_of

MOST_TRAINED = 1 << 23  # Values. Their gradients are copied out of the graph.
HIDDEN_GRADIENT = "the gradient of router logits stays inside a checkpointed layer: turn checkpointing off to read it"


def _trained(bound: Bound) -> list[int]:
    return [place for place, w in enumerate(bound.weights) if isinstance(w, Tensor) and w.requires_grad]


def can_recompute(bound: Bound, cos: Tensor, sin: Tensor) -> bool:
    small = sum(bound.weights[place].numel() for place in _trained(bound)) <= MOST_TRAINED
    return bound.capturable and small and not (bound.drops_out or cos.requires_grad or sin.requires_grad)


class _Layer:
    """Its tokens lie end to end. The bucket is filled with zeros, so that it adds nothing to any gradient."""

    def __init__(self, call: Call, batch: Batch, bound: Bound, window: int | None) -> None:
        self.state, self.shape, self.batch, self.window = call.state, call.shape, batch, window
        self.bound, self.trained, self.tokens = replace(bound, recorders=[]), _trained(bound), len(batch.table)
        self.size = bucket(max(self.tokens, linear.MOST_TOKENS + 1))  # Fewer would round otherwise without gradients.
        self.experts = call.config.num_local_experts
        self.length = self.size if batch.length == self.size else 0
        self.versions = self._versions()
        self.logits: Callable[[], Tensor | None] = lambda: None  # The router's, as the caller has them.

    def _versions(self) -> list[int]:
        return [w._version for w in self.bound.weights if isinstance(w, Tensor) and not w.is_inference()]

    def _run(self, body: Any, *inputs: Tensor) -> Sequence[Tensor]:
        rows = [x.expand(self.shape[0], -1, -1).flatten(0, 1) if x.dim() == 3 else x for x in inputs]
        if self.size > self.tokens:
            rows = [torch.nn.functional.pad(x, (0, 0, 0, self.size - self.tokens)) for x in rows]
        rows.append(self.batch.uploaded(self.size))
        key = body.__name__, self.size, self.length, self.window, tuple(self.trained), self.bound.addresses()
        return replays_of(self.state, rows[0].device).run(key, body, rows, [*map(len, rows)])

    def _results(self, bound: Bound, hidden: Tensor, cos: Tensor, sin: Tensor, numbers: Tensor) -> list[Tensor]:
        attend = self.batch.paged(*self.batch.split(numbers, self.size)[:2], self.length, 0, self.window)
        result, logits = bound(hidden[None], cos[None], sin[None], attend)
        return [result[0], logits]

    def _forward(self, *inputs: Tensor) -> list[Tensor]:
        return self._results(self.bound, *inputs)

    def _backward(self, d_result: Tensor, d_logits: Tensor, hidden: Tensor, *rest: Tensor) -> list[Tensor]:
        weights, hidden = list(self.bound.weights), hidden.detach().requires_grad_()
        for place in self.trained:
            weights[place] = weights[place].detach().requires_grad_()
        with torch.enable_grad(), sum_unread():
            results = self._results(replace(self.bound, weights=tuple(weights)), hidden, *rest)
        leaves = [hidden, *(weights[place] for place in self.trained)]
        d_hidden, *others = torch.autograd.grad(results, leaves, [d_result, d_logits], materialize_grads=True)
        return [d_hidden, *([torch.cat([gradient.ravel() for gradient in others])] if others else [])]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        result, logits = (x[: self.tokens] for x in self._run(self._forward, *inputs))
        return result.view(inputs[0].shape).detach(), logits.detach()  # A caller may write to what is no view.

    def backward(self, *inputs: Tensor) -> list[Tensor]:
        if self._versions() != self.versions:
            raise RuntimeError("a layer's weight was modified by an inplace operation between forward and backward")
        # One of the logits' hooks is ours.
        if (logits := self.logits()) is not None and (logits.retains_grad or len(logits._backward_hooks or ()) > 1):
            raise RuntimeError(HIDDEN_GRADIENT)
        d_hidden, *flat = self._run(self._backward, *inputs)
        weights = [self.bound.weights[place] for place in self.trained]
        parts = flat[0].split([weight.numel() for weight in weights]) if flat else ()
        return [d_hidden[: self.tokens].view(inputs[0].shape), *map(Tensor.view_as, parts, weights)]


class _Final(torch.autograd.Function):
    """Ties gradients to what they depend on, under `create_graph=True`."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.clone() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        refuse_second_derivative()


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, unread: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.layer = layer
        ctx.save_for_backward(*inputs)
        if unread:
            return torch.empty_like(inputs[0]), inputs[0].new_zeros(layer.tokens, layer.experts)
        return layer.forward(*inputs[:3])

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad():
            gradients = ctx.layer.backward(*d_results, *saved[:3])
        if torch.is_grad_enabled():
            gradients = _Final.apply(gradients, *d_results, *saved)
        d_hidden, *others = gradients
        return None, None, d_hidden, None, None, *others


def _refuse_if_last(layer: Any, _: Tensor) -> None:
    """A backward that reaches the router's logits, and not their layer, is one that `autograd.grad` ends there."""
    if not torch._C._will_engine_execute_node(layer):
        raise RuntimeError(HIDDEN_GRADIENT)


def recomputed(call: Call, bound: Bound, window: int | None, inputs: Sequence[Tensor], unread: bool) -> Tensor:
    """If the result goes `unread`, nothing is computed: the backward needs only the inputs."""
    layer = _Layer(call, call.alone(inputs[0]), bound, window)
    result, logits = _Recomputed.apply(layer, unread, *inputs, *(bound.weights[place] for place in layer.trained))
    if bound.recorders and logits.requires_grad:
        node, logits = logits.grad_fn, logits.clone()
        logits.register_hook(functools.partial(_refuse_if_last, node))
        layer.logits = weakref.ref(logits)
    bound.record(logits)
    return result
