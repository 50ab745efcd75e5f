"""Calling the C++ kernels beside this file. They take bf16, fp16 and fp32, compute in fp32, and round once.

Each is row-invariant: a row's bits depend neither on the other rows, nor on its place among them, nor on the number of
threads. None records a gradient.
"""

import contextvars
import ctypes
import functools
import mmap
import struct
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from . import build

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
CODES = {dtype: code for code, dtype in enumerate((*DTYPES, torch.int8, torch.uint8, torch.int64, torch.int32))}
HUGE_PAGE_BYTES = 2 << 20
Tensors = tuple[Tensor | None, ...]
_wanted = contextvars.ContextVar("wanted", default=True)
_calls = contextvars.ContextVar[list[Callable[[], object]] | None]("calls", default=None)


@contextmanager
def left_out() -> Iterator[None]:
    """Meanwhile the ops take their portable forms on this thread, so nothing waits for the C++ compiler."""
    token = _wanted.set(False)
    try:
        yield
    finally:
        _wanted.reset(token)


@contextmanager
def recorded(calls: list[Callable[[], object]]) -> Iterator[None]:
    """Meanwhile each kernel that this thread runs is added to `calls`, with the addresses that it was given."""
    token = _calls.set(calls)
    try:
        yield
    finally:
        _calls.reset(token)


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return build.load()
    except build.BuildError as error:
        warnings.warn(f"gptoss_compile: without its kernels, the CPU runs far more slowly: {error}", stacklevel=2)
        return None


def is_built() -> bool:
    return _library() is not None


