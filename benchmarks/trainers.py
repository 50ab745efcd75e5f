"""Whole steps of trl's GRPO and DPO, with rank-8 LoRA on attention and checkpointing, and scoring by lm-eval.

Each passes rows that begin alike, and is measured with and without sharing them.
"""

import contextlib
import random
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from . import timed
from .harness import OURS, REPEATS, Figures, Run, peak_memory, synchronize, timings
from .loading import made_up_tokenizer
from .training import unshared

STOCK_NEW_TOKENS = 32
CHOICES = 4
Text = Callable[[int], str]  # Of so many tokens.


def _now(device: torch.device) -> float:
    synchronize(device)
    return time.perf_counter()


def _steps(model: Any, make: Callable[..., Any]) -> Figures:
    """`make` gets the adapted model and common settings, and returns the trainer. The first step is timed apart."""
    steps, device = [], model.device

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            steps.append(-_now(device))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1] += _now(device)

    with tempfile.TemporaryDirectory() as folder, timed.adapted(model) as wrapped, peak_memory(device) as peak:
        trainer = make(
            wrapped, output_dir=folder, max_steps=1 + REPEATS, gradient_checkpointing=True, bf16=False,
            use_cpu=device.type == "cpu", save_strategy="no", logging_strategy="no", report_to="none",
            disable_tqdm=True,
        )  # fmt: skip
        trainer.add_callback(Clock())
        trainer.remove_callback(transformers.PrinterCallback)
        with torch.enable_grad():
            trainer.train()
    return {"s": steps[1:], "s first call": steps[0]} | peak


def _grpo(model: Any, tokenizer: Any, text: Text, prompts: int, group: int, length: int, count: int) -> Figures:
    import datasets
    import trl

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [float(completion.count("a")) for completion in completions]

    def make(wrapped: Any, **settings: Any) -> Any:
        config = trl.GRPOConfig(
            num_generations=group, per_device_train_batch_size=group, gradient_accumulation_steps=prompts,
            max_completion_length=count, generation_kwargs={"min_new_tokens": count}, **settings,
        )  # fmt: skip
        data = datasets.Dataset.from_dict({"prompt": [text(length) for _ in range(prompts * (1 + REPEATS))]})
        return trl.GRPOTrainer(wrapped, reward, config, data, processing_class=tokenizer)

    return _steps(model, make)


def _dpo(model: Any, tokenizer: Any, text: Text, pairs: int, length: int, count: int) -> Figures:
    import datasets
    import trl

    def make(wrapped: Any, **settings: Any) -> Any:
        config, sizes = (
            trl.DPOConfig(per_device_train_batch_size=pairs, max_length=None, **settings),
            (length, count, count),
        )
        columns = zip(("prompt", "chosen", "rejected"), sizes, strict=True)
        data = datasets.Dataset.from_dict(
            {name: [text(n) for _ in range(pairs * (1 + REPEATS))] for name, n in columns}
        )
        return trl.DPOTrainer(wrapped, args=config, train_dataset=data, processing_class=tokenizer)

    return _steps(model, make)


def _choices(model: Any, tokenizer: Any, text: Text, questions: int, length: int) -> Figures:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    scorer = HFLM(pretrained=model, tokenizer=tokenizer, batch_size=4 * CHOICES, max_length=2 * length)
    contexts = [text(length) for _ in range(questions)]
    requests = [Instance("loglikelihood", {}, (context, text(8)), 0) for context in contexts for _ in range(CHOICES)]
    times = timings(lambda: scorer.loglikelihood(requests, disable_tqdm=True), model.device, 1 + REPEATS)
    return {"s": times[1:]}


def measure(run: Run) -> None:
    """A quick run divides the lengths by 32."""
    model, draw, scale = timed.built(run), random.Random(0), 32 if run.quick else 1
    tokenizer, words = made_up_tokenizer(model)

    def text(tokens: int) -> str:
        return "".join(f" {word}" for word in draw.choices(words, k=tokens))

    for contender in timed.contenders(run, model):
        count = (timed.NEW_TOKENS if contender == OURS else STOCK_NEW_TOKENS) // scale
        cases: dict[str, tuple[Any, ...]] = {
            f"GRPO, 8 answers of {count} to a prompt of 1024": (_grpo, 1, 8, 1024 // scale, count),
            "DPO, 4 pairs of 128 on prompts of 1024": (_dpo, 4, 1024 // scale, 128 // scale),
            "lm-eval, 16 questions of 512 with 4 choices": (_choices, 16, 512 // scale),
        }
        for case, (figures, *sizes) in cases.items():
            for name in (OURS, f"{OURS}, not shared") if contender == OURS else (contender,):
                with unshared(model) if "not shared" in name else contextlib.nullcontext():
                    run.measure(case, name, figures, model, tokenizer, text, *sizes)
