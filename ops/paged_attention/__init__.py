"""`gptoss::_paged_attention`, for continuous batching: schema, fake and dispatch. It has no gradient."""

from typing import Any

import torch
from torch import Tensor

from ..sink_attention import empty_result, uses_kernels
from .reference import Pages, reference


@torch.library.custom_op("gptoss::_paged_attention", mutates_args=())
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    scale: float,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    first: Tensor,
    past: Tensor,
    table: Tensor,
    size: int,
    window: int | None,
) -> Tensor:
    """Causal `sink_attention` for requests whose new tokens lie end to end, and whose earlier ones lie in pages.

    q and the result are [1, H, T, D], and k and v [1, H_kv, T, D]. The cache's keys and values are [slots, H_kv, D].
    first, past and table are [T], and give for each token's request its first new token, how many came before, and
    its first entry in `starts`. That lists the first slot of each of its pages, which have `size` slots.
    With a `window`, a request's pages are a ring that holds position p at p % window.
    """
    out, pages = empty_result(q), Pages(keys, values, starts, first, past, table, size, window)
    if uses_kernels(q, k):
        from . import kernel

        kernel.forward(q, k, v, sinks, scale, pages, out)
    else:
        reference(q, k, v, sinks, scale, pages, out)
    return out


@paged_attention.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return empty_result(q)
