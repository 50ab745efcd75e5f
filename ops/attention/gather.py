"""Attention over a paged cache by way of a contiguous copy of the keys.

It is the specification of the paged kernel, the way on devices without that kernel, and the quicker way for a long
prompt, whose keys are read many times.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .table import COUNT, FIRST, PAST, ROW, columns, ranges, slot_mapping


def by_head(x: Tensor) -> Tensor:
    """[B, H, L, D] as [H, B * L, D]."""
    return x.transpose(0, 1).flatten(1, 2)


def over_ranges(q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor, scale: float, *seen: Tensor) -> Tensor:
    """For keys and values [H_kv, S, D], of which each token of q [B, H, L, D] has `seen` a start and an end."""
    start, end = (bound[None] for bound in seen)
    out = torch.ops.gptoss.sink_attention(
        by_head(q)[None], keys[None], values[None], sinks, scale, False, None, start, end
    )
    return out.transpose(1, 2).view(q.transpose(1, 2).shape).transpose(1, 2)


class Gather(NamedTuple):
    """One step's indices, which like layers share. The copy has each sequence's earlier keys, then its new ones."""

    slots: Tensor  # Of each key of the copy. Any will do for a new one.
    new: Tensor  # Each new key's place in the copy.
    start: Tensor
    end: Tensor
    stored: Tensor  # The tokens that the cache keeps.
    stored_slots: Tensor

    @classmethod
    def of(cls, table: Tensor, block_table: Tensor, window: int | None) -> "Gather":
        (start, end), (row, first, past) = ranges(table, window), (table[:, field] for field in (ROW, FIRST, PAST))
        token = torch.arange(len(table), device=table.device)
        earlier = (past - start).clamp(min=0) * (first == token)
        new = token + earlier.cumsum(0)
        shift, owner = new[first] - past, token.repeat_interleave(earlier + 1)
        column = torch.arange(len(owner), device=table.device) - shift[owner]
        slots = slot_mapping(block_table, row[owner], column * (column < past[owner])).clamp(min=0)
        kept = token - first < table[:, COUNT]
        own = slot_mapping(block_table, row, columns(table) * kept)
        (stored,) = torch.where(kept & (own >= 0))
        return cls(slots, new, start + shift, end + shift, stored, own[stored])

    def store(self, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> None:
        for cache, new in ((keys, by_head(k)), (values, by_head(v))):
            kept = new if len(self.stored) == new.shape[1] else new.index_select(1, self.stored)
            cache.index_copy_(1, self.stored_slots, kept)

    def joined(self, cache: Tensor, new: Tensor) -> Tensor:
        if len(self.slots) == len(self.new):
            return new
        return cache.index_select(1, self.slots).to(new.dtype).index_copy_(1, self.new, new)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, keys: Tensor, values: Tensor
    ) -> Tensor:
        k, v = self.joined(keys, by_head(k)), self.joined(values, by_head(v))
        return over_ranges(q, k, v, sinks, scale, self.start, self.end)
