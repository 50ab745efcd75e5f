"""A caller's `DynamicCache` as a view of pages.

While a layer is `Paged`, its keys and values lie in a `KVCache`. Whatever touches `keys` or `values` first turns it
back into the stock layer, with the tensors that stock would hold, and the next forward takes it in again.
"""

from collections.abc import Sequence as Row
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..compile.reads import StockCode
from ..engine.kv_cache import KVCache, Layout
from ..engine.sequence import Sequence
from ..log import Fallback, require

if TYPE_CHECKING:
    from .own_loop import Guess

UPDATE = StockCode(*((kind, "update") for kind in (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)))
ROOM = 64  # Columns that the pool makes room for whenever it grows.


@dataclass(eq=False)
class Rows:
    """What the layers of one cache share."""

    cache: KVCache
    sequences: list[Sequence]
    # The latest indices of rows, which come to each layer in turn.
    chosen: tuple[Tensor | None, list[int]] = (None, [])
    guess: "Guess | None" = None  # At their next step. It is void once their pages may have changed.


def _releasing(name: str) -> property:
    return property(lambda self: getattr(self.release(), name), lambda self, x: setattr(self.release(), name, x))


class Paged(DynamicLayer):
    stock: type[DynamicLayer] = DynamicLayer
    rows: Rows
    index: int
    length: int
    order: list[int] | None  # Its rows among the sequences, if they were chosen anew since the last forward.
    recorded: int | None  # If it records its past for a `crop`, the first column that it holds.

    keys, values = _releasing("keys"), _releasing("values")
    is_initialized = _releasing("is_initialized").getter(lambda self: self.length > 0)

    def release(self) -> DynamicLayer:
        own, length, sequences = self.__dict__, self.length, self.rows.sequences
        first = max(length - own["sliding_window"] + 1, 0) if self.is_sliding else 0
        sequences = sequences if self.order is None else [sequences[row] for row in self.order]
        first = first if self.recorded is None else self.recorded
        keys, values = self.rows.cache.read(sequences, self.index, first, length) if length else (None, None)
        self.__class__ = self.stock  # type: ignore[assignment]
        for name in ("rows", "index", "length", "order", "recorded"):
            del own[name]
        own.update(keys=keys, values=values, is_initialized=length > 0)
        own.update({"cumulative_length": length} if self.is_sliding else {})
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.release().__reduce_ex__(protocol)

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        if self.is_sliding or not -self.length < tokens_to_remove <= 0:
            self.release().crop(tokens_to_remove)
        else:
            self.length += int(tokens_to_remove)  # Stock's own loops may give a tensor.

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """No key moves. The next forward forks the sequences."""
        if self.index == 0 or self.rows.chosen[0] is not beam_idx:
            self.rows.chosen = beam_idx, beam_idx.tolist()
        before = self.order or range(len(self.rows.sequences))
        self.order = [before[row] for row in self.rows.chosen[1]]


class PagedSliding(Paged, DynamicSlidingWindowLayer):
    stock = DynamicSlidingWindowLayer
    cumulative_length = _releasing("cumulative_length").getter(lambda self: self.length)
    record_past = _releasing("record_past").getter(lambda self: vars(self).get("record_past", False))


VIEWS = (Paged, PagedSliding)
PAGED: dict[type, type[Paged]] = {kind.stock: kind for kind in VIEWS}


def is_uneven(cache: object, layers: int) -> bool:
    """As after evicting keys or skipping a layer. Layers past the model's last may be empty."""
    if not isinstance(cache, DynamicCache):
        return False
    lengths = [x.length if type(x) in VIEWS else int(x.get_seq_length()) for x in cache.layers]
    return len({*lengths[:layers], *filter(None, lengths[layers:])}) > 1


def are_views(layers: Row[Any], indices: Row[int], rows: Rows, length: int, order: list[int] | None = None) -> bool:
    for index in indices:
        own = layers[index].__dict__  # A layer that is released loses these.
        if own.get("rows") is not rows or own["length"] != length or own["order"] != order or own["index"] != index:
            return False
        if "update" in own:
            return False
    return True


def _records(layer: DynamicLayer) -> bool:
    return getattr(layer, "record_past", False)


def _fits(layer: DynamicLayer, window: int | None, past: int, layout: Layout, count: int) -> bool:
    """Whether a stock layer holds what the model's own forwards would have left in it."""
    if type(layer) not in PAGED or "update" in vars(layer) or layer.get_seq_length() != past:
        return False
    if layer.is_sliding and (layer.sliding_window != window or window == 1):
        return False
    held = min(past, layer.sliding_window - 1) if layer.is_sliding else past
    held = min(max(layer.keys.shape[-2], held), past) if past and _records(layer) else held
    wanted = (count, layout.heads, held, layout.head_size), layout.dtype, layout.device, False
    return not past or all((x.shape, x.dtype, x.device, x.requires_grad) == wanted for x in (layer.keys, layer.values))


