"""The new tokens of one step, and attention for them over their pages, or over nothing but themselves."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..compile.modules import Attend
from ..ops.attention.gather import Gather
from ..ops.attention.table import COUNT, FIELDS, FIRST, NEVER, ORIGIN, PAGE_SIZE, PAST, ROW, STOP
from ..ops.target import has_kernels
from .kv_cache import KVCache
from .scheduler import Work
from .sequence import GROUPS, Numbers

ops = torch.ops.gptoss
_numbers = itertools.count()
STAGED = 1 << 15  # Bytes. The driver takes a copy of this size at once, sooner than memory is pinned.
REREAD = 4  # A copy of the earlier keys pays while there are at most so many for each new token, beside one sequence's.


def table_of(rows: ArrayLike, past: ArrayLike, counts: Numbers, origin: ArrayLike, stop: ArrayLike) -> Numbers:
    """For sequences whose new tokens lie end to end. Each argument has an entry for each, or one for all."""
    table = np.empty((len(counts), FIELDS), np.int64)
    for field, value in enumerate((rows, counts.cumsum() - counts, past, counts, origin, stop)):
        table[:, field] = value
    return table.repeat(counts, 0)


def pinned(numbers: Numbers, device: torch.device) -> Tensor:
    """A copy from this to the device does not make the host wait."""
    tensor = torch.from_numpy(numbers)
    return tensor.pin_memory() if device.type == "cuda" and numbers.nbytes > STAGED else tensor


def upload(numbers: Numbers, device: torch.device) -> Tensor:
    return pinned(numbers, device).to(device, non_blocking=True)


class Tables(NamedTuple):
    """A batch's numbers, on the device."""

    kv_pointers: Tensor  # For each layer.
    table: Tensor
    block_tables: tuple[Tensor, ...]  # For each group.


class Batch:
    """`length` is the number of tokens in each sequence, or 0 if they differ."""

    def __init__(self, table: Numbers, length: int, device: torch.device, invariant: bool) -> None:
        self.table, self.length, self.device, self.invariant = table, length, device, invariant
        self.cache: KVCache | None = None
        self.block_table: Numbers = np.empty(0, np.int64)  # Each number holds a page of each group.
        self.stores = False  # Whether attention itself stores the new keys.
        self.past = self.origin = self.block_table  # For each sequence.
        self.number = next(_numbers)
        self.gathers: dict[int | None, Gather] = {}

    @classmethod
    def over(cls, cache: KVCache, work: Work, invariant: bool, reads_new_pages: bool = False) -> "Batch":
        cache.make_copies()
        rows, row, first, lengths = [], 0, 0, {count for _, count in work}
        for each, count in work:
            rows.append((row, first, each.past, count, each.origin, each.stop))
            row, first = row + len(each.pages), first + count
        fields = np.array(rows, np.int64)
        table = fields if first == len(rows) else fields.repeat(fields[:, COUNT], 0)
        batch = cls(table, lengths.pop() if len(lengths) == 1 else 0, cache.layout.device, invariant)
        batch.cache, batch.stores = cache, batch.device.type != "cuda" or (batch.length == 1 and not reads_new_pages)
        batch.block_table = np.concatenate([each.pages for each, _ in work]).view(np.int64)
        batch.past, batch.origin = fields[:, PAST], fields[:, ORIGIN]
        return batch

    def following(self) -> "Batch | None":
        """After one token for each sequence, their next. None if that needs new pages."""
        if not ((past := self.past + 1) % PAGE_SIZE).all():
            return None
        batch = Batch(table := self.table.copy(), 1, self.device, self.invariant)
        table[:, PAST], table[:, STOP] = past, table[:, STOP] + (table[:, STOP] == past)
        batch.cache, batch.stores, batch.block_table, batch.past = self.cache, self.stores, self.block_table, past
        return batch

    def equals(self, other: "Batch") -> bool:
        ours, theirs = ((x.cache, x.numbers(0).tobytes()) for x in (self, other))
        return ours == theirs

    def earlier_keys(self, window: int | None) -> int:
        """How many keys in the cache its sequences see."""
        return sum(np.minimum(np.maximum(self.past - self.origin, 0), (window or NEVER) - 1).tolist())

    def numbers(self, size: int) -> Numbers:
        """All that the kernels need, for one upload. Tokens that only fill a bucket see themselves alone."""
        parts = [self.cache.kv_pointers if self.cache else self.block_table, self.table]
        if size > len(self.table):
            parts.append(filling := np.zeros((size - len(self.table), FIELDS), np.int64))
            filling[:, FIRST], filling[:, STOP] = np.arange(len(self.table), size), NEVER
            filling[:, ROW] = 0 if self.cache else filling[:, FIRST]
        return np.concatenate([*parts, self.block_table], None)

    def split(self, numbers: Tensor, size: int) -> Tables:
        """The inverse of `numbers`."""
        end = self.cache.kv_pointers.size if self.cache else 0
        kv_pointers, table, pages = numbers.tensor_split((end, end + size * FIELDS))
        return Tables(
            kv_pointers.view(-1, 3), table.view(size, FIELDS), pages.view(torch.int32).view(-1, len(GROUPS)).unbind(1)
        )

    @functools.cached_property
    def tables(self) -> Tables:
        return self.split(upload(self.numbers(len(self.table)), self.device), len(self.table))

    def length_in(self, size: int) -> int:
        """`length`, in a CUDA graph of `size` tokens."""
        return 1 if self.length == 1 else size if self.length == len(self.table) else 0

    def paged(self, tables: Tables, length: int, index: int, window: int | None) -> Attend:
        """It finds the cache through `tables`, so a CUDA graph of it serves every cache."""
        cache, stores, table = self.cache, self.stores, tables.table
        pages = (
            (*cache.layer(index), tables.kv_pointers[index], tables.block_tables[cache.groups[index]]) if cache else ()
        )

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor:
            if pages and not stores:
                ops._store.default(k, v, table, *pages)
            cached = (*pages, stores) if pages else ()
            return ops._paged_attention.default(q, k, v, sinks, scale, table, window, length, self.invariant, *cached)

        return attend

    def gather(self, index: int) -> Gather:
        assert self.cache
        if (window := self.cache.layout.windows[index]) not in self.gathers:
            _, table, block_tables = self.tables
            self.gathers[window] = Gather.of(table, block_tables[self.cache.groups[index]], window)
        return self.gathers[window]

    @functools.cached_property
    def _prefers_pages(self) -> bool:
        return self.invariant or self.past.sum() > self.past.max() + REREAD * len(self.table)

    def attend(self, index: int, window: int | None) -> Attend:
        """Outside a CUDA graph."""
        if not self.cache or self.length == 1 or (self._prefers_pages and has_kernels(self.cache.layer(index)[0])):
            return self.paged(self.tables, self.length, index, window)
        gather, halves = self.gather(index), self.cache.layer(index)

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor:
            gather.store(k, v, *halves)
            return gather.attend(q, k, v, sinks, scale, *halves)

        return attend
