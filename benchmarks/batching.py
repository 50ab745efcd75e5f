"""Many sequences at once: prompts that repeat, rows that end unevenly, and requests through `generate_batch`.

Each figure is of a whole warm call, timed from outside.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, StoppingCriteriaList

from gptoss_compile import optimize, report

from . import timed
from .harness import OURS, REPEATS, Figures, Run, peak_memory, timings

CHECKED = 8  # Requests.
# How far a chosen token's logit may lie under the best, in standard deviations of the logits.
WORST_GAP, MEAN_GAP = 1.0, 0.05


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


def _warm(call: Callable[[], Any], device: torch.device, repeats: int = REPEATS) -> tuple[list[float], Figures]:
    call()
    with peak_memory(device) as peak:
        return timings(call, device, repeats), peak


def _requests(model: Any, ids: Tensor, count: int, shares: bool = True, repeats: int = REPEATS) -> Figures:
    cache, answers = ContinuousBatchingConfig(allow_block_sharing=shares), []
    times, peak = _warm(lambda: answers.append(answered(model, ids, count, cache)), ids.device, repeats)
    figures = {"s": times, "output tok/s": [len(ids) * count / t for t in times], "shared": report(model).shared_tokens}
    return figures | peak | check(model, *(part[:: max(len(ids) // CHECKED, 1)] for part in (ids, answers[-1])))


def _sampled(model: Any, ids: Tensor, count: int, **settings: Any) -> Figures:
    times, peak = _warm(functools.partial(timed.generate, model, ids, count, do_sample=True, **settings), ids.device)
    return {"s": times, "shared": report(model).shared_tokens} | peak


def _uneven(model: Any, ids: Tensor, longest: int) -> Figures:
    """Only the tokens up to each row's end count."""
    ends = (longest * torch.linspace(0.02, 1, len(ids)) ** 4).clamp(min=ids.shape[1]).long().to(ids.device)
    criteria = StoppingCriteriaList([lambda sequences, *_, **__: sequences.shape[1] - ids.shape[1] >= ends])
    times, _ = _warm(functools.partial(timed.generate, model, ids, longest, stopping_criteria=criteria), ids.device, 1)
    return {"tok/s": [int(ends.sum()) / seconds for seconds in times]}


def _one_request(model: Any, ids: Tensor, count: int, answer: Callable[..., Any]) -> Figures:
    return {"tok/s": [count / seconds for seconds in _warm(lambda: answer(model, ids, count), ids.device)[0]]}


def measure(run: Run) -> None:
    """A quick run divides the sizes by 16."""
    model, scale = optimize(attentive(timed.built(run)), strict=True), 16 if run.quick else 1

    def prompts(rows: int, length: int) -> Tensor:
        return timed.prompts(model, rows, length // scale)

    ids = torch.cat([prompts(1, 8000).expand(64 // scale, -1), prompts(64 // scale, 64)], 1)
    run.measure("shared prompt", OURS, _requests, model, ids, 128 // scale)
    run.measure("shared prompt", f"{OURS}, not shared", _requests, model, ids, 128 // scale, False, 1)
    run.measure("one group", OURS, _sampled, model, prompts(1, 8192), 256 // scale, num_return_sequences=16)
    run.measure("eight groups", OURS, _sampled, model, prompts(8, 2048).repeat_interleave(8, 0), 256 // scale)
    run.measure("uneven ends", OURS, _uneven, model, prompts(64 // scale, 64), 2048 // scale)
    run.measure("1k in, 1k out", OURS, _requests, model, prompts(256 // scale, 1024), 1024 // scale, repeats=1)
    for name, answer in (("generate", timed.generate), ("generate_batch", answered)):
        run.measure(f"one request, {name}", OURS, _one_request, model, prompts(1, 64), 256 // scale, answer)
    run.ratio(
        "the manager beside generate", "tok/s", ("one request, generate_batch", OURS), ("one request, generate", OURS)
    )
