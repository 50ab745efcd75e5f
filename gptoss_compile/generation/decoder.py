"""A batch of rows that is being generated: its prompts, and then its steps, over the resident cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..passes.stock import CACHE_ARGUMENT
from ..runtime.batch import Batch, Numbers, table_of
from ..runtime.cache import Resident, adopt, make_room
from ..runtime.warm_up import warm_up
from .drafts import Drafter
from .engine import Engine, require
from .request import Request

CHUNK = 8192  # Tokens of a prompt at a time. More would be little faster.
BYTES_PER_WIDTH = 64  # A token's activations, for each unit of the hidden size.
FIRST_ROOM = 1024  # New tokens that the cache has room for at first. It grows if an answer turns out longer.


def _chunk_size(engine: Engine, tokens: int) -> int:
    """A power of two that takes half of what is free at most. Asking the driver is slow, so short prompts do not."""
    device = engine.like.device
    if device.type != "cuda" or tokens <= 1024:
        return CHUNK
    free, total = torch.cuda.mem_get_info(device)
    reserved, allowed = torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device)
    room = min(free + reserved, allowed) - torch.cuda.memory_allocated(device)
    fitting = int(room) // 2 // (BYTES_PER_WIDTH * engine.model.config.hidden_size)
    return min(1 << max(fitting.bit_length() - 1, 8), CHUNK)


class Decoder:
    """Making one raises `NeedsStockLoop`."""

    def __init__(self, engine: Engine, request: Request, new_tokens: int, drafter: Drafter | None = None) -> None:
        config, (rows, count) = engine.model.config, request.tokens.shape
        shape, expected = (
            (rows, config.num_key_value_heads, config.head_dim),
            request.width + min(new_tokens, FIRST_ROOM),
        )
        layers = adopt(request.cache, engine.windows, shape, engine.like, count, expected)
        require(layers, "the cache is offloaded, or does not match the model")
        self.engine, self.request, self.layers = engine, request, layers or []
        self.rows, self.length = np.arange(rows), request.past
        self.drafter, self.taps = drafter, drafter.taps if drafter else ()
        self.states: Tensor | None = None  # Of the latest tokens, until the drafter has them.

    def _batch(self, rows: Numbers, past: Any, counts: Numbers) -> Batch:
        table, engine = table_of(rows, past, counts, self.request.padding[rows]), self.engine
        length = int(counts[0]) if (counts == counts[0]).all() else 0
        return Batch(table, length, self.layers, engine.like, engine.state.options.invariant)

    def prefill(self, steps: tuple[int, ...] = (1,)) -> Tensor:
        """The logits [B, vocabulary] after the prompts. Their real tokens lie end to end, so padding costs nothing.

        `steps` are the numbers of tokens that will follow at a time, whose kernels compile along with the prompts'.
        """
        request, engine = self.request, self.engine
        real = np.arange(request.past, request.width) >= request.padding[:, None]
        tokens, positions, ends, logits = request.tokens[real], request.positions[real], real.sum(1).cumsum(), []
        size, rows = _chunk_size(engine, len(tokens)), len(ends)
        shapes = [(1, min(size, len(tokens))), (1, (len(tokens) - 1) % size + 1), *((rows, step) for step in steps)]
        warm_up(engine.model.model, engine.state, engine.like, shapes, True, engine.model.lm_head)
        for start in range(0, len(tokens), size):
            chunk, edges = slice(start, start + size), np.append(0, ends).clip(start, start + size)
            (some,) = np.diff(edges).nonzero()
            batch = self._batch(some, (request.width - ends + edges[:-1])[some], np.diff(edges)[some])
            keep = ends[(start < ends) & (ends <= start + size)] - start - 1
            found, self.states = engine.run(
                batch, torch.from_numpy(tokens[chunk]), positions[chunk], keep if len(keep) else some[:1] * 0, self.taps
            )
            self._pass_states(size)
            logits += [found] if len(keep) else []
        self.advance(request.width - request.past)
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def _positions(self, count: int) -> Numbers:
        return self.request.positions[:, -1:] + (self.length - self.request.width + 1) + np.arange(count)

    def step(self, tokens: Tensor) -> Tensor:
        """The logits [B * n, vocabulary] for tokens [B, n]. The cache counts them only once they are `advance`d."""
        count = tokens.shape[1]
        make_room(self.layers, self.length + count)
        batch = self._batch(self.rows, self.length, np.full(len(tokens), count))
        ids, positions = tokens.reshape(-1).long(), self._positions(count).ravel()
        logits, self.states = self.engine.run(batch, ids, positions, taps=self.taps)
        return logits

    def _pass_states(self, count: int) -> None:
        if self.drafter and self.states is not None:
            self.drafter.read(self.states[:count])
            self.states = None

    def advance(self, count: int) -> None:
        self._pass_states(count)
        self.length += count
        for layer in self.layers:
            layer.advance(count)

    def is_current(self) -> bool:
        """Whether a callback has left the model and the cache alone."""
        untouched = all(isinstance(layer, Resident) and layer.length == self.length for layer in self.layers)
        return untouched and self.engine.is_current()

    def call_model(self, tokens: Tensor) -> Tensor:
        """`step` and `advance` for one token, as stock's loop would call the model."""
        positions, device = torch.from_numpy(self._positions(1)), self.engine.like.device
        self.length += 1
        mask = torch.from_numpy(np.arange(self.length) >= self.request.padding[:, None]).long()
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        settings = {CACHE_ARGUMENT: self.request.cache, "use_cache": True, "return_dict": True}
        return self.engine.model(**{name: x.to(device) for name, x in inputs.items()}, **settings).logits[:, -1]