def slides(layers: Row[DynamicLayer], layout: Layout) -> bool:
    return all(x.is_sliding and not _records(x) for x, window in zip(layers, layout.windows, strict=True) if window)


def show(layer: Any, rows: Rows, index: int) -> None:
    """Make a stock layer a view of the rows. What it holds is written to their last columns."""
    own, cache, length = vars(layer), rows.cache, rows.sequences[0].past
    first = length - layer.keys.shape[-2] if layer.get_seq_length() else 0
    if layer.get_seq_length():
        slots = cache.slots(rows.sequences, index, first, length)
        for half, states in zip(cache.layer(index), (layer.keys, layer.values), strict=True):
            half[:, slots] = states.transpose(0, 1)
    own.update(keys=None, values=None, dtype=cache.layout.dtype, device=cache.layout.device)
    own.update(rows=rows, index=index, length=length, order=None, recorded=first if _records(layer) else None)
    layer.__class__ = PAGED[type(layer)]


def _kept_rows(layers: list[Any], layout: Layout, count: int, past: int) -> Rows | None:
    """The rows that the layers are views of, if they can stay. They are forked and cropped as the views were."""
    inside = [index for index, layer in enumerate(layers) if type(layer) in VIEWS]
    if not inside:
        return None
    rows, order, outside = layers[inside[0]].rows, layers[inside[0]].order, sorted({*range(len(layers))} - {*inside})
    cache, rows.guess = rows.cache, None
    if (
        cache.layout != layout
        or len(order or rows.sequences) != count
        or not are_views(layers, inside, rows, past, order)
    ):
        return None
    if outside:  # Writing them back must reach no other row, and needs the pages that they came from.
        is_whole = not cache.slides or (rows.sequences[0].past == past and slides(layers, layout))
        if order or max(cache.users) > 1 or not is_whole:
            return None
        if not all(_fits(layers[index], layout.windows[index], past, layout, count) for index in outside):
            return None
    if order:
        before, rows.sequences = rows.sequences, [cache.fork(rows.sequences[row]) for row in order]
        for sequence in before:
            cache.crop(sequence)
        for layer in layers:
            layer.order = None
    for sequence in rows.sequences:
        cache.crop(sequence, past)
    for index in outside:
        show(layers[index], rows, index)
    return rows


def layers_of(cache: Any, layout: Layout) -> list[Any]:
    """Raises `Fallback` unless it is a plain `DynamicCache`."""
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        raise Fallback("the cache is no plain DynamicCache")
    UPDATE.check()
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.extend(DynamicLayer() for _ in layout.windows)
    require(len(cache.layers) >= len(layout.windows), "the cache has too few layers")
    return cache.layers[: len(layout.windows)]


def adopt(cache: Any, layout: Layout, count: int) -> Rows:
    """The `count` rows of a cache, whose layers become views of them. Raises `Fallback`."""
    layers, past = layers_of(cache, layout), int(cache.get_seq_length())
    if not (rows := _kept_rows(layers, layout, count, past)):
        layers = [layer.release() if isinstance(layer, Paged) else layer for layer in layers]
        pairs = zip(layers, layout.windows, strict=True)
        require(all(_fits(*pair, past, layout, count) for pair in pairs), "the cache does not match the model")
        rows = Rows(KVCache(layout, slides=slides(layers, layout)), [Sequence([]) for _ in range(count)])
        rows.cache.expected = count * rows.cache.needs(past + ROOM)
        for sequence in rows.sequences:
            rows.cache.allocate(sequence, past)
            sequence.past = past
        for index, layer in enumerate(layers):
            show(layer, rows, index)
    return rows


def make_room(rows: Rows, count: int) -> None:
    """For so many more columns in each row."""
    cache, past = rows.cache, rows.sequences[0].past
    if not past:
        cache.expected = len(rows.sequences) * cache.needs(count + ROOM)
    for sequence in rows.sequences:
        cache.allocate(sequence, count)


def fill(cache: DynamicCache, source: KVCache, sequences: list[Sequence], width: int) -> None:
    """Give an empty cache copies of these rows, padded on the left with zeros to one width."""
    _, heads, head_size, dtype, device = source.layout
    for index, layer in enumerate(cache.layers[: len(source.groups)]):
        held = min(width, source.reach) if source.layout.windows[index] else width
        both = torch.zeros(2, len(sequences), heads, width, head_size, dtype=dtype, device=device)
        for row, sequence in enumerate(sequences):
            if count := min(held, sequence.past):
                states = source.read([sequence], index, sequence.past - count, sequence.past)
                both[:, row, :, -count:] = torch.cat(states)
        layer.update(*both)
