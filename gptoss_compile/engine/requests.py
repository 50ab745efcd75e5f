"""The loop for requests that come and go on their own, each with its own way to choose tokens."""

import contextlib
import queue
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..log import logger
from ..ops.attention.table import PAGE_SIZE
from ..runtime.cuda_graphs import capturing
from .batch import upload
from .loop import Arrival, Computed, Engine, Loop
from .sampler import GREEDY, NOT_FINITE, UNUSABLE, Sampling, log_probabilities, noise_for, sample
from .sequence import Sequence

Processor = Callable[[list[int], Tensor], Tensor]  # Of the tokens so far and the next one's fp32 scores [vocabulary].


class Score(NamedTuple):
    """A token's log-probability, and those of the likeliest tokens in its place."""

    logprob: float
    top: dict[int, float]


@dataclass(eq=False)
class Request(Sequence):
    """`listener` is called on the engine's thread after each token, and when the request fails."""

    listener: Callable[["Request"], None] = lambda _: None
    sampling: Sampling = GREEDY
    ends: Collection[int] = ()
    processors: list[Processor] = field(default_factory=list)
    generator: torch.Generator | None = None  # With one of its own, its noise does not depend on the other requests.
    top_logprobs: int | None = None  # If it is set, there are `scores`.
    scores_are_raw: bool = True  # Else they are of the distribution that was drawn from.

    scores: dict[int, Score] = field(default_factory=dict)  # By column.
    is_cancelled: bool = False  # Any thread may set this.
    is_finished: bool = False
    error: BaseException | None = None  # One that is submitted with an error fails with it.


class _Scores(NamedTuple):
    owners: list[tuple[Request, int]]  # With the column.
    arrival: Arrival

    def deliver(self) -> None:
        for (request, column), logprob, values, ids in zip(
            self.owners, *(x.tolist() for x in self.arrival.wait()), strict=True
        ):
            request.scores[column] = Score(logprob, dict([*zip(ids, values, strict=True)][: request.top_logprobs]))


