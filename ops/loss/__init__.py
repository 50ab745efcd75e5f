"""`gptoss::_linear_loss`: schema, fake, gradient and dispatch. It is private: the loss pass puts it in."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..library import NO_SECOND_DERIVATIVE, Context, Gradient, Gradients, ops, private_op
from ..target import accumulator, has_kernels, without_autocast
from . import reference

LOGITS_PER_CHUNK = 1 << 28
FEWEST_ROWS = 128


def _room(x: Tensor, rows: int, width: int) -> Tensor:
    """For so many rows of logits, or fewer if the device is nearly full."""
    while rows > FEWEST_ROWS:
        with contextlib.suppress(torch.OutOfMemoryError):
            return x.new_empty(rows, width)
        rows = -(-rows // 2)
    return x.new_empty(rows, width)


def _chunks(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each overwrites the one before."""
    most = LOGITS_PER_CHUNK // (1 if has_kernels(x) else 8)  # The portable steps make several fp32 copies of a chunk.
    room = _room(x, min(max(most // len(weight) // FEWEST_ROWS, 1) * FEWEST_ROWS, max(len(x), 1)), len(weight))
    for first in range(0, len(x), len(room)):
        rows = slice(first, first + len(room))
        with without_autocast(x):
            yield rows, torch.mm(x[rows], weight.T, out=room[: len(x) - first])


def _steps(x: Tensor) -> ModuleType:
    if has_kernels(x):
        from . import kernels

        return kernels
    return reference


def _outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], dtype=accumulator(x.dtype)), x.new_empty(x.shape[0], dtype=accumulator(x.dtype))


def _save(
    ctx: Context, results: tuple[Tensor, Tensor], x: Tensor, weight: Tensor, targets: Tensor, ignore_index: int
) -> None:
    _, lse = results
    ctx.save_for_backward(x, weight, targets, lse)
    ctx.ignore_index = ignore_index
    ctx.mark_non_differentiable(lse)


def _backward(ctx: Context, wanted: set[str], d_losses: Tensor, _: Tensor) -> Gradients:
    x, weight, targets, lse = ctx.saved_tensors
    d_losses = d_losses.masked_fill(targets == ctx.ignore_index, 0)
    d_x, d_weight = ops._linear_loss_backward.default(d_losses, x, weight, targets, lse, "weight" in wanted)
    return {"x": d_x, "weight": d_weight}


@private_op(_outputs, gradient=Gradient(_save, _backward))
def linear_loss(x: Tensor, weight: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each token's cross entropy and log-sum-exp [T] for the logits `x @ weight.T`, which exist a chunk at a time.

    x is [T, hidden], weight [vocabulary, hidden] and targets [T]. An ignored token's loss is 0.
    """
    losses, lse = _outputs(x)
    counted = targets != ignore_index
    for rows, logits in _chunks(x, weight):
        lse[rows] = _steps(x).log_sum_exp(logits)
        losses[rows] = lse[rows] - logits.gather(1, (targets[rows] * counted[rows])[:, None])[:, 0]
    return losses.masked_fill_(~counted, 0), lse


def _gradient_outputs(d_losses: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape if rest[-1] else (0,))


@private_op(_gradient_outputs, gradient=NO_SECOND_DERIVATIVE)
def linear_loss_backward(
    d_losses: Tensor, x: Tensor, weight: Tensor, targets: Tensor, lse: Tensor, weight_trains: bool
) -> tuple[Tensor, Tensor]:
    d_x, d_weight = x.new_empty(x.shape), lse.new_zeros(weight.shape if weight_trains else (0,))
    for rows, logits in _chunks(x, weight):
        d_logits = _steps(x).logit_gradients(logits, lse[rows], targets[rows], d_losses[rows])
        torch.mm(d_logits, weight, out=d_x[rows])
        if weight_trains:
            d_weight += d_logits.T @ x[rows]
    return d_x, d_weight.to(weight.dtype)
