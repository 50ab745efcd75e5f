"""Which keys each query sees, in memory linear in the length."""

from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    """The masking arguments of `sink_attention`. A key must pass every one that is given."""

    causal: bool = True
    window: int | None = None
    key_start: Tensor | None = None
    key_end: Tensor | None = None
    key_mask: Tensor | None = None
    bias: Tensor | None = None

    def ranges(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Each query's first key and one past its last, [B, L]."""
        (batch, _, queries, _), keys = q.shape, k.shape[2]
        if not self.causal and self.key_start is not None and self.key_end is not None:
            return self.key_start.clamp(0, keys).long(), self.key_end.clamp(0, keys).long()
        diagonal = torch.arange(keys - queries + 1, keys + 1, device=q.device).expand(batch, -1)
        start = torch.zeros_like(diagonal) if self.window is None else diagonal - self.window
        end = diagonal if self.causal else torch.full_like(diagonal, keys)
        if self.key_start is not None:
            start = start.maximum(self.key_start)
        if self.key_end is not None:
            end = end.minimum(self.key_end)
        return start.clamp(0, keys), end.clamp(0, keys)

    def visible(self, start: Tensor, end: Tensor, first: int, last: int) -> Tensor:
        """For the queries whose ranges are given, whether they see keys `first` to `last`: [B, 1, queries, keys]."""
        key = torch.arange(first, last, device=start.device)
        seen = (key >= start[..., None]) & (key < end[..., None])
        if self.key_mask is not None:
            seen = seen & self.key_mask[:, None, first:last]
        return seen[:, None]

    def dense(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """As transformers' eager mask, [B, 1, L, S]."""
        q, keys = torch.empty(*shape[:3], 0, dtype=dtype, device=device), shape[3]
        visible = self.visible(*self.ranges(q, q.new_empty(0, 0, keys)), 0, keys)
        return torch.where(visible, q.new_zeros(()), torch.finfo(dtype).min)
