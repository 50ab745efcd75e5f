"""From a conversation to the tokens of its prompt.

The model's chat template writes the system message and the instructions. The rest is written here, as OpenAI's harmony
guide has it, because the published template loses a tool's nested fields, quotes its result a second time, turns a
preamble into reasoning, and drops a second call or a later developer message.
"""

import array
import bisect
import dataclasses
import functools
import hashlib
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from . import harmony
from .harmony import CALL, CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START, Message, escape, unescape
from .refusal import Refusal
from .store import ENTRY_BYTES, Store

CHARACTERS_PER_TOKEN = 5  # A little more than in most text.
CUT_TOKENS = 64  # More than cutting a text short can add to its tokens.
MAX_TOKENIZED_BYTES = 64 << 20
TOOLS_NOTE = "\nCalls to these tools must go to the commentary channel: 'functions'."


@dataclass
class Conversation:
    messages: list[Message]
    tools: set[str] = field(default_factory=set)  # Their names.
    sections: list[str] = field(default_factory=list)  # Of the developer message: the tools, and the answer's format.
    settings: dict[str, Any] = field(default_factory=dict)  # The template's, such as `reasoning_effort`.
    source: str = "messages"  # The field to blame.


def _template(tokenizer: Any, chat: list[dict[str, str]], conversation: Conversation, **arguments: bool) -> str:
    if not tokenizer.chat_template:
        raise Refusal(conversation.source, "this model has no chat template")
    settings = escape(conversation.settings)
    if settings and (taken := settings.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys()):
        raise Refusal("chat_template_kwargs", f"{min(taken)} is not a variable of the chat template")
    try:
        return tokenizer.apply_chat_template(escape(chat), tokenize=False, **arguments, **settings)
    except Exception as error:  # A template is a program, and the request gives it values of any type.
        field = "chat_template_kwargs" if settings else conversation.source
        raise Refusal(field, f"the chat template failed: {error}") from error


def _head(tokenizer: Any, instructions: str, conversation: Conversation) -> str:
    head = _template(tokenizer, [{"role": "developer", "content": instructions}], conversation)
    if conversation.tools:
        head = head.replace(END, TOOLS_NOTE + END, 1)
    if not (sections := escape("\n\n".join(conversation.sections))):
        return head
    if f"{START}developer" in head:
        return "\n\n".join([head.rpartition(END)[0].removesuffix("\n\n"), sections]) + END
    return f"{head}{START}developer{MESSAGE}{sections}{END}"


def _paired(messages: list[Message], source: str) -> list[Message]:
    """With each result after its call and named as it is, since the model knows no ids and waits after each call."""
    groups: list[list[Message]] = []
    calls: dict[str, list[Message]] = {}
    for message in messages:
        if message.kind != "result":
            groups.append([message])
            calls |= {message.call_id: groups[-1]} if message.kind == "call" else {}
        elif group := calls.get(message.call_id):
            group.append(message._replace(name=group[0].name))
        else:
            raise Refusal(source, f"no call with the id {message.call_id!r} comes before its result")
    return list(itertools.chain(*groups))


def _turns(messages: list[Message], declared: set[str]) -> Iterator[str]:
    """Last first, since what follows decides the form. Reasoning is kept only until an answer has come of it."""
    answered = before_call = False
    for kind, text, name, _, is_json in reversed(messages):
        built_in = harmony.is_built_in(name) and name not in declared
        tool, channel = (escape(name), "analysis") if built_in else (FUNCTIONS + escape(name), "commentary")
        speaker = escape(f":{name}") if name else ""
        content_type = f" {CONSTRAIN}json" if is_json and not built_in else ""
        header = {
            "developer": f"developer{MESSAGE}# Instructions\n\n",
            "user": f"user{speaker}{MESSAGE}",
            "reasoning": f"assistant{CHANNEL}analysis{MESSAGE}",
            "preamble": f"assistant{speaker}{CHANNEL}commentary{MESSAGE}",
            "answer": f"assistant{speaker}{CHANNEL}{'commentary' if before_call else 'final'}{MESSAGE}",
            "call": f"assistant{CHANNEL}{channel} to={tool}{content_type}{MESSAGE}",
            "result": f"{tool} to=assistant{CHANNEL}{channel}{MESSAGE}",
        }[kind]
        if kind != "reasoning" or not answered:
            yield f"{START}{header}{escape(text)}{CALL if kind == 'call' else END}"
        answered |= kind == "answer" and not before_call
        before_call = kind == "call" or (before_call and kind in ("reasoning", "preamble", "answer"))


