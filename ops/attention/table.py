"""How attention is told about a call's tokens and their cache.

A sequence's keys are numbered by column, as in stock's cache. The new tokens of all sequences lie end to end, and the
table, int64 [tokens, 6], has these fields of its sequence for each.
"""

from typing import NamedTuple

import torch
from torch import Tensor

ROW = 0  # Its row in the cache, or its first entry in the list of pages.
FIRST = 1  # Its first new token.
PAST = 2  # That token's column.
COUNT = 3  # How many of its new tokens the cache keeps. The others only fill a bucket.
ORIGIN = 4  # The first column that is not padding.
STOP = 5  # The first column after that which is.
FIELDS = 6
NEVER = 2**31 - 1  # As a STOP.


class Slots(NamedTuple):
    """One layer's cache. keys and values are [H_kv, slots, D].

    A sequence's column c has the place c, or c % `ring` if that is not 0. Without `pages`, that is its place in a row
    of slots. With them, `pages` lists the first slot of each page, and `page_size` places share one.

    Kernels find the cache through `where`, so that one CUDA graph serves every cache. It holds the addresses of keys
    and values, the stride of their heads, and the slots in a row, or 0 with pages.
    """

    keys: Tensor
    values: Tensor
    where: Tensor
    ring: int = 0
    pages: Tensor | None = None
    page_size: int = 0

    def of(self, row: Tensor, column: Tensor) -> Tensor:
        place = column % self.ring if self.ring else column
        if self.pages is None:
            return row * self.where[3] + place
        return self.pages[row + place // self.page_size] + place % self.page_size


def where_of(keys: Tensor, values: Tensor, row_size: int = 0) -> list[int]:
    return [keys.data_ptr(), values.data_ptr(), keys.stride(0), row_size]


def columns(table: Tensor) -> Tensor:
    return table[:, PAST] - table[:, FIRST] + torch.arange(len(table), device=table.device)


def ranges(table: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    """The columns that each token sees: the first, and one past the last."""
    after = columns(table) + 1
    start = table[:, ORIGIN] if window is None else table[:, ORIGIN].maximum(after - window)
    return start.minimum(after), table[:, STOP].minimum(after)
