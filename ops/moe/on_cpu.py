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


def _tensors(layer: Projection) -> tuple[Tensor, ...]:
    return layer.blocks.contiguous(), layer.scales, floats(layer.bias)


def _layout(layer: Projection) -> tuple[int, ...]:
    return *layer.scales.shape[1:], *layer.scales.stride()


def product(x: Tensor, sources: Tensor | None, chosen: Tensor, layer: Projection, terms: int) -> Tensor:
    """The rows `sources` of x, or all, each through its expert's layer, in fp32. `chosen` is sorted and in range.

    Each block of inputs keeps 15 bits for each of the `terms`, counted from its largest.
    """
    out = x.new_empty((len(chosen), layer.scales.shape[1]), dtype=torch.float32)
    run("packed", (x.contiguous(), sources, chosen, out, *_tensors(layer)), (*_layout(layer), len(chosen), terms))
    return out


def _chunk(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    addends: Addends,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    gate_up, down, alpha, limit = experts
    (tokens, top_k), (count, width, blocks) = indices.shape, down.scales.shape
    inner, terms = blocks * BLOCK, x.element_size() // 2
    hidden_at = tokens * top_k * max(2 * inner, width)
    routes = x.new_empty((3, tokens * top_k), dtype=torch.int64)
    work = x.new_empty(hidden_at + tokens * top_k * inner, dtype=torch.float32)
    operands = x.contiguous(), indices.long().contiguous(), floats(weights), routes, work, residual, out
    tensors = *operands, *_tensors(gate_up), *_tensors(down)
    sizes = *_layout(gate_up), *_layout(down), tokens, top_k, count, terms, hidden_at

    def stages(first: int, last: int) -> None:
        run("experts", tensors, (*sizes, first, last), alpha, limit)

    if not any(addends):
        return stages(0, 2)
    stages(0, 0)
    rows = int((routes[0] >= 0).sum())
    chosen, sources, _ = routes[:, :rows]
    if addends[0] and rows:
        work[: rows * 2 * inner].view(rows, -1).add_(addends[0](x.index_select(0, sources), chosen))
    stages(1, 1)
    if addends[1] and rows:
        hidden = work[hidden_at:][: rows * inner].view(rows, -1)
        work[: rows * width].view(rows, -1).add_(addends[1](hidden.to(x.dtype), chosen))
    stages(2, 2)


def _fits(layer: Projection, count: int, outputs: int, inputs: int) -> bool:
    blocks, scales, bias = layer
    shape = count, outputs, inputs // BLOCK
    shaped = blocks.shape == (*shape, BLOCK // 2) and scales.shape == shape and bias.shape == shape[:2]
    return shaped and inputs % BLOCK == 0 and blocks.dtype == scales.dtype == torch.uint8


def forward(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    addends: Addends = (None, None),
    residual: Tensor | None = None,
) -> Tensor:
    """`mxfp4_moe`, plus a `residual` like x. The addends are for the gate_up and the down product."""
    (tokens, width), (count, _, blocks) = x.shape, experts.down.scales.shape
    fit = _fits(experts.gate_up, count, 2 * blocks * BLOCK, width) and _fits(experts.down, count, width, blocks * BLOCK)
    fit = fit and (residual is None or residual.shape == x.shape)
    if not (fit and x.dtype in DTYPES and weights.shape == indices.shape and indices.shape[0] == tokens):
        raise ValueError(f"mxfp4_moe: x {x.dtype} {list(x.shape)} does not fit the routes or the experts")
    out, residual = x.new_empty((tokens, width)), None if residual is None else floats(residual)
    for first in range(0, tokens, CHUNK):
        some = slice(first, first + CHUNK)
        added = None if residual is None else residual[some]
        _chunk(x[some], indices[some], weights[some], experts, addends, added, out[some])
    return out