def write(tokenizer: Any, conversation: Conversation) -> str:
    """Special tokens are spelled out, and all other text is escaped."""
    messages = conversation.messages
    if not harmony.has_channels(tokenizer):
        if any(message.kind in ("call", "result") for message in messages):
            raise Refusal(conversation.source, "this model has no channels, so it takes no calls or results")
        roles = {"developer": "system", "user": "user", "preamble": "assistant", "answer": "assistant"}
        chat = [{"role": roles[message.kind], "content": message.text} for message in messages if message.kind in roles]
        return _template(tokenizer, chat, conversation, add_generation_prompt=True)
    leading = [message.text for message in itertools.takewhile(lambda message: message.kind == "developer", messages)]
    turns = _turns(_paired(messages[len(leading) :], conversation.source), conversation.tools)
    return "".join([_head(tokenizer, "\n\n".join(leading), conversation), *reversed([*turns]), f"{START}assistant"])


@functools.cache
def _tokenized(tokenizer: Any) -> Store:
    return Store(MAX_TOKENIZED_BYTES, lambda tokens: ENTRY_BYTES + sys.getsizeof(tokens))


def tokenize(tokenizer: Any, text: str, salt: str = "") -> list[int]:
    """The stretches between special tokens are remembered, or a chat's turn would spend longer here than in the model.

    As with cached prefixes, the time that it takes tells nothing of the prompts with another `salt`.
    """
    special, store = tokenizer.get_added_vocab(), _tokenized(tokenizer)
    parts, scope = re.split(r"(<\|\w+\|>)", text), hashlib.sha256(salt.encode()).digest()
    keys = {part: hashlib.sha256(scope + part.encode()).hexdigest() for part in {*parts} if part not in special}
    known = {part: store.get(key) for part, key in keys.items()}
    if new := [part for part, tokens in known.items() if tokens is None]:
        encoded = tokenizer([*map(unescape, new)], add_special_tokens=False, split_special_tokens=True, verbose=False)
        for part, tokens in zip(new, encoded.input_ids, strict=True):
            known[part] = array.array("i", tokens)
            store.put(keys[part], known[part])
    return [*itertools.chain.from_iterable([special[part]] if part in special else known[part] for part in parts)]


def _tokenize_up_to(tokenizer: Any, text: str, limit: int, salt: str) -> list[int]:
    """Only the beginning of a text that is far past `limit`, because tokenizing takes a second for each megabyte."""
    size = CHARACTERS_PER_TOKEN * (limit + CUT_TOKENS)
    while len(tokens := tokenize(tokenizer, text[:size], salt)) < limit + CUT_TOKENS and size < len(text):
        size *= 2
    return tokens


def encode(
    tokenizer: Any, given: str | list[int], context: int, source: str, salt: str = "", answers: bool = True
) -> list[int]:
    """Unless the model `answers`, the prompt may fill the context."""
    if isinstance(given, str) and re.search("[\ud800-\udfff]", given):
        raise Refusal(source, "the text holds half of a surrogate pair")
    tokens = _tokenize_up_to(tokenizer, given, context, salt) if isinstance(given, str) else given
    if len(tokens) + answers > context:
        count = len(tokens) if len(tokens) < context + CUT_TOKENS else f"at least {len(tokens) - CUT_TOKENS}"
        reason = f"the prompt is too long: it has {count} tokens, and the context holds {context}"
        raise Refusal(source, reason, "context_length_exceeded")
    if not tokens:
        raise Refusal(source, "the prompt is empty")
    return tokens


def truncate(tokenizer: Any, conversation: Conversation, room: int, salt: str) -> Conversation:
    """Without the fewest of its oldest messages that bring its prompt under `room` tokens.

    The leading instructions and the last message stay in any case. A result goes with its call.
    """
    messages = _paired(conversation.messages, conversation.source)
    leading = list(itertools.takewhile(lambda message: message.kind == "developer", messages))
    starts = [place for place in range(len(leading), len(messages)) if messages[place].kind != "result"]

    def since(start: int) -> Conversation:
        return dataclasses.replace(conversation, messages=leading + messages[start:])

    def fits(start: int) -> bool:
        return len(_tokenize_up_to(tokenizer, write(tokenizer, since(start)), room, salt)) < room

    if not starts or fits(starts[0]):
        return conversation
    return since(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
