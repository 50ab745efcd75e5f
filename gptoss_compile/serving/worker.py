"""The engine's end of the pipes to the HTTP processes: generations come in, and each step's news goes out at once."""

import contextlib
import functools
import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import cast

import torch

from ..compile.guard import checked_once
from ..engine.loop import Engine
from ..engine.requests import Request, Requests
from ..log import first_line, logger
from ..ops.attention.table import NEVER
from .backend import Generation, GrammarError, Logprobs, News, Orders, PromptError, Update
from .sampling import Grammars, for_engine

# A sending costs the HTTP process the same for one token as for several. So with more requests than this, each sends
# its first and last tokens at once, and the others after a pause of so many seconds.
FEW_STREAMS, PAUSE = 32, 0.05


@dataclass(eq=False)
class Stream:
    pipe: Connection
    number: int
    generation: Generation
    request: Request
    sent: int = 0  # Tokens of the answer.

    def _logprobs(self, start: int, stop: int) -> list[Logprobs]:
        scores = map(self.request.scores.pop, range(start, stop))
        pairs = zip(self.request.tokens[start:stop], scores, strict=True)
        return [Logprobs(token, score.logprob, [*score.top.items()]) for token, score in pairs]

    def news(self) -> Update | Exception:
        request, asked, prompt_length = self.request, self.generation, len(self.generation.prompt)
        if isinstance(error := request.error, MemoryError):  # An answer that fills the cache is only cut off.
            if len(request.tokens) == prompt_length:
                return PromptError(str(error))
        elif error:
            return GrammarError() if isinstance(error, GrammarError) else RuntimeError(first_line(error))
        start = prompt_length + self.sent
        tokens = request.tokens[start : prompt_length + asked.max_tokens]
        if tokens and tokens[-1] < 0:  # It is still on the device.
            tokens.pop()
        is_first, self.sent = not self.sent, self.sent + len(tokens)
        logprobs = () if asked.top_logprobs is None else self._logprobs(start, start + len(tokens))
        prompt_logprobs = self._logprobs(1, prompt_length) if is_first and asked.scores_prompt else ()
        return Update(tokens, request.is_finished, logprobs, prompt_logprobs, request.shared or 0)


class Worker:
    def __init__(self, engine: Engine, grammars: Grammars, pipes: list[Connection]) -> None:
        self.requests, self.grammars, self.pipes = Requests(engine, self._send), grammars, pipes
        self.device, self.compiler = engine.scheduler.cache.layout.device, ThreadPoolExecutor(1, "grammar")
        self.streams: dict[tuple[Connection, int], Stream] = {}
        self.unsent: dict[Stream, None] = {}
        self.due = 0.0  # When the pause ends.
        self.fatal: BaseException | None = None

    def _listen(self, key: tuple[Connection, int], request: Request) -> None:
        stream = self.streams.pop(key) if request.is_finished else self.streams[key]
        self.unsent[stream] = None
        if isinstance(request.error, torch.AcceleratorError):  # The device is of no more use to this process.
            self.fatal = request.error
            self.requests.close(abort=True)

    def _send(self) -> None:
        streams, now = [*self.unsent], time.monotonic()
        if len(self.requests.scheduler.running) <= FEW_STREAMS or now >= self.due:
            self.due = now + PAUSE
        else:
            streams = [stream for stream in streams if not stream.sent or stream.request.is_finished]
        messages: dict[Connection, News] = {}
        for stream in streams:
            del self.unsent[stream]
            if not stream.request.is_cancelled:
                messages.setdefault(stream.pipe, {})[stream.number] = stream.news()
        for pipe, news in messages.items():
            with contextlib.suppress(ConnectionError):  # `_receive` notices too.
                pipe.send(news)

    def _open(self, pipe: Connection, number: int, asked: Generation) -> Stream:
        request = Request(
            [*asked.prompt],
            len(asked.prompt) + max(asked.max_tokens, 1),
            scored=0 if asked.scores_prompt else NEVER,
            adapter=asked.adapter,
            salt=hashlib.sha256(asked.cache_salt.encode()).digest(),  # The cache keeps it, and it may be long.
            listener=functools.partial(self._listen, (pipe, number)),
            ends=set(asked.end_tokens),
            top_logprobs=asked.top_logprobs,
        )
        if asked.sampling.temperature and asked.sampling.seed is not None:
            request.generator = torch.Generator(self.device).manual_seed(asked.sampling.seed)
        stream = self.streams[pipe, number] = Stream(pipe, number, asked, request)
        return stream

    def _submit(self, streams: list[Stream]) -> None:
        for stream in streams:
            request = stream.request
            try:
                if not request.is_cancelled:
                    request.processors, request.sampling = for_engine(stream.generation, self.grammars)
            except Exception as error:
                logger.exception("a request could not be set up")
                request.error = error
        self.requests.submit([stream.request for stream in streams])

    def _take(self, pipe: Connection, orders: Orders) -> None:
        opened = []
        for number, generation in orders:
            if generation:
                opened.append(self._open(pipe, number, generation))
            elif stream := self.streams.get((pipe, number)):
                stream.request.is_cancelled = True
        self._submit([stream for stream in opened if not stream.generation.sampling.grammar])
        if constrained := [stream for stream in opened if stream.generation.sampling.grammar]:
            self.compiler.submit(self._submit, constrained)

    def _receive(self) -> None:
        pipes = [*self.pipes]
        try:
            while pipes:
                for pipe in cast(list[Connection], wait(pipes)):
                    try:
                        self._take(pipe, pipe.recv())
                    except (EOFError, ConnectionError):
                        pipes.remove(pipe)
        finally:
            self.requests.close(abort=True)

    def run(self) -> None:
        """On this thread, until the other ends of all the pipes are closed."""
        threading.Thread(target=self._receive, name="orders", daemon=True).start()
        with checked_once():  # Nothing else has the models.
            self.requests.serve()
        if self.fatal:
            raise RuntimeError(f"the device failed: {first_line(self.fatal)}")
