"""One row or request, from its prompt to its last token."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..ops.attention.table import NEVER, PAGE_SIZE

Numbers = NDArray[np.int64]  # The device waits while tables are built, which takes torch several times as long.
FULL_GROUP, SLIDING_GROUP = GROUPS = (0, 1)  # The layers of a group share a page's number.


@dataclass(eq=False)
class Prefix:
    """One page of tokens after those of its `parent`. Sequences that begin alike hold the same ones."""

    parent: "Prefix | None"
    key: Hashable
    pages: list[int]  # For each group.
    children: dict[Hashable, "Prefix"] = field(default_factory=dict)
    users: int = 0
    is_wanted: bool = False  # Sequences part soon after it, so its sliding layers' page is worth keeping.
    maker: "Sequence | None" = None

    def detach(self) -> None:
        """No later sequence finds it, or anything after it."""
        if self.parent and self.parent.children.get(self.key) is self:
            del self.parent.children[self.key]


@dataclass(eq=False)
class Sequence:
    """A negative token is one that has not come back from the device: `~token` is its place among the latest chosen."""

    tokens: list[int]
    limit: int = NEVER  # It ends at this length.
    positions: Numbers | None = None  # Of its first columns, if they are not 0, 1, 2. The others count on from there.
    origin: int = 0  # The first column that is not padding.
    stop: int = NEVER  # The first after that which is.
    scored: int = NEVER  # The logits are wanted after each token from this column on, and not only after the last.
    adapter: str | None = None  # A step runs only sequences of one adapter.
    salt: Hashable = None  # It shares pages only with sequences of the same salt.

    past: int = 0  # Columns that the cache holds.
    pages: NDArray[np.int32] = field(default_factory=lambda: np.empty((0, len(GROUPS)), np.int32))
    path: list[Prefix] = field(default_factory=list)
    shared: int | None = None  # Prompt tokens that it did not compute, once it has started.

    @property
    def due(self) -> int:
        """Tokens to compute before the next can be chosen."""
        return len(self.tokens) - self.past if len(self.tokens) < self.limit else 0

    @property
    def has_pages_to_share(self) -> bool:
        """Whether it is still to compute some of its `path`."""
        return self.past < len(self.path) * PAGE_SIZE

    def positions_of(self, start: int, stop: int) -> list[int]:
        if self.positions is None:
            return [*range(start, stop)]
        given, offset = len(self.positions), int(self.positions[-1]) + 1 - len(self.positions)
        return [*self.positions[start:stop].tolist(), *range(max(start, given) + offset, stop + offset)]
