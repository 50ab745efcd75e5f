"""The one cache: the layers of a caller's `DynamicCache`, while their keys and values lie where the kernels want them.

A resident layer holds a pool [2, H_kv, rows, size, D], addressed by column, with room to grow. A sliding layer's is a
ring. Whatever touches `keys` or `values` first turns the layer back into the stock one, with the tensors that stock
would hold, and the next forward takes it in again.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..ops.attention.table import where_of
from ..ops.target import has_kernels

SPARE = 32  # A ring's slots beyond its window: so many tokens can be written while it is read, or be taken back.


def uses_rings(like: Tensor) -> bool:
    """The CPU's kernel reads a range of slots in order."""
    return has_kernels(like)


def _releasing(name: str) -> Any:
    return property(lambda self: getattr(self.release(), name), lambda self, x: setattr(self.release(), name, x))


class Resident(DynamicLayer):
    stock: Any = DynamicLayer
    pool: Tensor
    halves: tuple[Tensor, ...]  # Keys and values [H_kv, rows * size, D].
    where: list[int]
    length: int
    ring: int
    recorded: int | None  # If it records its past for a `crop`, the first column that it holds.
    keys, values = _releasing("keys"), _releasing("values")
    is_initialized = _releasing("is_initialized").getter(lambda self: self.length > 0)

    def place(self, pool: Tensor) -> None:
        self.pool, self.halves = pool, pool.flatten(2, 3).unbind()
        self.where = where_of(*self.halves, pool.shape[3])  # type: ignore[call-arg, arg-type]

    def advance(self, count: int) -> None:
        self.length += count
        if self.stock.is_sliding:
            self.cumulative_length = self.length

    def held(self) -> Any:
        """The slots of the columns that the stock layer would hold."""
        first = max(self.length - self.sliding_window + 1, 0) if self.stock.is_sliding else 0
        first = first if self.recorded is None else self.recorded
        if self.ring:
            return torch.arange(first, self.length, device=self.pool.device) % self.ring
        return slice(first, self.length)

    def release(self) -> Any:
        keys, values = (
            half[:, :, self.held()].transpose(0, 1).clone(memory_format=torch.contiguous_format) for half in self.pool
        )
        self.__class__, is_empty = self.stock, not self.length
        for name in ("pool", "halves", "where", "length", "ring", "recorded"):
            delattr(self, name)
        self.keys, self.values = (None, None) if is_empty else (keys, values)
        self.is_initialized = not is_empty
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.release().__reduce_ex__(protocol)

    def get_seq_length(self) -> int:
        return self.cumulative_length if self.stock.is_sliding else self.length

    def crop(self, tokens_to_remove: int) -> None:
        if self.stock.is_sliding or not -self.length < tokens_to_remove <= 0:
            self.release().crop(tokens_to_remove)
        else:
            self.length += int(tokens_to_remove)  # Stock's own loops may give a tensor.

    def reorder_cache(self, rows: Tensor) -> None:
        with torch.inference_mode(False):
            self.place(self.pool.index_select(2, rows.to(self.pool.device)))


class ResidentSliding(Resident, DynamicSlidingWindowLayer):
    stock = DynamicSlidingWindowLayer


RESIDENT = {kind.stock: kind for kind in (Resident, ResidentSliding)}


def is_uneven(cache: Any, layers: int) -> bool:
    """As after evicting keys or skipping a layer. Layers past the model's last may be empty."""
    lengths = [int(layer.get_seq_length()) for layer in cache.layers] if isinstance(cache, DynamicCache) else []
    return len({*lengths[:layers], *filter(None, lengths[layers:])}) > 1


def _records(layer: Any) -> bool:
    return getattr(layer, "record_past", False)


def _fits(layer: Any, window: int | None, past: int, shape: tuple[int, int, int], like: Tensor) -> bool:
    """Whether the layer holds what the model's own forwards would have left in it."""
    if layer.get_seq_length() != past:
        return False
    if layer.is_sliding and (layer.sliding_window != window or window == 1):
        return False
    if type(layer) in RESIDENT.values() and _records(layer) != (layer.recorded is not None):
        layer.release()
    if type(layer) in RESIDENT.values():
        pool = layer.pool
        same = (pool.shape[2], pool.shape[1], pool.shape[4]) == shape and layer.length == past
        return same and pool.dtype == like.dtype and pool.device == like.device
    if type(layer) not in RESIDENT or "update" in vars(layer):
        return False
    held = min(past, layer.sliding_window - 1) if layer.is_sliding else past
    held = min(max(layer.keys.shape[-2], held), past) if past and _records(layer) else held
    wanted = (*shape[:2], held, shape[2]), like.dtype, like.device, False
    return not past or all((x.shape, x.dtype, x.device, x.requires_grad) == wanted for x in (layer.keys, layer.values))


def _pools(count: int, shape: tuple[int, int, int], size: int, like: Tensor) -> tuple[Tensor, ...]:
    """Zeros, because stock multiplies the columns of padding by 0, and so does a tile that spans two rows."""
    with torch.inference_mode(False):
        return like.new_zeros(count, 2, shape[1], shape[0], size, shape[2]).unbind()


def make_room(layers: list[Any], needed: int, expected: int = 0) -> None:
    for layer in layers:
        if not layer.ring and (old := layer.pool).shape[3] < needed:
            size = max(expected, needed + max(needed // 4, SPARE) * (expected < needed))
            layer.place(*_pools(1, (old.shape[2], old.shape[1], old.shape[4]), size, old))
            layer.pool[:, :, :, : layer.length] = old[:, :, :, : layer.length]


def _take_in(layers: list[Any], past: int, size: int, shape: tuple[int, int, int], like: Tensor) -> None:
    """Pools of one size are cut from one tensor, since each allocation would delay the first token."""
    rings = [x.sliding_window + SPARE if x.is_sliding and uses_rings(like) and not _records(x) else 0 for x in layers]
    pools = {ring: iter(_pools(rings.count(ring), shape, ring or size, like)) for ring in set(rings)}
    for layer, ring in zip(layers, rings, strict=True):
        stock = vars(layer).pop("keys"), vars(layer).pop("values")
        layer.__class__ = RESIDENT[type(layer)]
        vars(layer).update(dtype=like.dtype, device=like.device, length=past, ring=ring)
        layer.recorded = (past and past - stock[0].shape[-2]) if _records(layer) else None
        layer.place(next(pools[ring]))
        layer.advance(0)  # A sliding layer's own count may be a tensor, after a crop by one.
        for half, states in zip(layer.pool, stock, strict=True) if past else ():
            half[:, :, layer.held()] = states.transpose(0, 1)


def adopt(
    cache: Any, windows: list[int | None], shape: tuple[int, int, int], like: Tensor, count: int, expected: int = 0
) -> list[Any] | None:
    """The cache's layers, resident and with room for `count` more columns, or None if it is of another kind.

    `shape` is rows, KV heads and head size. `expected` is the length that it will reach, if that is known.
    """
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        return None
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.extend(DynamicLayer() for _ in windows)
    layers, past = cache.layers[: len(windows)], int(cache.get_seq_length())
    if len(layers) < len(windows) or not all(
        _fits(*pair, past, shape, like) for pair in zip(layers, windows, strict=True)
    ):
        return None
    if outside := [layer for layer in layers if type(layer) in RESIDENT]:
        _take_in(outside, past, max(expected, past + count + SPARE), shape, like)
    make_room(layers, past + count, expected)
    return layers
