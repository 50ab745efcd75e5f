"""A LoRA step on the 20b: rank 8 on attention, with checkpointing and AdamW."""

from typing import Any

import torch

from gptoss_compile import optimize, restore

from . import models
from .harness import GIB, OURS, Run, peak_memory, require_memory, wall_seconds


def _step(run: Run, model: Any, contender: str, length: int) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5)
    torch.manual_seed(length)  # So that the contenders' losses can be compared.
    ids, losses = torch.randint(model.config.vocab_size, (1, length), device=run.device), []

    def step() -> None:
        losses.append(model(input_ids=ids, labels=ids, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()

    with run.attempt(f"{length} tokens", contender), torch.enable_grad():
        require_memory(0, run.device)
        first = {"s first step": wall_seconds(step, run.device, 1)}
        with peak_memory(run.device) as peak:
            seconds = wall_seconds(step, run.device, 3 if length <= 4096 and contender == OURS else 1)
        if not all(p.isfinite().all() for p in (*losses, *optimizer.param_groups[0]["params"])):
            raise ArithmeticError("the loss or the adapters are not finite")
        run.record(f"{length} tokens", contender, **{"tok/s": length / seconds}, **peak, **first, loss=losses[0].item())


def measure(run: Run) -> None:
    import peft

    require_memory(0 if run.quick else 17 * GIB, run.device)
    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    model = peft.get_peft_model(models.build("tiny" if run.quick else "20b", run.device), adapters).train()
    model.gradient_checkpointing_enable()
    lengths = (64,) if run.quick else (4096, 32768, 131072)
    optimize(model, loss_only=True, strict=True)
    for length in lengths:
        _step(run, model, OURS, length)
    with run.attempt("all cases", "stock"):
        require_memory(0 if run.quick else 28 * GIB, run.device)
        restore(model)
        for length in lengths[:2]:
            _step(run, model, "stock", length)
