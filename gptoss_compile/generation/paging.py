"""transformers' paged cache, as `_paged_attention` reads it. The private names of that cache are used here.

Stock lists the slot of every earlier token for every step, in Python: with 512 requests that takes several times as
long as the model. We have it list each request's pages instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.attention.table import NEVER, where_of


class Group(NamedTuple):
    """Layers whose pages are allocated together."""

    allocator: Any
    size: int  # Slots in a page.
    stride: int  # Slots from one page's number to the next.
    window: int | None

    def slots(self, pages: list[int], count: int) -> list[int]:
        return [pages[place // self.size] * self.stride + place % self.size for place in range(count)]


def _check_layout(group: Group) -> None:
    """Against where stock writes a made-up request, since a later transformers may lay its pages out differently."""
    count, name = group.window or 2 * group.size, __name__
    pages = group.allocator.block_table[name] = list(range(count // group.size + 9, 7, -1))
    try:
        if group.allocator.get_write_indices(name, group.window or 0, count) != group.slots(pages, count):
            raise RuntimeError("gptoss_compile does not know this transformers' paged cache: restore the model first")
    finally:
        del group.allocator.block_table[name]


class Layout:
    def __init__(self, cache: Any, layers: int) -> None:
        self.layers: list[tuple[int, Tensor, Tensor]]  # Each one's group, keys and values.
        if hasattr(cache, "group_cache_managers"):  # transformers 5.17
            sized = [(allocator, cache.block_size, cache.block_size) for allocator in cache.group_cache_managers]
            places = [cache.layer_index_to_group_indices[layer] for layer in range(layers)]
            self.layers = [(group, cache.key_cache[place], cache.value_cache[place]) for group, place in places]
        else:
            sized = [(a, a.tokens_per_page, a.block_physical_stride) for a in cache.cache_allocators.values()]
            owners = [cache.layer_to_allocator[layer] for layer in range(layers)]
            self.layers = [(owner.index, *owner._kv_token_views[layer]) for layer, owner in enumerate(owners)]
        self.groups = [Group(*sizes, getattr(sizes[0], "sliding_window", None)) for sizes in sized]
        for group in self.groups:
            _check_layout(group)
        wheres = [where_of(keys.transpose(0, 1), values.transpose(0, 1)) for _, keys, values in self.layers]
        self.wheres = torch.tensor(wheres, device=self.layers[0][1].device)

    def list_pages(self, request: str, past: int, count: int, reads: Any, writes: list[list[int]]) -> None:
        """Takes the place of the cache's `extend_read_and_write_indices`."""
        for number, (allocator, size, stride, window) in enumerate(self.groups):
            pages = allocator.block_table[request]
            if count == 1:  # Nearly always, and stock takes several times as long over it.
                page, place = divmod(past % window if window else past, size)
                writes[number].append(pages[page] * stride + place)
            else:
                writes[number] += allocator.get_write_indices(request, past, count)
            if reads is not None:
                reads[number] += pages[: -(-min(past, window or past) // size)]

    def pad_pages(
        self, _: Any, stock: Callable[..., Any], num_q_tokens: int, max_kv_read: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Behind the runner's `maybe_pad_inputs`, so that the list which it clears for each step is sized in pages.

        Stock adds a place for each new token, and those hold the requests' last, partly filled pages.
        """
        return stock(num_q_tokens, -(-max_kv_read // min(group.size for group in self.groups)), *args, **kwargs)

    def tables(self, positions: Tensor, bounds: Tensor, reads: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """For each group, `_paged_attention`'s table and pages. `bounds` cuts the tokens into requests.

        Tokens after the last request are padding. Each becomes a request of its own.
        """
        token = torch.arange(len(positions), device=positions.device)
        bounds, real, zero = bounds.long(), token < bounds[-1], torch.zeros_like(token)
        first = torch.where(real, bounds[torch.searchsorted(bounds, token, right=True) - 1], token)
        past, tables = positions[first] * real, []
        for (_, size, stride, window), pages in zip(self.groups, reads, strict=True):
            counts = ((past.clamp(max=window) if window else past) + (size - 1)) // size * (first == token)
            table = torch.stack([(counts.cumsum(0) - counts)[first], first, past, zero, zero, zero + NEVER], 1)
            tables.append((table, torch.cat([pages * stride, zero[:1]])))  # A request with no pages points at the end.
        return tables
