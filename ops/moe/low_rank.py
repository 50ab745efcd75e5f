"""LoRA on the experts: a term that is added to a packed product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..linear.reference import Dense
from ..linear.steps import product
from ..target import has_kernels

MOST_ROUTES = 64  # For the kernels that read each route's own factors.


class LowRank(NamedTuple):
    """Adds `left[e] @ right[e] * scaling` to expert e's weight. left is [E, K, r] and right [E, r, N].

    Methods take `rows`, one for each route or for each token, and each route's expert, `chosen` [R].
    """

    left: Tensor
    right: Tensor
    scaling: float

    def transposed(self) -> "LowRank":
        return LowRank(self.right.mT, self.left.mT, self.scaling)

    def _narrow(self, rows: Tensor, chosen: Tensor, invariant: bool = False) -> Tensor:
        """[R, E * r]. Every expert's factors take every row, and a mask picks: that is small, and needs no sorting."""
        count, _, rank = self.left.shape
        every = product(rows, Dense(self.left.mT.flatten(0, 1)), invariant) * self.scaling
        mine = chosen.view(len(rows), -1, 1, 1) == torch.arange(count, device=rows.device)[:, None]
        return torch.where(mine, every.view(len(rows), 1, count, rank), 0).view(len(chosen), count * rank)

    def __call__(self, rows: Tensor, chosen: Tensor, invariant: bool = False) -> Tensor:
        if has_kernels(rows) and len(chosen) <= MOST_ROUTES and not invariant:
            from . import low_rank_kernels

            return low_rank_kernels.forward(rows, chosen, *self)
        return product(self._narrow(rows, chosen, invariant), Dense(self.right.flatten(0, 1).T), invariant)

    def _right_gradient(self, rows: Tensor, d_results: Tensor, chosen: Tensor) -> Tensor:
        narrow = self._narrow(rows, chosen).unflatten(0, (len(d_results), -1)).sum(1)
        return (narrow.T @ d_results).view(self.right.shape)

    def gradients(self, rows: Tensor, d_results: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        d_left = self.transposed()._right_gradient(d_results, rows, chosen).mT
        return d_left, self._right_gradient(rows, d_results, chosen)


def by_projection(factors: Sequence[Tensor | None], scalings: Sequence[float]) -> list[LowRank | None]:
    """For gate_up and down, from the flat lists that an op takes."""
    terms = zip(factors[:4:2] or [None] * 2, factors[1:4:2] or [None] * 2, scalings, strict=True)
    return [None if left is None or right is None else LowRank(left, right, scaling) for left, right, scaling in terms]
