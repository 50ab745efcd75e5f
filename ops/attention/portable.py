"""`sink_attention` for any device: PyTorch's SDPA on chunks of queries, the sink being one more key of value zero."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ..target import accumulator
from .mask import Mask

SCORES_PER_CHUNK = 1 << 24
MOST_QUERIES_PER_CHUNK = 256  # Short chunks let a window or the diagonal skip most keys.


class Chunk(NamedTuple):
    """Some queries and the keys they see, with the sink last. A KV head's query heads are folded into its rows."""

    queries: slice
    keys: slice
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[-1])


def _unfold(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.shape[0], heads, -1, x.shape[-1])


def _chunks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Mask) -> Iterator[Chunk]:
    if not q.numel():
        return
    (batch, heads, length, _), (_, kv_heads, size, _) = q.shape, k.shape
    dtype = accumulator(q.dtype)
    starts, ends = mask.ranges(q, k)
    step = min(max(SCORES_PER_CHUNK // (batch * heads * (size + 1)), 1), MOST_QUERIES_PER_CHUNK)
    for offset in range(0, length, step):
        queries = slice(offset, offset + step)
        start, end = starts[:, queries], ends[:, queries]
        first = int(start.min())
        keys = slice(first, max(int(end.max()), first))
        visible = mask.visible(start, end, keys.start, keys.stop)
        bias = q.new_zeros((batch, heads, start.shape[1], visible.shape[-1] + 1), dtype=dtype)
        if mask.bias is not None:
            bias[..., :-1] = mask.bias.expand(-1, -1, length, size)[:, :, queries, keys]
        bias[..., :-1].masked_fill_(~visible, -torch.inf)
        bias[..., -1] = sinks[:, None]
        unread = ~visible.any(2)[..., None]
        some_k, some_v = (pad(x[:, :, keys], (0, 0, 0, 1)).to(dtype) for x in (k, v))
        for some in (some_k, some_v) if unread.any() else ():  # Slots that no query sees may hold NaN.
            some[:, :, :-1].masked_fill_(unread, 0)
        yield Chunk(queries, keys, _fold(q[:, :, queries].to(dtype), kv_heads), some_k, some_v, _fold(bias, kv_heads))


def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask, out: Tensor) -> None:
    for chunk in _chunks(q, k, v, sinks, mask):
        rows = scaled_dot_product_attention(chunk.q, chunk.k, chunk.v, chunk.bias, scale=scale)
        out[:, :, chunk.queries] = _unfold(rows, q.shape[1])


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    heads, dtype = q.shape[1], accumulator(q.dtype)
    d_q, d_k, d_v, d_sinks = (x.new_zeros(x.shape, dtype=dtype) for x in (q, k, v, sinks))
    for chunk in _chunks(q, k, v, sinks, mask):
        d_rows = _fold(d_out[:, :, chunk.queries].to(dtype), k.shape[1])
        weights = (chunk.q @ chunk.k.mT * scale + chunk.bias).softmax(-1)
        d_weights = d_rows @ chunk.v.mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        d_q[:, :, chunk.queries] = _unfold(d_scores @ chunk.k * scale, heads)
        d_k[:, :, chunk.keys] += d_scores[..., :-1].mT @ chunk.q * scale
        d_v[:, :, chunk.keys] += weights[..., :-1].mT @ d_rows
        d_sinks += _unfold(d_scores[..., -1:], heads).sum((0, 2, 3))
    return d_q.to(q.dtype), d_k.to(k.dtype), d_v.to(v.dtype), d_sinks.to(sinks.dtype)
