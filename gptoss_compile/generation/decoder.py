"""The device state of a batch that is being generated, and its reuse from call to call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..state import State
from .pools import FULL, SLIDING, Pools
from .prefill import CHUNK, prefill
from .replay import Recorder
from .request import Request
from .sampler import Plan, Sampler
from .step import Keys, Step, Tracer

FIRST_ROOM = 1024  # New tokens that the cache has room for at first. It grows if an answer turns out longer.
LARGEST_KEPT = 1 << 30  # Bytes of cache that may stay allocated between calls, to spare the next one a capture.
ROUTES_TO_WARM = 256  # For each expert: enough to reach the largest tiles.


def _rounded(slots: int) -> int:
    """Up to one of eight sizes between powers of two, so that similar calls can share a graph."""
    unit = max(1 << slots.bit_length() >> 4, 256)
    return -(-slots // unit) * unit


class Decoder:
    def __init__(self, step: Step, batch: int, capacity: int, recorder: Recorder) -> None:
        model = step.model
        self.pools, self.recorder = Pools(model.config, batch, capacity, model.dtype, model.device), recorder
        self.tokens, self.zeros = (torch.zeros(batch, 1, dtype=torch.int64, device=model.device) for _ in range(2))
        # Of the token in `tokens`: its index, the next, and its position. Padded, because kernels want them aligned.
        self.counters = self.tokens.new_zeros(3, batch + batch % 2, 1)
        self.longest = 0  # The largest index, known on the host.
        self.sampler: Sampler | None = None
        self.replay: Callable[[], Tensor] | None = None
        self.identity: Any = None  # Of the step that `replay` runs.

    def start(self, step: Step, request: Request, plan: Plan | None) -> Tensor:
        """Run the prompts, and return their logits. Without a `plan`, the caller writes each step's `tokens`."""
        logits = prefill(step, self.pools, request)
        if self.identity != (identity := step.identity):  # It takes milliseconds, so the prefill is queued first.
            self.identity, self.replay = identity, None
        index = request.width - request.padding
        self.counters[:, : len(index), 0] = torch.stack([index, index + 1, request.positions[:, -1] + 1])
        self.longest = int(index.max())
        settings = plan.settings if plan else None
        if settings != (self.sampler and self.sampler.settings):
            self.sampler, self.replay = Sampler(settings, len(logits), logits[0]) if settings else None, None
        if self.sampler and plan:
            self.sampler.start(request.given, plan.unpenalized)
        return logits

    def _body(self, step: Step) -> Tensor:
        (index, end, position), window = self.counters[:, : len(self.tokens)], self.pools.slots[SLIDING]
        keys = {FULL: Keys(index, self.zeros, end), SLIDING: Keys(index % window, self.zeros, end.clamp(max=window))}
        caches = {kind: self.pools.by_row(kind) for kind in keys}
        logits = step(self.tokens, position, self.zeros[0], keys, caches)[:, 0]
        self.counters += 1
        if self.sampler:
            self.sampler(logits, self.tokens)
        return logits

    def advance(self, step: Step) -> Tensor:
        """Run `tokens` through the model. The logits are good until the next call."""
        if self.longest == self.pools.slots[FULL]:
            self.replay = None
            self.pools.grow(_rounded(self.longest + max(self.longest // 2, FIRST_ROOM)))
        self.longest += 1
        if self.replay:
            return self.replay()
        if not step.capturable:
            return self._body(step)
        logits, self.replay = self.recorder.run_and_record(lambda: self._body(step), self.tokens.device)
        return logits


class Engine:
    """What a model's calls share."""

    def __init__(self, model: Any, state: State) -> None:
        self.tracer, self.recorder = Tracer(model, state), Recorder()
        self.kept: tuple[Any, Decoder] | None = None
        self.warm: Any = None

    def _warm_up(self, step: Step) -> None:
        """Compile the kernels for every length now, so that no later prompt waits."""
        config = step.model.config
        longest = min(ROUTES_TO_WARM * config.num_local_experts // config.num_experts_per_tok, CHUNK)
        pools = Pools(config, 1, _rounded(longest), step.model.dtype, step.model.device)
        for length in (1 << power for power in range(longest.bit_length())):
            tokens = torch.arange(length)[None]
            prefill(step, pools, Request(tokens, tokens % config.vocab_size, tokens, tokens[:, 0], 0, None))

    @contextmanager
    def decoder(self, step: Step, request: Request, new_tokens: int) -> Iterator[Decoder]:
        """A decoder is kept for the next call only if this one ends well."""
        if step.capturable and self.warm is not step.graph:
            self._warm_up(step)
            self.warm = step.graph
        batch, longest = len(request.tokens), request.width - int(request.padding.min())
        capacity = _rounded(longest + min(new_tokens, FIRST_ROOM))
        key = step.graph, batch, torch.is_inference_mode_enabled()
        decoder = self.kept[1] if self.kept and self.kept[0] == key else None
        self.kept = None
        if decoder and capacity <= decoder.pools.slots[FULL]:
            decoder.pools.clear()
        else:
            decoder = None  # Frees its cache before the next is allocated.
            decoder = Decoder(step, batch, capacity, self.recorder)
        yield decoder
        if step.capturable and decoder.pools.nbytes <= LARGEST_KEPT:
            self.kept = key, decoder


def engine_of(model: Any, state: State) -> Engine:
    if "engine" not in state.compiled:
        state.compiled["engine"] = Engine(model, state)
    return state.compiled["engine"]
