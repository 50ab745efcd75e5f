"""A layer of a short training step as two CUDA graphs: its forward, and its forward again with the backward.

Launching the backward's kernels one by one takes several times as long as running them. Running the forward again
costs far less, and needs no memory between the two, as under checkpointing.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compile import kinds
from ..compile.modules import BoundGraph
from ..compile.splitting import Cuts
from ..engine.batch import Batch, pinned
from ..hf import adapters
from ..hf.masks import Mask
from ..hf.recording import guard_gradient, record
from ..log import Fallback, require
from ..ops import linear
from ..ops.library import refuse_second_derivative
from ..ops.moe import sum_unread
from .cuda_graphs import Body, Lease, bucket, can_replay

MOST_TRAINED = 1 << 23  # Values. Their gradients are copied out of the graph.
INPUTS = ("hidden", "cos", "sin")


def _trained(bound: BoundGraph) -> list[int]:
    return [place for place, w in enumerate(bound.weights) if isinstance(w, Tensor) and w.requires_grad]


class _Layer:
    """Its tokens lie end to end. The bucket is filled with zeros, so that it adds nothing to any gradient."""

    def __init__(self, bound: BoundGraph, batch: Batch, mask: Mask, experts: int) -> None:
        self.bound, self.batch, self.experts, self.trained = bound, batch, experts, _trained(bound)
        self.shape, self.window, self.tokens = (
            mask.call.shape,
            mask.call.backbone.window_of[mask.kind],
            len(batch.table),
        )
        self.size = bucket(max(self.tokens, linear.MOST_TOKENS + 1))  # Fewer would round otherwise without gradients.
        self.length = self.size if batch.length == self.size else 0
        cuts = Cuts(read=frozenset([router := bound.graph.place(kinds.ROUTER_PATH, True)]))
        self.segment, self.outcomes = bound.segment(0, bound.last, cuts)
        self.results = [
            self.segment.writes.index(bound.graph.values(edge, cuts)[0].source) for edge in (bound.last, router)
        ]
        self.versions = self._versions()

    def _versions(self) -> list[int]:
        return [w._version for w in self.bound.weights if isinstance(w, Tensor) and not w.is_inference()]

    def _run(
        self, body: Callable[[Tensor, dict[str, Tensor]], dict[str, Tensor]], inputs: dict[str, Tensor]
    ) -> list[Tensor]:
        key = (
            body.__name__,
            self.segment.number,
            self.size,
            self.length,
            self.window,
            *self.trained,
            self.bound.addresses(),
        )
        graphs = (lease := Lease(self.bound.owner.state)).on(self.batch.device)
        try:
            graphs.load(
                (self.batch.number, self.size), lambda: pinned(self.batch.numbers(self.size), self.batch.device)
            )
            run: Body = functools.partial(body, graphs.numbers)
            results = graphs.run(key, run, inputs, self.shape, self.size).values()
            return [(x.holding(self.shape).part if x.whole.dim() > 1 else x.whole).clone() for x in results]
        finally:
            lease.close()

    def _results(self, bound: BoundGraph, numbers: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        attend = self.batch.paged(self.batch.split(numbers, self.size), self.length, 0, self.window)
        values = [inputs[bound.graph.inputs.index(name)] for name in self.segment.reads]
        results = bound.run(self.segment, values, (1, self.size), attend)
        return [results[place] for place in self.results]

    def _forward(self, numbers: Tensor, values: dict[str, Tensor]) -> dict[str, Tensor]:
        result, logits = self._results(self.bound, numbers, [values[name] for name in INPUTS])
        return {"result": result, "logits": logits}

    def _backward(self, numbers: Tensor, values: dict[str, Tensor]) -> dict[str, Tensor]:
        bound, (hidden, *angles) = copy.copy(self.bound), (values[name] for name in INPUTS)
        weights: list[Any] = [*bound.weights]
        for place in self.trained:
            weights[place] = weights[place].detach().requires_grad_()
        bound.weights, hidden = tuple(weights), hidden.detach().requires_grad_()
        with torch.enable_grad(), sum_unread():
            results = self._results(bound, numbers, [hidden, *angles])
        leaves, given = [hidden, *(weights[place] for place in self.trained)], [values["d_result"], values["d_logits"]]
        d_hidden, *others = torch.autograd.grad(results, leaves, given, materialize_grads=True)
        return {"result": d_hidden} | ({"d_weights": torch.cat([x.ravel() for x in others])} if others else {})

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        result, logits = self._run(self._forward, dict(zip(INPUTS, inputs, strict=True)))
        return result, logits

    def backward(self, *inputs: Tensor) -> list[Tensor]:
        if self._versions() != self.versions:
            raise RuntimeError("a layer's weight was modified by an inplace operation between forward and backward")
        d_hidden, *flat = self._run(self._backward, dict(zip(("d_result", "d_logits", *INPUTS), inputs, strict=True)))
        weights: list[Any] = [self.bound.weights[place] for place in self.trained]
        parts = flat[0].split([weight.numel() for weight in weights]) if flat else ()
        return [d_hidden, *map(Tensor.view_as, parts, weights)]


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


def recomputed(module: Any, bound: BoundGraph, mask: Mask, inputs: Sequence[Tensor], is_unread: bool) -> Tensor:
    """If the result `is_unread`, nothing is computed: the backward needs only the inputs. Raises `Fallback`."""
    call, router = mask.call, bound.owner.found.parts[kinds.ROUTER_PATH]
    # The graph hides the gradient of the router's logits. With trl's kind of checkpointing, they only balance the load.
    function = module._gradient_checkpointing_func if module.gradient_checkpointing and module.training else None
    balances = getattr(function, "keywords", {}).get("use_reentrant") is False
    require(not call.recording.attentions and (balances or not call.recording.routers), "its insides are recorded")
    is_short = can_replay(call.shape[0] * call.shape[1], inputs[0].device)
    require(is_short and bound.can_capture(bound.whole), "it is not replayed")
    trained: list[Any] = [bound.weights[place] for place in _trained(bound)]
    require(sum(weight.numel() for weight in trained) <= MOST_TRAINED, "its gradients are too large to copy")
    require(not (inputs[1].requires_grad or inputs[2].requires_grad), "it cannot be run again")
    if not (batch := call.batch(None, (), inputs[0])):
        raise Fallback("the mask has holes")
    layer = _Layer(bound, batch, mask, len(adapters.base_of(router).weight))
    result, logits = _Recomputed.apply(layer, is_unread, *inputs, *trained)
    bound.owner.state.log.ran[bound.owner.path] = layer.outcomes
    if call.recording.routers:
        record(router, None, guard_gradient(logits, result))
    return result
