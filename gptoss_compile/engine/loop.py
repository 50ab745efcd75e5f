"""The one decode loop, and the step that it runs: schedule, compute, choose, retire.

Each step is started before the host waits for the tokens that it takes, so the device never idles. A sequence that
turns out to have ended has then only written a slot that no cache counts.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .batch import Batch, upload
from .scheduler import Scheduler, Work
from .sequence import Sequence


class Model(Protocol):
    invariant: bool

    def version(self) -> Hashable:
        """It changes when the model is seen to. It is None while user code would notice tokens that were skipped."""

    def __call__(
        self, batch: Batch, ids: Tensor, positions: Tensor, keep: Tensor | None, adapter: str | None
    ) -> Tensor:
        """The logits [n, vocabulary] after the tokens to `keep`, or after all."""


class Computed(NamedTuple):
    """Logits after each of `count` tokens of a sequence, from the column `start` on."""

    sequence: Sequence
    start: int
    count: int  # type: ignore[assignment]


class Engine:
    def __init__(self, model: Model, scheduler: Scheduler, shares: bool = True) -> None:
        self.model, self.scheduler, self.shares = model, scheduler, shares
        self.version: Hashable = None

    def _may_share(self) -> bool:
        """Only prompts are shared, so the model is looked over only while there is one to compute."""
        scheduler = self.scheduler
        if not (self.shares and (scheduler.waiting or any(x.has_pages_to_share for x in scheduler.running))):
            return False
        if (version := self.model.version()) != self.version or version is None:
            self.version = version
            scheduler.forget_prefixes()
        return version is not None

    def _inputs(self, work: Work, chosen: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None, list[Computed]]:
        ids, positions, keep, computed = list[int](), list[int](), list[int](), list[Computed]()
        for sequence, count in work:
            start, stop = sequence.past, sequence.past + count
            ids += sequence.tokens[start:stop]
            positions += sequence.positions_of(start, stop)
            if (first := max(min(sequence.scored, len(sequence.tokens) - 1), start)) < stop:
                keep += range(len(ids) - (stop - first), len(ids))
                computed.append(Computed(sequence, first, stop - first))
        numbers = upload(np.array([*ids, *positions, *(keep or [0])]), self.scheduler.cache.layout.device)
        on_device, places, kept = numbers.tensor_split((len(ids), 2 * len(ids)))
        if chosen is not None and ids == [*range(-1, ~len(chosen), -1)]:
            on_device = chosen.to(numbers.device)
        elif chosen is not None and min(ids) < 0:
            on_device = on_device.where(on_device >= 0, chosen.to(numbers.device)[(~on_device).clamp_(min=0)])
        return on_device, places, None if len(keep) == len(ids) else kept, computed

    def run(self, chosen: Tensor | None = None) -> tuple[list[Computed], Tensor | None]:
        """One step, if there is work. `chosen` is the latest tokens, for those that have not come back."""
        if not (work := self.scheduler.schedule(self._may_share())):
            return [], None
        ids, positions, keep, computed = self._inputs(work, chosen)
        reads_new_pages = len(work) > 1 and any(sequence.has_pages_to_share for sequence, _ in work)
        batch = Batch.over(self.scheduler.cache, work, self.model.invariant, reads_new_pages)
        logits = self.model(batch, ids, positions, keep, work[0][0].adapter)
        for sequence, count in work:
            sequence.past += count
        return computed, logits if computed else None


class Arrival:
    """Tensors on their way to the host. Reading them waits for them alone, and not for the next step."""

    def __init__(self, *tensors: Tensor) -> None:
        self.copies = [x.to("cpu", non_blocking=x.is_cuda) for x in tensors]
        self.event = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[Tensor]:
        if self.event:
            self.event.synchronize()
        return self.copies


class Loop:
    """`generate` and the batching manager each say what these four mean for them."""

    def waits(self) -> bool:
        """Whether the next step needs the latest tokens on the host."""
        return False

    def run(self) -> Tensor | None:
        """The next logits, if there are any."""
        raise NotImplementedError

    def receive(self) -> None:
        """Take in the latest tokens, unless that is done, and retire the sequences that they end."""
        raise NotImplementedError

    def choose(self, logits: Tensor) -> None:
        raise NotImplementedError

    def step(self) -> None:
        if self.waits():
            self.receive()
        logits = self.run()
        self.receive()
        if logits is not None:
            self.choose(logits)
