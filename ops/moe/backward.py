"""The gradients of the experts, a chunk of tokens at a time. The pre-activations are computed again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..target import accumulator, has_kernels
from . import reference
from .low_rank import LowRank
from .reference import Experts, Projection

CHUNK = 4096  # Tokens. Each takes about 120 kB of scratch memory at gpt-oss's width, and more in the portable form.


class _Portable:
    def __init__(self, x: Tensor, indices: Tensor, experts: Experts) -> None:
        self.indices, self.experts, self.dtype = indices, experts, accumulator(x.dtype)
        self.add_weight_gradient = reference.add_weight_gradient

    def product(self, rows: Tensor, layer: Projection, transposed: bool) -> Tensor:
        return reference.product(rows, self.indices, layer, transposed)

    def swiglu(self, before: Tensor, d_hidden: Tensor, d_out: Tensor, weights: Tensor, keep: bool) -> Sequence[Tensor]:
        return reference.swiglu_backward(before, d_hidden, d_out, self.indices, weights, self.experts)

    def sum(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, self.indices.shape).sum(1)


class _Kernels:
    def __init__(self, x: Tensor, indices: Tensor, experts: Experts) -> None:
        from . import kernels, weight_gradient

        self.add_weight_gradient = weight_gradient.add_weight_gradient
        self.kernels, self.indices, self.experts, self.dtype = kernels, indices, experts, x.dtype
        self.count = len(experts.down.bias)
        self.routes, self.tiles = kernels.plan_many(x, indices, self.count, indices.numel() / self.count)

    def product(self, rows: Tensor, layer: Projection, transposed: bool) -> Tensor:
        assert self.routes and self.tiles
        rows = rows if transposed else self.kernels.in_plane_order(rows)
        return self.kernels.many(rows, self.routes, layer, self.tiles, transposed=transposed)

    def swiglu(self, before: Tensor, d_hidden: Tensor, d_out: Tensor, weights: Tensor, keep: bool) -> Sequence[Tensor]:
        return self.kernels.swiglu_backward(before, d_hidden, d_out, self.indices, weights, self.experts, keep)  # type: ignore[return-value]

    def sum(self, rows: Tensor) -> Tensor:
        return self.kernels.sum_routes(rows, self.indices, rows.new_ones(self.indices.shape), self.count, None)


def _chunk(
    d_out: Tensor,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    adapters: Sequence[LowRank | None],
    biases_train: bool,
    d_dense: Sequence[Tensor | None],
) -> list[Tensor]:
    """It adds to the gradients in `d_dense`, which are too large to keep for each chunk."""
    steps = (_Kernels if has_kernels(x) and indices.numel() else _Portable)(x, indices, experts)
    (first, second), chosen, d_out, x = adapters, indices.view(-1), d_out.to(steps.dtype), x.to(steps.dtype)

    def product(rows: Tensor, layer: Projection, adapter: LowRank | None, transposed: bool) -> Tensor:
        result = steps.product(rows, layer, transposed)
        return result.add_((adapter.transposed() if transposed else adapter)(rows, chosen)) if adapter else result

    before, d_hidden = product(x, experts.gate_up, first, False), product(d_out, experts.down, second, True)
    keeps_hidden = second is not None or d_dense[1] is not None
    d_before, d_weights, hidden = steps.swiglu(before, d_hidden, d_out, weights, keeps_hidden)
    for total, rows, d_results in zip(d_dense, (x, hidden), (d_before, d_out), strict=True):
        if total is not None:
            steps.add_weight_gradient(total, rows, d_results, chosen)
    found = [steps.sum(product(d_before, experts.gate_up, first, True)), d_weights]
    if biases_train:
        mine = (indices[..., None] == torch.arange(len(experts.down.bias), device=x.device)).to(x.dtype)
        found += mine.flatten(0, 1).T @ d_before, (mine * weights[..., None]).sum(1).T.to(x.dtype) @ d_out
    found += first.gradients(x, d_before, chosen) if first else ()
    found += second.gradients(hidden, d_out, chosen) if second else ()
    return found


def gradients(
    d_out: Tensor,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    adapters: Sequence[LowRank | None],
    biases_train: bool,
    dense: Sequence[Tensor | None],
) -> list[Tensor]:
    """`dense` has a tensor of the shape and dtype of each packed weight that trains."""
    d_dense = [None if like is None else like.new_zeros(like.shape) for like in dense]
    if has_kernels(x):
        from . import kernels, staging

        experts = staging.all_on_card(kernels.dense_experts(experts))
    chunks = zip(*(tensor.contiguous().split(CHUNK) for tensor in (d_out, x, indices, weights)), strict=True)
    found = list(zip(*(_chunk(*chunk, experts, adapters, biases_train, d_dense) for chunk in chunks), strict=True))  # type: ignore[call-arg]
    joined = [
        parts[0] if len(parts) == 1 else torch.cat(parts) if place < 2 else torch.stack(parts).sum(0)
        for place, parts in enumerate(found)
    ]
    biases = (experts.gate_up.bias, experts.down.bias) if biases_train else ()
    inputs = x, weights, *biases, *(factor for adapter in adapters if adapter for factor in adapter[:2])
    results = [gradient.to(given.dtype).contiguous() for gradient, given in zip(joined, inputs, strict=True)]
    return results + [gradient for gradient in d_dense if gradient is not None]
