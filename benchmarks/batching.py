"""Many requests at once through transformers' `generate_batch`, with its default settings."""

import collections
import contextlib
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

from . import timed
from .harness import GIB, OURS, REPEATS, Figures, Run, require_memory, timings

CHECKED = 8  # Requests.
# How far a chosen token's logit may lie under the best, in standard deviations of the logits.
WORST_GAP, MEAN_GAP = 1.0, 0.05


@contextlib.contextmanager
def _clocked(owner: type, name: str, seconds: dict[str, float]) -> Iterator[None]:
    method = getattr(owner, name)

    def clocked(*args: Any) -> Any:
        started, result = time.perf_counter(), method(*args)
        seconds[name] += time.perf_counter() - started
        return result

    with mock.patch.object(owner, name, clocked):
        yield


def attentive(model: Any) -> Any:
    """Let the embedding and the attention of one layer of each kind outweigh the rest. The work stays the same.

    Otherwise a random model hardly heeds its context, and rounding changes its answers more than a wrong cache does.
    """
    model.model.embed_tokens.weight.detach().mul_(8)
    for layer in model.model.layers[:2]:
        layer.self_attn.q_proj.weight.detach().mul_(1.5)
        layer.self_attn.o_proj.weight.detach().mul_(64)
    return model


def check(model: Any, ids: Tensor, answers: Tensor) -> Figures:
    """A plain forward over each whole sequence must put every token of the answer at or near the top."""
    gaps = []
    for prompt, answer in zip(ids, answers, strict=True):
        sequence = torch.cat([prompt, answer[:-1]])[None]
        logits = model(sequence, use_cache=False, logits_to_keep=len(answer)).logits[0].float()
        gaps.append((logits.amax(1) - logits.gather(1, answer[:, None])[:, 0]) / logits.std(1))
    worst, mean = float(torch.stack(gaps).max()), float(torch.stack(gaps).mean(1).max())
    if not (worst < WORST_GAP and mean < MEAN_GAP):
        raise ArithmeticError(f"chosen tokens lie up to {worst:.2f} deviations under the best, and {mean:.3f} in a row")
    return {"worst gap": worst, "worst mean gap": mean}


def answered(model: Any, ids: Tensor, count: int, cache: Any = None, **settings: Any) -> Tensor:
    config = GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(ids.tolist(), config, cache, progress_bar=False, **settings)
    answers = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    rows = [answers.get(tuple(prompt), []) for prompt in ids.tolist()]
    if short := sum(len(row) != count for row in rows):
        raise ArithmeticError(f"{short} of {len(ids)} requests did not get {count} tokens")
    return ids.new_tensor(rows)


def _serve(run: Run, requests: int, length: int, repeats: int) -> None:
    """The scheduler's share is of wall time, and leaves out its waits for the device, whose work it overlaps."""
    require_memory(0 if run.quick else 60 * GIB, run.device)
    model, rounds = optimize(attentive(timed.built(run)), strict=True), []
    cache = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256) if run.quick else None
    seconds: dict[str, float] = collections.defaultdict(float)

    def serve() -> None:
        ids = timed.prompts(model, requests, length)  # New ones, or the manager would find their prefixes cached.
        rounds.append((ids, answered(model, ids, length, cache, persistent_manager=repeats > 1)))

    timed.generate(model, timed.prompts(model, 1, length), 2)
    with (
        _clocked(ContinuousBatchProcessor, "prepare_next_batch", seconds),
        _clocked(ContinuousBatchProcessor, "update_batch", seconds),
        _clocked(ContinuousBatchingAsyncIOs, "prepare_batch_update", seconds),
    ):
        times = timings(serve, run.device, repeats)
    scheduler = seconds["prepare_next_batch"] + seconds["update_batch"] - seconds["prepare_batch_update"]
    speeds, case = [requests * length / t for t in times], f"{requests} requests, {length} in and {length} out"
    figures = {"output tok/s": speeds, "% in the scheduler": 100 * scheduler / sum(times)}
    run.record(case, OURS, "the first run starts the manager", **figures)
    run.measure("the answers", OURS, check, model, *(part[:: requests // CHECKED] for part in rounds[-1]))


def measure(run: Run) -> None:
    _serve(run, *((8, 20) if run.quick else (256, 256)), REPEATS)


def measure_long(run: Run) -> None:
    """One run, of half a million new tokens."""
    _serve(run, *((8, 40) if run.quick else (512, 1000)), 1)
