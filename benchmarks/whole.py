"""Whole models through `generate`, on random weights of the published shape and format."""

import functools
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gptoss_compile import from_pretrained, optimize, report, restore, verify
from gptoss_compile.ops.target import has_kernels

from . import models, steps
from .harness import GIB, OURS, Run, peak_memory, require_cuda, require_memory, wall_seconds

PROMPT, NEW_TOKENS = 64, 1024
STOCK_NEW_TOKENS = 48  # At stock's speed, a longer answer only takes longer.
PREFILL = 8192


def prompts(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(4, model.config.vocab_size, (batch, length), device=model.device)


def generate(model: Any, ids: Tensor, count: int, **settings: Any) -> Tensor:
    defaults = {"do_sample": False, "attention_mask": torch.ones_like(ids)}
    return model.generate(ids, max_new_tokens=count, min_new_tokens=count, **defaults | settings)


def _experts_hit(model: Any, ids: Tensor) -> dict[str, float]:
    """In the step after `ids`, averaged over layers. Other settings make the loop run that step outside its graph."""
    if not has_kernels(model.lm_head.weight):
        return {}
    from gptoss_compile.ops.mxfp4_moe import kernels

    hits, forward = [], kernels.forward

    def spy(x: Tensor, indices: Tensor, *rest: Any) -> Tensor:
        if len(x) == len(ids) and not torch.cuda.is_current_stream_capturing():
            hits.append(len(indices.unique()))
        return forward(x, indices, *rest)

    with mock.patch.object(kernels, "forward", spy):
        generate(model, ids, 2, eos_token_id=5)
    return {"experts hit": sum(hits) / len(hits)}


def decode(run: Run, model: Any, contender: str, batch: int, context: int, count: int, **settings: Any) -> None:
    case = f"decode, batch {batch}" + (f", context {context}" if context > PROMPT else "")
    case += ", sampling" if settings.get("do_sample") else ""
    with run.attempt(case, contender):
        ids, answers = prompts(model, batch, context), []
        first_call = wall_seconds(
            lambda: generate(model, ids, count if "compiled" in contender else 3, **settings), run.device, 1
        )
        prefill = wall_seconds(lambda: generate(model, ids, 1, **settings), run.device, 1)
        total = wall_seconds(lambda: answers.append(generate(model, ids, count, **settings)), run.device, 1)
        hit = _experts_hit(model, answers[0][:, : context + count // 8]) if contender == OURS and batch > 1 else {}
        run.record(
            case, contender, **{"tok/s": batch * (count - 1) / (total - prefill), "s first call": first_call}, **hit
        )


def prefill(run: Run, model: Any, contender: str, lengths: list[int], repeats: int = 3) -> None:
    case = f"prefill, {sum(lengths)} tokens" + (f" padded to {len(lengths)} x {max(lengths)}" if lengths[1:] else "")
    with run.attempt(case, contender):
        ids = prompts(model, len(lengths), max(lengths))
        mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).to(ids)
        call = functools.partial(generate, model, ids, 1, attention_mask=mask)
        require_memory(0, run.device)
        with peak_memory(run.device) as peak:
            seconds = wall_seconds(call, run.device, repeats)
        run.record(case, contender, **{"tok/s": sum(lengths) / seconds}, **peak)


def _loaded(run: Run, shape: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        optimize(models.build(shape, run.device)).save_pretrained(folder, max_shard_size="5GB")
        require_memory(0, run.device)
        with peak_memory(run.device) as peak:
            started = time.perf_counter()
            model = from_pretrained(folder, device_map=run.device, strict=True)
        run.record("from_pretrained", OURS, s=time.perf_counter() - started, **peak)
    return model


def measure(run: Run) -> None:
    """The 20b, or a tiny model in a quick run."""
    require_memory(0 if run.quick else 15 * GIB, run.device)
    model, count, length = (
        _loaded(run, "tiny" if run.quick else "20b"),
        64 if run.quick else NEW_TOKENS,
        256 if run.quick else PREFILL,
    )
    for batch in (1, 8, 64):
        decode(run, model, OURS, batch, PROMPT, count)
    decode(run, model, OURS, 1, PROMPT, count, do_sample=True)
    decode(run, model, OURS, 1, 4 * length, count)
    prefill(run, model, OURS, [length])
    prefill(run, model, OURS, [length // 2, *[length // 32] * 16])
    if not run.quick:
        prefill(run, model, OURS, [131000], 1)
    print(report(model))
    with run.attempt("all cases", "stock"):
        require_memory(0 if run.quick else 28 * GIB, run.device)
        restore(model)
        for batch in (1, 8, 64):
            decode(run, model, "stock", batch, PROMPT, min(count, STOCK_NEW_TOKENS))
        prefill(run, model, "stock", [length], 1)


def measure_error(run: Run) -> None:
    """Random layers amplify rounding, so at full depth stock is far from fp32 too, and the rule allows much more."""
    require_memory(0 if run.quick else 24 * GIB, run.device)
    for layers in (2,) if run.quick else (4, 24):
        model = optimize(models.build("tiny" if run.quick else "20b", run.device, num_hidden_layers=layers))
        if not (checked := verify(model, prompts(model, 2, 300))):
            raise ArithmeticError(checked)
        last = checked.checks[-1]
        run.record(f"{layers} layers", OURS, **{"% off fp32": 100 * last.error, "% allowed": 100 * last.allowed})


def measure_stock_compiled(run: Run) -> None:
    """Beside ours at batch 1. It is a suite of its own because it compiles for minutes."""
    require_cuda(run.device)
    require_memory(42 * GIB, run.device)
    model = optimize(models.build("20b", run.device))
    decode(run, model, OURS, 1, PROMPT, NEW_TOKENS)
    decode(run, restore(model), "stock compiled", 1, PROMPT, 4 * STOCK_NEW_TOKENS, cache_implementation="static")


def measure_120b(run: Run) -> None:
    require_memory(63 * GIB, run.device)
    model = optimize(models.build("120b", run.device), strict=True)
    decode(run, model, OURS, 1, PROMPT, NEW_TOKENS)
    prefill(run, model, OURS, [PREFILL])


def measure_step(run: Run) -> None:
    """Where a decode step's time goes, and what each decode pass gains."""
    require_cuda(run.device)
    model = optimize(models.build("20b", run.device))
    ids = prompts(model, 1, NEW_TOKENS // 2)
    steps.profile(run, model, lambda count: generate(model, ids, count))
    for name in ("qkv", "rope_store", "router", "linear"):
        decode(run, optimize(model, disable=[name]), f"{OURS} without {name}", 1, PROMPT, NEW_TOKENS // 4)
    prefill(run, optimize(model, disable=["last_layer"]), f"{OURS} without last_layer", [PREFILL])
    decode(run, optimize(model), OURS, 1, PROMPT, NEW_TOKENS // 4)
    prefill(run, model, OURS, [PREFILL])
