"""The new tokens of one step, and attention for them over resident layers, or over nothing but themselves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ops.attention.table import FIELDS, FIRST, NEVER, ORIGIN, PAST, ROW, STOP
from ..ops.target import has_kernels
from .cache import SPARE
from .replay import MOST_TOKENS

ops = torch.ops.gptoss
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]  # Of q, k, v, the sinks and the scale.
Numbers = NDArray[np.int64]  # The device waits while tables are built, which takes torch several times as long.
WHERE = 4  # Numbers for each layer.


def table_of(rows: Any, past: Any, counts: Numbers, origin: Any = 0, stop: Any = NEVER) -> Numbers:
    """For sequences whose new tokens lie end to end. Each argument has an entry for each, or one for all."""
    table = np.empty((len(counts), FIELDS), np.int64)
    for field, value in enumerate((rows, counts.cumsum() - counts, past, counts, origin, stop)):
        table[:, field] = value
    return table.repeat(counts, 0)


def columns_of(table: Numbers, window: int | None) -> Numbers:
    """[3, tokens]: each token's own column, the first that it sees, and one past the last."""
    after = table[:, PAST] - table[:, FIRST] + np.arange(1, len(table) + 1)
    start = np.maximum(table[:, ORIGIN], after - (window or NEVER))
    return np.stack([after - 1, np.minimum(start, after), np.minimum(table[:, STOP], after)])


def upload(numbers: Numbers, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(numbers)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Batch:
    """`length` is the number of tokens in each sequence, or 0 if they differ. `layers` is the cache's, or empty."""

    def __init__(self, table: Numbers, length: int, layers: Sequence[Any], like: Tensor, invariant: bool) -> None:
        self.table, self.length, self.layers, self.like, self.invariant = table, length, layers, like, invariant
        self.wheres, self.rings = [layer.where for layer in layers], tuple(layer.ring for layer in layers)
        self.stores = length == 1 or len(table) <= SPARE
        self.known: dict[Any, Any] = {}

    def numbers(self, size: int, *more: Numbers) -> Numbers:
        """All that the kernels need, for one upload. Tokens that only fill a bucket see themselves alone."""
        filling = np.zeros((size - len(self.table), FIELDS), np.int64)
        filling[:, FIRST], filling[:, STOP] = np.arange(len(self.table), size), NEVER
        return np.concatenate([np.array(self.wheres, np.int64), self.table, filling, *more], None)

    def uploaded(self, size: int) -> Tensor:
        if size not in self.known:
            self.known[size] = upload(self.numbers(size), self.like.device)
        return self.known[size]

    def split(self, numbers: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The inverse of `numbers`: each layer's `where`, the table, and the rest."""
        end = WHERE * len(self.layers)
        wheres, table, rest = numbers.tensor_split((end, end + size * FIELDS))
        return wheres.view(-1, WHERE), table.view(size, FIELDS), rest

    def form(self, size: int) -> tuple[Any, ...]:
        """What a CUDA graph of `size` tokens fixes. Its first entry is `length` there."""
        length = 1 if self.length == 1 else size if self.length == len(self.table) else 0
        return length, size, self.stores, self.rings

    def paged(self, wheres: Tensor, table: Tensor, length: int, index: int, window: int | None) -> Attend:
        """It finds the cache through `wheres`, so a CUDA graph of it serves every cache."""
        layer = self.layers[index] if self.layers else None
        slots = (*layer.halves, wheres[index], layer.ring) if layer else (None, None, None, 0)
        stores = bool(layer) and (self.stores or not slots[3])

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor:
            settings = scale, table, window, length, self.invariant
            out = ops._paged_attention.default(q, k, v, sinks, *settings, *slots, None, 0, stores)
            if layer and not stores:  # Afterwards, because a ring loses keys that were still needed.
                ops._store.default(k, v, table, *slots)
            return out

        return attend

    def _over_pool(self, layer: Any, window: int | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        """With the rows end to end, every query sees one range of slots."""
        if (key := (window, layer.pool.shape[3])) not in self.known:
            slots, *ranges = upload(columns_of(self.table, window) + self.table[:, ROW] * key[1], q.device)
            self.known[key] = slots, *(bound[None] for bound in ranges)
        (slots, start, end), (keys, values) = self.known[key], layer.halves
        keys.index_copy_(1, slots, k.transpose(0, 1).flatten(1, 2))
        values.index_copy_(1, slots, v.transpose(0, 1).flatten(1, 2))
        flat = q.transpose(0, 1).flatten(1, 2)[None]
        out = ops._sink_attention_forward.default(
            flat, keys[None], values[None], *rest, False, None, start, end, None, None
        )
        return out[0].transpose(1, 2).view(q.transpose(1, 2).shape).transpose(1, 2)

    def attend(self, index: int, window: int | None) -> Attend:
        """Outside a CUDA graph. The kernel for ranges is the quicker one for a long prompt."""
        layer, size = self.layers[index] if self.layers else None, len(self.table)
        if layer and not layer.ring and (not has_kernels(self.like) or (size > MOST_TOKENS and not self.invariant)):
            return functools.partial(self._over_pool, layer, window)
        return self.paged(*self.split(self.uploaded(size), size)[:2], self.length, index, window)
