"""Products on a CPU, through the C++ kernel beside this file. Inductor's builder compiles and caches it."""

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

SOURCE = Path(__file__).with_name("product.cpp").read_text()
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MOST_DENSE_ROWS = 8  # With more, a processor that has bf16 instructions does better on PyTorch's product.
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


def serves_dense(x: Tensor, weight: Tensor) -> bool:
    few = x.dtype == weight.dtype == torch.bfloat16 and x.shape[:-1].numel() <= MOST_DENSE_ROWS
    fits = weight.is_cpu and weight.is_contiguous() and weight.shape[1:] == x.shape[-1:] and x.shape[-1] % BLOCK == 0
    return few and fits and serves(x)


@functools.cache
def _factors() -> Tensor:
    return powers(torch.arange(256, device="cpu")) / 512


def _run(name: str, tensors: tuple[Tensor, ...], *sizes: int) -> None:
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    getattr(_library(), name)(*pointers, *map(ctypes.c_int64, (*sizes, torch.get_num_threads())))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, where `serves_dense`."""
    ordered = x.reshape(-1, BLOCK // 2, 2).mT.to(torch.float32, memory_format=torch.contiguous_format)
    out = ordered.new_empty(*x.shape[:-1], len(weight))
    _run("dense", (ordered, weight, out), x.shape[:-1].numel(), len(weight), x.shape[-1] // BLOCK)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def packed_linear(x: Tensor, chosen: Tensor, blocks: Tensor, scales: Tensor, bias: Tensor, terms: int) -> Tensor:
    """Each row of x through its expert's layer, in fp32. `chosen` is sorted, int64 and in range.

    The inputs keep 15 bits for each of the `terms`.
    """
    x = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    out = x.new_empty(len(x), terms, bias.shape[1])
    tensors = x, chosen, blocks.contiguous(), scales, _factors(), out
    _run("packed", tensors, *out.shape, scales.shape[2], *scales.stride())
    return (out.sum(1) if terms > 1 else out[:, 0]).add_(bias.index_select(0, chosen))
