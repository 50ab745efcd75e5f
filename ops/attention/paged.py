"""The private ops for attention over a cache, and for writing to it: schemas, fakes, specifications and dispatch.

q is [B, H, L, D], k and v are [B, H_kv, L, D], and `table.py` describes the rest.
"""

from typing import Any

import torch
from torch import Tensor

from ..library import private_op
from ..target import has_kernels
from . import empty_result, gradients, sink_attention, uses_kernels
from .table import COUNT, FIRST, PAST, ROW, Slots, columns, ranges


def _by_head(x: Tensor) -> Tensor:
    """[H, tokens, D]"""
    return x.transpose(0, 1).flatten(1, 2)


def reference(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, table: Tensor, window: int | None, slots: Slots | None
) -> Tensor:
    """Gathers the earlier keys that each sequence sees, and puts its new ones after them."""
    (start, end), (row, first, past) = ranges(table, window), table[:, : PAST + 1].unbind(1)
    token, (keys, values) = torch.arange(len(table), device=q.device), map(_by_head, (k, v))
    shift = first - past
    if slots is not None:
        gathered = (past - start).clamp(min=0) * (first == token)
        new = token + gathered.cumsum(0)
        shift, owner = new[first] - past, token.repeat_interleave(gathered + 1)
        column = torch.arange(len(owner), device=q.device) - shift[owner]
        is_old = column < past[owner]
        old = slots.of(row[owner], column * is_old) * is_old if len(owner) > len(token) else 0 * owner
        keys, values = slots.keys[:, old].index_copy_(1, new, keys), slots.values[:, old].index_copy_(1, new, values)
    seen = {"causal": False, "key_start": (start + shift)[None], "key_end": (end + shift)[None]}
    out = sink_attention(_by_head(q)[None], keys[None], values[None], sinks, scale, **seen)
    return out.transpose(1, 2).view(q.transpose(1, 2).shape).transpose(1, 2)


def _store(k: Tensor, v: Tensor, table: Tensor, slots: Slots) -> None:
    column, end = columns(table), table[:, PAST] + table[:, COUNT]
    (kept,) = torch.where((column < end) & (column >= end - slots.ring) if slots.ring else column < end)
    at = slots.of(table[:, ROW], column)[kept]
    for cache, new in ((slots.keys, k), (slots.values, v)):
        cache.index_copy_(1, at, _by_head(new).index_select(1, kept))


@private_op(lambda *_: None, mutates=("keys", "values"))
def store(k: Tensor, v: Tensor, table: Tensor, keys: Tensor, values: Tensor, where: Tensor, ring: int) -> None:
    """Write each sequence's new keys and values to its row, or as many of the last as a ring holds."""
    if has_kernels(k):
        from . import paged_kernels

        paged_kernels.store(k, v, table, Slots(keys, values, where, ring))
    else:
        _store(k, v, table, Slots(keys, values, where, ring))


class _WithoutPast(torch.autograd.Function):
    """Training takes this op in a CUDA graph, and where it must give the bits of decoding."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, *rest: Any) -> Tensor:
        from . import paged_kernels

        ctx.scale, table, window, length, invariant = rest[:5]
        out, lse = paged_kernels.forward(q, k, v, sinks, ctx.scale, table, window, None, length, invariant, False)
        shift = (table[:, FIRST] % q.shape[2] - table[:, PAST]).view(len(q), -1)
        start, end = (bound.view(shift.shape) + shift for bound in ranges(table, window))
        ctx.save_for_backward(
            out, lse.unflatten(1, shift.shape).transpose(0, 1).contiguous(), q, k, v, sinks, start, end
        )
        ctx.others = len(rest)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(d_out, *ctx.saved_tensors, None, None, ctx.scale, False, None), *[None] * ctx.others


def _steps(q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    if len(rest) > 7 and rest[7] is not None:
        raise ValueError("paged_attention: there is no gradient through a cache")
    return _WithoutPast.apply(q, k, *rest) if uses_kernels(q, k) else reference(q, k, *rest[:5], None)  # type: ignore[call-arg]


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
    where: Tensor | None = None,
    ring: int = 0,
    pages: Tensor | None = None,
    page_size: int = 0,
    stores: bool = False,
) -> Tensor:
    """Causal `sink_attention` over each sequence's earlier keys, which lie in `Slots`, and its new ones.

    `length` is the number of new tokens if all sequences have as many, and else 0. If it `stores`, a ring must have
    room for them beside the window. If `invariant`, a query's bits depend on its own sequence alone.
    """
    slots = (
        None if keys is None or values is None or where is None else Slots(keys, values, where, ring, pages, page_size)
    )
    if uses_kernels(q, k):
        from . import paged_kernels

        return paged_kernels.forward(q, k, v, sinks, scale, table, window, slots, length, invariant, stores)[0]
    out = reference(q, k, v, sinks, scale, table, window, slots)
    if slots and stores:
        _store(k, v, table, slots)
    return out
