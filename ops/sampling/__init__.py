"""Choosing one token from each row of logits, in one pass over them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..target import has_kernels


class Draw(NamedTuple):
    """How to sample. `noise` is exponential, fp32 [B, V], and the others are [B, 1].

    A token takes part if its logit is above `floor`, or equals it and its id is `first_tie` or more.
    """

    noise: Tensor
    top: Tensor  # The largest logit.
    temperature: Tensor
    floor: Tensor
    first_tie: Tensor

    def scores(self, logits: Tensor) -> Tensor:
        """Their softmax is the distribution."""
        ids = torch.arange(logits.shape[1], device=logits.device)
        takes_part = (logits > self.floor) | ((logits == self.floor) & (ids >= self.first_tie))
        return ((logits.float() - self.top) / self.temperature).masked_fill_(~takes_part, -torch.inf)


def reference(logits: Tensor, draw: Draw | None) -> Tensor:
    """`multinomial` takes the argmax of p / noise, so the same noise gives its tokens."""
    return (logits if draw is None else draw.scores(logits).exp_().div_(draw.noise)).argmax(1)


def choose(logits: Tensor, draw: Draw | None = None) -> Tensor:
    """The ids [B] for logits [B, V]: the first of the largest, or else a `draw`."""
    if not (has_kernels(logits) and logits.numel()):
        return reference(logits, draw)
    from . import kernels

    return kernels.choose(logits, draw)
