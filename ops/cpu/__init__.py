"""Calling the C++ kernels beside this file. Inductor's builder compiles and caches them."""

import contextvars
import ctypes
import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from ..mxfp4 import BLOCK, powers

SOURCE = "".join(Path(__file__).with_name(name).read_text() for name in ("product.cpp", "attention.cpp"))
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MOST_DENSE_ROWS = 8  # With more, a processor that has bf16 instructions does better on PyTorch's product.
MOST_QUERIES = 4
_wanted = contextvars.ContextVar("wanted", default=True)


@contextmanager
def left_out() -> Iterator[None]:
    """Meanwhile the ops take their portable forms on this thread, so nothing waits for the C++ compiler."""
    token = _wanted.set(False)
    try:
        yield
    finally:
        _wanted.reset(token)


@functools.cache
def _library() -> ctypes.CDLL | None:
    from torch._inductor.codecache import CppCodeCache
    from torch._inductor.exc import CppCompileError, InvalidCxxCompiler

    try:
        return CppCodeCache.load(SOURCE)  # type: ignore[return-value]
    except (InvalidCxxCompiler, CppCompileError) as error:
        cause = str(error).partition("\n")[0]
        warnings.warn(f"gptoss_compile: C++ does not compile, so the CPU runs far more slowly: {cause}", stacklevel=2)
        return None


def is_built() -> bool:
    return _library() is not None


def serves(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in DTYPES and _wanted.get() and is_built()


def _are_plain(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype == torch.bfloat16 and tensor.is_contiguous() for tensor in tensors)


def serves_dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    few = x.is_cpu and x.dtype == torch.bfloat16 and x.shape[:-1].numel() <= MOST_DENSE_ROWS
    if not few or (bias is not None and not (_are_plain(bias) and bias.shape == weight.shape[:1])):
        return False
    return _are_plain(weight) and weight.shape[1:] == x.shape[-1:] and x.shape[-1] % BLOCK == 0 and serves(x)


def serves_attention(q: Tensor, k: Tensor, v: Tensor) -> bool:
    few = q.dtype == torch.bfloat16 and q.shape[2] <= MOST_QUERIES and q.shape[3] % BLOCK == 0
    return few and k.stride() == v.stride() and k.stride(3) == 1 and serves(q)


@functools.cache
def _factors() -> Tensor:
    return powers(torch.arange(256, device="cpu")) / 512


def _run(name: str, tensors: tuple[Tensor | None, ...], *numbers: float) -> None:
    pointers = [ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]
    typed = [ctypes.c_int64(n) if isinstance(n, int) else ctypes.c_double(n) for n in numbers]
    getattr(_library(), name)(*pointers, *typed, ctypes.c_int64(torch.get_num_threads()))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, where `serves_dense`."""
    rows, (outputs, inputs) = x.shape[:-1], weight.shape
    out = x.new_empty(*rows, outputs)
    _run("dense", (x.contiguous(), weight, bias, out), rows.numel(), outputs, inputs // BLOCK)
    return out


def attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, start: Tensor, end: Tensor, out: Tensor
) -> None:
    """`sink_attention` for what `Mask.ranges` gives, where `serves_attention`. `out` lies as [B, L, H, D]."""
    (batch, heads, queries, size), kv_heads = q.shape, k.shape[1]
    small = (x.contiguous() for x in (sinks.float(), start, end))
    tensors = q.transpose(1, 2).contiguous(), k, v, *small, out
    _run("attention", tensors, float(scale), batch, queries, kv_heads, heads // kv_heads, size, *k.stride()[:3])


def packed_linear(x: Tensor, chosen: Tensor, blocks: Tensor, scales: Tensor, bias: Tensor, terms: int) -> Tensor:
    """Each row of x through its expert's layer, in fp32. `chosen` is sorted, int64 and in range.

    The inputs keep 15 bits for each of the `terms`.
    """
    x = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    out = x.new_empty(len(x), terms, bias.shape[1])
    tensors = x, chosen, blocks.contiguous(), scales, _factors(), out
    _run("packed", tensors, *out.shape, scales.shape[2], *scales.stride())
    return (out.sum(1) if terms > 1 else out[:, 0]).add_(bias.index_select(0, chosen))
