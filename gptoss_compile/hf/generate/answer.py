"""The tokens that have been chosen, and what the host does with each: stream it, and see which rows have ended."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import generation as stock
from transformers.generation import GenerateDecoderOnlyOutput

from ...engine.loop import Arrival
from ...engine.sampler import NOT_FINITE, UNUSABLE
from ...engine.sequence import Numbers
from ...passes.stock import CACHE_ARGUMENT
from ...runtime.cuda_graphs import side_stream
from ..user_code import is_library_streamer, runs_user_code
from .request import Request

ON_HOST = (stock.EosTokenCriteria, stock.MaxLengthCriteria)
OUTPUTS = ("scores", "logits", "hidden_states", "attentions")


class Answer:
    def __init__(self, request: Request, criteria: Any, config: Any, streamer: Any) -> None:
        self.request, self.config, self.streamer, self.sequences = request, config, streamer, request.given
        plain = [c for c in criteria if type(c) in ON_HOST and not runs_user_code(c)]
        self.ends = [
            end for c in plain if type(c) is stock.EosTokenCriteria for end in c.eos_token_id.flatten().tolist()
        ]
        lengths = [c.max_length for c in plain if type(c) is stock.MaxLengthCriteria]
        self.longest = min(lengths, default=2**62)
        self.others = stock.StoppingCriteriaList(c for c in criteria if c not in plain)
        self.pad = int(config._pad_token_tensor) if any(hasattr(c, "eos_token_id") for c in criteria) else None
        self.ended, self.padded = np.zeros(len(request.given), bool), torch.empty(0)
        self.calls_back = any(map(runs_user_code, criteria)) or not (streamer is None or is_library_streamer(streamer))
        self.arrival: Arrival | None = None
        wanted = {name: config.return_dict_in_generate and getattr(config, f"output_{name}") for name in OUTPUTS}
        self.kept: dict[str, Any] = {name: () if flag else None for name, flag in wanted.items()}

    @property
    def room(self) -> int:
        """How many more tokens it may get."""
        return self.longest - self.sequences.shape[1]

    def _keep(self, latest: dict[str, Any], rows: slice) -> None:
        self.kept = {name: None if old is None else (*old, latest[name][rows]) for name, old in self.kept.items()}

    def append(self, tokens: Tensor, marked: Tensor, **latest: Any) -> Tensor:
        """On the device. Returns the tokens, with padding for the rows that have ended."""
        if len(self.padded):
            tokens, marked = (x.masked_fill(self.padded, self.pad) for x in (tokens, marked))  # type: ignore[arg-type]
        self.sequences = torch.cat([self.sequences, tokens[:, None]], 1)
        self._keep(latest, slice(None))
        self.arrival = Arrival(marked)
        return tokens

    @property
    def is_complete(self) -> bool:
        return self.room <= 0 or bool(self.ended.all())

    @property
    def goes_on(self) -> bool:
        return bool(self.arrival) or not self.is_complete

    def receive(self) -> Numbers:
        """Waits for the latest tokens alone: other criteria get a stream of their own, beside the next step."""
        assert self.arrival
        tokens, before, self.arrival = self.arrival.wait()[0].numpy().copy(), self.ended.sum(), None
        if (tokens[~self.ended] == UNUSABLE).any():
            raise RuntimeError(NOT_FINITE)
        self.ended |= (tokens[:, None] == self.ends).any(1)
        if self.others:
            side = (
                side_stream(torch.cuda.current_stream(self.sequences.device), "criteria")
                if self.sequences.is_cuda
                else None
            )
            with torch.cuda.stream(side) if side else contextlib.nullcontext():
                self.ended |= self.others(self.sequences, self.kept["scores"]).bool().cpu().numpy()
        if self.streamer is not None:
            self.streamer.put(torch.from_numpy(tokens))
        if self.pad is not None and self.ended.sum() > before:
            self.padded = torch.from_numpy(self.ended.copy()).to(self.sequences.device, non_blocking=True)
        return tokens

    def extend(self, on_device: Tensor, tokens: list[int], **latest: Tensor) -> int:
        """Add several tokens to the one row, up to the first that ends it, and return how many that is."""
        longer, count = torch.cat([self.sequences, on_device[None, : len(tokens)]], 1), 0
        while count < len(tokens) and not self.is_complete:
            if tokens[count] == UNUSABLE:
                raise RuntimeError(NOT_FINITE)
            self._keep(latest, slice(count, count + 1))
            self.ended |= tokens[count] in self.ends
            count += 1
            if self.others:
                self.ended |= bool(self.others(longer[:, : self.sequences.shape[1] + count], self.kept["scores"]))
        self.sequences = longer[:, : self.sequences.shape[1] + count]
        return count

    def result(self) -> Any:
        if self.streamer is not None:
            self.streamer.end()
        if not self.config.return_dict_in_generate:
            return self.sequences
        return GenerateDecoderOnlyOutput(self.sequences, **self.kept, **{CACHE_ARGUMENT: self.request.cache})
