"""One forward of the backbone: which keys each query sees, and where they lie."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import Cache

from ..engine.batch import Batch, table_of, upload
from ..engine.sequence import Numbers
from ..log import Fallback
from ..ops.attention import mask as masking
from ..ops.attention.gather import by_head
from ..ops.attention.table import FIRST, NEVER, ranges
from . import cache as caches
from .recording import Recording

if TYPE_CHECKING:
    from .backbone import Backbone


class UserCodeFound(Exception):
    """Before it could run, in a call that `refuses_user_code`."""


class Call:
    """What the masks of one forward have in common."""

    def __init__(self, backbone: "Backbone", shape: tuple[int, int]) -> None:
        self.backbone, self.shape = backbone, shape
        self.is_finished = self.is_mask_read = False
        self.keep: Tensor | None = None  # The only tokens whose results are wanted.
        self.is_kept = False  # Whether the others have been dropped.
        self.taps: dict[int, Tensor | None] = {}  # The results of these layers are wanted too.
        self.at_end: list[Callable[[], None]] = []
        self.holes: Tensor | None = None  # Stock's 2-D mask, if a row's real tokens do not lie side by side.
        self.refuses_user_code = False
        self.gate: Callable[[], None] | None = None  # To call before any user code runs.

    @functools.cached_property
    def recording(self) -> Recording:
        """As the first layer finds it, so that a layer that checkpointing runs again takes the same route."""
        return Recording.now(self.taps)

    def key_count(self, kind: str) -> int:
        """How many keys the cache will give such a layer."""
        raise NotImplementedError

    def masking(self, kind: str, device: torch.device) -> masking.Mask:
        """Over those keys."""
        raise NotImplementedError

    def batch(self, cache: object, indices: Sequence[int], like: Tensor) -> Batch | None:
        """The tokens as the paged kernel takes them, if it can for these layers, with keys of this dtype and device."""
        return None

    def alone(self, like: Tensor) -> Batch | None:
        """The same, if attention needs no keys but those `for_attention`."""
        return self.batch(None, (), like)

    def for_cache(self, new: Tensor) -> Tensor:
        """The keys or values that a cache's own `update` gets."""
        return new

    def for_attention(self, cached: Tensor, new: Tensor) -> Tensor:
        """Those that `masking` is over, given what that `update` returned."""
        return cached

    def advance(self, indices: Sequence[int]) -> None:
        """These layers have stored their keys."""

    def keys(self, index: int, k: Tensor) -> Tensor:
        """What the cache would have returned for a layer that stored `k` in its pages."""
        raise NotImplementedError

    def pass_gate(self) -> None:
        gate, self.gate = self.gate, None
        if gate:
            gate()

    def close(self) -> None:
        self.is_finished = True
        while self.at_end:
            self.at_end.pop()()


def _documents(positions: Tensor, rows: int) -> Numbers | None:
    """The lengths of the documents that are packed into the rows, if there are more than rows."""
    starts = np.diff(positions.expand(rows, -1).cpu().numpy(), prepend=-2) != 1
    starts[:, 0] = True
    return np.diff(np.append(starts.ravel().nonzero()[0], starts.size)) if starts.sum() > rows else None


def extent(padding: Tensor | None, width: int) -> tuple[ArrayLike, ArrayLike] | None:
    """Of stock's 2-D mask, each row's first real column and one past its last. None if there are holes."""
    if padding is None:
        return 0, NEVER
    real = (padding != 0).cpu().numpy()
    if real.shape[1] >= width and real[:, :width].all():
        return 0, NEVER
    origin, column = real.argmax(1), np.arange(real.shape[1])
    stop = origin + real.sum(1)
    return (origin, stop) if (real == (column >= origin[:, None]) & (column < stop[:, None])).all() else None