def serves(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in DTYPES and _wanted.get() and is_built()


def _is_plain(x: Tensor) -> bool:
    """A subclass, such as a quantized weight, may have no memory of its own."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu


def prefer_huge_pages(weight: Tensor) -> None:
    """Ask Linux for huge pages where it has yet to read a mapped weight in. Small ones miss the TLB often."""
    if sys.platform == "linux" and _is_plain(weight) and weight.is_contiguous() and weight.nbytes >= HUGE_PAGE_BYTES:
        before = weight.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(weight.data_ptr() - before), ctypes.c_size_t(weight.nbytes + before)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    shape = weight.shape
    if len(shape) != 2 or not x.dim() or shape[1] != x.shape[-1] or not (_is_plain(weight) and weight.is_contiguous()):
        return False
    if bias is not None and not (_is_plain(bias) and bias.shape == (shape[0],) and bias.is_floating_point()):
        return False
    return weight.dtype in (x.dtype, torch.float32, torch.int8)


def serves_dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return x.is_cpu and _fits(x, weight, bias) and serves(x)


def serves_attention(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.dtype == k.dtype == v.dtype and serves(q)


def floats(x: Tensor) -> Tensor:
    """Contiguous, and in a dtype that the kernels read."""
    if x.dtype in DTYPES:
        return x.contiguous()
    if not x.is_floating_point():
        raise TypeError(f"the CPU kernels need floats here, not {x.dtype}")
    return x.float().contiguous()


def _call(name: str, fields: bytes) -> None:
    if not getattr(_library(), name)(struct.pack("q", torch.get_num_threads()) + fields):
        raise MemoryError(f"{name}: there is no memory for the kernel's scratch space")


def run(name: str, tensors: Tensors, sizes: tuple[int, ...], *reals: float) -> None:
    """Fills the fields of the kernel's struct in order, which is much quicker than ctypes' conversion of arguments."""
    words: list[int] = []
    for tensor in tensors:
        if tensor is None:
            words += 0, 0
        elif tensor.is_cpu and ((address := tensor.data_ptr()) or not tensor.numel()):
            words += address, CODES[tensor.dtype]
        else:
            raise ValueError(f"{name}: a {type(tensor).__name__} on {tensor.device} has no memory on the CPU")
    _call(name, fields := struct.pack(f"{len(words) + len(sizes)}q{len(reals)}d", *words, *sizes, *reals))
    if (calls := _calls.get()) is not None:
        calls.append(functools.partial(_call, name, fields))


def _refusal(name: str, **tensors: Tensor | None) -> ValueError:
    given = ", ".join(f"{key} {x.dtype} {list(x.shape)}" for key, x in tensors.items() if x is not None)
    return ValueError(f"{name}: the CPU kernel does not take {given}")


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """`F.linear`, where `serves_dense`. An int8 weight has `scales` [N]. The result has `dtype`, or else x's."""
    scaled = weight.dtype != torch.int8 if scales is None else scales.shape == weight.shape[:1]
    if not (scaled and _fits(x, weight, bias) and x.dtype in DTYPES and (dtype is None or dtype in DTYPES)):
        raise _refusal("linear", x=x, weight=weight, bias=bias, scales=scales)
    rows, (outputs, inputs) = x.shape[:-1], weight.shape
    out = x.new_empty((*rows, outputs), dtype=dtype)
    scales, bias = None if scales is None else floats(scales), None if bias is None else floats(bias)
    run("linear", (x.contiguous(), weight, scales, bias, out), (rows.numel(), outputs, inputs))
    return out


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normed sum, and the sum. Without a residual, that is x."""
    shape = x.shape
    matched = residual is None or (residual.shape == shape and residual.dtype in DTYPES)
    if not (matched and shape and weight.shape == (shape[-1],) and x.dtype in DTYPES):
        raise _refusal("add_rms_norm", x=x, residual=residual, weight=weight)
    dense, total = x.contiguous(), None
    if residual is not None:
        total = torch.empty_like(dense, dtype=None if residual.dtype == x.dtype else torch.float32)
        residual = residual.contiguous()
    normed = torch.empty_like(dense if total is None else total)
    run("add_rms_norm", (dense, residual, floats(weight), normed, total), (shape[:-1].numel(), shape[-1]), eps)
    return normed, x if total is None else total


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on x [B, L, heads * D], with cos and sin [B or 1, L, D / 2]."""
    (batch, length, width), (tables, positions, half) = x.shape, cos.shape
    matched = tables in (1, batch) and positions == length and sin.shape == cos.shape
    if not (matched and half and width % (2 * half) == 0 and x.dtype in DTYPES):
        raise _refusal("rotate", x=x, cos=cos, sin=sin)
    out = torch.empty_like(x := x.contiguous())
    run("rotate", (x, floats(cos), floats(sin), out), (batch * length, tables * length, width // (2 * half), half))
    return out


def top_k_softmax(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The softmax of each row's best logits, and their indices. The best is first, and a tie goes to the lower."""
    rows, experts = logits.shape[:-1], logits.shape[-1]
    if not (0 <= top_k <= experts and logits.dtype in DTYPES):
        raise _refusal(f"top_k_softmax of {top_k}", logits=logits)
    weights, indices = logits.new_empty((*rows, top_k)), logits.new_empty((*rows, top_k), dtype=torch.int64)
    run("top_k_softmax", (logits.contiguous(), weights, indices), (rows.numel(), experts, top_k))
    return weights, indices


def _by_query(bounds: Tensor, shape: tuple[int, int]) -> Tensor:
    return (bounds if bounds.shape == shape else bounds.expand(shape)).long().contiguous()


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, out: Tensor, seen: Tensors, paging: tuple[int, ...]
) -> None:
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    matched = k.shape == v.shape == (batch, kv_heads, keys, size) and kv_heads and heads % kv_heads == 0
    laid = out.is_contiguous() and out.shape[:2] == (batch, queries) and out.numel() == q.numel()
    laid = laid or (out.shape == q.shape and out.transpose(1, 2).is_contiguous())
    typed = q.dtype == k.dtype == v.dtype and q.dtype in DTYPES and out.dtype in DTYPES
    if not (matched and laid and typed and sinks.shape == (heads,)):
        raise _refusal("attention", q=q, k=k, v=v, sinks=sinks, out=out)
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    sizes = batch, queries, keys, kv_heads, heads // kv_heads, size, *paging
    strides = *q.stride()[:3], *k.stride()[:3], *v.stride()[:3]
    run("attention", (q, k, v, floats(sinks), out, *seen), sizes + strides, scale)


def attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, start: Tensor, end: Tensor, out: Tensor
) -> None:
    """`sink_attention` for what `Mask.ranges` gives, where `serves_attention`. `out` lies as [B, L, H, D].

    A query's bits depend on the keys that it sees and on their order, but not on where they lie.
    """
    bounds = (_by_query(bound, (q.shape[0], q.shape[2])) for bound in (start, end))
    _attend(q, k, v, sinks, scale, out, (*bounds, None, None, None), (0,) * 4)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    scale: float,
    table: Tensor,
    window: int | None,
    keys: Tensor,
    values: Tensor,
    kv_pointers: Tensor,
    block_table: Tensor,
    stores: bool,
) -> Tensor:
    """`_paged_attention` with a cache, where `serves_attention`. It reads the pages in place, to `attention`'s bits."""
    (batch, heads, queries, size), shape, strides = q.shape, keys.shape, keys.stride()
    paged = values.shape == shape and values.stride() == strides and (shape[0], shape[2]) == (k.shape[1], size)
    paged = paged and strides[1:] == (size, 1) and keys.dtype == values.dtype == k.dtype and k.shape[2] == queries
    if not (
        paged and table.shape == (batch * queries, 6) and (kv_pointers.shape, kv_pointers.dtype) == ((3,), torch.int64)
    ):
        raise _refusal("paged_attention", q=q, k=k, table=table, keys=keys, values=values)
    out = q.new_empty((batch, queries, heads, size))
    seen = None, None, table.long().contiguous(), kv_pointers.contiguous(), block_table.int()
    _attend(q, k, v, sinks, scale, out, seen, (window or 0, stores, len(block_table), seen[-1].stride(0)))
    return out.transpose(1, 2)
