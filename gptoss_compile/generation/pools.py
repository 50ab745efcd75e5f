"""The fast loop's key and value cache.

Rows hold no padding: a token's index counts the real tokens before it in its row. A full layer keeps index i in slot i
of the row. A sliding layer keeps only its window, as a ring with index i in slot i % window. Keys are stored rotated,
so their order does not matter.
"""

from typing import Any

import torch
from torch import Tensor

FULL, SLIDING = LAYER_KINDS = ("full_attention", "sliding_attention")


class Pools:
    """For each kind of layer, one tensor [layers, 2, H_kv, rows * slots, D] of keys and values."""

    def __init__(self, config: Any, rows: int, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.kinds, self.rows = config.layer_types[: config.num_hidden_layers], rows
        self.slots = {FULL: capacity, SLIDING: config.sliding_window}
        heads, size = config.num_key_value_heads, config.head_dim
        # Zeros, because a tile of packed queries reads the unused slots between two rows, and 0 * NaN is NaN.
        self.tensors = {
            kind: torch.zeros(self.kinds.count(kind), 2, heads, rows * slots, size, dtype=dtype, device=device)
            for kind, slots in self.slots.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def clear(self) -> None:
        for tensor in self.tensors.values():
            tensor.zero_()

    def by_row(self, kind: str) -> Tensor:
        """A view [layers, 2, rows, H_kv, slots, D]."""
        return self.tensors[kind].unflatten(3, (self.rows, self.slots[kind])).transpose(2, 3)

    def grow(self, capacity: int) -> None:
        old, tensor = self.by_row(FULL), self.tensors[FULL]
        self.tensors[FULL] = tensor.new_zeros(*tensor.shape[:3], self.rows * capacity, tensor.shape[4])
        self.slots[FULL] = capacity
        self.by_row(FULL)[..., : old.shape[4], :] = old

    def slot(self, kind: str, row: Any, index: Any) -> Any:
        return row * self.slots[kind] + index % self.slots[kind]

    def _layers(self) -> list[tuple[str, Tensor]]:
        layers = {kind: iter(tensor) for kind, tensor in self.tensors.items()}
        return [(kind, next(layers[kind])) for kind in self.kinds]

    def read_from(self, cache: Any, padding: Tensor) -> None:
        """Copy a stock cache in."""
        past = cache.get_seq_length()
        for (kind, pool), layer in zip(self._layers(), cache.layers, strict=True):
            count = min(layer.keys.shape[2], self.slots[kind])
            index = torch.arange(past - count, past) - padding[:, None]
            row, column = torch.where(index >= 0)
            slots = self.slot(kind, row, index[row, column]).to(pool.device)
            for part, states in zip(pool, (layer.keys, layer.values), strict=True):
                part[:, slots] = states[row, :, column - count].transpose(0, 1).to(part)

    def append_to(self, cache: Any, padding: Tensor, width: int) -> None:
        """Bring a stock cache up to `width` columns. A ring has lost its oldest, which the stock layer also drops."""
        index = (torch.arange(cache.get_seq_length(), width) - padding[:, None]).clamp(min=0)
        for number, (kind, pool) in enumerate(self._layers()):
            slots = self.slot(kind, torch.arange(self.rows)[:, None], index).to(pool.device)
            cache.update(*pool[:, :, slots].transpose(1, 2), number)
