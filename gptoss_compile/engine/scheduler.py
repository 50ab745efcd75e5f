"""The one scheduler: which tokens of which sequences the next step computes.

Sequences start in the order in which they came. Prompts are cut into chunks, which share a step with the others' single
tokens. When the pages run out, the youngest sequence gives up its own, and is computed again later.
"""

import collections

from ..ops.attention.table import PAGE_SIZE
from .kv_cache import KVCache
from .prefixes import Prefixes
from .sequence import Sequence

Work = list[tuple[Sequence, int]]  # With the number of tokens for each.
MOST_SCORED = 512  # Tokens in a step whose logits are wanted although the next token is known.
EXPECTED_ANSWER = 1024  # Tokens that the pool makes room for at first. It grows if an answer turns out longer.


class Scheduler:
    def __init__(self, cache: KVCache, most_tokens: int, most_sequences: int, keeps_prefixes: bool = False) -> None:
        self.cache, self.prefixes = cache, Prefixes(cache, keeps_prefixes)
        self.most_tokens, self.most_sequences = most_tokens, most_sequences
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []  # The oldest first.
        self.expected: dict[Sequence, int] = {}  # For each that it holds, the pages that it will probably add.
        self.too_long: list[Sequence] = []  # They would not fit even alone, and have left. The caller empties this.
        self.turns: dict[str | None, int] = {}  # When each adapter last ran.

    def __len__(self) -> int:
        return len(self.expected)

    def add(self, sequence: Sequence, shares: bool = True) -> None:
        """Its last token is always computed, for the logits."""
        known = self.prefixes.extend(sequence, len(sequence.tokens) - 1) if shares and not sequence.past else 0
        pages = self.cache.needs(min(sequence.limit, len(sequence.tokens) + EXPECTED_ANSWER))
        self.expected[sequence] = pages = max(pages - known, 0)
        self.cache.expected += pages
        (self.running if sequence.past else self.waiting).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """When it has ended, or is cancelled."""
        self.cache.expected -= self.expected.pop(sequence)
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        if self.prefixes.keeps and sequence.path and (columns := min(sequence.past, len(sequence.tokens) - 1)):
            start = len(sequence.path) * PAGE_SIZE
            self.prefixes.extend(sequence, max(columns, start))
            self.prefixes.publish(sequence, start, columns)
        self.cache.crop(sequence)
        self.prefixes.leave(sequence)

    def forget_prefixes(self) -> None:
        """Nothing computed so far is shared any more. Sequences that have started keep their own keys."""
        self.prefixes.forget()
        for sequence in self.running:
            self.prefixes.leave(sequence)

    def release(self) -> int:
        """Give back the pool's memory, and return its bytes. The sequences that had started are computed again."""
        while self.running:
            self._preempt()
        self.prefixes.forget()
        return self.cache.release()

    def _preempt(self) -> Sequence:
        self.cache.crop(youngest := self.running.pop())
        self.waiting.appendleft(youngest)
        return youngest

    def _adapter_in_turn(self) -> str | None:
        adapters = {sequence.adapter for sequence in self.running if sequence.due}
        adapters |= {self.waiting[0].adapter} if self.waiting else set()
        adapter = min(adapters, key=lambda name: self.turns.get(name, 0), default=None)
        self.turns[adapter] = max(self.turns.values(), default=0) + 1
        return adapter

    def _allocate(self, sequence: Sequence, count: int) -> bool:
        """Younger sequences make way for it. If that is not enough, it waits itself."""
        while not self.cache.allocate(sequence, count):
            if len(self.running) == 1:
                self.remove(sequence)
                self.too_long.append(sequence)
                return False
            if self._preempt() is sequence:
                return False
        return True

    def _admit(self, adapter: str | None, shares: bool) -> bool:
        """A sequence starts once its whole prompt fits, with a page to spare for each of the others."""
        if not self.waiting or self.waiting[0].adapter != adapter or len(self.running) >= self.most_sequences:
            return False
        sequence = self.waiting[0]
        if shares:
            self.prefixes.find(sequence)
        needed = self.cache.needs(len(sequence.tokens)) - sequence.past // PAGE_SIZE
        if self.running and needed + len(self.running) > self.cache.available:
            self.cache.crop(sequence)
            return False
        sequence.shared = sequence.past if sequence.shared is None else sequence.shared
        self.running.append(self.waiting.popleft())
        return True

    def schedule(self, shares: bool = True) -> Work:
        """Each of them has pages for its tokens. The caller adds those to its `past` once it has run them."""
        work: Work = []
        budget, scored, place = self.most_tokens, MOST_SCORED, 0
        adapter, waiting = self._adapter_in_turn(), len(self.waiting)
        while budget and (place < len(self.running) or (len(self.waiting) <= waiting and self._admit(adapter, shares))):
            sequence = self.running[place]
            count = min(sequence.due, budget) if sequence.adapter == adapter else 0
            if sequence.scored < sequence.past + count - 1:
                count = min(count, max(sequence.scored - sequence.past, 0) + scored)
                scored -= max(sequence.past + count - max(sequence.scored, sequence.past), 0)
            if count and not self._allocate(sequence, count):
                break
            if count:
                work.append((sequence, count))
                if shares and sequence.has_pages_to_share:
                    self.prefixes.publish(sequence, sequence.past, sequence.past + count)
            budget, place, waiting = budget - count, place + 1, min(waiting, len(self.waiting))
        return work
