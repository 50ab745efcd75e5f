"""Attention at gpt-oss's shape, and over a general grid."""

import functools
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gptoss_compile.ops.sink_attention.mask import Mask
from gptoss_compile.ops.sink_attention.reference import reference

from . import attention_peers as peers
from .attention_peers import Call, Problem
from .harness import OURS, Run, relative_error

CHECKED = 32  # The last queries.
LENGTHS = (1024, 4096, 8192, 32768, 131072)
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}


def ours(p: Problem) -> Call:
    return lambda: torch.ops.gptoss.sink_attention(*p[:4], causal=p.causal, window=p.window)


def problem(shape: tuple[int, ...], kv_heads: int, causal: bool, window: int | None, like: Tensor) -> Problem:
    batch, heads, length, size = shape
    q, k, v = (like.new_empty(batch, count, length, size).normal_() for count in (heads, kv_heads, kv_heads))
    return Problem(q, k, v, like.new_empty(heads).normal_(), causal, window)


def _compare(run: Run, case: str, p: Problem, contenders: Mapping[str, Callable[[Problem], Call]]) -> None:
    def error(name: str, result: Tensor) -> float:
        if "linear" in name:
            return relative_error(result[:, :, -CHECKED:], peers.linear_reference(p, CHECKED))
        sinks = p.sinks.float() - (1e4 if "no sinks" in name else 0)
        exact = reference(p.q[:, :, -CHECKED:].float(), p.k.float(), p.v.float(), sinks, None, Mask(p.causal, p.window))
        return relative_error(result[:, :, -CHECKED:], exact)

    length = p.q.shape[2]
    operations = 4 * p.q.numel() * (p.window or (length / 2 if p.causal else length))
    run.compare(
        case,
        {name: functools.partial(lambda make: [make(p)], make) for name, make in contenders.items()},
        error,
        lambda seconds: {"ms": seconds * 1e3, "TFLOP/s": operations / seconds / 1e12},
    )


def measure(run: Run) -> None:
    contenders = {
        OURS: ours,
        "cuDNN, no sinks": peers.cudnn,
        "flex, no sinks": peers.flex,
        "gpt-oss Triton": peers.gpt_oss,
        "SDPA, extra key": peers.sdpa_extra_key,
        "stock eager": peers.stock_eager,
    }
    like = torch.empty(0, dtype=torch.bfloat16, device=run.device)
    for window, length in itertools.product((None, 128), (256,) if run.quick else LENGTHS):
        case = f"{'window 128' if window else 'full'}, {length} tokens"
        _compare(run, case, problem((1, 64, length, 64), 8, True, window, like), contenders)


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
