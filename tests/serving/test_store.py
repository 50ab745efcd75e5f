"""What is remembered between requests."""

from unittest import mock

from serving.servers import SMALL_HARMONY
from transformers import AutoTokenizer

from gptoss_compile.serving.harmony import Message
from gptoss_compile.serving.prompt import tokenize
from gptoss_compile.serving.store import Store, size


def test_the_entry_unused_for_longest_makes_room():
    messages = [Message("user", "a" * 1000)]
    store = Store(2 * size(messages))
    store.put("a", messages)
    store.put("b", messages)
    assert store.get("a") == messages
    store.put("c", messages)
    assert [store.get(key) for key in "abc"] == [messages, None, messages] and store.bytes == store.max_bytes


def test_a_turn_tokenizes_only_what_is_new_under_its_salt():
    tokenizer = mock.Mock(wraps=AutoTokenizer.from_pretrained(SMALL_HARMONY))
    first = "<|start|>user<|message|>What is it?<|end|>"
    second = f"{first}<|start|>user<|message|>Tōkyō<|end|>"
    for text, salt, new in [(first, "", {"user", "What is it?"}), (second, "", {"Tōkyō"}), ("Tōkyō", "a", {"Tōkyō"})]:
        tokens = tokenize(tokenizer, text, salt)
        assert {*tokenizer.call_args.args[0]} - {""} == new and tokens == tokenizer(text).input_ids
