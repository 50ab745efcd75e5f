"""The experts on the C++ kernels. A token's bits do not depend on the other tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..cpu import DTYPES, floats, run
from ..mxfp4 import BLOCK
from .reference import Experts, Projection

CHUNK = 1024  # Tokens. Each takes about 200 kB of scratch memory at gpt-oss's width.
# From rows [R, K] in x's dtype and their experts [R], which are sorted, what to add to a product: fp32 [R, N].
Addend = Callable[[Tensor, Tensor], Tensor]
Addends = tuple[Addend | None, Addend | None]


def product(x: Tensor, sources: Tensor | None, chosen: Tensor, layer: Projection, terms: int) -> Tensor:
    """The rows `sources` of x, or all, each through its expert's layer, in fp32. `chosen` is sorted and in range.

    Each block of inputs keeps 15 bits for each of the `terms`, counted from its largest.
    """
    blocks, scales, bias = layer
    rows, (_, outputs, count) = chosen.shape[0], scales.shape
    out = x.new_empty((rows, outputs), dtype=torch.float32)
    tensors = x.contiguous(), sources, chosen, blocks.contiguous(), scales, floats(bias), out
    run("packed", tensors, (rows, terms, outputs, count, *scales.stride()))
    return out


def _chunk(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, addends: Addends, out: Tensor) -> None:
    gate_up, down, alpha, limit = experts
    (tokens, top_k), terms, (count, width, inner) = indices.shape, x.element_size() // 2, down.scales.shape
    routes = x.new_empty((3, tokens * top_k), dtype=torch.int64)
    run("sort_routes", (indices.long().contiguous(), routes), (tokens * top_k, top_k, count))
    chosen, sources, rows_of = routes.unbind()
    rows = tokens * top_k - chosen.tolist().count(-1)
    if rows < tokens * top_k:
        chosen, sources = chosen[:rows], sources[:rows]
    before = product(x, sources, chosen, gate_up, terms)
    if addends[0] and rows:
        before += addends[0](x.index_select(0, sources), chosen)
    hidden = before.new_empty((rows, inner * BLOCK))
    run("swiglu", (before, hidden), (rows, inner * BLOCK), alpha, limit)
    del before
    results = product(hidden, None, chosen, down, terms)
    if addends[1] and rows:
        results += addends[1](hidden.to(x.dtype), chosen)
    run("combine", (results, rows_of, floats(weights), out), (tokens, top_k, width))


def _fits(layer: Projection, count: int, outputs: int, inputs: int) -> bool:
    blocks, scales, bias = layer
    shape = count, outputs, inputs // BLOCK
    shaped = blocks.shape == (*shape, BLOCK // 2) and scales.shape == shape and bias.shape == shape[:2]
    return shaped and inputs % BLOCK == 0 and blocks.dtype == scales.dtype == torch.uint8


def forward(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, addends: Addends = (None, None)) -> Tensor:
    """`mxfp4_moe`. The addends are for the gate_up and the down product."""
    (tokens, width), (count, _, blocks) = x.shape, experts.down.scales.shape
    fit = _fits(experts.gate_up, count, 2 * blocks * BLOCK, width) and _fits(experts.down, count, width, blocks * BLOCK)
    if not (fit and x.dtype in DTYPES and weights.shape == indices.shape and indices.shape[0] == tokens):
        raise ValueError(f"mxfp4_moe: x {x.dtype} {list(x.shape)} does not fit the routes or the experts")
    out = x.new_empty((tokens, width))
    if tokens <= CHUNK:
        _chunk(x, indices, weights, experts, addends, out)
        return out
    for first in range(0, tokens, CHUNK):
        some = slice(first, first + CHUNK)
        _chunk(x[some], indices[some], weights[some], experts, addends, out[some])
    return out
