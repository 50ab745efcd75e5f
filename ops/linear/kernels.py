"""Choosing and launching the kernels of the projections and of RoPE."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from .. import warp
from ..launch import dot_precision, launch
from ..target import target_of
from .projection import linear_kernel, narrow_kernel, qkv_kernel
from .reference import Dense
from .rope import rope_kernel

LARGE = 1 << 24  # Weights that give every processor many tiles and overflow L2, as the head's do.


@dataclass(frozen=True)
class Tiles:
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    precision: str = "ieee"
    ptx: bool = True
    rank: int = 0
    prefetch: bool = False  # Whether a program asks for all its weights in L2 before it waits for its inputs.


class Layer(NamedTuple):
    """A `Dense` as the kernels take it. `narrow` [tokens, rank] is the input after LoRA's first product."""

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None
    narrow: Tensor | None
    up: Tensor | None
    scaling: float


def _takes_few_path(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and target_of(x.device).ptx


def projection_tiles(x: Tensor, layers: Sequence[Dense], invariant: bool) -> Tiles:
    tokens, target, weight = x.shape[:-1].numel(), target_of(x.device), layers[0].weight
    large = sum(layer.weight.numel() for layer in layers) > LARGE
    if tokens == 1 and not invariant:
        rows, depth, warps = (8, 512, 2) if large and weight.dtype == torch.int8 else (4, 1024, 4)
        if target.hopper and len(layers) == 1 and weight.element_size() == 2 and not large:
            rows = 8  # All of o_proj's programs then fit beside attention's, and load their weights meanwhile.
        return Tiles(1, rows, depth, warps, 1, ptx=target.ptx)
    streams = _takes_few_path(x) and weight.dtype == x.dtype and x.shape[-1] % 8 == 0 and x.data_ptr() % 16 == 0
    if tokens <= warp.COLUMNS.value and streams and not invariant and (target.hopper or not large):
        warps, ahead = (8, 6 if len(layers) > 1 else 12) if target.hopper else (4, 8)
        return Tiles(warp.COLUMNS.value, warp.ROWS.value, 0, warps, ahead, ptx=target.ptx)
    block = 16 if tokens <= 16 else 64
    if torch.float32 in (x.dtype, weight.dtype) or not target.hopper:
        return Tiles(block, 32, 64, 4, 3 if target.hopper else 2, precision=dot_precision(x.dtype))
    if weight.dtype == torch.int8:
        # From 64 rows Triton takes wgmma, and in 3.6 that gave wrong sums of widened weights. Widening also orders the
        # inputs differently for each tile, so invariance keeps to one.
        return Tiles(16, 16, 256, 2, 5) if block == 16 and not invariant else Tiles(64, 32, 128, 4, 5)
    if tokens > 256 and len(weight) > 64:
        return Tiles(256, 128, 64, 8, 3)
    block = min(max(triton.next_power_of_2(tokens), 16), 64)
    if large or tokens > 64:
        return Tiles(block, 64, 128, 4, 4)
    if block > 16 and 2 * triton.cdiv(sum(len(layer.weight) for layer in layers), 64) <= target.processors:
        block //= 2  # Or half of the processors would be idle.
    depth, stages = (128, 5) if block == 64 else (256, 4)
    return Tiles(block, 64, depth, 4, stages, prefetch=tokens > 16 or len(layers) > 1)


def _prepared(
    x: Tensor, layers: Sequence[Dense], gain: Tensor | None = None, eps: float = 0.0
) -> tuple[list[Layer], int]:
    """With LoRA's first products done, and their rank. A layer with no adapter borrows another's, scaled by 0."""
    adapted = next((layer for layer in layers if layer.down is not None), None)
    if adapted is None or adapted.down is None:
        return [Layer(*layer[:3], None, None, 0.0) for layer in layers], 0
    (rank, k), tokens = adapted.down.shape, x.shape[:-1].numel()
    lenders = [adapted._replace(scaling=0.0) if layer.down is None else layer for layer in layers]
    narrow = x.new_empty(len(layers), tokens, rank, dtype=torch.float32)
    downs = tuple(lenders[part % len(layers)].down for part in range(3))
    launch(narrow_kernel, (rank, tokens, len(layers)), x, downs, gain, eps, narrow, k, 1024)
    parts = zip(layers, narrow, lenders, strict=True)
    return [Layer(*layer[:3], own, lender.up, float(lender.scaling)) for layer, own, lender in parts], rank


def linear(x: Tensor, layer: Dense, invariant: bool) -> Tensor:
    x, (n, k), tokens = x.contiguous(), layer.weight.shape, x.shape[:-1].numel()
    out, ((prepared,), rank) = x.new_empty(*x.shape[:-1], n), _prepared(x, [layer])
    tiles = replace(projection_tiles(x, [layer], invariant), rank=rank)
    launch(
        linear_kernel, (triton.cdiv(n, tiles.rows) * triton.cdiv(tokens, tiles.tokens),), x, prepared, out, tokens,
        n, k, tiles, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    results, half = (q.new_empty(q.shape), k.new_empty(k.shape)), cos.shape[-1]
    launch(
        rope_kernel, (q.shape[:-1].numel(),), *(x.contiguous() for x in (q, k, cos, sin)), *results,
        cos.numel() // half, q.shape[-1] // half // 2, k.shape[-1] // half // 2, half,
    )  # fmt: skip
    return results


def qkv_rope(
    x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor, layers: Sequence[Dense], invariant: bool
) -> tuple[Tensor, Tensor, Tensor]:
    x, gain, head = x.contiguous(), None if gain is None else gain.contiguous(), 2 * cos.shape[-1]
    q, k, v = (x.new_empty(*x.shape[:-1], len(layer.weight)) for layer in layers)
    heads, kv_heads, (prepared, rank) = q.shape[-1] // head, k.shape[-1] // head, _prepared(x, layers, gain, eps)
    tiles = projection_tiles(x, layers, invariant)
    tiles = replace(tiles, rows=math.gcd(tiles.rows, head), rank=rank)
    tokens = x.shape[:-1].numel()
    launch(
        qkv_kernel, (head // tiles.rows, heads + 2 * kv_heads, triton.cdiv(tokens, tiles.tokens)), x, *prepared,
        gain, cos.contiguous(), sin.contiguous(), q, k, v, eps,
        cos.shape[:-1].numel(), tokens, heads, kv_heads, head, x.shape[-1], tiles,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return q, k, v
