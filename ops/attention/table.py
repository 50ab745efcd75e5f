"""How attention is told about a step's tokens and their cache.

A sequence's keys are numbered by column, as in stock's cache. The new tokens of all sequences lie end to end, and the
table, int64 [tokens, 6], has these fields of its sequence for each.
"""

from typing import NamedTuple

import torch
from torch import Tensor

ROW = 0  # Its first entry in the block table. With no cache, the place of its column 0 among the keys.
FIRST = 1  # Its first new token.
PAST = 2  # That token's column.
COUNT = 3  # How many of its new tokens the cache keeps. The others only fill a bucket.
ORIGIN = 4  # The first column that is not padding.
STOP = 5  # The first column after that which is.
FIELDS = 6
NEVER = 2**31 - 1  # As a STOP.
PAGE_SIZE = 16  # Columns.
NO_PAGE = -1  # In the block table, for columns that nothing will read again.


class Pages(NamedTuple):
    """One layer's cache. keys and values are [H_kv, slots, D], and `block_table` lists each sequence's pages in turn.

    Kernels find the keys and values through `kv_pointers`, so that one CUDA graph serves every cache.
    """

    keys: Tensor
    values: Tensor
    kv_pointers: Tensor
    block_table: Tensor


def kv_pointers_of(keys: Tensor, values: Tensor) -> list[int]:
    return [keys.data_ptr(), values.data_ptr(), keys.stride(0)]


def slot_mapping(block_table: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Negative where a column has no page."""
    return block_table[row + column // PAGE_SIZE].long() * PAGE_SIZE + column % PAGE_SIZE


def columns(table: Tensor) -> Tensor:
    return table[:, PAST] - table[:, FIRST] + torch.arange(len(table), device=table.device)


def ranges(table: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    """The columns that each token sees: the first, and one past the last."""
    after = columns(table) + 1
    start = table[:, ORIGIN] if window is None else table[:, ORIGIN].maximum(after - window)
    return start.minimum(after), table[:, STOP].minimum(after)
