"""Finding the pages that another sequence has filled for the same tokens: a tree with one page of tokens at each node.

A hit needs every page of the full layers, and the sliding layers' pages for the last window before its end.

No check can see every edit of a weight. So unless the tree `keeps` them, pages are found only by sequences that arrive
while the one that computed them is still there.
"""

import numpy as np

from ..ops.attention.table import NO_PAGE, PAGE_SIZE
from .kv_cache import KVCache, pages_for
from .sequence import FULL_GROUP, GROUPS, SLIDING_GROUP, Prefix, Sequence


class Prefixes:
    def __init__(self, cache: KVCache, keeps: bool) -> None:
        self.cache, self.keeps, self.root = cache, keeps, Prefix(None, None, [])
        self.span = pages_for(cache.reach) if SLIDING_GROUP in cache.groups else 0  # The sliding pages of a hit.

    def _want(self, path: list[Prefix]) -> None:
        for prefix in path[-self.span - 1 :]:
            prefix.is_wanted = True
            if prefix.pages[SLIDING_GROUP] in self.cache.spare:
                self.cache.kept[prefix.pages[SLIDING_GROUP]] = self.cache.spare.pop(prefix.pages[SLIDING_GROUP])

    def extend(self, sequence: Sequence, columns: int) -> int:
        """Lengthen its path to the whole pages among so many columns, and return how many of those were known."""
        path, start, stop = sequence.path, len(sequence.path) * PAGE_SIZE, columns // PAGE_SIZE * PAGE_SIZE
        pairs = np.array([sequence.tokens[start:stop], sequence.positions_of(start, stop)], np.int32)
        text, size, known = pairs.T.tobytes(), 2 * pairs.itemsize * PAGE_SIZE, len(path)
        for at in range(0, len(text), size):
            parent = path[-1] if path else self.root
            key = text[at : at + size] if path else (text[:size], sequence.origin, sequence.adapter, sequence.salt)
            if prefix := parent.children.get(key):
                known += 1
            else:
                prefix = parent.children[key] = Prefix(parent, key, [NO_PAGE] * len(GROUPS))
            prefix.users += 1
            path.append(prefix)
        self._want(path[:known])
        if self.keeps:  # A chat's next turn parts where this prompt ends, or this answer.
            self._want(path)
        return known

    def find(self, sequence: Sequence) -> None:
        """Give a sequence with no pages those of its longest hit."""
        longest, run = 0, 0
        for count, prefix in enumerate(sequence.path[: sequence.scored // PAGE_SIZE], 1):
            if prefix.pages[FULL_GROUP] == NO_PAGE and FULL_GROUP in self.cache.groups:
                break
            run = 0 if prefix.pages[SLIDING_GROUP] == NO_PAGE else run + 1
            longest = count if run >= min(count, self.span) else longest
        if longest:
            sequence.pages = np.array([prefix.pages for prefix in sequence.path[:longest]], np.int32)
            sequence.pages[: max(longest - self.span, 0), SLIDING_GROUP] = NO_PAGE
            sequence.past = longest * PAGE_SIZE
            self.cache.hold(sequence.pages.ravel().tolist())

    def publish(self, sequence: Sequence, start: int, stop: int) -> None:
        """List the pages that these columns fill. Others can read them in the same step, which stores keys first."""
        first = start // PAGE_SIZE
        for place, prefix in enumerate(sequence.path[first : stop // PAGE_SIZE], first):
            for group, page in enumerate(sequence.pages[place].tolist()):
                if page != NO_PAGE and prefix.pages[group] == NO_PAGE and page not in self.cache.listed:
                    prefix.pages[group], prefix.maker = page, None if self.keeps else prefix.maker or sequence
                    self.cache.listed[page] = prefix, group

    def leave(self, sequence: Sequence) -> None:
        for prefix in sequence.path:
            prefix.users -= 1
            if prefix.maker is sequence or not (prefix.users or prefix.pages[min(self.cache.groups)] != NO_PAGE):
                prefix.detach()
            if not (prefix.users or self.keeps):
                for page in {*prefix.pages} - {NO_PAGE}:
                    self.cache.unlist(page)
        sequence.path = []

    def forget(self) -> None:
        for page in [*self.cache.listed]:
            self.cache.unlist(page)
