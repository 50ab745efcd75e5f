"""One request on its way through the model's process."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import torch

from .batching import Prompt
from .harmony import END_OF_TEXT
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


def _arguments(job: Job, batches: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    if not batches:
        ids = torch.tensor([job.prompt])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, job.settings | {"sampling": job.sampling}
    prompt = Prompt(job.prompt)
    prompt.sampling = job.sampling
    return {"input_ids": prompt}, job.settings | {"do_sample": False}


class Answer:
    """Every request streams its tokens from that process, whether or not its client wants a stream.

    They are read when the client's side is ready for more, so a server or a client that lags gets fewer, longer chunks.
    """

    def __init__(self, engine: Any, job: Job) -> None:
        self.job, self.model = job, engine.model_id
        self.reader, self.stops = Reader(engine.processor, job.channels), Stops(job.stops)
        self.gives_up = engine.processor.convert_tokens_to_ids(END_OF_TEXT) if job.sampling.grammar else None
        self.unread: list[int] = []
        self.token_count, self.finish_reason = 0, "stop"
        self.news = asyncio.Event()
        self.task = asyncio.create_task(engine._send_request("generate", _arguments(job, engine.use_cb), self))
        self.task.add_done_callback(lambda _: self.news.set())
        handling = asyncio.current_task()
        assert handling
        handling.add_done_callback(lambda _: self.task.cancel())  # The server cancels it when the client hangs up.

    def put_token(self, token: int) -> None:
        self.unread.append(token)
        self.news.set()

    async def begin(self) -> None:
        """Wait for the first token, since an error can have its own status only until a stream starts."""
        await self.news.wait()
        if self.task.done() and (error := self.task.exception()) and not self.unread:
            if isinstance(error, ValueError):
                raise Refusal(self.job.source if "prompt" in str(error) else "generation_config", str(error))
            raise error

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        over = ended = called = False
        while not over:
            await self.news.wait()
            self.news.clear()
            tokens, self.unread, over = self.unread, [], self.task.done()
            self.token_count += len(tokens)
            if over:
                self.task.result()
            if tokens and tokens[-1] in self.job.settings["eos_token_id"]:
                ended = True
                if tokens.pop() == self.gives_up:
                    raise RuntimeError("the schema is too complex to be enforced on this answer")
            pieces = self.reader.feed(tokens) + (self.reader.finish(cut_off=not ended) if over else [])
            if self.job.stops:
                pieces = self.stops.cut(pieces, over)
            calls = [number for number, piece in enumerate(pieces) if piece.kind == "call"]
            called |= bool(calls)
            if self.stops.found or (calls and self.job.one_call and (calls[0] + 1 < len(pieces) or not over)):
                pieces = pieces[: calls[0] + 1] if calls and self.job.one_call else pieces
                over = ended = True
                self.task.cancel()
            if pieces:
                yield pieces
        self.finish_reason = "length" if not ended else "tool_calls" if called else "stop"
