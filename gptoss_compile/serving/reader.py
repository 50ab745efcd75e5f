"""From the tokens of an answer, as they come, to its reasoning, its text and its calls."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from .backend import Logprobs
from .harmony import CALL, CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, RETURN, START, escape, unescape

# The prompt ends inside the first header, which goes on with a recipient or a channel. Text with no header is answer.
TEMPLATE = load_response_template({
    "start_anchor": f"{START}assistant",
    "fields": {
        "header": {
            "open_pattern": r"(?P<opener><\|(?:start|channel)\|>|\A\s*(?:to=|functions\.))",
            "close": MESSAGE,
            "content_args": {"strip": False},
            "transform": ["{opener}", "{content}"],
        },
        "body": {"close": [END, RETURN, CALL, MESSAGE, CONSTRAIN]},
    },
})  # fmt: skip
RECIPIENT = re.compile(r"to=(?!(?:all|assistant|user)(?:[\s<]|$))([^\s<]+)|(functions\.[^\s<]+)")
CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(analysis|commentary)")
HEADER_WORDS = re.compile(r"(?:<\|\w+\|>(?:assistant|analysis|commentary|final|json)?\s*|to=[^\s<]+\s*)*")


class Piece(NamedTuple):
    """Some text of a message. A call comes whole."""

    kind: Literal["reasoning", "answer", "call"]
    text: str
    number: int  # Of the message.
    recipient: str = ""
    is_preamble: bool = False  # An answer in the commentary channel, which a call is to follow.
    logprobs: Sequence[Logprobs] = ()  # Of the tokens that make up an answer's text, if they were asked for.

    @property
    def tool(self) -> str:
        return self.recipient.removeprefix(FUNCTIONS)

    def flaw(self) -> str | None:
        """What is wrong with a call's arguments. The built-in `python` tool takes code."""
        try:
            if self.recipient == "python" or isinstance(json.loads(self.text), dict):
                return None
        except (ValueError, RecursionError) as error:
            return f"the arguments are not valid JSON: {error}"
        return "the arguments are not a JSON object"


class Reader:
    """transformers' parser cuts the text into headers and bodies, and each header says where its body goes."""

    def __init__(self, tokenizer: Any, channels: bool) -> None:
        self.decode = tokenizer.backend_tokenizer.decode
        self.parser = ResponseParser(TEMPLATE, prefix="") if channels else None
        marks = [START, END, MESSAGE, CHANNEL, CONSTRAIN, RETURN, CALL] if channels else []
        self.marks = dict(zip(tokenizer.convert_tokens_to_ids(marks), marks, strict=True))
        self.held: list[int] = []  # Tokens that end inside a character.
        self.message, self.in_header = Piece("answer", "", 0), False
        self.reasoning_tokens = 0

    def feed(self, tokens: list[int]) -> list[Piece]:
        pieces: list[Piece] = []
        for mark, run in itertools.groupby(tokens, self.marks.get):
            if mark:
                pieces += self._read(self._release() + mark)
                continue
            self.held += (ordinary := list(run))
            if not (text := self.decode(self.held)).endswith("\ufffd"):
                self.held = []
                pieces += self._read(escape(text))
            self.reasoning_tokens += len(ordinary) * (self.message.kind == "reasoning" and not self.in_header)
        return pieces

    def finish(self, cut_off: bool) -> list[Piece]:
        pieces = list(self._read(self._release()))
        if self.parser:
            for event in self.parser.finalize()[1]:
                if event["field"] == "body":
                    pieces += self._take(event)
                elif event["type"] == "region_close" and not cut_off:  # The model left `<|message|>` out.
                    whole = "".join(event["value"])
                    text = HEADER_WORDS.sub("", whole)
                    pieces += [*self._open(whole), *self._add(text)]
        return pieces + list(self._open(""))

    def is_answer(self, token: int) -> bool:
        """Whether the token that was just fed is part of an answer's text."""
        return self.message.kind == "answer" and not self.in_header and token not in self.marks

    def make_final(self) -> bool:
        """Turn a call or a preamble whose header has just been read into the answer. Returns whether it was one."""
        if found := self.message.kind == "call" or self.message.is_preamble:
            self.message = Piece("answer", "", self.message.number)
        return found

    def _release(self) -> str:
        held, self.held = self.held, []
        return escape(self.decode(held)) if held else ""

    def _read(self, text: str) -> Iterator[Piece]:
        if self.parser is None:
            yield from self._add(text)
        else:
            for event in self.parser.feed(text):
                yield from self._take(event)

    def _take(self, event: dict[str, Any]) -> Iterator[Piece]:
        if event["field"] == "header":
            self.in_header = event["type"] != "region_close"
            if not self.in_header:
                yield from self._open("".join(event["value"]))
        elif event["type"] == "region_chunk":
            yield from self._add(event["text"])

    def _open(self, header: str) -> Iterator[Piece]:
        if self.message.kind == "call":
            yield self.message
        if found := RECIPIENT.search(header):
            self.message = Piece("call", "", self.message.number + 1, unescape(found[1] or found[2]))
        else:
            channel = found[1] if (found := CHANNEL_NAME.search(header)) else "final"
            kind: Literal["reasoning", "answer"] = "reasoning" if channel == "analysis" else "answer"
            self.message = Piece(kind, "", self.message.number + 1, is_preamble=channel == "commentary")

    def _add(self, text: str) -> Iterator[Piece]:
        message = self.message
        if message.kind == "call":
            self.message = message._replace(text=message.text + unescape(text))
        elif text:
            yield Piece(message.kind, unescape(text), message.number, "", message.is_preamble)


class Paragraphs:
    """Parts the messages of one kind by blank lines, for those who show them as one text."""

    def __init__(self) -> None:
        self.latest: dict[str, int] = {}

    def __call__(self, piece: Piece) -> str:
        is_another = self.latest.get(piece.kind, piece.number) != piece.number
        self.latest[piece.kind] = piece.number
        return "\n\n" * is_another + piece.text
