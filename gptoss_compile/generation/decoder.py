"""A batch of rows that is being generated: its prompts, and then its steps, over the resident cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime import memory
from ..runtime.batch import Batch, Numbers, table_of
from ..runtime.cache import Resident, make_room
from ..runtime.warm_up import warm_up
from .conditions import NeedsStockLoop, require
from .drafts import Drafter
from .engine import Engine
from .request import CONSUMED, Request
from .step import Step, taps_for

CHUNK = 8192  # Tokens of a prompt at a time. More would be little faster.
EMBEDDED = "inputs_embeds was passed"
FIRST_ROOM = 1024  # New tokens that the cache has room for at first. It grows if an answer turns out longer.


def _chunk_size(engine: Engine, tokens: int) -> int:
    """Short prompts do not ask what is free."""
    if not engine.like.is_cuda or tokens <= 1024:
        return CHUNK
    return min(memory.fitting_tokens(engine.like.device, engine.model.config.hidden_size), CHUNK)


class Decoder:
    """Making one raises `NeedsStockLoop`. Once it is not `fast`, it calls the model as stock's loop would."""

    def __init__(self, engine: Engine, request: Request, new_tokens: int, drafter: Drafter | None = None) -> None:
        self.engine, self.request, self.drafter, self.fast = engine, request, drafter, True
        self.rows, self.length = np.arange(len(request.given)), request.past
        self.expected = request.width + min(new_tokens, FIRST_ROOM)
        self.taps = taps_for(engine, request.arguments.get("output_hidden_states"))
        self.hidden_states: tuple[Tensor, ...] | None = None  # Of the latest tokens, for the caller.
        self.states: list[Tensor] = []  # Of the latest tokens, until the drafter has them.
        self.layers: list[Any] = []
        reason = engine.cut or (self.taps and "output_hidden_states is on") or (request.tokens is None and EMBEDDED)
        if reason:
            require(not drafter, f"there are drafts, and {reason}")
        else:
            self.taps = drafter.taps if drafter else ()
            self.layers = engine.adopt(request.cache, len(self.rows), request.positions.shape[1], self.expected)
            require(self.layers, "the cache is offloaded, or does not match the model")

    def _batch(self, rows: Numbers, past: Any, counts: Numbers) -> Batch:
        table, engine = table_of(rows, past, counts, self.request.padding[rows]), self.engine
        length = int(counts[0]) if (counts == counts[0]).all() else 0
        return Batch(table, length, self.layers, engine.like, engine.state.options.invariant)

    def _taken(self, outputs: Any) -> Tensor:
        """A copy of the model's last logits, since a hook may have kept them and processors write in place."""
        self.hidden_states = outputs.hidden_states
        return outputs.logits[:, -1].clone()

    def prefill(self, config: Any, steps: tuple[int, ...]) -> Tensor:
        """The logits [B, vocabulary] after the prompts. `steps` are the numbers of tokens that follow at a time."""
        if self.layers:
            return self._prefill_unpadded(steps)
        request, engine = self.request, self.engine  # Someone sees the states, and so those of the padding too.
        shapes = [request.positions.shape, (len(self.rows), 1)]
        warm_up(engine.model.model, engine.state, engine.like, shapes, True, engine.model.lm_head)
        logits = self._taken(engine.model._prefill(request.given, config, dict(request.arguments)))
        self.layers = engine.adopt(request.cache, len(self.rows), 1, self.expected)
        self.length, self.fast = request.width, bool(self.layers)
        return logits

    def _prefill_unpadded(self, steps: tuple[int, ...]) -> Tensor:
        """The real tokens lie end to end, so padding costs nothing. The steps' kernels compile along with theirs."""
        request, engine = self.request, self.engine
        assert request.tokens is not None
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
            found, *self.states = engine.run(
                batch, torch.from_numpy(tokens[chunk]), positions[chunk], keep if len(keep) else some[:1] * 0, self.taps
            )
            self._pass_states(size)
            logits += [found] if len(keep) else []
        self.advance(request.width - request.past)
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def _positions(self, count: int) -> Numbers:
        return self.request.positions[:, -1:] + (self.length - self.request.width + 1) + np.arange(count)

    def _run(self, tokens: Tensor) -> Step:
        count = tokens.shape[1]
        make_room(self.layers, self.length + count)
        batch = self._batch(self.rows, self.length, np.full(len(tokens), count))
        ids, positions = tokens.reshape(-1).long(), self._positions(count).ravel()
        return Step(self.engine, batch, self.engine.run(batch, ids, positions, taps=self.taps))

    def try_out(self, tokens: Tensor) -> Tensor:
        """The logits [n, vocabulary] for tokens [1, n]. The cache counts them only once they are `advance`d."""
        logits, *self.states = self._run(tokens).results
        return logits

    def _pass_states(self, count: int) -> None:
        if self.drafter and self.states:
            self.drafter.read(self.states.pop()[:count])

    def advance(self, count: int) -> None:
        self._pass_states(count)
        self.length += count
        for layer in self.layers:
            layer.advance(count)

    def _is_resident(self) -> bool:
        """User code may have read or changed the cache."""
        return all(isinstance(layer, Resident) and layer.length == self.length for layer in self.layers)

    def check(self) -> None:
        """After user code has run."""
        before, self.fast = self.engine, self.fast and self._is_resident()
        try:
            self.engine = before.renewed() if self.fast else before
        except NeedsStockLoop:
            self.fast = False
        self.fast &= self.engine.identity == before.identity

    def start(self, tokens: Tensor) -> Step | None:
        """A step of tokens [B, 1], which leaves no trace unless it is finished. It may come before the `check`."""
        return self._run(tokens) if self.fast and self.engine.may_run_ahead() and self._is_resident() else None

    def _mask(self) -> Tensor:
        return torch.from_numpy(np.arange(self.length) >= self.request.padding[:, None])

    def finish(self, tokens: Tensor, started: Step | None) -> Tensor:
        """The logits [B, vocabulary] after these tokens."""
        if not self.fast:
            return self._call_model(tokens)
        step = started or self._run(tokens)
        if self.drafter:
            logits, *self.states = step.results
            self.advance(1)
            return logits
        self.length += 1
        if not self.engine.cut:
            logits, self.hidden_states = step.finish(None, {})
            return logits[:, -1]
        arguments = {name: value for name, value in self.request.arguments.items() if name not in CONSUMED}
        arguments |= {"position_ids": None} if len(self.request.arguments["position_ids"]) == 1 else {}
        return step.finish(self._mask() if self.request.padding.any() else None, arguments)[0][:, -1].clone()

    def _call_model(self, tokens: Tensor) -> Tensor:
        positions, device = torch.from_numpy(self._positions(1)), self.engine.like.device
        self.length += 1
        inputs = {"input_ids": tokens, "attention_mask": self._mask().long(), "position_ids": positions}
        arguments = self.request.arguments | {name: x.to(device) for name, x in inputs.items()}
        arguments.pop("inputs_embeds", None)
        return self._taken(self.engine.model(**arguments, return_dict=True))
