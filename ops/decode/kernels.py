"""Choosing and launching the kernels of the generation step's ops."""

import math
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from .. import warp
from ..add_rms_norm.kernel import WIDEST_BLOCK
from ..launch import dot_precision, launch
from ..target import target_of
from .projection import linear_kernel, qkv_kernel, rope_store_kernel
from .router import norm_logits_kernel, top_k_kernel

LARGE = 32 << 20  # Bytes of weights that give every processor many tiles, as lm_head does.


@dataclass(frozen=True)
class Tiles:
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    precision: str = "ieee"
    ptx: bool = True


def _takes_few_path(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and target_of(x.device).ptx


def projection_tiles(x: Tensor, weights: list[Tensor]) -> Tiles:
    tokens, target, large = x.shape[:-1].numel(), target_of(x.device), sum(w.nbytes for w in weights) > LARGE
    if tokens == 1:
        return Tiles(1, 4, 1024, 4, 1)
    aligned = x.shape[-1] % 8 == 0 and all(t.data_ptr() % 16 == 0 for t in (x, *weights))
    if tokens <= warp.COLUMNS.value and _takes_few_path(x) and aligned and not large:
        return Tiles(warp.COLUMNS.value, warp.ROWS.value, 0, 4, 8, ptx=target.ptx)
    block = 16 if tokens <= 16 else 64
    if x.dtype == torch.float32 or not target.hopper:
        return Tiles(block, 32, 64, 4, 2, dot_precision(x.dtype))
    if large:
        return Tiles(block, 64, 128, 4, 4)
    return Tiles(block, 64, 256, 4, 4) if block == 16 else Tiles(block, 64, 128, 4, 5)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, (n, k) = x.contiguous(), weight.shape
    out, tiles = x.new_empty(*x.shape[:-1], n), projection_tiles(x, [weight])
    launch(
        linear_kernel, (triton.cdiv(n, tiles.rows),), x, weight, bias, out, x.numel() // k, n, k, tiles,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


def _targets(q: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[object, ...]:
    if keys.stride() != values.stride() or keys.stride()[2:] != (keys.shape[3], 1):
        raise ValueError("keys and values must have the same strides, with each head's slots adjacent")
    return cos.contiguous(), sin.contiguous(), slots.contiguous(), q, keys, values, keys.stride()[:2]


def rope_store(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    out, (_, kv_heads, _, head) = q.new_empty(q.shape), keys.shape
    launch(
        rope_store_kernel, (slots.numel(),), *_targets(out, cos, sin, keys, values, slots),
        (q.contiguous(), k.contiguous(), v.contiguous()), q.shape[1], q.shape[2] // head, kv_heads, head,
    )  # fmt: skip
    return out


def qkv_rope_store(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
) -> Tensor:
    out, (_, kv_heads, _, head) = x.new_empty(*x.shape[:-1], len(weights[0])), keys.shape
    x, heads = x.contiguous(), len(weights[0]) // head
    tiles = projection_tiles(x, weights)
    tiles = replace(tiles, rows=math.gcd(tiles.rows, head))
    launch(
        qkv_kernel, (head // tiles.rows, heads + 2 * kv_heads), x, tuple(weights),
        None if biases[0] is None else tuple(biases), *_targets(out, cos, sin, keys, values, slots),
        x.shape[1], slots.numel(), heads, kv_heads, head, x.shape[2], tiles,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


def norm_fits(x: Tensor) -> bool:
    return x.shape[-1] <= WIDEST_BLOCK


def norm_logits(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, router: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (experts, width), tokens = router.shape, x.shape[:-1].numel()
    normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
    logits, step = x.new_empty(tokens, experts, dtype=torch.float32), 1 if tokens == 1 else 4
    launch(
        norm_logits_kernel, (triton.cdiv(experts, step), tokens), x.contiguous(), residual.contiguous(), weight,
        router, bias, normed, total, logits, eps, experts, width, triton.next_power_of_2(width), step, num_warps=8,
    )  # fmt: skip
    return normed, total, logits


def top_k_softmax(logits: Tensor, top_k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights, indices = (logits.new_empty(tokens, top_k, dtype=kind) for kind in (dtype, torch.int64))
    launch(top_k_kernel, (tokens,), logits, weights, indices, experts, top_k, num_warps=1 if experts <= 32 else 8)
    return weights, indices
