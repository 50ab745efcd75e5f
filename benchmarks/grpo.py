"""A whole step of trl's GRPO, with rank-8 LoRA on attention and checkpointing."""

import random
import tempfile
import time
from typing import Any

import torch
import transformers

from gptoss_compile import report

from . import timed
from .harness import OURS, REPEATS, Figures, Run, peak_memory, synchronize
from .loading import made_up_tokenizer

STOCK_NEW_TOKENS = 32


def _steps(model: Any, contender: str, tokenizer: Any, words: list[str], group: int, count: int) -> Figures:
    """`group` prompts get as many answers each. The first step is timed apart."""
    import datasets
    import trl

    steps, sampling, device = [], [], model.device

    def now() -> float:
        synchronize(device)
        return time.perf_counter()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            steps.append(-now())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1] += now()

    class Trainer(trl.GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            started, result = now(), super()._generate(*args, **kwargs)
            sampling.append(now() - started)
            return result

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [float(text.count("a")) for text in completions]

    draw, total = random.Random(0), 1 + REPEATS if contender == OURS else REPEATS
    texts = ["".join(f" {word}" for word in draw.choices(words, k=timed.PROMPT)) for _ in range(group * total)]
    with tempfile.TemporaryDirectory() as folder, timed.adapted(model) as wrapped, peak_memory(device) as peak:
        config = trl.GRPOConfig(
            folder, max_steps=total, num_generations=group, per_device_train_batch_size=group,
            gradient_accumulation_steps=group, max_completion_length=count, generation_kwargs={"min_new_tokens": count},
            gradient_checkpointing=True, bf16=False, use_cpu=device.type == "cpu", save_strategy="no",
            logging_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        data = datasets.Dataset.from_dict({"prompt": texts})
        trainer = Trainer(wrapped, reward, config, data, processing_class=tokenizer, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        with torch.enable_grad():
            trainer.train()
    share = 100 * sum(sampling[1:]) / sum(steps[1:])
    return {
        "s": steps[1:],
        "% sampling": share,
        "% training": 100 - share,
        "sampled tok/s": [group**2 * count / seconds for seconds in sampling[1:]],
        "s first call": steps[0],
        "note": report(model).loop if contender == OURS else "",
    } | peak


def measure(run: Run) -> None:
    model, group = timed.built(run), 2 if run.quick else 8
    tokenizer, words = made_up_tokenizer(model)
    for contender in timed.contenders(run, model):
        count = 8 if run.quick else timed.NEW_TOKENS if contender == OURS else STOCK_NEW_TOKENS
        case = f"{group} prompts x {group} answers of {count} tokens"
        run.measure(case, contender, _steps, model, contender, tokenizer, words, group, count)
