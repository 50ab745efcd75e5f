"""Choosing and launching the attention kernels."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import dot_precision, launch
from ..target import target_of
from .backward import attention_dkv_kernel, attention_dq_kernel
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


class Strides(NamedTuple):
    batch: int
    head: int
    token: int
    key: int = 0


def prefill_tiles(q: Tensor, mask: Mask) -> Tiles:
    if q.dtype == torch.float32:
        return Tiles(64, 32, 32, 4, 1)
    if not target_of(q.device).hopper:
        return Tiles(64, 32, 32, 4, 2)
    if mask.window is not None and mask.window <= SHORT_WINDOW:
        return Tiles(64, 32, 32, 4, 2, registers=80 if q.shape[3] <= 64 else None)
    return Tiles(64, 128 if q.shape[3] <= 64 else 64, 64, 4, 2, tma=True)


def decode_tiles(q: Tensor) -> Tiles:
    rows = SMALLEST_DOT
    if q.dtype == torch.float32 or not target_of(q.device).hopper:
        return Tiles(rows, 32, 0, 4, 2)
    return Tiles(rows, 128, 0, 4, 2)


def backward_tiles(q: Tensor) -> tuple[Tiles, Tiles]:
    """For the queries' gradient, and for the keys' and values'."""
    if q.dtype == torch.float32 or not target_of(q.device).hopper:
        return Tiles(32, 32, 0, 4, 1), Tiles(32, 32, 0, 4, 1)
    return Tiles(64, 64, 0, 4, 3), Tiles(64, 64, 0, 4, 2)


def precision_of(q: Tensor) -> str:
    """Three TF32 products are about as exact as one in fp32, which at large heads runs out of registers."""
    precision = dot_precision(q.dtype)
    return "tf32x3" if precision == "ieee" and q.dtype == torch.float32 and target_of(q.device).ptx else precision


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def arguments(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask
) -> tuple[tuple[Any, ...], tuple[Any, ...], dict[str, Any]]:
    """The inputs, sizes and constants that every attention kernel takes."""
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    (batch, heads, queries, head), (_, kv_heads, keys, _) = q.shape, k.shape
    bias = None if mask.bias is None else mask.bias.expand(batch, heads, queries, keys)
    inputs = (q, k, v, sinks.contiguous(), _dense(mask.key_start), _dense(mask.key_end), _dense(mask.key_mask), bias)
    strides = *(Strides(*x.stride()[:3]) for x in (q, k, v)), Strides(*((0,) * 4 if bias is None else bias.stride()))
    constants = {
        "HEADS": heads,
        "GROUP": heads // kv_heads,
        "HEAD": head,
        "BLOCK_D": max(triton.next_power_of_2(head), SMALLEST_DOT),
        "CAUSAL": mask.causal,
        "PRECISION": precision_of(q),
    }
    return inputs, (*strides, queries, keys, min(mask.window or keys, keys), scale), constants


def _tile_loader(x: Tensor, block: list[int]) -> TensorDescriptor | None:
    aligned = x.data_ptr() % 16 == 0 and all(s > 0 and s * x.element_size() % 16 == 0 for s in x.stride()[:3])
    return TensorDescriptor.from_tensor(x, block) if aligned else None


def _prefill(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask, out: Tensor, lse: Tensor
) -> None:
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
        merge(parts, part_lse, out, lse, queries)


def merge(parts: Tensor, part_lse: Tensor, out: Tensor, lse: Tensor, queries: int) -> None:
    tokens, heads, splits, head = parts.shape
    launch(
        attention_merge_kernel, (tokens, heads), parts, part_lse, out, lse, queries, splits,
        heads, head, triton.next_power_of_2(head), MOST_SPLITS, num_warps=2,
    )  # fmt: skip


def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask, out: Tensor, lse: Tensor) -> None:
    if scale <= 0:  # The kernels take a tile's maximum before they scale it.
        q, scale = q * scale, 1.0
    (_decode if q.shape[2] <= MOST_DECODE_QUERIES else _prefill)(q, k, v, sinks, scale, mask, out, lse)


def _queries_of_key_tiles(start: Tensor, end: Tensor, keys: int, tile: int) -> tuple[Tensor, Tensor]:
    """For each tile of keys, a range of queries outside which none sees it: [B, tiles] twice."""
    firsts = torch.arange(0, keys, tile, device=start.device, dtype=start.dtype).repeat(len(start), 1)
    lowest_start = start.flip(1).cummin(1).values.flip(1)
    first = torch.searchsorted(end.cummax(1).values, firsts, right=True, out_int32=True)
    return first, torch.searchsorted(lowest_start, firsts + tile, out_int32=True)


def backward(
    d_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (*_, key_mask, bias), (*_, bias_strides, queries, keys, _, _), constants = arguments(q, k, v, sinks, scale, mask)
    del constants["CAUSAL"]
    start, end = mask.ranges(q, k)
    start, end = (
        torch.where(start < end, bound, empty).int().contiguous() for bound, empty in ((start, keys), (end, 0))
    )
    (batch, heads, _, _), packed = q.shape, math.gcd(constants["GROUP"], 8)
    d_q, d_k, d_v, delta = torch.empty_like(out), k.new_empty(k.shape), v.new_empty(v.shape), torch.empty_like(lse)
    q, d_out = (x.transpose(1, 2).contiguous() for x in (q, d_out))
    shared = q, k.contiguous(), v.contiguous(), start, end, key_mask, bias, d_out, lse, delta
    by_query, by_key = backward_tiles(q)
    launch(
        attention_dq_kernel, (triton.cdiv(queries, by_query.rows // packed), heads // packed, batch),
        *shared, bias_strides, queries, keys, scale, out, d_q, **constants,
        PACKED=packed, BLOCK_M=by_query.rows, BLOCK_N=by_query.keys,
        num_warps=by_query.warps, num_stages=by_query.stages,
    )  # fmt: skip
    launch(
        attention_dkv_kernel, (triton.cdiv(keys, by_key.keys), k.shape[1], batch),
        *shared, bias_strides, queries, keys, scale, *_queries_of_key_tiles(start, end, keys, by_key.keys), d_k, d_v,
        **constants, BLOCK_M=by_key.rows, BLOCK_N=by_key.keys, num_warps=by_key.warps, num_stages=by_key.stages,
    )  # fmt: skip
    sink_weights = (sinks.float()[:, None] * math.log2(math.e) - lse).exp2()
    return d_q, d_k, d_v, -(sink_weights * delta).sum((0, 2)).to(sinks.dtype)
