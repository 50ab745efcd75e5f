"""The residual add and RMSNorm at gpt-oss's width."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gptoss_compile.ops.norm.reference import reference

from .harness import OURS, Calls, Run, relative_error, require_cuda

WIDTH, EPS = 2880, 1e-5
_inductor = torch.compile(reference, dynamic=False)


def _liger(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
    require_cuda(x.device)
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    return fused_add_rms_norm_forward(x, residual, weight, eps, 0.0, "gemma")


def _compare(run: Run, tokens: int) -> None:
    inputs = torch.randn(32 if tokens <= 512 else 4, 2, tokens, WIDTH, device=run.device).bfloat16()
    weight = torch.randn(WIDTH, device=run.device).bfloat16()
    exact = reference(inputs[0, 0].float(), inputs[0, 1].float(), weight, EPS)[0]

    def calls(function: Callable[..., Any]) -> Calls:
        return [functools.partial(function, x.clone(), residual.clone(), weight, EPS) for x, residual in inputs]

    contenders = {OURS: torch.ops.gptoss.add_rms_norm, "Inductor": _inductor, "Liger": _liger}
    prepared = {name: functools.partial(calls, function) for name, function in contenders.items()}
    run.compare(f"{tokens} tokens", prepared, lambda _, result: relative_error(result[0], exact))


def measure(run: Run) -> None:
    for tokens in (1, 64) if run.quick else (1, 8, 64, 512, 4096, 16384):
        _compare(run, tokens)
