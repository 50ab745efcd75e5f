"""Many requests at once through transformers' `generate_batch`, with its default settings."""

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingAsyncIOs

from gptoss_compile import optimize

from . import models
from .harness import GIB, OURS, Run, require_memory, wall_seconds
from .whole import generate, prompts

CHECKED = 8  # Requests.


@contextlib.contextmanager
def _clocked(owner: type, name: str, seconds: dict[str, float]) -> Iterator[None]:
    method = getattr(owner, name)

    def timed(*args: Any) -> Any:
        started, result = time.perf_counter(), method(*args)
        seconds[name] += time.perf_counter() - started
        return result

    with mock.patch.object(owner, name, timed):
        yield


def _check(model: Any, sequences: Tensor, length: int) -> None:
    """Deep random layers amplify rounding, so most tokens need only be near the top of what `generate` gives."""
    ranks = []
    for end in (length, length + 1, 2 * length - 1):
        (logits,) = generate(model, sequences[:, :end], 1, return_dict_in_generate=True, output_logits=True).logits
        ranks += (logits > logits.gather(1, sequences[:, end, None])).sum(1).tolist()
    if statistics.median(ranks) > logits.shape[1] // 2000:
        raise ArithmeticError(f"generate_batch chose tokens that generate ranks at {ranks}")


def serve(run: Run, model: Any, requests: int, length: int) -> None:
    """The scheduler's share is of wall time, and leaves out its waits for the device, whose work it overlaps."""
    ids, results = prompts(model, requests, length), {}
    seconds: dict[str, float] = collections.defaultdict(float)
    config = GenerationConfig(max_new_tokens=length, do_sample=False, eos_token_id=-1)
    cache = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256) if run.quick else None
    generate(model, ids[:1], 2)
    with (
        _clocked(ContinuousBatchProcessor, "prepare_next_batch", seconds),
        _clocked(ContinuousBatchProcessor, "update_batch", seconds),
        _clocked(ContinuousBatchingAsyncIOs, "prepare_batch_update", seconds),
    ):
        total = wall_seconds(lambda: results.update(model.generate_batch(ids.tolist(), config, cache)), run.device, 1)
    answers = torch.tensor([result.generated_tokens for result in results.values()])
    if answers.shape != ids.shape:
        raise ArithmeticError(f"generate_batch gave answers of shape {tuple(answers.shape)}, not {tuple(ids.shape)}")
    _check(model, torch.cat([ids, answers.to(ids)], 1)[:: requests // CHECKED], length)
    scheduler = seconds["prepare_next_batch"] + seconds["update_batch"] - seconds["prepare_batch_update"]
    figures = {"output tok/s": answers.numel() / total, "% in the scheduler": 100 * scheduler / total}
    run.record(f"{requests} requests, {length} in and {length} out", OURS, **figures)


def measure(run: Run) -> None:
    require_memory(0 if run.quick else 60 * GIB, run.device)
    model = optimize(models.build("tiny" if run.quick else "20b", run.device), strict=True)
    serve(run, model, *((8, 20) if run.quick else (512, 1000)))
