"""One choice's answer, from its tokens to the pieces that a client is sent."""

import asyncio
import collections
import dataclasses
from collections.abc import AsyncIterator

from . import prompt
from .backend import Backend, Generation, GrammarError, Logprobs, PromptError, Update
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
                self.held = [piece._replace(text=text[end:])] * (end < len(text))
                piece = piece._replace(text=text[:end])
            passed += [piece] * bool(piece.text or piece.kind == "call")
        return passed + self.held * is_last


class Answer:
    """Tokens are read when the client's side is ready for more, so one that lags gets fewer, longer chunks."""

    def __init__(self, backend: Backend, job: Job, generation: Generation) -> None:
        self.backend, self.job, self.generation = backend, job, generation
        self.reader, self.stops = Reader(backend.tokenizer, job.channels), Stops(job.stops)
        self.tokens: list[int] = []
        self.finish_reason = "stop"
        self.over = self.ended = self.redirected = False  # It has `ended` if it was not cut off.
        self.start_token, self.message_token = backend.tokenizer.convert_tokens_to_ids([START, MESSAGE])
        self.unread: collections.deque[Update] = collections.deque()
        self.unsent: dict[int, list[Logprobs]] = {}  # By the number of the message whose text they belong to.
        self.stream = backend.submit(generation)
        handling = asyncio.current_task()
        assert handling
        handling.add_done_callback(lambda _: self.stream.cancel())  # The server cancels it when the client hangs up.

    async def begin(self) -> None:
        """Wait for the first token, since an error can have its own status only until a stream starts."""
        if not self.unread:
            await self._receive()
        self.first = self.unread[0]

    async def _receive(self) -> None:
        try:
            update = await self.stream.read()
        except PromptError as error:
            raise Refusal(self.job.source, str(error), "context_length_exceeded") from error
        except GrammarError as error:
            reason = "the schema or grammar cannot be enforced: it allows no way to go on, or is too complex"
            raise Refusal(self.job.grammar_source, reason) from error
        if len(update.tokens) < 2 or not (self.job.stops or update.logprobs):
            self.unread.append(update)
            return
        for end, token in enumerate(update.tokens, 1):  # So that it is known which token made which text.
            is_last, logprobs = update.is_last and end == len(update.tokens), update.logprobs[end - 1 : end]
            self.unread.append(update._replace(tokens=[token], is_last=is_last, logprobs=logprobs))

    async def _read(self) -> list[Piece]:
        if not self.unread:
            await self._receive()
        tokens, self.over, logprobs, *_ = self.unread.popleft()
        pieces: list[Piece] = []
        while self.job.bans_calls and self.message_token in tokens:
            header = tokens[: tokens.index(self.message_token) + 1]
            self.tokens, tokens = self.tokens + header, tokens[len(header) :]
            pieces += self.reader.feed(header)
            if self.reader.make_final() and self._redirect():
                return pieces
        self.tokens += tokens
        if tokens and tokens[-1] in self.generation.end_tokens:
            self.ended, tokens = True, tokens[:-1]
        pieces += self.reader.feed(tokens)
        if logprobs and (self.job.source == "prompt" or (tokens and self.reader.is_answer(tokens[0]))):
            self.unsent.setdefault(self.reader.message.number, []).extend(logprobs)
        pieces += self.reader.finish(cut_off=not self.ended) if self.over else []
        if self.job.bans_calls:  # One whose header never closed shows itself only at the end.
            return [Piece("answer", p.text, p.number) if p.kind == "call" else p for p in pieces]
        return pieces

    def _redirect(self) -> bool:
        """The model has begun a call that it may not make. Go on with the final channel's header in its place.

        A grammar would do the same, but would slow every token of every request that has no tools. Returns False
        if the stream is to go on as it is, with the call read as text.
        """
        asked = self.generation
        if self.redirected and (not asked.end_tokens or len(self.tokens) < asked.min_tokens):
            return False
        self.stream.cancel()
        self.unread.clear()
        if self.redirected:  # It has had its say.
            self.over = self.ended = True
            return True
        start = max((place for place, token in enumerate(self.tokens) if token == self.start_token), default=0)
        header = f"{START}assistant" * bool(start) + f"{CHANNEL}final{MESSAGE}"
        tokens = self.tokens[:start] + prompt.tokenize(self.backend.tokenizer, header)
        self.redirected, self.over = True, len(tokens) >= asked.max_tokens
        if not self.over:
            self.tokens, left, least = tokens, asked.max_tokens - len(tokens), max(asked.min_tokens - len(tokens), 0)
            rest = dataclasses.replace(asked, prompt=asked.prompt + tokens, max_tokens=left, min_tokens=least)
            self.stream = self.backend.submit(rest)
        return True

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        called = False
        while not self.over:
            pieces = await self._read()
            if self.job.stops and len(self.tokens) > self.generation.min_tokens:
                pieces = self.stops.cut(pieces, self.over)
            calls = [number for number, piece in enumerate(pieces) if piece.kind == "call"]
            called |= bool(calls)
            if self.stops.found or (calls and self.job.one_call and (calls[0] + 1 < len(pieces) or not self.over)):
                pieces = pieces[: calls[0] + 1] if calls and self.job.one_call else pieces
                self.over = self.ended = True
                self.stream.cancel()
            if self.unsent:
                if self.over and self.job.source == "prompt":  # Its last tokens count even if they made no text.
                    pieces = pieces or [Piece("answer", "", 0)]
                pieces = [piece._replace(logprobs=self.unsent.pop(piece.number, ())) for piece in pieces]
            if pieces:
                yield pieces
        self.finish_reason = "length" if not self.ended else "tool_calls" if called else "stop"
