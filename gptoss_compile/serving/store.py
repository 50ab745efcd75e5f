"""The conversations and items that later requests to /v1/responses may refer to."""

import collections
import sys
import threading

from .harmony import Message

MAX_STORE_BYTES = 256 << 20
ENTRY_BYTES = 256  # For its key and its place in the table.


def size(messages: list[Message]) -> int:
    """In bytes. Conversations share their earlier messages, so the store holds less than the sum of these."""
    return ENTRY_BYTES + sum(sum(map(sys.getsizeof, (message, *message))) for message in messages)


class Store:
    """When it is full, the entry that has gone unused for longest is dropped."""

    def __init__(self, max_bytes: int = MAX_STORE_BYTES) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self.entries: collections.OrderedDict[str, tuple[list[Message], int]] = collections.OrderedDict()
        self.lock = threading.Lock()  # The tokenizer's thread reads, and the event loop writes.

    def put(self, key: str, messages: list[Message]) -> None:
        with self.lock:
            self.entries[key] = messages, (added := size(messages))
            self.bytes += added
            while self.bytes > self.max_bytes:
                self.bytes -= self.entries.popitem(last=False)[1][1]

    def get(self, key: str) -> list[Message] | None:
        with self.lock:
            if key not in self.entries:
                return None
            self.entries.move_to_end(key)
            return self.entries[key][0]
