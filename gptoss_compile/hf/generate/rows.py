"""The two ways in which `generate` gets the logits of its rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig

from ...engine.batch import upload
from ...engine.kv_cache import KVCache
from ...engine.loop import Engine
from ...engine.scheduler import Scheduler
from ...engine.sequence import Sequence
from ...log import Fallback
from ...ops.attention.table import NEVER
from .. import cache as caches
from ..backbone import gate
from ..steps import Steps
from .drafts import Drafter
from .request import Request


class Abandoned(Exception):
    """The tokens that a step was started on have ended the answer."""


class Scheduled:
    """By the scheduler, where nobody sees inside: rows share their prompts, and one that has ended leaves.

    Padding is left out, unless the cache `is_seen`. Making one raises `Fallback`.
    """

    hidden_states = attentions = None

    def __init__(
        self, steps: Steps, request: Request, room: int, is_seen: bool, drafter: Drafter | None = None
    ) -> None:
        assert request.tokens is not None
        self.steps, self.request, self.drafter, count, past = steps, request, drafter, len(request.given), request.past
        caches.layers_of(request.cache, layout := steps.layout)  # It may have to be filled later.
        self.rows = caches.adopt(request.cache, layout, count) if is_seen else None
        cache = self.rows.cache if self.rows else KVCache(layout)
        # The cache keeps its own rows until the prompts are done, in case they fail.
        self.sequences = (
            [cache.fork(each) for each in self.rows.sequences] if self.rows else [Sequence([]) for _ in range(count)]
        )
        for sequence, tokens, positions, padding in zip(
            self.sequences, request.tokens, request.positions, request.padding.tolist(), strict=True
        ):
            skipped, sequence.origin = (0, padding) if is_seen else (padding, 0)
            sequence.tokens, sequence.positions = (
                [0] * past + tokens[skipped:].tolist(),
                np.pad(positions[skipped:], (past, 0)),
            )
            sequence.limit = len(sequence.tokens) + room
        self.prompt_tokens, cache.expected = sum(each.due for each in self.sequences), 0
        self.engine = Engine(steps, scheduler := Scheduler(cache, count, NEVER), count > 1)
        for sequence in self.sequences:
            scheduler.add(sequence, count > 1)
        pool_bytes = max(cache.planned - len(cache.users), 0) * layout.page_bytes
        scheduler.most_tokens = max(steps.chunk(self.prompt_tokens, pool_bytes), count)
        self.width = past  # The columns that count, as stock has them.
        self.running = [*enumerate(self.sequences)]
        self.live: Tensor | None = None  # The rows of the latest logits, if some have left.
        steps.taps = drafter.taps if drafter else ()

    def _pass_states(self, count: int | None = None) -> None:
        if self.drafter and self.steps.states:
            self.drafter.read(self.steps.states.pop()[:count])

    def prefill(self, lengths: tuple[int, ...] = (1,)) -> Tensor:
        """The logits [B, vocabulary] after the prompts. The kernels for steps of these lengths compile with theirs."""
        scheduler, count, parts = self.engine.scheduler, len(self.sequences), list[Tensor]()
        chunks = min(scheduler.most_tokens, self.prompt_tokens), (self.prompt_tokens - 1) % scheduler.most_tokens + 1
        self.steps.precompile([*((1, chunk) for chunk in chunks), *((count, length) for length in lengths)])
        while self.sequences[-1].due:
            logits = self.engine.run()[1]
            parts += [] if logits is None else [logits]
            self._pass_states()
        scheduler.forget_prefixes()
        self.steps.state.log.shared_tokens += sum(each.shared or 0 for each in self.sequences)
        if self.rows:
            for sequence in self.rows.sequences:
                self.rows.cache.crop(sequence)
            self.rows.sequences = self.sequences
        self.width = self.request.width
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def retire(self, ended: NDArray[np.bool_]) -> None:
        if ended.sum() > len(self.sequences) - len(self.running):
            for sequence in [sequence for row, sequence in self.running if ended[row]]:
                self.engine.scheduler.remove(sequence)
            self.running = [(row, sequence) for row, sequence in self.running if not ended[row]]
            self.live = upload(np.array([row for row, _ in self.running], np.int64), self.request.given.device)

    def step(self, tokens: Tensor, _: Callable[[], None]) -> Tensor:
        """The logits after these tokens [B]. They count once they are committed."""
        for row, sequence in self.running:
            sequence.tokens.append(~row)
        return self.engine.run(tokens)[1]  # type: ignore[return-value]

    def try_out(self, tokens: list[int]) -> Tensor:
        """The logits after each of these tokens of the one row."""
        (sequence,) = self.sequences
        sequence.scored, sequence.limit = sequence.past, NEVER
        sequence.tokens += tokens
        return self.engine.run()[1]  # type: ignore[return-value]

    def commit(self, count: int) -> None:
        self._pass_states(count)
        self.width += count
        if self.drafter:
            (sequence,) = self.sequences
            del sequence.tokens[self.width - (0 if self.rows else int(self.request.padding[0])) :]
            self.engine.scheduler.cache.crop(sequence, len(sequence.tokens))

    def close(self, fills: bool = False) -> None:
        """Leave the request's cache as stock would have it, if it is seen or if this `fills` it."""
        if self.rows:
            for layer in self.request.cache.layers[: len(self.rows.cache.groups)]:
                layer.length = self.width
        elif fills:
            caches.fill(self.request.cache, self.engine.scheduler.cache, self.sequences, self.width)


