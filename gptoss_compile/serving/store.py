"""What is remembered between requests, within a number of bytes: conversations to go on from, and tokenized text."""

import collections
import sys
import threading
from collections.abc import Callable
from typing import Any

from .harmony import Message

MAX_STORE_BYTES = 256 << 20
ENTRY_BYTES = 256  # For its key and its place in the table.


def size(messages: list[Message]) -> int:
    """In bytes. Conversations share their earlier messages, so the store holds less than the sum of these."""
    return ENTRY_BYTES + sum(sum(map(sys.getsizeof, (message, *message))) for message in messages)


class Store:
    """When it is full, the entry that has gone unused for longest is dropped."""

    def __init__(self, max_bytes: int = MAX_STORE_BYTES, size_of: Callable[[Any], int] = size) -> None:
        self.max_bytes, self.size_of, self.bytes = max_bytes, size_of, 0
        self.entries: collections.OrderedDict[str, tuple[Any, int]] = collections.OrderedDict()
        self.lock = threading.Lock()  # The tokenizer's thread reads, and the event loop writes.

    def put(self, key: str, value: Any) -> None:
        with self.lock:
            self.bytes -= self.entries.pop(key, (None, 0))[1]
            self.entries[key] = value, (added := self.size_of(value))
            self.bytes += added
            while self.bytes > self.max_bytes:
                self.bytes -= self.entries.popitem(last=False)[1][1]

    def get(self, key: str) -> Any:
        with self.lock:
            if key not in self.entries:
                return None
            self.entries.move_to_end(key)
            return self.entries[key][0]
