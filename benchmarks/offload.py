"""Smaller cards, as a cap on this process's memory, with the experts that do not fit in pinned host memory."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gptoss_compile import optimize
from gptoss_compile.ops.packed import Packed

from . import batching, timed
from .harness import GIB, OURS, Figures, Run, free_memory, peak_memory, require_cuda, timings
from .training import lora_step

NEW_TOKENS = 24


def _bus_rates(device: torch.device) -> list[float]:
    host = torch.ones(GIB // 4, dtype=torch.uint8).pin_memory()
    card = host.to(device)
    return [host.nbytes / seconds for seconds in timings(lambda: card.copy_(host, non_blocking=True), device)]


def _prepared(run: Run, shape: str) -> tuple[Any, float, Tensor]:
    """The model, the bus's bytes in a second, and an answer from while all of it is on the card."""
    require_cuda(run.device)
    rates = _bus_rates(run.device)
    run.record("the bus, from pinned memory", OURS, **{"GB/s": [rate / 1e9 for rate in rates]})
    model = optimize(timed.built(run, shape), loss_only=True)
    return model, statistics.median(rates), timed.generate(model, timed.prompts(model, 1, timed.PROMPT), NEW_TOKENS)


@contextlib.contextmanager
def _card(run: Run, model: Any, cap: int, budget: float | None = None) -> Iterator[str]:
    """`cap` is in GiB. The model is placed for that, or for `budget` bytes. Yields the contender's name."""
    from gptoss_compile.weights.offloading import place

    name, index = f"{OURS} in {cap} GiB", model.device.index
    with run.attempt("the rest", name), contextlib.ExitStack() as undo:
        (seconds,) = timings(lambda: place(model, model.device, budget or cap * GIB), run.device, 1)
        free_memory(run.device)
        run.record("placing", name, s=seconds, **{"GiB on the card": torch.cuda.memory_allocated(index) / GIB})
        undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0, index)
        torch.cuda.set_per_process_memory_fraction(min(cap * GIB / torch.cuda.mem_get_info(index)[1], 1.0), index)
        run.capped = True
        yield name
    run.capped = False


def _decode(model: Any, expected: Tensor, limit: float = 0) -> Figures:
    ids = expected[:, : timed.PROMPT]
    if not torch.equal(timed.generate(model, ids, NEW_TOKENS), expected):
        raise ArithmeticError("the tokens differ from those of the model that fits")
    with peak_memory(ids.device) as peak:
        figures = timed.decode(model, ids, NEW_TOKENS)
    share = {"% of the bus's limit": 100 * statistics.median(figures["tok/s"]) / limit} if limit else {}
    return {"tok/s": figures["tok/s"], "note": f"the same tokens; {figures['note']}"} | share | peak


def _fits(model: Any, answer: Any, rows: int, length: int) -> Figures:
    with peak_memory(model.device) as peak:
        (seconds,) = timings(lambda: answer(model, timed.prompts(model, rows, length), NEW_TOKENS), model.device, 1)
    return {"s first call": seconds} | peak


def measure(run: Run) -> None:
    from gptoss_compile.weights.offloading import WORKING, sizes_of

    model, rate, expected = _prepared(run, "20b")
    sizes = sizes_of(model, lambda _, w: w.blocks.nbytes + w.scales.nbytes if isinstance(w, Packed) else w.nbytes)
    with _card(run, model, 15) as name:
        run.measure("verify", name, timed.accuracy, model)
        run.measure("an answer after 65536 tokens", name, _fits, model, timed.generate, 1, 65536)
        run.measure("generate_batch, 8 requests", name, _fits, model, batching.answered, 8, timed.PROMPT)
        run.measure("LoRA step, 2048 tokens", name, lora_step, model, 2048)
    with _card(run, model, 8) as name:
        run.measure("decode, batch 1", name, _decode, model, expected)
        run.measure(f"prefill, {timed.PREFILL} tokens", name, timed.prefill, model, [timed.PREFILL])
        run.measure("LoRA step, 1024 tokens", name, lora_step, model, 1024)
    with _card(run, model, 8, sizes.dense + 1.5 * sizes.experts + WORKING) as name:  # Room only to stage one layer.
        share = model.config.num_experts_per_tok / model.config.num_local_experts
        limit = rate / (share * sizes.experts * sizes.layers)
        run.measure("decode, every expert on the host", name, _decode, model, expected, limit)


def measure_120b(run: Run) -> None:
    model, _, expected = _prepared(run, "120b")
    with _card(run, model, 24) as name:
        run.measure("decode, batch 1", name, _decode, model, expected)
