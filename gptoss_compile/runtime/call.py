"""One forward of the backbone: which keys each query sees, and which kernel and cache serve it."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..diagnostics.log import NotFusedError
from ..hf.backbone import FULL, LAYER_KINDS, windows
from ..ops.attention import mask as masking
from ..ops.attention.table import FIRST, NEVER
from ..ops.target import has_kernels
from ..passes.stock import CACHE_ARGUMENT
from ..state import State
from . import cache as caches
from .batch import Attend, Batch, Numbers, columns_of, table_of, upload

ops = torch.ops.gptoss
RECORDED = ("output_hidden_states", "output_router_logits", "output_attentions")


def _documents(positions: Tensor, rows: int) -> Numbers | None:
    """The lengths of the documents that are packed into the rows, if there are more than rows."""
    starts = np.diff(positions.expand(rows, -1).cpu().numpy(), prepend=-2) != 1
    starts[:, 0] = True
    return np.diff(np.append(starts.ravel().nonzero()[0], starts.size)) if starts.sum() > rows else None


def extent(padding: Tensor | None, width: int) -> tuple[Any, Any] | None:
    """Of stock's 2-D mask, each row's first real column and one past its last. None if there are holes."""
    if padding is None:
        return 0, NEVER
    real = (padding != 0).cpu().numpy()
    if real.shape[1] >= width and real[:, :width].all():
        return 0, NEVER
    origin, column = real.argmax(1), np.arange(real.shape[1])
    stop = origin + real.sum(1)
    return (origin, stop) if (real == (column >= origin[:, None]) & (column < stop[:, None])).all() else None


class Call:
    """`padding` is stock's 2-D mask or None, and `documents` the positions that may pack several into a row."""

    def __init__(
        self, backbone: Any, state: State, shape: tuple[int, int], cache: Any, padding: Any, documents: Any
    ) -> None:
        config, (rows, length) = backbone.config, shape
        self.state, self.config, self.shape, self.layers = state, config, shape, list(backbone.layers)
        self.windows, self.past = (
            windows(config)[: len(self.layers)],
            0 if cache is None else int(cache.get_seq_length()),
        )
        self.kinds, self.sliding_window = list(config.layer_types), config.sliding_window
        self.recorded = {name: getattr(config, name, False) for name in RECORDED}  # A config is slow to read.
        self.sizes = {kind: self._sizes(cache, kind) for kind in LAYER_KINDS}
        found = extent(padding, self.past + length)
        (origin, stop), self.holes = found or (0, NEVER), None if found else padding != 0
        self.plain = np.ndim(origin) == 0
        counts = None if documents is None or not self.plain or self.holes is not None else _documents(documents, rows)
        self.packed = counts is not None
        if counts is None:
            self.table = table_of(np.arange(rows), self.past, np.full(rows, length), origin, stop)
        else:
            self.table, self.plain = table_of(0, 0, counts), False
        self.batch: Batch | None = None
        self.cache: Any = None
        self.opened, self.finished = False, False
        self.built: set[str] = set()  # The kinds of layer whose mask user code has read, and so may have changed.
        self.known: dict[Any, Any] = {}
        self.turn = -1  # The layer that stock's loop is at.
        self.ahead = 0  # How many of the next layers a CUDA graph has already run.

    def _sizes(self, cache: Any, kind: str) -> tuple[int, int]:
        """How many keys the cache will give such a layer, and the first one's column."""
        if cache is None:
            return self.shape[1], 0
        sliding = list(getattr(cache, "is_sliding", ()))
        count, first = cache.get_mask_sizes(
            self.shape[1], sliding.index(kind != FULL) if (kind != FULL) in sliding else 0
        )
        return int(count), int(first)

    def open(self, cache: Any, hidden: Tensor) -> Batch | None:
        """The tokens as the paged kernel takes them, if it can. The first layer brings the cache and the dtype."""
        if not self.opened:
            self.opened, self.cache, layers = True, cache, None
            casting = (
                torch.is_autocast_enabled(hidden.device.type)
                and torch.get_autocast_dtype(hidden.device.type) != hidden.dtype
            )
            if cache is not None and not (torch.is_grad_enabled() or casting or self.packed or self.holes is not None):
                shape = self.shape[0], self.config.num_key_value_heads, self.config.head_dim
                spread = next(self.layers[-1].parameters(), hidden).device != hidden.device
                layers = None if spread else caches.adopt(cache, self.windows, shape, hidden, self.shape[1])
            if self.holes is None and (layers or not self.past):
                length = 0 if self.packed else self.shape[1]
                self.batch = Batch(self.table, length, layers or (), hidden.new_empty(0), self.state.options.invariant)
        return self.batch if cache is self.cache or cache is None else None

    def is_resident(self, index: int) -> bool:
        """A hook may have read the cache since the call began, or a layer may be running for the second time."""
        if self.batch is None or index >= len(self.batch.layers):
            return False
        layer = self.cache.layers[index]
        return getattr(layer, "where", None) is self.batch.wheres[index] and layer.length == self.past

    def window(self, kind: str) -> int | None:
        return None if kind == FULL else self.sliding_window

    def alone(self, hidden: Tensor) -> Batch:
        """The tokens with no cache."""
        if hidden.device not in self.known:
            length, invariant = 0 if self.packed else self.shape[1], self.state.options.invariant
            self.known[hidden.device] = Batch(self.table, length, (), hidden.detach().new_empty(0), invariant)
        return self.known[hidden.device]

    def masking(self, kind: str, device: torch.device) -> masking.Mask:
        if (kind, device) not in self.known:
            (count, first), (rows, length), window = self.sizes[kind], self.shape, self.window(kind)
            causal, start, end, key_mask = first + count == self.past + length, None, None, None
            if self.holes is not None:
                key_mask = torch.nn.functional.pad(self.holes.to(device), (-first, first + count - self.holes.shape[1]))
            if not (causal and self.plain):
                bounds = columns_of(self.table, window)[1:] + self.table[:, FIRST] % length - first
                start, end = upload(bounds.reshape(2, rows, length), device)
            self.known[kind, device] = masking.Mask(causal, window if causal else None, start, end, key_mask)
        return self.known[kind, device]

    def attend(self, kind: str, cache: Any, index: int, hidden: Tensor, extra: dict[str, Any]) -> Attend:
        batch, window, invariant = self.open(cache, hidden), self.window(kind), self.state.options.invariant
        if batch and cache is not None and self.is_resident(index) and self.windows[index] == window:
            like = batch.like
            if (hidden.dtype, hidden.device) == (like.dtype, like.device) and not torch.is_grad_enabled():
                attend = batch.attend(index, window)
                batch.layers[index].advance(self.shape[1])
                return attend
        if invariant and self.holes is not None:
            raise NotFusedError("invariant=True cannot be kept: the mask has holes")
        if invariant and has_kernels(hidden):
            if self.past:
                raise NotFusedError("invariant=True cannot be kept: the cache is no DynamicCache, or takes gradients")
            return functools.partial(_beside_cache, self.alone(hidden).attend(0, window), cache, index, extra)
        return functools.partial(through_cache, self.masking(kind, hidden.device), cache, index, extra)


def _update(cache: Any, index: int, extra: dict[str, Any], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if cache is None:
        return k, v
    return cache.update(k, v, index, **({"kwargs": extra} if CACHE_ARGUMENT == "cache" else {}))


def _beside_cache(attend: Attend, cache: Any, index: int, extra: dict[str, Any], *arguments: Any) -> Tensor:
    _update(cache, index, extra, *arguments[1:3])
    return attend(*arguments)


def through_cache(
    mask: masking.Mask, cache: Any, index: int, extra: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Tensor:
    """For any cache, by its own `update`. Autocast leaves q and k wider than v."""
    dtype = v.dtype
    k, v = _update(cache, index, extra, k, v)
    return ops.sink_attention.default(q.to(dtype), k.to(dtype), v.to(dtype), *rest, *mask)
