"""From a conversation to the tokens of its prompt.

The model's chat template writes the system message, the instructions and the tools. The turns are written here, as
OpenAI's harmony guide has them, because the published template quotes a tool's result a second time, turns a preamble
into reasoning, and drops a second call or a later developer message.
"""

import inspect
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from . import harmony
from .harmony import CALL, CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START, Message, escape, unescape
from .refusal import Refusal

CHARACTERS_PER_TOKEN = 5  # A little more than in most text.
CUT_TOKENS = 64  # More than cutting a text short can add to its tokens.


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # Each has a name, a description and parameters.
    answer_format: dict[str, Any] | None = None  # It has a name, a description and a schema.
    settings: dict[str, Any] = field(default_factory=dict)  # The template's, such as `reasoning_effort`.
    source: str = "messages"  # The field to blame.


def _template(tokenizer: Any, chat: list[dict[str, str]], conversation: Conversation, **arguments: Any) -> str:
    if not tokenizer.chat_template:
        raise Refusal(conversation.source, "this model has no chat template")
    settings = escape(conversation.settings)
    if taken := settings.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys():
        raise Refusal("chat_template_kwargs", f"{min(taken)} is not a variable of the chat template")
    try:
        return tokenizer.apply_chat_template(escape(chat), tokenize=False, **escape(arguments), **settings)
    except (TemplateError, TypeError) as error:
        suspects = ["tools"] * bool(conversation.tools) + ["chat_template_kwargs"] * bool(settings)
        raise Refusal(" or ".join(suspects) or conversation.source, f"the chat template failed: {error}") from error


def _head(tokenizer: Any, instructions: str, conversation: Conversation) -> str:
    tools = [  # The template makes a comment of only the first line of a description.
        {"type": "function", "function": tool | {"description": "\n// ".join(tool["description"].splitlines())}}
        for tool in conversation.tools
    ]
    head = _template(tokenizer, [{"role": "developer", "content": instructions}], conversation, tools=tools or None)
    if not (wanted := conversation.answer_format):
        return head
    comment = "".join(f"// {line}\n" for line in wanted["description"].splitlines())
    schema = json.dumps(wanted["schema"], ensure_ascii=False, separators=(",", ":"))
    section = escape(f"# Response Formats\n\n## {wanted['name']}\n\n{comment}{schema}")
    if instructions or tools:
        return f"{head.rpartition(END)[0].rstrip()}\n\n{section}{END}"
    return f"{head}{START}developer{MESSAGE}{section}{END}"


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
    for kind, text, name, _ in reversed(messages):
        built_in = harmony.is_built_in(name) and name not in declared
        tool, channel = (escape(name), "analysis") if built_in else (FUNCTIONS + escape(name), "commentary")
        speaker = escape(f":{name}") if name else ""
        header = {
            "developer": f"developer{MESSAGE}# Instructions\n\n",
            "user": f"user{speaker}{MESSAGE}",
            "reasoning": f"assistant{CHANNEL}analysis{MESSAGE}",
            "answer": f"assistant{speaker}{CHANNEL}{'commentary' if before_call else 'final'}{MESSAGE}",
            "call": f"assistant{CHANNEL}{channel} to={tool}{'' if built_in else f' {CONSTRAIN}json'}{MESSAGE}",
            "result": f"{tool} to=assistant{CHANNEL}{channel}{MESSAGE}",
        }[kind]
        if kind != "reasoning" or not answered:
            yield f"{START}{header}{escape(text)}{CALL if kind == 'call' else END}"
        answered |= kind == "answer" and not before_call
        before_call = kind == "call" or (before_call and kind in ("reasoning", "answer"))


def write(tokenizer: Any, conversation: Conversation) -> str:
    """Special tokens are spelled out, and all other text is escaped."""
    messages = conversation.messages
    if not harmony.has_channels(tokenizer):
        if any(message.kind in ("call", "result") for message in messages):
            raise Refusal(conversation.source, "this model has no channels, so it takes no calls or results")
        roles = {"developer": "system", "user": "user", "answer": "assistant"}
        chat = [{"role": roles[message.kind], "content": message.text} for message in messages if message.kind in roles]
        return _template(tokenizer, chat, conversation, add_generation_prompt=True)
    leading = [message.text for message in itertools.takewhile(lambda message: message.kind == "developer", messages)]
    turns = _turns(_paired(messages[len(leading) :], conversation.source), {t["name"] for t in conversation.tools})
    return "".join([_head(tokenizer, "\n\n".join(leading), conversation), *reversed([*turns]), f"{START}assistant"])


def _encode(tokenizer: Any, text: str) -> list[int]:
    special = tokenizer.get_added_vocab()
    parts = re.split(r"(<\|\w+\|>)", text)
    ordinary = [unescape(part) for part in parts if part not in special]
    encoded = iter(tokenizer(ordinary, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids)
    return [token for part in parts for token in ([special[part]] if part in special else next(encoded))]


def encode(tokenizer: Any, text: str, context: int, source: str) -> list[int]:
    """A text that is far too long is refused by its beginning, because tokenizing takes a second for each megabyte."""
    size = CHARACTERS_PER_TOKEN * (context + CUT_TOKENS)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Refusal(source, "the text holds half of a surrogate pair") from error
    while len(tokens := _encode(tokenizer, text[:size])) < context + CUT_TOKENS and size < len(text):
        size *= 2
    if len(tokens) >= context:
        count = len(tokens) if size >= len(text) else f"over {len(tokens) - CUT_TOKENS}"
        raise Refusal(source, f"the prompt is too long: it has {count} tokens, and the context holds {context}")
    if not tokens:
        raise Refusal(source, "the prompt is empty")
    return tokens