class Called:
    """By calling the model as stock's loop does, so that user code in it sees stock's rows and their padding."""

    live = None

    def __init__(self, steps: Steps, request: Request, config: GenerationConfig, width: int = 0) -> None:
        self.steps, self.request, self.config, self.width = steps, request, config, width
        self.arguments = {name: value for name, value in request.arguments.items() if name != "inputs_embeds"}
        self.hidden_states = self.attentions = None

    def _taken(self, outputs: Any) -> Tensor:
        """A copy of the last logits, since a hook may have kept them and processors write in place."""
        self.hidden_states, self.attentions = outputs.hidden_states, outputs.attentions
        return outputs.logits[:, -1].clone()

    def prefill(self, lengths: tuple[int, ...] = (1,)) -> Tensor:
        request = self.request
        self.steps.precompile([request.positions.shape, (len(request.given), 1)])
        logits = self._taken(self.steps.model._prefill(request.given, self.config, dict(request.arguments)))
        self.width = request.width
        return logits

    def retire(self, ended: NDArray[np.bool_]) -> None:
        pass

    def _inputs(self, tokens: Tensor, has_mask: bool) -> dict[str, Tensor | None]:
        request, device = self.request, self.steps.model.device if self.steps.like.is_meta else self.steps.like.device
        device = tokens.device if device.type == "meta" else device
        positions = request.positions[: len(request.arguments["position_ids"]), -1:] + (self.width - request.width + 1)
        mask = (
            upload((np.arange(self.width + 1) >= request.padding[:, None]).astype(np.int64), device)
            if has_mask
            else None
        )
        return {
            "input_ids": tokens[:, None].to(device),
            "position_ids": upload(positions, device),
            "attention_mask": mask,
        }

    def step(self, tokens: Tensor, wait: Callable[[], None]) -> Tensor:
        """`wait` is called before any user code runs. It raises `Abandoned` if the step is not wanted."""
        has_mask = bool(self.request.padding.any())  # A mask of ones is left out, unless user code would see that.
        try:
            self.steps.check_start()
        except Fallback:
            has_mask = self.arguments.get("attention_mask") is not None
            wait()
        token = gate.set(wait)
        try:
            inputs = self._inputs(tokens, has_mask)
            return self._taken(self.steps.model(**inputs | self.arguments | inputs, return_dict=True))
        except Abandoned:
            for layer in self.request.cache.layers:
                if isinstance(layer, caches.Paged):
                    layer.length = min(layer.length, self.width)
            raise
        finally:
            gate.reset(token)

    def commit(self, count: int) -> None:
        self.width += count

    def close(self) -> None:
        pass
