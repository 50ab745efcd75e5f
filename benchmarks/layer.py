"""A backbone of one decoder layer with full attention, through its plain forward."""

import copy
import functools

import torch
from transformers import GptOssModel

from gptoss_compile import optimize
from gptoss_compile.diagnostics.accuracy import median_error

from . import models, timed
from .harness import OURS, TOLERANCE, Figures, Run, require_memory

CHECKED = 274  # Tokens.
STOCK_BYTES = 64 * 2 * 4  # For each query and key: four bf16 copies of the scores of 64 heads.


def measure(run: Run) -> None:
    """Wall time, so that the host's overhead counts."""
    model = models.build(
        "20b", run.device, kind=GptOssModel, num_hidden_layers=1, layer_types=["full_attention"], vocab_size=8
    )
    stock = timed.as_stock(copy.deepcopy(model))
    contenders = {OURS: optimize(model), "stock eager": stock, "stock compiled": torch.compile(stock)}

    def figures(name: str, x: torch.Tensor) -> Figures:
        if name != OURS and x.shape[1] > CHECKED:
            require_memory(STOCK_BYTES * x.shape[1] ** 2 / (1 if contenders[name] is stock else 2), run.device)
        call = functools.partial(contenders[name], inputs_embeds=x, use_cache=False)
        expected = stock(inputs_embeds=x[:, :CHECKED], use_cache=False)[0]
        if not (error := median_error(call()[0][:, :CHECKED], expected)) < TOLERANCE:
            raise ArithmeticError(f"{name} is off by {error:.1%}")
        return timed.latency(call, run.device, 3 if run.quick else 21)

    for tokens in (26,) if run.quick else (1, 26, 60, CHECKED, 16384):
        x = torch.randn(1, tokens, model.config.hidden_size, device=run.device).bfloat16()
        for name in contenders:
            run.measure(f"{tokens} tokens", name, figures, name, x)
