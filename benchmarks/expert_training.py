"""Changing the experts themselves: quantization-aware training, and a merge that rounds."""

import contextlib
import inspect
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Mxfp4Config

from gptoss_compile import from_pretrained, optimize, report
from gptoss_compile.cli import SMALL_MODEL
from gptoss_compile.ops.packed import is_packed
from gptoss_compile.passes.experts import WEIGHTS
from gptoss_compile.weights.experts import experts_of

from . import timed
from .harness import GIB, OURS, Figures, Run, free_memory, peak_memory, timings

TRAINED_LAYERS, CAP_GIB = 4, 24
SMALL_STEPS, SMALL_BATCH, SMALL_LENGTH = 100, 4, 64


def _weights(model: Any) -> list[Any]:
    return [getattr(experts, name) for experts in experts_of(model) for name in WEIGHTS]


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor) -> Tensor:
    with torch.enable_grad():
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def _qat_step(model: Any, length: int) -> Figures:
    """The trained layers are spread evenly from the first, so the backward runs through every layer."""
    optimize(model, experts="qat", loss_only=True, strict=True).requires_grad_(False).gradient_checkpointing_enable()
    layers = experts_of(model.train())
    trained = [p.requires_grad_() for e in layers[:: max(len(layers) // TRAINED_LAYERS, 1)] for p in e.parameters()]
    optimizer, before = torch.optim.AdamW(trained, 1e-4, fused=True), trained[0].blocks[:4].clone()
    ids, losses = timed.prompts(model, 1, length), []
    (first_call,) = timings(lambda: losses.append(_step(model, optimizer, ids)), ids.device, 1)
    with peak_memory(ids.device) as peak:
        times = timings(lambda: losses.append(_step(model, optimizer, ids)), ids.device, 5)
    if not losses[-1].isfinite() or torch.equal(trained[0].blocks[:4], before):
        raise ArithmeticError("the loss is not finite, or the packed experts did not change")
    note = f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}"
    return {"tok/s": [length / seconds for seconds in times], "s first call": first_call, "note": note} | peak


@contextlib.contextmanager
def _capped(run: Run) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if run.device.type == "cuda":
            free_memory(run.device)
            undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0, index := run.device.index or 0)
            torch.cuda.set_per_process_memory_fraction(min(CAP_GIB * GIB / torch.cuda.mem_get_info(index)[1], 1), index)
        run.capped = True
        yield
    run.capped = False


def _merge(model: Any) -> Figures:
    import peft

    targets = [f"mlp.experts.{name}" for name in WEIGHTS]
    wrapped = peft.get_peft_model(
        optimize(model, experts="mxfp4"), peft.LoraConfig(r=8, target_modules=[], target_parameters=targets)
    )
    for name, factor in wrapped.named_parameters():
        if "lora_B" in name:
            factor.normal_(std=0.01)
    before = [weight.blocks[0, :8].clone() for weight in _weights(model)]
    with peak_memory(model.device) as peak, warnings.catch_warnings(action="ignore"):
        (seconds,) = timings(wrapped.merge_and_unload, model.device, 1)
    if not all(is_packed(w) and not w.blocks[0, :8].equal(old) for w, old in zip(_weights(model), before, strict=True)):
        raise ArithmeticError("a weight was left dense, or as it was")
    return {"s": seconds} | peak


def measure(run: Run) -> None:
    length = 64 if run.quick else 4096
    run.measure(f"qat, {TRAINED_LAYERS} layers, {length} tokens", OURS, lambda: _qat_step(timed.built(run), length))
    with _capped(run):
        run.measure(f"merge into all experts, in {CAP_GIB} GiB", OURS, lambda: _merge(timed.built(run)))


def _loss_in_stock(model: Any, text: Tensor) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        dense = Mxfp4Config(dequantize=True)
        stock = AutoModelForCausalLM.from_pretrained(folder, quantization_config=dense).to(text.device, model.dtype)
        return stock(text, labels=text).loss.item()


def _trained_small(experts: str, rate: float, text: Tensor) -> Any:
    model = from_pretrained(SMALL_MODEL, experts=experts, dtype=torch.float32, device_map=text.device)
    optimizer = torch.optim.AdamW([w.requires_grad_() for w in _weights(model.requires_grad_(False))], rate, fused=True)
    for rows in torch.randint(len(text), (SMALL_STEPS, SMALL_BATCH), generator=torch.Generator().manual_seed(0)):
        _step(model, optimizer, text[rows])
    return model


def _small_losses(experts: str, rate: float, text: Tensor) -> Figures:
    model = _trained_small(experts, rate, text)
    figures = {"loss": model(text, labels=text).loss.item()}
    if experts == "qat":
        if report(model).misses or abs((saved := _loss_in_stock(model, text)) - figures["loss"]) > 1e-4:
            raise ArithmeticError("training left our ops, or stock gives another loss on what was saved")
        return figures | {"saved": saved}
    with warnings.catch_warnings(action="ignore"):
        return figures | {"saved": _loss_in_stock(optimize(model, experts="mxfp4"), text)}


def measure_small(run: Run) -> None:
    """The experts of the small model learn the source of a module. Losses are over all of that text."""
    ids = AutoTokenizer.from_pretrained(SMALL_MODEL)(inspect.getsource(textwrap), return_tensors="pt").input_ids
    text = ids[0].unfold(0, SMALL_LENGTH, SMALL_LENGTH).to(run.device)
    untrained = from_pretrained(SMALL_MODEL, dtype=torch.float32, device_map=run.device)
    run.record("before training", OURS, loss=untrained(text, labels=text).loss.item())
    for rate in (2e-5, 2e-4, 2e-3):
        for experts in ("qat", "dense"):
            run.measure(f"{SMALL_STEPS} steps at {rate:g}", f"{OURS}, {experts}", _small_losses, experts, rate, text)
