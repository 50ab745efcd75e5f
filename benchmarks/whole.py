"""Whole models through `generate`, on random weights of the published shape and format."""

from typing import Any

from gptoss_compile import optimize

from . import models, timed
from .harness import GIB, OURS, STOCK, Run, require_cuda, require_memory
from .timed import PREFILL, PROMPT, generate, prompts

__all__ = ["PROMPT", "generate", "prompts"]


def decode(
    run: Run, model: Any, contender: str, batch: int, context: int = PROMPT, routing: str = "", **settings: Any
) -> None:
    case = f"decode, batch {batch}" + (f", context {context}" if context > PROMPT else "")
    case += (", sampling" if settings.get("do_sample") else "") + (routing and f", {routing} routing")
    ids, count = prompts(model, batch, context), timed.new_tokens(run, contender)
    run.measure(case, contender, timed.decode, model, ids, count, hits=contender == OURS and batch > 1, **settings)


def prefill(run: Run, model: Any, contender: str, *lengths: int) -> None:
    """A quick run divides the lengths by 32, and takes 1,024 tokens at most."""
    sizes = [min(length // 32, 1024) if run.quick else length for length in lengths]
    case = f"prefill, {sum(sizes)} tokens" + (f" padded to {len(sizes)} x {max(sizes)}" if sizes[1:] else "")
    run.measure(case, contender, timed.prefill, model, sizes)


def measure(run: Run) -> None:
    model = timed.built(run)
    for contender in timed.contenders(run, model, strict=True):
        for batch in (1, 2, 8, 16, 32, 64, 256) if contender == OURS else (1, 8, 16, 64):
            decode(run, model, contender, batch)
        decode(run, model, contender, 1, do_sample=True)
        prefill(run, model, contender, PREFILL)
        if contender == OURS:
            with models.skewed(model):
                for batch in (8, 16, 64):
                    decode(run, model, OURS, batch, routing="skewed")
            prefill(run, model, OURS, PREFILL // 2, *[PREFILL // 32] * 16)
            decode(run, model, OURS, 1, 128 if run.quick else 4 * PREFILL)
            prefill(run, model, OURS, 131000)
    delattr(model, timed.SWITCH)
    if hasattr(model, timed.SWITCH):  # Stock's own switch is the faster choice for few rows.
        for batch in (1, 8):
            decode(run, model, f"{STOCK}, batched_mm", batch)


def measure_error(run: Run) -> None:
    """Random layers amplify rounding, so at full depth stock is far from fp32 too, and the rule allows much more."""
    for layers in (2,) if run.quick else (4, 24):
        run.measure(f"{layers} layers", OURS, timed.accuracy, optimize(timed.built(run, num_hidden_layers=layers)))


def measure_stock_compiled(run: Run) -> None:
    """Beside ours at batch 1. It is a suite of its own because it compiles for minutes."""
    require_cuda(run.device)
    require_memory(42 * GIB, run.device)
    model = optimize(timed.built(run))
    decode(run, model, OURS, 1)
    delattr(timed.as_stock(model), timed.SWITCH)
    ids, static = prompts(model, 1, PROMPT), {"cache_implementation": "static", "max_cache_len": 2 * PROMPT}
    run.measure("decode, batch 1", f"{STOCK} compiled", timed.decode, model, ids, PROMPT, **static)


def measure_120b(run: Run) -> None:
    model = optimize(timed.built(run, "120b"), strict=True)
    decode(run, model, OURS, 1)
    prefill(run, model, OURS, PREFILL)


def measure_passes(run: Run) -> None:
    """What each pass gains that only serves speed."""
    model = optimize(timed.built(run))
    decode(run, model, OURS, 1)
    prefill(run, model, OURS, PREFILL)
    for name in ("qkv", "rope_store", "router", "linear", "residual"):
        decode(run, optimize(model, disable=[name]), f"{OURS} without {name}", 1)
    prefill(run, optimize(model, disable=["last_layer"]), f"{OURS} without last_layer", PREFILL)
