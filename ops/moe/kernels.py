"""Choosing and launching the expert kernels. Nothing here waits for the device."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import dot_precision, launch
from ..mxfp4 import BLOCK
from ..target import target_of
from . import few, shared_tiles, staging, streamed
from .many import moe_many_kernel
from .reference import Addends, Experts, Projection
from .sorting import TILE_FIELDS, moe_reorder_kernel, moe_sort_kernel, moe_sum_kernel
from .swiglu_backward import moe_swiglu_backward_kernel


class FewTiles(NamedTuple):
    bands: int  # Of 16 rows, for each program.
    splits: int  # Warps that share a band's inputs.
    ahead: int  # How many loads of weights are on their way.
    registers: int | None = None


@dataclass(frozen=True)
class FewShape:
    """What the kernels in `few` are compiled for."""

    n: int
    k: int
    experts: int
    top_k: int
    gated: bool
    ptx: bool
    steps: int
    bands: int
    splits: int
    ahead: int


@dataclass(frozen=True)
class StreamShape:
    """What `moe_streamed_kernel` is compiled for."""

    n: int
    k: int
    experts: int
    sharing: int  # Routes for each row of the input.
    gated: bool
    transposed_scales: bool
    groups: int  # Of 8 routes, in a tile.
    team: int  # Programs that read adjacent bands.
    teams: int
    ring_offset: int
    stage_bytes: int
    stages: int
    in_flight: int = 2  # Copies for each program. With more, the memory is slower.


class ManyTiles(NamedTuple):
    rows: int
    heights: tuple[int, ...]  # An expert's last tile takes the first that fits. Each sums one or two powers of two.
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None


@dataclass(frozen=True)
class Shape:
    """What `moe_many_kernel` is compiled for."""

    n: int
    k: int
    sharing: int  # Routes for each row of the input.
    gated: bool
    transposed: bool
    bf16_bits: bool
    tma: bool
    drains: bool  # Whether the loop ends by waiting for the tensor cores.
    drains_late: bool  # Whether it does so in its last load instead.
    precision: str
    heights: tuple[int, ...]
    columns: int
    depth: int


class Routes(NamedTuple):
    """Routes grouped by expert. See `moe_sort_kernel`."""

    order: Tensor
    tiles: Tensor


class Strides(NamedTuple):
    """Of the scales."""

    expert: int
    output: int
    block: int


def few_tiles(single: bool, gated: bool) -> FewTiles:
    if single:
        return FewTiles(1, 4, 6) if gated else FewTiles(1, 4, 3)
    return FewTiles(2, 4, 3)


def many_tiles(x: Tensor, load: float) -> ManyTiles:
    """`load` is the mean number of routes to an expert."""
    if x.dtype == torch.float32:
        return ManyTiles(32, (32,), 64, 32, 4, 2)
    if x.dtype != torch.bfloat16 or not target_of(x.device).hopper:
        return ManyTiles(16, (16,), 64, 128, 4, 3) if load <= 16 else ManyTiles(64, (16, 64, 80), 128, 64, 4, 2)
    if load < 0.25:
        return ManyTiles(16, (16,), 64, 512, 4, 3)
    if load < 1:
        return ManyTiles(16, (16,), 128, 128, 4, 3)
    if load <= 16:
        return ManyTiles(32, (16, 32), 128, 128, 4, 3)
    if load <= 80:
        return ManyTiles(64, (32, 64, 80), 128, 64, 4, 4)
    if load <= 384:  # Two programs share a processor. On an H200 that mostly beat one with 256 rows.
        return ManyTiles(128, (32, 64, 96, 128, 144, 160), 128, 64, 4, 4)
    return ManyTiles(128, (32, 128, 160), 128, 64, 4, 4)


def streamed_groups(x: Tensor, routes: int, experts: Experts, load: float) -> int:
    """How many groups of 8 routes a tile of the streamed kernel has, or 0 where another kernel is faster.

    It reads an expert again for each tile, so most experts' routes should fit one.
    """
    if x.dtype != torch.bfloat16 or not target_of(x.device).hopper or len(x) == 1 or routes > shared_tiles.MAX_ROUTES:
        return 0
    count, hidden, inner_blocks, _ = experts.down.blocks.shape
    needed, most = triton.cdiv(len(x), few.COLUMNS.value), streamed.max_groups(max(hidden, inner_blocks * BLOCK), count)
    return needed if needed <= most else most if load <= 6 * most else 0


def takes_few_path(x: Tensor, load: float) -> bool:
    """It reads an expert again for each 8 routes to it, so it loses on many tokens if they favour a few experts."""
    return x.dtype == torch.bfloat16 and target_of(x.device).ptx and load <= 2 and len(x) <= 32


def sort_routes(indices: Tensor, experts: int, tile_rows: int, extra_rows: int = 0) -> Routes:
    routes = indices.numel()
    tiles = min(routes, (routes + experts * (tile_rows - 1)) // tile_rows)
    order = indices.new_empty(routes, dtype=torch.int32)
    table = order.new_empty(tiles, TILE_FIELDS.value)
    block, warps = (256, 2) if routes <= 512 else (4096, 16)
    launch(
        moe_sort_kernel, (experts,), indices, order, table, routes, tiles, tile_rows, extra_rows,
        experts, max(triton.next_power_of_2(experts), 32), block, num_warps=warps,
    )  # fmt: skip
    return Routes(order, table)


def _aligned(x: Tensor) -> Tensor:
    """The few-token kernels load 16 bytes at a time."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _few(
    x: Tensor, indices: Tensor, experts: Experts, gated: bool, addend: Tensor | None, routes: Routes | None
) -> Tensor:
    layer = experts.gate_up if gated else experts.down
    (count, n), top_k = layer.bias.shape, indices.shape[1]
    tiles, out = few_tiles(routes is None, gated), x.new_empty(indices.numel(), n // 2 if gated else n)
    groups = len(routes.tiles) if routes else top_k
    steps = triton.cdiv(x.shape[1] // BLOCK, 4 * tiles.splits)
    tiles = tiles._replace(ahead=min(tiles.ahead, steps * tiles.bands))
    launch(
        few.moe_few_kernel if routes else few.moe_single_kernel,
        (triton.cdiv(n, tiles.bands * few.ROWS.value), groups),
        x.view(torch.int32), layer.blocks.view(torch.int32), layer.scales, Strides(*layer.scales.stride()), layer.bias,
        *(routes or (indices,)), out, addend, experts.alpha, experts.limit,
        FewShape(n, x.shape[1], count, top_k, gated, target_of(x.device).ptx, steps, *tiles[:3]),
        num_warps=tiles.splits, **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip
    return out


def _streamed(x: Tensor, indices: Tensor, experts: Experts, gated: bool, addend: Tensor | None, groups: int) -> Tensor:
    layer, programs = experts.gate_up if gated else experts.down, target_of(x.device).processors
    (count, n), k, routes = layer.bias.shape, x.shape[1], indices.numel()
    out, team = x.new_empty(routes, n // 2 if gated else n), math.gcd(programs, n // few.ROWS.value, 12)
    kind = routes // len(x), gated, layer.scales.mT.is_contiguous(), groups, team, programs // team
    launch(
        streamed.moe_streamed_kernel, (programs,), x.view(torch.int32), *layer, indices, out, addend, routes,
        experts.alpha, experts.limit, StreamShape(n, k, count, *kind, *streamed.ring(k, groups, count)),
        num_warps=shared_tiles.WARPS.value, maxnreg=streamed.REGISTERS,
    )  # fmt: skip
    return out


def many(
    x: Tensor,
    routes: Routes,
    layer: Projection,
    tiles: ManyTiles,
    activation: tuple[float, float] | None = None,
    addend: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """`activation` is SwiGLU's alpha and limit. A transposed product goes from the layer's outputs to its inputs."""
    target, scales, (count, rows, blocks, _) = target_of(x.device), layer.scales, layer.blocks.shape
    words, n = (layer.blocks, blocks * BLOCK) if transposed else (layer.blocks.view(torch.int16), rows)
    out, bits = x.new_empty(len(routes.order), n // 2 if activation else n), x.dtype == torch.bfloat16 and target.ptx
    # Triton pipelines a load as small as the scales' only through the copy engine.
    tma = bits and target.hopper and scales.mT.is_contiguous() and scales.data_ptr() % 16 == 0
    if tma:
        down, across = (tiles.depth, tiles.columns) if transposed else (tiles.columns, tiles.depth)
        words = TensorDescriptor.from_tensor(words.view(count * rows, -1), [down, across // 2 // words.element_size()])
        scales = TensorDescriptor.from_tensor(scales.mT.view(-1).view(count, blocks, rows), [1, across // BLOCK, down])
    late = tma and tiles.rows >= 64  # It gains a tenth on long prompts, and loses 3% on a few tokens.
    kind = bool(activation), transposed, bits, tma, target.wgmma and not late, late, dot_precision(x.dtype)
    launch(
        moe_many_kernel, (triton.cdiv(n, tiles.columns) * len(routes.tiles),),
        x, words, scales, Strides(*layer.scales.stride()), layer.bias, *routes, out, addend,
        *(activation or (0.0, 0.0)), Shape(n, x.shape[1], len(out) // len(x), *kind, *tiles[1:4]),
        num_warps=tiles.warps, num_stages=tiles.stages, **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip
    return out


def in_plane_order(x: Tensor) -> Tensor:
    planes, blocks, step = torch.empty_like(x), x.numel() // BLOCK, 128
    launch(moe_reorder_kernel, (triton.cdiv(blocks, step),), x, planes, blocks, step)
    return planes


def _in_natural_order(planes: Tensor) -> Tensor:
    return planes.unflatten(1, (-1, 4, 8)).transpose(2, 3).flatten(1)


def sum_routes(results: Tensor, indices: Tensor, weights: Tensor, experts: int, residual: Tensor | None) -> Tensor:
    (tokens, top_k), width, block = indices.shape, results.shape[1], 1024
    out = results.new_empty(tokens, width)
    launch(
        moe_sum_kernel, (tokens, triton.cdiv(width, block)), results, indices, weights, residual, out,
        experts, top_k, width, block,
    )  # fmt: skip
    return out


def dense_experts(experts: Experts) -> Experts:
    """With the scales in `kernel_layout` if they have it, and otherwise in the checkpoint's order."""

    def dense(layer: Projection) -> Projection:
        scales = _aligned(layer.scales.mT).mT if layer.scales.mT.is_contiguous() else _aligned(layer.scales)
        return Projection(_aligned(layer.blocks), scales, layer.bias.contiguous())

    return experts._replace(gate_up=dense(experts.gate_up), down=dense(experts.down))


class Plan(NamedTuple):
    routes: Routes | None = None  # A single token's need no sorting, and the streamed kernel sorts its own.
    tiles: ManyTiles | None = None  # For the kernel for many tokens.
    groups: int = 0  # For the streamed kernel.


def plan_many(x: Tensor, indices: Tensor, experts: int, load: float) -> tuple[Routes, ManyTiles]:
    tiles = many_tiles(x, load)
    return sort_routes(indices, experts, tiles.rows, tiles.heights[-1] - tiles.rows), tiles


def plan(x: Tensor, indices: Tensor, experts: Experts, load: float, invariant: bool = False) -> Plan:
    """The kernel for many tokens sums in one order whatever its tiles, so it is the one that is invariant."""
    count = len(experts.down.bias)
    if not invariant and (groups := streamed_groups(x, indices.numel(), experts, load)):
        return Plan(groups=groups)
    if not invariant and takes_few_path(x, load):
        return Plan(None if len(x) == 1 else sort_routes(indices, count, few.COLUMNS.value))
    return Plan(*plan_many(x, indices, count, load))


def run(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    planned: Plan,
    addends: tuple[Callable[[Tensor], Tensor] | None, ...] = (None, None),
    residual: Tensor | None = None,
) -> Tensor:
    (routes, tiles, groups), (first, second) = planned, addends
    addend = first(x) if first else None
    if routes is None or tiles is None:
        product = functools.partial(_streamed, groups=groups) if groups else functools.partial(_few, routes=routes)
        hidden = product(x, indices, experts, True, addend)
        results = product(hidden, indices, experts, False, second(hidden) if second else None)
    else:
        hidden = many(in_plane_order(x), routes, experts.gate_up, tiles, (experts.alpha, experts.limit), addend)
        results = many(hidden, routes, experts.down, tiles, None, second(_in_natural_order(hidden)) if second else None)
    return sum_routes(results, indices, weights, len(experts.down.bias), residual)


def forward(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    addends: Addends,
    residual: Tensor | None,
    invariant: bool,
) -> Tensor:
    x, indices, weights = _aligned(x), indices.contiguous(), weights.contiguous()
    load, chosen = indices.numel() / len(experts.down.bias), indices.view(-1)
    bound = tuple(addend and functools.partial(addend, chosen=chosen) for addend in addends)  # type: ignore[call-arg]
    experts, indices = staging.on_card(dense_experts(experts), indices)
    planned = plan(x, indices, experts, load, invariant)
    return run(x, indices, weights, experts, planned, bound, None if residual is None else residual.contiguous())


def swiglu_backward(
    before: Tensor, d_hidden: Tensor, d_out: Tensor, indices: Tensor, weights: Tensor, experts: Experts, keep: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As the reference, which always keeps the hidden rows."""
    d_weights, hidden = torch.empty_like(weights), torch.empty_like(d_hidden) if keep else None
    launch(
        moe_swiglu_backward_kernel, (len(before),), before, d_hidden, d_out, experts.down.bias, indices, weights,
        d_weights, hidden, experts.alpha, experts.limit, len(experts.down.bias), indices.shape[1], d_out.shape[1],
        d_hidden.shape[1], 1024,
    )  # fmt: skip
    return before, d_weights, hidden
