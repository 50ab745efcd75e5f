"""The bound on what `previous_response_id` can refer to."""

from gptoss_compile.serving.harmony import Message
from gptoss_compile.serving.store import Store, size


def test_the_entry_unused_for_longest_makes_room():
    messages = [Message("user", "a" * 1000)]
    store = Store(2 * size(messages))
    store.put("a", messages)
    store.put("b", messages)
    assert store.get("a") == messages
    store.put("c", messages)
    assert [store.get(key) for key in "abc"] == [messages, None, messages] and store.bytes == store.max_bytes