class PaddedCall(Call):
    """Stock's rows of one length. `padding` is its 2-D mask, and `documents` the positions that may pack several."""

    def __init__(
        self,
        backbone: "Backbone",
        shape: tuple[int, int],
        cache: Cache | None,
        padding: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> None:
        super().__init__(backbone, shape)
        self.past = 0 if cache is None else int(cache.get_seq_length())
        self.sizes = {kind: self._sizes(cache, window) for kind, window in backbone.window_of.items()}
        found = extent(padding, self.past + shape[1])
        self.origin: Any = found[0] if found else 0
        self.stop: Any = found[1] if found else NEVER
        self.holes = None if found or padding is None else padding != 0
        self.is_plain = found is not None and np.ndim(self.origin) == 0
        self.documents = _documents(documents, shape[0]) if self.is_plain and documents is not None else None
        self.cache: Any = None  # The first that a layer brings, since stock makes it after this.
        self.rows: caches.Rows | None = None
        self.paged: Batch | None = None
        self.uncached: dict[torch.device, Batch] = {}
        self.maskings: dict[tuple[str, torch.device], masking.Mask] = {}

    def _sizes(self, cache: Cache | None, window: int | None) -> tuple[int, int]:
        """How many keys the cache will give such a layer, and the first one's column."""
        if cache is None:
            return self.shape[1], 0
        like = (
            n for n, x in enumerate(getattr(cache, "layers", ())) if getattr(x, "is_sliding", False) == bool(window)
        )
        count, first = cache.get_mask_sizes(self.shape[1], next(like, 0))
        return int(count), int(first)

    def key_count(self, kind: str) -> int:
        return self.sizes[kind][0]

    @functools.cached_property
    def table(self) -> Numbers:
        counts = np.full(*self.shape) if self.documents is None else self.documents
        return table_of(counts.cumsum() - counts, self.past, counts, self.origin, self.stop)

    def masking(self, kind: str, device: torch.device) -> masking.Mask:
        if (kind, device) not in self.maskings:
            (count, first), (rows, length), window = self.sizes[kind], self.shape, self.backbone.window_of[kind]
            causal, start, end, key_mask = first + count == self.past + length, None, None, None
            if self.holes is not None:
                key_mask = torch.nn.functional.pad(self.holes.to(device), (-first, first + count - self.holes.shape[1]))
            if not causal or np.ndim(self.origin) or self.documents is not None:
                table = torch.from_numpy(self.table)
                bounds = torch.stack(ranges(table, window)) + table[:, FIRST] % length - first
                start, end = upload(bounds.view(2, rows, length).numpy(), device)
            self.maskings[kind, device] = masking.Mask(causal, window if causal else None, start, end, key_mask)
        return self.maskings[kind, device]

    def _open(self, cache: object, like: Tensor) -> None:
        self.cache, (count, length) = cache, self.shape
        if torch.is_grad_enabled() or self.documents is not None or not (layout := self.backbone.layout(like)):
            return
        with contextlib.suppress(Fallback):
            self.rows = rows = caches.adopt(cache, layout, count)
            caches.make_room(rows, length)
            origins, stops = (
                [x] * count if isinstance(x, int) else np.asarray(x).tolist() for x in (self.origin, self.stop)
            )
            for sequence, origin, stop in zip(rows.sequences, origins, stops, strict=True):
                sequence.origin, sequence.stop = origin, stop
            self.paged = Batch.over(rows.cache, [(each, length) for each in rows.sequences], self.backbone.invariant)

    def batch(self, cache: Any, indices: Sequence[int], like: Tensor) -> Batch | None:
        """A hook may have read the cache since the call began, or a layer may be running for the second time."""
        if self.holes is not None or (cache is None and self.past):
            return None
        if cache is None:
            if like.device not in self.uncached:
                length = self.shape[1] if self.documents is None else 0
                self.uncached[like.device] = Batch(self.table, length, like.device, self.backbone.invariant)
            return self.uncached[like.device]
        if self.cache is None and not self.is_finished:
            self._open(cache, like)
        if not self.rows or cache is not self.cache or torch.is_grad_enabled():
            return None
        layout = self.rows.cache.layout
        fits = (like.dtype, like.device) == layout[3:] and max(indices, default=0) < len(layout.windows)
        return self.paged if fits and caches.are_views(cache.layers, indices, self.rows, self.past) else None

    def advance(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.cache.layers[index].length += self.shape[1]

    def keys(self, index: int, k: Tensor) -> Tensor:
        assert self.rows
        kind, cache = self.backbone.kinds[index], self.rows.cache
        first = self.sizes[kind][1]
        return torch.cat([cache.read(self.rows.sequences, index, first, self.past)[0], k], 2)

    def close(self) -> None:
        super().close()
        self.cache = self.rows = self.paged = None


class StepCache(Cache):
    """For stock's attention in a scheduler's step. It gives each sequence's earlier keys, and then its new ones."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(layers=[])
        self.batch = batch

    def joined(self, index: int, half: int, new: Tensor) -> Tensor:
        assert self.batch.cache
        return self.batch.gather(index).joined(self.batch.cache.layer(index)[half], by_head(new))[None]

    def update(self, k: Tensor, v: Tensor, layer_idx: int, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        assert self.batch.cache
        halves = self.batch.cache.layer(layer_idx)
        self.batch.gather(layer_idx).store(k.to(halves[0].dtype), v.to(halves[0].dtype), *halves)
        return self.joined(layer_idx, 0, k), self.joined(layer_idx, 1, v)


class StepCall(Call):
    """A scheduler's step: one row that holds the new tokens of all its sequences."""

    def __init__(self, backbone: "Backbone", batch: Batch) -> None:
        super().__init__(backbone, (1, len(batch.table)))
        self.cache = StepCache(batch)

    def key_count(self, kind: str) -> int:
        return self.shape[1] + self.cache.batch.earlier_keys(self.backbone.window_of[kind])

    def masking(self, kind: str, device: torch.device) -> masking.Mask:
        gather = self.cache.batch.gather(self.backbone.kinds.index(kind))
        return masking.Mask(False, None, gather.start[None], gather.end[None])

    def batch(self, cache: object, indices: Sequence[int], like: Tensor) -> Batch | None:
        batch = self.cache.batch
        return (
            batch
            if cache is self.cache and batch.cache and (like.dtype, like.device) == batch.cache.layout[3:]
            else None
        )

    def keys(self, index: int, k: Tensor) -> Tensor:
        return self.cache.joined(index, 0, k)
