"""The private ops of the router: schemas, fakes and dispatch."""

from typing import Any

import torch
from torch import Tensor

from .. import cpu, norm
from ..library import Context, Gradient, Gradients, ops, private_op
from ..linear import takes_one_kernel
from ..linear.reference import Dense
from ..linear.steps import product
from ..target import accumulator, has_kernels


def _save(ctx: Context, results: tuple[Tensor, Tensor], logits: Tensor, top_k: int) -> None:
    ctx.save_for_backward(*results)
    ctx.shape = logits.shape


def _backward(ctx: Context, wanted: set[str], d_weights: Tensor, _: Tensor) -> Gradients:
    weights, indices = ctx.saved_tensors
    weighted = d_weights.to(accumulator(weights.dtype)) * weights
    d_best = weighted.addcmul(weights, weighted.sum(-1, keepdim=True), value=-1).to(weights.dtype)
    return {"logits": weights.new_zeros(ctx.shape).scatter_(1, indices, d_best)}


def _chosen(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0], top_k), logits.new_empty(logits.shape[0], top_k, dtype=torch.int64)


@private_op(_chosen, gradient=Gradient(_save, _backward))
def top_k_softmax(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    if has_kernels(logits) and logits.numel():
        from . import router_kernels

        return router_kernels.top_k_softmax(logits, top_k, logits.dtype)
    if cpu.serves(logits):
        return cpu.top_k_softmax(logits, top_k)
    best, indices = logits.topk(top_k)
    return best.softmax(-1, dtype=best.dtype), indices


def _route(x: Tensor, router: Tensor, bias: Tensor, top_k: int, invariant: bool) -> tuple[Tensor, Tensor, Tensor]:
    logits = product(x, Dense(router, bias), invariant)
    weights, indices = (ops._top_k_softmax.default if torch.is_grad_enabled() else top_k_softmax)(logits, top_k)
    return logits, weights, indices


def _routed(x: Tensor, router: Tensor, bias: Tensor, top_k: int, invariant: bool) -> tuple[Tensor, ...]:
    logits = x.new_empty(x.shape[:-1].numel(), router.shape[0])
    return logits, *_chosen(logits, top_k)


@private_op(_routed, _route)
def route(x: Tensor, router: Tensor, bias: Tensor, top_k: int, invariant: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For rows x [T, hidden], the logits [T, E], and the weights and indices [T, top_k] of the best."""
    return _route(x, router, bias, top_k, invariant)


def _norm_route(add_rms_norm: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float, *rest: Any) -> Any:
    normed, total = add_rms_norm(x, residual, weight, eps)
    return normed, total, *_route(normed.flatten(0, -2), *rest)


@private_op(
    lambda x, *rest: (x.new_empty(x.shape), x.new_empty(x.shape), *_routed(x, *rest[3:])),
    lambda *arguments: _norm_route(ops.add_rms_norm.default, *arguments),
)
def norm_route(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, router: Tensor, bias: Tensor, top_k: int, invariant: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`add_rms_norm`'s results, then `_route`'s for its normed rows."""
    if not invariant and takes_one_kernel(x, [Dense(router, bias)]):
        from ..norm.kernels import fits_one_block
        from . import router_kernels

        if fits_one_block(x):
            *results, logits = router_kernels.norm_logits(x, residual, weight, eps, router, bias)
            return *results, *router_kernels.top_k_softmax(logits, top_k, x.dtype)  # type: ignore[return-value]
    return _norm_route(norm.forward, x, residual, weight, eps, router, bias, top_k, invariant)
