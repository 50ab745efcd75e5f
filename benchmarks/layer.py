"""A backbone of one decoder layer with full attention, through its plain forward."""

import copy
import functools
from typing import Any

import torch
from transformers import GptOssModel

from gptoss_compile import optimize
from gptoss_compile.diagnostics.accuracy import median_error

from . import models
from .harness import OURS, TOLERANCE, Run, require_memory, wall_seconds

STOCK_BYTES = 64 * 2 * 4  # For each query and key: four bf16 copies of the scores of 64 heads.


def measure(run: Run) -> None:
    """Wall time, so that the host's overhead counts."""
    model = models.build(
        "20b", run.device, kind=GptOssModel, num_hidden_layers=1, layer_types=["full_attention"], vocab_size=8
    )
    stock: Any = models.expanded(copy.deepcopy(model))
    contenders = {OURS: optimize(model), "stock eager": stock, "stock compiled": torch.compile(stock)}
    for tokens in (26,) if run.quick else (1, 26, 60, 274, 16384):
        x = torch.randn(1, tokens, model.config.hidden_size, device=run.device).bfloat16()
        expected = stock(inputs_embeds=x[:, :274], use_cache=False)[0]
        for name, runner in contenders.items():
            with run.attempt(f"{tokens} tokens", name):
                require_memory(
                    0 if name == OURS else STOCK_BYTES * tokens**2 / (1 if runner is stock else 2), run.device
                )
                call = functools.partial(runner, inputs_embeds=x, use_cache=False)
                if not (error := median_error(call()[0][:, :274], expected)) < TOLERANCE:
                    raise ArithmeticError(f"{name} is off by {error:.1%}")
                run.record(
                    f"{tokens} tokens", name, **{"ms": 1e3 * wall_seconds(call, run.device, 3 if run.quick else 21)}
                )
