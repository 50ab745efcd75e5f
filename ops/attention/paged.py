"""The private ops for attention over a cache, and for writing to it: schemas, fakes and dispatch.

q is [B, H, L, D], k and v are [B, H_kv, L, D], and `table.py` describes the rest.
"""

from typing import Any

import torch
from torch import Tensor

from .. import cpu
from ..library import private_op
from ..target import has_kernels
from . import empty_result, gradients, uses_kernels
from .gather import Gather, by_head, over_ranges
from .table import ROW, Pages, ranges


@private_op(lambda *_: None, mutates=("keys", "values"))
def store(
    k: Tensor, v: Tensor, table: Tensor, keys: Tensor, values: Tensor, kv_pointers: Tensor, block_table: Tensor
) -> None:
    """Write each sequence's new keys and values to its pages."""
    if has_kernels(k):
        from . import paged_kernels

        paged_kernels.store(k, v, table, Pages(keys, values, kv_pointers, block_table))
    else:
        Gather.of(table, block_table, 1).store(k, v, keys, values)


def _places(table: Tensor, window: int | None) -> list[Tensor]:
    """With no cache, the range of k that each token sees."""
    return [bound + table[:, ROW] for bound in ranges(table, window)]


class _WithoutCache(torch.autograd.Function):
    """Training takes this op in a CUDA graph, and where it must give the bits of decoding."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, *rest: Any) -> Tensor:
        from . import paged_kernels

        ctx.scale, table, window, length, invariant = rest[:5]
        out, lse = paged_kernels.forward(q, k, v, sinks, ctx.scale, table, window, None, length, invariant, False)
        row_starts = torch.arange(len(q), device=q.device)[:, None] * k.shape[2]
        start, end = (bound.view(len(q), -1) - row_starts for bound in _places(table, window))
        lse = lse.unflatten(1, start.shape).transpose(0, 1).contiguous()
        ctx.save_for_backward(out, lse, q, k, v, sinks, start, end)
        ctx.others = len(rest)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(d_out, *ctx.saved_tensors, None, None, ctx.scale, False, None), *[None] * ctx.others


def _steps(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, table: Tensor, *rest: Any) -> Tensor:
    window, _, _, *cache = rest
    if cache and cache[0] is not None:
        raise ValueError("paged_attention: there is no gradient through a cache")
    if uses_kernels(q, k):
        return _WithoutCache.apply(q, k, v, sinks, scale, table, *rest)
    return over_ranges(q, by_head(k), by_head(v), sinks, scale, *_places(table, window))


@private_op(lambda q, *_: empty_result(q), _steps, mutates=("keys", "values"))
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    scale: float,
    table: Tensor,
    window: int | None,
    length: int,
    invariant: bool,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    kv_pointers: Tensor | None = None,
    block_table: Tensor | None = None,
    stores: bool = False,
) -> Tensor:
    """Causal `sink_attention` over each sequence's earlier keys, which lie in `Pages`, and its new ones.

    With no cache, k and v hold the earlier keys too. `length` is the number of new tokens if all sequences have as
    many, and else 0. On a GPU it `stores` the new keys only if each sequence has one, which no other reads.
    If `invariant`, a query's bits depend on its own sequence alone.
    """
    pages = None
    if keys is not None and values is not None and kv_pointers is not None and block_table is not None:
        pages = Pages(keys, values, kv_pointers, block_table)
    if uses_kernels(q, k):
        from . import paged_kernels

        return paged_kernels.forward(q, k, v, sinks, scale, table, window, pages, length, invariant, stores)[0]
    if pages is None:
        return over_ranges(q, by_head(k), by_head(v), sinks, scale, *_places(table, window))
    if cpu.serves_attention(q, k, v) and pages.keys.dtype == k.dtype:
        return cpu.paged_attention(q, k, v, sinks, scale, table, window, *pages, stores)
    gather = Gather.of(table, pages.block_table, window)
    if stores:
        gather.store(k, v, pages.keys, pages.values)
    return gather.attend(q, k, v, sinks, scale, pages.keys, pages.values)
