"""A LoRA step on the 20b: rank 8 on attention, with AdamW."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from . import timed
from .harness import OURS, REPEATS, Figures, Run, peak_memory, timings


@contextmanager
def _training(model: Any, checkpointing: bool) -> Iterator[Any]:
    with timed.adapted(model) as wrapped, torch.enable_grad():
        if checkpointing:
            wrapped.gradient_checkpointing_enable()
        yield wrapped.train()


def lora_step(model: Any, length: int, checkpointing: bool = True, repeats: int = REPEATS, ids: Any = None) -> Figures:
    """Every contender gets the same tokens and adapters, so their losses can be compared."""
    with _training(model, checkpointing) as wrapped:
        weights = [weight for weight in wrapped.parameters() if weight.requires_grad]
        optimizer, losses = torch.optim.AdamW(weights, 1e-5), []
        ids = timed.prompts(model, 1, length) if ids is None else ids

        def step() -> None:
            loss = wrapped(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        (first_call,) = timings(step, ids.device, 1)
        with peak_memory(ids.device) as peak:
            speeds = [length / seconds for seconds in timings(step, ids.device, repeats)]
    if not all(x.isfinite().all() for x in (*losses, *weights)):
        raise ArithmeticError("the loss or the adapters are not finite")
    return ({"tok/s": speeds} | peak if speeds else {}) | {"s first call": first_call, "loss": losses[0].item()}


@contextmanager
def unshared(model: Any) -> Iterator[None]:
    """A hook would see the tokens that are skipped, so with one on the embeddings every row is computed whole."""
    with model.get_input_embeddings().register_forward_hook(lambda *_: None):
        yield


def _group_step(model: Any, prompt: int, own: int, shares: bool) -> Figures:
    torch.manual_seed(0)
    ids = torch.cat([timed.prompts(model, 1, prompt).expand(8, -1), timed.prompts(model, 8, own)], 1)
    with nullcontext() if shares else unshared(model):
        figures = lora_step(model, ids.numel(), ids=ids)
    return {"s": [ids.numel() / speed for speed in figures.pop("tok/s")]} | figures


def measure(run: Run) -> None:
    model = timed.built(run)
    for contender in timed.contenders(run, model, loss_only=True, strict=True):
        for length in (64,) if run.quick else (512, 4096):
            run.measure(f"{length} tokens", contender, lora_step, model, length)
            run.measure(f"{length} tokens, no checkpointing", contender, lora_step, model, length, False)
        for name in (OURS, f"{OURS}, not shared") if contender == OURS else ():
            run.measure("group step", name, _group_step, model, *((64, 8) if run.quick else (2048, 256)), name == OURS)


def measure_long(run: Run) -> None:
    model, lengths = timed.built(run), (128, 256) if run.quick else (32768, 131072)
    for contender in timed.contenders(run, model, loss_only=True, strict=True):
        for length in lengths if contender == OURS else lengths[:1]:
            run.measure(f"{length} tokens", contender, lora_step, model, length, repeats=2)
