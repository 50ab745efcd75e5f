"""Attention at gpt-oss's shape, and over a general grid."""

import functools
import itertools
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gptoss_compile.engine.batch import Batch
from gptoss_compile.engine.kv_cache import KVCache, Layout
from gptoss_compile.engine.sequence import Sequence
from gptoss_compile.hf.steps import CHUNK
from gptoss_compile.ops.attention.mask import Mask
from gptoss_compile.ops.attention.reference import reference

from . import attention_peers as peers
from .attention_peers import Call, Problem
from .harness import OURS, Run, relative_error

CHECKED = 32  # The last queries.
LENGTHS = (1024, 4096, 8192, 32768, 131072)
DECODES = ((1, 320), (8, 320), (64, 1024), (1, 32768))  # Rows and their keys.
LAYERS = 12
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}


def ours(p: Problem) -> Call:
    """As in a forward without a cache, and in training."""
    return lambda: torch.ops.gptoss.sink_attention(*p[:4], causal=p.causal, window=p.window)


def ours_cached(p: Problem) -> Call:
    """As in `generate`: a chunk at a time, by the kernel that the runtime chooses, and with the writes to the cache.

    The keys before the first query are in the cache already. The result is the last chunk's.
    """
    (rows, heads, keys, size), count = p.k.shape, p.q.shape[2]
    cache, past, chunks = (
        KVCache(Layout((p.window,), heads, size, p.q.dtype, p.q.device), slides=False),
        keys - count,
        [],
    )
    sequences = [Sequence([]) for _ in range(rows)]
    for sequence in sequences:
        cache.allocate(sequence, keys)
    for half, states in zip(cache.layer(0), (p.k, p.v), strict=True):
        half[:, cache.slots(sequences, 0, 0, past)] = states[:, :, :past].transpose(0, 1)
    for start in range(0, count, CHUNK):
        length = min(CHUNK, count - start)
        for sequence in sequences:
            sequence.past = past + start
        batch = Batch.over(cache, [(sequence, length) for sequence in sequences], False)
        by_token = (x[:, :, -count:].narrow(2, start, length).transpose(1, 2).contiguous() for x in p[:3])
        chunks.append((batch.attend(0, p.window), *(x.transpose(1, 2) for x in by_token)))

    def call() -> Tensor:
        for attend, *inputs in chunks:
            result = attend(*inputs, p.sinks, size**-0.5)
        return result

    return call


def problem(shape: tuple[int, ...], kv_heads: int, causal: bool, window: int | None, like: Tensor) -> Problem:
    batch, heads, length, size = shape
    q, k, v = (like.new_empty(batch, count, length, size).normal_() for count in (heads, kv_heads, kv_heads))
    return Problem(q, k, v, like.new_empty(heads).normal_(), causal, window)


def _compare(run: Run, case: str, p: Problem, contenders: Mapping[str, Callable[[Problem], Call]]) -> None:
    """A decode step cycles through several layers' caches."""

    def error(name: str, result: Tensor) -> float:
        if "linear" in name:
            return relative_error(result[:, :, -CHECKED:], peers.linear_reference(p, CHECKED))
        sinks = p.sinks.float() - (1e4 if "no sinks" in name else 0)
        exact = reference(p.q[:, :, -CHECKED:].float(), p.k.float(), p.v.float(), sinks, None, Mask(p.causal, p.window))
        return relative_error(result[:, :, -CHECKED:], exact)

    queries, keys = p.q.shape[2], p.k.shape[2]
    operations = 4 * p.q.numel() * (p.window or (keys - queries / 2 if p.causal else keys))
    copies = LAYERS if queries == 1 else 1
    run.compare(
        case,
        {n: functools.partial(lambda f: [f(p) for _ in range(copies)], make) for n, make in contenders.items()},
        error,
        lambda times: {"ms": [t * 1e3 for t in times], "TFLOP/s": operations / statistics.median(times) / 1e12},
    )


def measure(run: Run) -> None:
    contenders = {
        OURS: ours_cached,
        f"{OURS}, no cache": ours,
        "cuDNN, no sinks": peers.cudnn,
        "flex, no sinks": peers.flex,
        "gpt-oss Triton": peers.gpt_oss,
        "SDPA, extra key": peers.sdpa_extra_key,
        "stock eager": peers.stock_eager,
    }
    like = torch.empty(0, dtype=torch.bfloat16, device=run.device)
    for window, kind in ((None, "full"), (128, "window 128")):
        for rows, keys in ((2, 160),) if run.quick else DECODES:
            p = problem((rows, 64, keys, 64), 8, True, window, like)
            case, step = f"{kind}, decode, batch {rows}, {keys} keys", p._replace(q=p.q[:, :, -1:].contiguous())
            _compare(run, case, step, {OURS: ours_cached, "SDPA, no sinks": peers.sdpa_decode})
        for length in (256,) if run.quick else LENGTHS:
            _compare(run, f"{kind}, {length} tokens", problem((1, 64, length, 64), 8, True, window, like), contenders)


def measure_grid(run: Run) -> None:
    """A linear-time method's TFLOP/s count the work of the softmax attention that it would replace."""
    contenders = {
        OURS: ours,
        "SDPA, no sinks": peers.sdpa,
        "linear, PyTorch": peers.linear,
        "linear, fla": peers.flash_linear_attention,
    }
    forms = [(name, 16, 16) for name in PRECISIONS] + [("bf16", 32, 8)]
    lengths, before = (128,) if run.quick else (1024, 4096, 16384), torch.backends.cuda.matmul.fp32_precision
    try:
        for (name, heads, kv_heads), size, length, causal in itertools.product(
            forms, (64, 128), lengths, (True, False)
        ):
            if length > 4096 and (name, heads) != ("bf16", 16):
                continue
            torch.backends.cuda.matmul.fp32_precision = "tf32" if name == "tf32" else "ieee"
            like = torch.empty(0, dtype=PRECISIONS[name], device=run.device)
            case = f"{name}, {heads}/{kv_heads} heads of {size}, {length}, {'causal' if causal else 'non-causal'}"
            _compare(run, case, problem((4, heads, length, size), kv_heads, causal, None, like), contenders)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