class Requests(Loop):
    """Other threads `submit`, and one thread runs `serve`. That calls `after_step` once the next step is under way."""

    def __init__(self, engine: Engine, after_step: Callable[[], None] = lambda: None) -> None:
        self.engine, self.scheduler, self.after_step = engine, engine.scheduler, after_step
        self.inbox: queue.SimpleQueue[list[Request]] = queue.SimpleQueue()
        self.held: dict[Request, None] = {}
        self.computed: list[Computed] = []
        self.chosen: Tensor | None = None
        self.pending: tuple[list[Request | None], Arrival] | None = None
        self.scores: list[_Scores] = []
        self.turn, self.gate = threading.Lock(), threading.Lock()
        self.is_closing = self.is_aborted = False

    def submit(self, requests: list[Request]) -> None:
        """Those of one call start together, and so share what they can."""
        self.inbox.put(requests)

    def close(self, abort: bool = False) -> None:
        """`serve` returns once all that was submitted has ended. If they `abort`, that is at once."""
        self.is_closing, self.is_aborted = True, self.is_aborted or abort
        self.submit([])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Between two steps. Whatever is done meanwhile, no prefix outlives it."""
        with self.gate, self.turn:
            self.scheduler.forget_prefixes()
            yield

    def _tell(self, request: Request) -> None:
        try:
            request.listener(request)
        except Exception:
            logger.exception("a request's listener failed")
            request.is_cancelled = True

    def _retire(self, request: Request, error: BaseException | None = None) -> None:
        if request.tokens and request.tokens[-1] < 0:
            request.tokens.pop()
        if request in self.scheduler.expected:
            self.scheduler.remove(request)
        request.is_finished, request.error = True, error
        self.held.pop(request, None)
        self._tell(request)

    def _take_in(self, requests: list[Request]) -> None:
        for request in requests:
            self.held[request] = None
            self.scheduler.add(request, self.engine.shares)

    def run(self) -> Tensor | None:
        while not self.inbox.empty():
            self._take_in(self.inbox.get())
        for request in [each for each in self.held if each.is_cancelled or each.error]:
            self._retire(request, request.error)
        self.computed, logits = self.engine.run(self.chosen)
        return logits

    def receive(self) -> None:
        pending, scores, self.pending, self.scores, self.chosen = self.pending, self.scores, None, [], None
        for each in scores:
            each.deliver()
        for request, token in zip(pending[0], pending[1].wait()[0].tolist(), strict=True) if pending else ():
            if request and not request.is_finished:
                request.tokens[-1] = token
                if token == UNUSABLE:
                    self._retire(request, RuntimeError(NOT_FINITE))
                elif token in request.ends or len(request.tokens) >= request.limit:
                    self._retire(request)
                else:
                    self._tell(request)
        while self.scheduler.too_long:
            long, room = self.scheduler.too_long.pop(), self.scheduler.cache.most_pages * PAGE_SIZE
            problem = f"a request of {len(long.tokens):,} tokens does not fit in the KV cache of {room:,} slots"
            if isinstance(long, Request) and not long.is_finished:
                self._retire(long, MemoryError(problem))

    def _score(self, owners: list[tuple[Request, int]], scores: Tensor, tokens: Tensor) -> None:
        top = min(max(request.top_logprobs or 0 for request, _ in owners), scores.shape[1])
        self.scores.append(_Scores(owners, Arrival(*log_probabilities(scores, tokens, top))))

    def _score_prompts(self, logits: Tensor) -> tuple[list[Request | None], Tensor]:
        """Returns the requests that are due a token, with None for those that have ended, and their logits."""
        ready, rows, place = list[Request | None](), list[int](), 0
        for request, start, count in self.computed:
            assert isinstance(request, Request)
            known = 0 if request.is_finished else len(following := request.tokens[start + 1 : start + count + 1])
            if known:
                owners = [(request, column) for column in range(start + 1, start + known + 1)]
                self._score(owners, logits[place : place + known], upload(np.array(following), logits.device))
            place += count
            if known < count:
                request.scored = request.limit  # Its prompt is done, also if it is computed again.
                ready.append(None if request.is_finished else request)
                rows.append(place - 1)
        return ready, logits if len(rows) == place else logits[upload(np.array(rows, np.int64), logits.device)]

    def _processed(self, ready: list[Request | None], logits: Tensor) -> Tensor:
        scores = logits
        for row, request in enumerate(ready):
            if request and request.processors:
                scores = logits.to(torch.float32, copy=True) if scores is logits else scores
                try:
                    for processor in request.processors:
                        scores[row] = processor(request.tokens, scores[row])
                except Exception as error:
                    self._retire(request, error)
                    ready[row] = None
        return scores

    def _noise(self, ready: list[Request | None], scores: Tensor) -> Tensor | None:
        if not any(request and request.sampling.temperature for request in ready):
            return None
        noise = noise_for(len(ready), scores)
        with capturing:
            for row, request in enumerate(ready):
                if request and request.generator:
                    noise[row].exponential_(generator=request.generator)
        return noise

    def choose(self, logits: Tensor) -> None:
        ready, logits = self._score_prompts(logits)
        scores = self._processed(ready, logits)
        if not any(ready):
            return
        settings = tuple([request.sampling if request else GREEDY for request in ready])
        self.chosen, marked, draw = sample(scores, settings, self._noise(ready, scores))
        self.pending = ready, Arrival(marked)
        scored = [(row, x) for row, x in enumerate(ready) if x and x.top_logprobs is not None]
        for is_raw in {request.scores_are_raw for _, request in scored}:
            own = [(row, request) for row, request in scored if request.scores_are_raw == is_raw]
            source = logits if is_raw else draw.scores(scores) if draw else scores
            rows = upload(np.array([row for row, _ in own]), logits.device)
            self._score([(request, len(request.tokens)) for _, request in own], source[rows], self.chosen[rows])
        for row, request in enumerate(ready):
            if request:
                request.tokens.append(~row)

    def _fail_all(self, error: BaseException) -> None:
        """A step that failed may have listed pages that it never filled."""
        self.pending, self.scores, self.chosen = None, [], None
        self.scheduler.forget_prefixes()
        for request in [*self.held]:
            self._retire(request, error)

    @torch.no_grad()
    def serve(self) -> None:
        while self.held or not (self.is_closing and self.inbox.empty()):
            arrived = [] if self.held else self.inbox.get()
            with self.gate:  # Locks are not fair, so this lets a `paused` in.
                self.turn.acquire()
            try:
                self._take_in(arrived)
                if self.is_aborted:
                    self._fail_all(RuntimeError("the manager was stopped"))
                else:
                    self.step()
            except Exception as error:
                logger.exception("a step failed, and with it the requests that were in the engine")
                self._fail_all(error)
            finally:
                self.turn.release()
            self.after_step()
