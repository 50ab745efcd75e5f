"""The specification of `_paged_attention`: each request on its own. It is also the portable implementation."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..sink_attention import sink_attention


class Pages(NamedTuple):
    """Where the earlier keys and values of a batch's requests lie."""

    keys: Tensor
    values: Tensor
    starts: Tensor
    first: Tensor
    past: Tensor
    table: Tensor
    size: int
    window: int | None


def reference(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, pages: Pages, out: Tensor) -> None:
    firsts, counts = pages.first.unique_consecutive(return_counts=True)
    for first, count, past, table in torch.stack([firsts, counts, pages.past[firsts], pages.table[firsts]], 1).tolist():
        place = torch.arange(max(past + 1 - pages.window, 0) if pages.window else 0, past, device=q.device)
        place = place % pages.window if pages.window else place
        slots, new = pages.starts[table + place // pages.size] + place % pages.size, slice(first, first + count)
        pairs = (pages.keys, k), (pages.values, v)
        keys, values = (torch.cat([cache[slots].transpose(0, 1)[None], x[:, :, new]], 2) for cache, x in pairs)
        out[:, :, new] = sink_attention(q[:, :, new], keys, values, sinks, scale, window=pages.window)
