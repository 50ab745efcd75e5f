"""The `Backend` of an HTTP process: its end of the pipe to the engine."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedTokenizerBase

from .backend import Generation, News, Orders, Update

DEAD = "the model's process has stopped"


class Served(NamedTuple):
    """The engine's first message, once the model is loaded."""

    generation_config: GenerationConfig
    vocab_size: int
    context: int
    adapters: Sequence[str]
    on_cuda: bool


class RemoteStream:
    def __init__(self, backend: "RemoteBackend", number: int) -> None:
        self.backend, self.number = backend, number
        self.unread: collections.deque[Update | Exception] = collections.deque()
        self.has_news = asyncio.Event()

    def put(self, news: Update | Exception) -> None:
        if isinstance(news, Update) and self.unread and isinstance(earlier := self.unread[-1], Update):
            earlier.tokens.extend(news.tokens)
            self.unread[-1] = earlier._replace(is_last=news.is_last, logprobs=[*earlier.logprobs, *news.logprobs])
        else:
            self.unread.append(news)
        self.has_news.set()

    async def read(self) -> Update:
        if not self.unread:
            self.has_news.clear()
            await self.has_news.wait()
        if isinstance(news := self.unread.popleft(), Exception):
            raise news
        return news

    def cancel(self) -> None:
        if self.backend.streams.pop(self.number, None):
            self.backend.order(self.number, None)


class RemoteBackend:
    """Make it on the event loop."""

    def __init__(self, pipe: Connection, tokenizer: PreTrainedTokenizerBase, served: Served) -> None:
        self.pipe, self.tokenizer, self.is_dead = pipe, tokenizer, False
        self.generation_config, self.vocab_size, self.context, self.adapters, _ = served
        self.streams: dict[int, RemoteStream] = {}
        self.orders: Orders = []
        self.numbers, self.loop = itertools.count(), asyncio.get_running_loop()
        self.loop.add_reader(pipe, self._receive)

    def _receive(self) -> None:
        try:
            message: News = self.pipe.recv()
        except (EOFError, OSError):
            self.loop.remove_reader(self.pipe)
            self.is_dead, message = True, {number: RuntimeError(DEAD) for number in self.streams}
        for number, news in message.items():
            if stream := self.streams.get(number):
                stream.put(news)
                if isinstance(news, Exception) or news.is_last:
                    del self.streams[number]

    def _send(self) -> None:
        orders, self.orders = self.orders, []
        with contextlib.suppress(ConnectionError):  # `_receive` notices too.
            self.pipe.send(orders)

    def order(self, number: int, generation: Generation | None) -> None:
        """A request's choices go in one message, and so start together."""
        if not self.orders:
            self.loop.call_soon(self._send)
        self.orders.append((number, generation))

    def submit(self, generation: Generation) -> RemoteStream:
        if self.is_dead:
            raise RuntimeError(DEAD)
        stream = RemoteStream(self, next(self.numbers))
        self.streams[stream.number] = stream
        self.order(stream.number, generation)
        return stream
