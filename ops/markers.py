"""Ops that only mark a place in a graph: a module's edge, a cache's update, and the steps of a mask's reduction.

Inductor must leave those steps alone. torch 2.11 writes invalid code when it fuses a lookup (in C++) or a search (in
Triton) into a reduction.
"""

import torch
from torch import Tensor


@torch.library.custom_op("gptoss::_boundary", mutates_args=())
def boundary(x: Tensor, path: str, leaves: bool) -> Tensor:
    """An argument of the module at `path`, or a result if it `leaves` the module."""
    return x.clone()


@torch.library.custom_op("gptoss::_cache_update", mutates_args=())
def cache_update(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """An empty cache's. It shows which tensors the stock code would store."""
    return k.clone(), v.clone()


@torch.library.custom_op("gptoss::_lookup", mutates_args=())
def lookup(table: Tensor, indices: list[Tensor]) -> Tensor:
    return table[tuple(indices)].contiguous()


@torch.library.custom_op("gptoss::_first_queries", mutates_args=())
def first_queries(end: Tensor, keys: int) -> Tensor:
    """For each key, the first query whose range ends after it, or else the last: [B, keys] from [B, L]."""
    key = torch.arange(keys, device=end.device).repeat(len(end), 1)
    return torch.searchsorted(end.cummax(1).values.contiguous(), key, right=True).clamp(max=end.shape[1] - 1)


@torch.library.custom_op("gptoss::_checked_key_mask", mutates_args=())
def checked_key_mask(key_mask: Tensor, start: Tensor, end: Tensor, counts: Tensor) -> Tensor:
    """`key_mask`, if it and the ranges leave each query as many keys as `counts` says."""
    before = torch.nn.functional.pad(key_mask.cumsum(-1), (1, 0))
    described = (before.gather(1, end) - before.gather(1, start)).clamp(min=0)
    torch._assert_async((described == counts).all(), "gptoss_compile: the mask is not made of key ranges")
    return key_mask.clone(memory_format=torch.contiguous_format)


boundary.register_fake(lambda x, *_: x.clone())
cache_update.register_fake(lambda k, v: (k.clone(), v.clone()))
lookup.register_fake(lambda table, indices: table[tuple(indices)].contiguous())
first_queries.register_fake(lambda end, keys: end.new_empty(end.shape[0], keys))
checked_key_mask.register_fake(lambda key_mask, *_: key_mask.new_empty(key_mask.shape))
