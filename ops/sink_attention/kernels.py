"""Choosing and launching the attention kernels."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import dot_precision, launch
from ..target import target_of
from .decode import attention_decode_kernel, attention_merge_kernel
from .mask import Mask
from .prefill import attention_prefill_kernel

MOST_DECODE_QUERIES = 4
SHORT_WINDOW = 256
MOST_SPLITS = 32
FEWEST_KEYS_TO_SPLIT = 256
PROGRAMS_PER_PROCESSOR = 2
SMALLEST_DOT = 16


class Tiles(NamedTuple):
    rows: int
    keys: int
    edge_keys: int
    warps: int
    stages: int
    tma: bool = False
    registers: int | None = None


def prefill_tiles(q: Tensor, mask: Mask) -> Tiles:
    if q.dtype == torch.float32:
        return Tiles(64, 32, 32, 4, 1)
    if not target_of(q.device).hopper:
        return Tiles(64, 32, 32, 4, 2)
    if mask.window is not None and mask.window <= SHORT_WINDOW:
        return Tiles(64, 32, 32, 4, 3)
    return Tiles(64, 128 if q.shape[3] <= 64 else 64, 64, 4, 2, tma=True)


def decode_tiles(q: Tensor) -> Tiles:
    rows = SMALLEST_DOT
    if q.dtype == torch.float32 or not target_of(q.device).hopper:
        return Tiles(rows, 32, 0, 4, 2)
    return Tiles(rows, 128, 0, 4, 2)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def arguments(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask
) -> tuple[tuple[Any, ...], tuple[Any, ...], dict[str, Any]]:
    """The inputs, sizes and constants that every attention kernel takes."""
    if scale <= 0:  # The kernels take a tile's maximum before they scale it.
        q, scale = q * scale, 1.0
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    (batch, heads, queries, head), (_, kv_heads, keys, _) = q.shape, k.shape
    bias = None if mask.bias is None else mask.bias.expand(batch, heads, queries, keys)
    inputs = (q, k, v, sinks.contiguous(), _dense(mask.key_start), _dense(mask.key_end), _dense(mask.key_mask), bias)
    strides = (q.stride()[:3], k.stride()[:3], v.stride()[:3], (0,) * 4 if bias is None else bias.stride())
    constants = {
        "HEADS": heads,
        "GROUP": heads // kv_heads,
        "HEAD": head,
        "BLOCK_D": max(triton.next_power_of_2(head), SMALLEST_DOT),
        "CAUSAL": mask.causal,
        "PRECISION": dot_precision(q.dtype),
    }
    return inputs, (*strides, queries, keys, min(mask.window or keys, keys), scale), constants


def _tile_loader(x: Tensor, block: list[int]) -> TensorDescriptor | None:
    aligned = x.data_ptr() % 16 == 0 and all(s > 0 and s * x.element_size() % 16 == 0 for s in x.stride()[:3])
    return TensorDescriptor.from_tensor(x, block) if aligned else None


def _prefill(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask, out: Tensor, lse: Tensor) -> None:
    inputs, sizes, constants = arguments(q, k, v, sinks, scale, mask)
    batch, heads, queries, _ = q.shape
    tiles = prefill_tiles(q, mask)
    packed = math.gcd(constants["GROUP"], 8)
    loaders = [_tile_loader(x, [1, 1, tiles.keys, constants["BLOCK_D"]]) if tiles.tma else None for x in inputs[1:3]]
    launch(
        attention_prefill_kernel, (triton.cdiv(queries, tiles.rows // packed) * (heads // packed) * batch,),
        *inputs, out, lse, *sizes, *(loaders if all(loaders) else (None, None)), **constants,
        PACKED=packed, BLOCK_M=tiles.rows, BLOCK_N=tiles.keys, EDGE_N=tiles.edge_keys,
        num_warps=tiles.warps, num_stages=tiles.stages, **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip


def _decode(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask, out: Tensor, lse: Tensor) -> None:
    inputs, sizes, constants = arguments(q, k, v, sinks, scale, mask)
    (batch, heads, queries, head), (_, kv_heads, keys, _) = q.shape, k.shape
    tiles, tokens, reach = decode_tiles(q), batch * queries, min(mask.window or keys, keys)
    room = PROGRAMS_PER_PROCESSOR * target_of(q.device).processors // (tokens * kv_heads)
    splits = 1 if reach < FEWEST_KEYS_TO_SPLIT else max(min(room, MOST_SPLITS, triton.cdiv(reach, tiles.keys)), 1)
    parts, part_lse = out, lse
    if splits > 1:
        parts, part_lse = lse.new_empty(tokens, heads, splits, head), lse.new_empty(tokens * heads, splits)
    launch(
        attention_decode_kernel, (tokens, kv_heads, splits), *inputs, parts, part_lse, *sizes, **constants,
        BLOCK_M=max(triton.next_power_of_2(heads // kv_heads), tiles.rows), BLOCK_N=tiles.keys,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    if splits > 1:
        launch(
            attention_merge_kernel, (tokens, heads), parts, part_lse, out, lse, queries, splits,
            heads, head, constants["BLOCK_D"], MOST_SPLITS, num_warps=2,
        )  # fmt: skip


def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask, out: Tensor, lse: Tensor) -> None:
    (_decode if q.shape[2] <= MOST_DECODE_QUERIES else _prefill)(q, k, v, sinks, scale, mask, out, lse)
