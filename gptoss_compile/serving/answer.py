"""One request's answer, from its tokens to the pieces that a client is sent."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator

from . import prompt
from .backend import Backend, GrammarError, PromptError
from .harmony import CHANNEL, MESSAGE, START
from .job import Job
from .reader import Piece, Reader
from .refusal import Refusal


class Stops:
    """Ends the answer before a stop string. The reasoning may hold one."""

    def __init__(self, strings: list[str]) -> None:
        self.strings, self.found = strings, False
        self.held: list[Piece] = []  # The answer's end, while it could be the start of one.

    def cut(self, pieces: list[Piece], is_last: bool) -> list[Piece]:
        passed = []
        for piece in pieces:
            held, self.held = self.held, []
            if held and held[0].number == piece.number:
                held, piece = [], piece._replace(text=held[0].text + piece.text)
            passed += held
            if piece.kind == "answer":
                text = piece.text
                if places := [text.index(string) for string in self.strings if string in text]:
                    self.found = True
                    return passed + [piece._replace(text=text[: min(places)])] * bool(min(places))
                starts = range(max(len(text) - max(map(len, self.strings)) + 1, 0), len(text))
                end = next((i for i in starts if any(s.startswith(text[i:]) for s in self.strings)), len(text))
                piece, self.held = (
                    piece._replace(text=text[:end]),
                    [piece._replace(text=text[end:])] * (end < len(text)),
                )
            passed += [piece] * bool(piece.text or piece.kind == "call")
        return passed + self.held * is_last


class Answer:
    """Tokens are read when the client's side is ready for more, so one that lags gets fewer, longer chunks."""

    def __init__(self, backend: Backend, job: Job) -> None:
        self.backend, self.job = backend, job
        self.reader, self.stops = Reader(backend.tokenizer, job.channels), Stops(job.stops)
        self.tokens: list[int] = []
        self.finish_reason = "stop"
        self.over = self.ended = self.redirected = False  # It has `ended` if it was not cut off.
        self.start_token, self.message_token = backend.tokenizer.convert_tokens_to_ids([START, MESSAGE])
        self.stream = backend.submit(job.generation)
        handling = asyncio.current_task()
        assert handling
        handling.add_done_callback(lambda _: self.stream.cancel())  # The server cancels it when the client hangs up.

    async def begin(self) -> None:
        """Wait for the first token, since an error can have its own status only until a stream starts."""
        self.first = await self._read()

    async def _read(self) -> list[Piece]:
        try:
            tokens, self.over = await self.stream.read()
        except PromptError as error:
            raise Refusal(self.job.source, str(error), "context_length_exceeded") from error
        except GrammarError as error:
            reason = "the schema or grammar cannot be enforced: it allows no way to go on, or is too complex"
            raise Refusal(self.job.grammar_source, reason) from error
        pieces: list[Piece] = []
        while self.job.bans_calls and self.message_token in tokens:
            header = tokens[: tokens.index(self.message_token) + 1]
            self.tokens, tokens = self.tokens + header, tokens[len(header) :]
            pieces += self.reader.feed(header)
            if self.reader.make_final():
                self._redirect()
                return pieces
        self.tokens += tokens
        if tokens and tokens[-1] in self.job.generation.end_tokens:
            self.ended, tokens = True, tokens[:-1]
        pieces += self.reader.feed(tokens) + (self.reader.finish(cut_off=not self.ended) if self.over else [])
        if self.job.bans_calls:  # One whose header never closed shows itself only at the end.
            return [Piece("answer", p.text, p.number) if p.kind == "call" else p for p in pieces]
        return pieces

    def _redirect(self) -> None:
        """The model has begun a call that it may not make. Go on with the final channel's header in its place.

        A grammar would do the same, but would slow every token of every request that has no tools.
        """
        self.stream.cancel()
        if self.redirected:  # It has had its say.
            self.over = self.ended = True
            return
        start = max((place for place, token in enumerate(self.tokens) if token == self.start_token), default=0)
        header = f"{START}assistant" * bool(start) + f"{CHANNEL}final{MESSAGE}"
        tokens, asked = self.tokens[:start] + prompt.tokenize(self.backend.tokenizer, header), self.job.generation
        self.redirected, self.over = True, len(tokens) >= asked.max_tokens
        if not self.over:
            self.tokens, left = tokens, asked.max_tokens - len(tokens)
            self.stream = self.backend.submit(dataclasses.replace(asked, prompt=asked.prompt + tokens, max_tokens=left))

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        pieces, called = self.first, False
        while True:
            if self.job.stops:
                pieces = self.stops.cut(pieces, self.over)
            calls = [number for number, piece in enumerate(pieces) if piece.kind == "call"]
            called |= bool(calls)
            if self.stops.found or (calls and self.job.one_call and (calls[0] + 1 < len(pieces) or not self.over)):
                pieces = pieces[: calls[0] + 1] if calls and self.job.one_call else pieces
                self.over = self.ended = True
                self.stream.cancel()
            if pieces:
                yield pieces
            if self.over:
                break
            pieces = await self._read()
        self.finish_reason = "length" if not self.ended else "tool_calls" if called else "stop"
