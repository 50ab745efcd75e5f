"""The one KV cache: a pool of pages that grows on demand, and that sequences share.

A page holds 16 columns of one sequence, in all the full layers or in all the sliding ones. The n-th layer of each group
lies in the n-th plane, so any page can serve either group. A sliding layer's pages are freed as they leave its window.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.attention.table import NEVER, NO_PAGE, PAGE_SIZE, kv_pointers_of
from .sequence import FULL_GROUP, GROUPS, SLIDING_GROUP, Numbers, Prefix, Sequence

MARGIN = 32  # Columns that a sliding layer keeps beyond its window, so that a draft can be taken back.
GROWTH = 1.25


def pages_for(columns: int) -> int:
    return -(-columns // PAGE_SIZE)


class Layout(NamedTuple):
    windows: tuple[int | None, ...]  # For each layer. All that slide have the same.
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def planes(self) -> int:
        return max(full := self.windows.count(None), len(self.windows) - full)

    @property
    def page_bytes(self) -> int:
        return self.planes * 2 * self.heads * PAGE_SIZE * self.head_size * self.dtype.itemsize


class KVCache:
    """Unless it `slides`, the sliding layers keep every column, as a `DynamicCache` without a config does."""

    def __init__(self, layout: Layout, most_pages: int = NEVER, slides: bool = True) -> None:
        self.layout, self.most_pages, self.slides = layout, most_pages, slides
        self.groups = [FULL_GROUP if window is None else SLIDING_GROUP for window in layout.windows]
        self.plane_of = [self.groups[:layer].count(group) for layer, group in enumerate(self.groups)]
        self.reach = max(filter(None, layout.windows), default=1) - 1 if slides else NEVER  # Earlier columns read.
        self.window_pages = pages_for(self.reach + MARGIN) + 1  # The most sliding pages that a sequence keeps.
        self.expected = 0  # Pages that its sequences will probably need.
        self.planes: list[tuple[Tensor, ...]] = [()] * layout.planes  # Keys and values, [H_kv, slots, D].
        self.kv_pointers: Numbers = np.zeros((len(self.groups), 3), np.int64)
        self.users: list[int] = []  # For each page, the sequences that hold it.
        self.listed: dict[int, tuple[Prefix, int]] = {}  # The pages that a prefix names, with their group.
        # Pages that no sequence holds, in the order in which they are taken. The pool grows before `kept` ones go.
        self.empty: list[int] = []
        self.spare: dict[int, None] = {}
        self.kept: dict[int, None] = {}
        self.copies: list[tuple[int, int]] = []  # From one page to another, before the next step.

    @property
    def available(self) -> int:
        return len(self.empty) + len(self.spare) + len(self.kept) + self.most_pages - len(self.users)

    def layer(self, index: int) -> tuple[Tensor, ...]:
        return self.planes[self.plane_of[index]]

    def needs(self, columns: int) -> int:
        """The pages of one sequence of this length."""
        sliding = min(pages_for(columns), self.window_pages)
        return pages_for(columns) * (FULL_GROUP in self.groups) + sliding * (SLIDING_GROUP in self.groups)

    @property
    def planned(self) -> int:
        """The pages to grow to. A prompt that comes in chunks holds two chunks' windows at once."""
        return self.expected + self.window_pages * (self.slides and SLIDING_GROUP in self.groups)

    def _resize(self, size: int) -> None:
        """One plane at a time, so that little is held twice. CUDA graphs find the new ones through `kv_pointers`."""
        old, (_, heads, head_size, dtype, device) = len(self.users), self.layout
        try:
            for place, before in enumerate(self.planes):
                with torch.inference_mode(False):
                    plane = torch.empty(2, heads, size * PAGE_SIZE, head_size, dtype=dtype, device=device).unbind()
                for half, held in zip(plane, before, strict=False):
                    half[:, : old * PAGE_SIZE] = held[:, : old * PAGE_SIZE]
                self.planes[place] = plane
        finally:
            if all(self.planes):
                self.kv_pointers = np.array([kv_pointers_of(*plane) for plane in self.planes], np.int64)[self.plane_of]
        self.users += [0] * (size - old)
        self.empty[:0] = reversed(range(old, size))

    def _grow(self, missing: int) -> None:
        """With pages to spare, as far as the device has room for them."""
        old = len(self.users)
        size = min(max(old + missing, int(old * GROWTH), self.planned), self.most_pages)
        while len(self.users) == old < self.most_pages:
            try:
                self._resize(size)
            except torch.OutOfMemoryError:
                if old and self.most_pages != NEVER:
                    self.most_pages = old  # Something else has taken the memory that the limit counted on.
                elif size <= old + missing:
                    raise
                size = (old + missing + size) // 2

    def release(self) -> int:
        """Once no page is in use."""
        size, self.planes, self.users, self.empty = len(self.users), [()] * len(self.planes), [], []
        return size * self.layout.page_bytes

    def _take(self, count: int) -> list[int] | None:
        if (missing := count - len(self.empty) - len(self.spare)) > 0 and len(self.users) < self.most_pages:
            self._grow(missing)
        if count > len(self.empty) + len(self.spare) + len(self.kept):
            return None
        for page in [*itertools.islice(itertools.chain(self.spare, self.kept), max(count - len(self.empty), 0))]:
            self.unlist(page)
        self.hold(taken := [self.empty.pop() for _ in range(count)])
        return taken

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self.users[page] += 1
                self.spare.pop(page, None)
                self.kept.pop(page, None)

    def _drop(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self.users[page] -= 1
                if self.users[page]:
                    continue
                if page not in self.listed:
                    self.empty.append(page)
                else:
                    prefix, group = self.listed[page]
                    (self.kept if group == FULL_GROUP or prefix.is_wanted else self.spare)[page] = None

    def unlist(self, page: int) -> None:
        prefix, group = self.listed.pop(page)
        prefix.pages[group] = NO_PAGE
        if group == min(self.groups) and not prefix.users:
            prefix.detach()
        if not self.users[page]:
            self.spare.pop(page, None)
            self.kept.pop(page, None)
            self.empty.append(page)

    def _trim(self, sequence: Sequence) -> None:
        behind = sequence.pages[: max(sequence.past - self.reach - MARGIN, 0) // PAGE_SIZE, SLIDING_GROUP]
        self._drop(behind[behind != NO_PAGE].tolist())
        behind[:] = NO_PAGE

    def allocate(self, sequence: Sequence, count: int) -> bool:
        """Give it pages of its own for so many more columns, if there are enough."""
        pages, (first, is_partial), end = sequence.pages, divmod(sequence.past, PAGE_SIZE), sequence.past + count
        last = enumerate(pages[first].tolist() if is_partial else ())
        forked = [(first, group) for group, page in last if page != NO_PAGE and self.users[page] > 1]
        if not forked and end <= len(pages) * PAGE_SIZE:
            return True
        self._trim(sequence)
        new, recent = range(len(pages), pages_for(end)), (end - self.reach - MARGIN) // PAGE_SIZE
        places = forked + [(place, FULL_GROUP) for place in new if FULL_GROUP in self.groups]
        if SLIDING_GROUP in self.groups:  # Attention takes a step's own keys as they come, so only some are stored.
            places += [(place, SLIDING_GROUP) for place in new if place >= recent]
            path = zip(new, sequence.path[new.start : max(recent, 0)], strict=False)
            wanted = [(place, SLIDING_GROUP) for place, prefix in path if prefix.is_wanted]
            places += wanted if len(places) + len(wanted) <= self.available else ()
        if (taken := self._take(len(places))) is None:
            return False
        originals = [int(pages[place]) for place in forked]
        self.copies += zip(originals, taken, strict=False)
        self._drop(originals)
        sequence.pages = np.concatenate([pages, np.full((len(new), len(GROUPS)), NO_PAGE, np.int32)])
        for place, page in zip(places, taken, strict=True):
            sequence.pages[place] = page
        return True

    def make_copies(self) -> None:
        if self.copies:
            slots = (np.array(self.copies).T[..., None] * PAGE_SIZE + np.arange(PAGE_SIZE)).reshape(2, -1)
            (source, target), self.copies = torch.from_numpy(slots).to(self.layout.device), []
            for half in itertools.chain(*self.planes):
                half.index_copy_(1, target, half.index_select(1, source))

    def fork(self, sequence: Sequence) -> Sequence:
        """Another with the same pages. Whichever writes to the last of them first gets a copy."""
        self.hold(sequence.pages.ravel().tolist())
        return Sequence([], past=sequence.past, pages=sequence.pages.copy())

    def crop(self, sequence: Sequence, columns: int = 0) -> None:
        """The last pages are freed first, and so they are the first of a kept prefix to go."""
        if (kept := pages_for(columns)) < len(sequence.pages):
            self._drop(sequence.pages[kept:][::-1].ravel().tolist())
            sequence.pages = sequence.pages[:kept]
        sequence.past = columns

    def slots(self, sequences: list[Sequence], layer: int, start: int, stop: int) -> Tensor:
        """[sequences, columns], for the keys and values of a `layer`."""
        columns = np.arange(start, stop)
        pages = np.stack([sequence.pages[columns // PAGE_SIZE, self.groups[layer]] for sequence in sequences])
        return torch.from_numpy(pages.astype(np.int64) * PAGE_SIZE + columns % PAGE_SIZE).to(self.layout.device)

    def read(self, sequences: list[Sequence], layer: int, start: int, stop: int) -> list[Tensor]:
        """Copies of the keys and values, [sequences, H_kv, columns, D]."""
        slots = self.slots(sequences, layer, start, stop)
        return [half[:, slots].transpose(0, 1).contiguous() for half in self.layer(layer)]
