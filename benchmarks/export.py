"""The optimized 20b under the user's own `torch.export` and `torch.compile`, beside its own route."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from gptoss_compile import optimize
from gptoss_compile.diagnostics.accuracy import median_error

from . import timed
from .harness import OURS, REPEATS, Figures, Run, peak_memory, synchronize, timings

EXPORTED, COMPILED = f"{OURS} exported", f"{OURS} compiled"
CHECKED = 128  # Tokens.
# 24 random bf16 layers are 44% off fp32, and unrelated logits 141% apart. The tests apply the accuracy rule.
TOLERANCE = 1.0


def _forward(make: Callable[[], Any], inputs: dict[str, Any], expected: Tensor) -> Figures:
    ids, started = inputs["input_ids"], time.perf_counter()
    runner = make()
    error = median_error(runner(**inputs).logits[:, -CHECKED:], expected)
    first_call = time.perf_counter() - started
    if not error < TOLERANCE:
        raise ArithmeticError(f"the logits are off by {error:.1%}")
    with peak_memory(ids.device) as peak:
        times = timings(lambda: runner(**inputs), ids.device, 3 * REPEATS)
    speeds = [ids.numel() / seconds for seconds in times]
    return {"tok/s": speeds} | peak | {"s first call": first_call, "% off": 100 * error}


class _Clock(transformers.TrainerCallback):
    def __init__(self, device: torch.device) -> None:
        self.device, self.times = device, [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        synchronize(self.device)
        self.times.append(time.perf_counter())


def _trainer(model: Any, ids: Tensor, compiles: bool) -> Figures:
    """Rank-8 LoRA on attention, with checkpointing."""
    data, steps = [{"input_ids": ids[0].cpu(), "labels": ids[0].cpu()}], 2 + REPEATS
    with timed.adapted(model, task_type="CAUSAL_LM") as wrapped, tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,
            gradient_checkpointing=True,
            torch_compile=compiles,
            tf32=False,  # `torch_compile` would turn it on for the process.
            use_cpu=ids.device.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        clock = _Clock(ids.device)
        trainer = transformers.Trainer(wrapped, arguments, train_dataset=data * steps, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        with peak_memory(ids.device) as peak, torch.enable_grad():
            loss = trainer.train().training_loss
    first_call, _, *times = torch.tensor(clock.times, dtype=torch.float64).diff().tolist()
    return {"tok/s": [ids.numel() / seconds for seconds in times]} | peak | {"s first call": first_call, "loss": loss}


def measure(run: Run) -> None:
    """A first call includes the export or the compilation, but not our own trace of a layer, which they all share."""
    model = optimize(timed.built(run), loss_only=True, strict=True)
    ids = timed.prompts(model, 1, 2 * CHECKED if run.quick else 4096)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    case, expected = f"forward of {ids.numel()} tokens", model(**inputs).logits[:, -CHECKED:].clone()
    contenders = {
        OURS: lambda: model,
        EXPORTED: lambda: torch.export.export(model, (), inputs).module(),
        COMPILED: lambda: torch.compile(model, fullgraph=True),
    }
    for name, make in contenders.items():
        run.measure(case, name, _forward, make, inputs, expected)
        if name != OURS:
            run.ratio("forward, of our own route's speed", "tok/s", (case, name), (case, OURS))
    case = f"trainer's step of {ids.numel()} tokens"
    for name in (OURS, COMPILED):
        run.measure(case, name, _trainer, model, ids, name == COMPILED)
    run.ratio("trainer, of our own route's speed", "tok/s", (case, COMPILED), (case, OURS))
