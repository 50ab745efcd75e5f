"""The small model that ships with the package, on the CPU."""

import functools

import torch
import transformers

from gptoss_compile import from_pretrained
from gptoss_compile.cli import PROMPT, SMALL_MODEL

from . import timed
from .harness import OURS, STOCK, Run, timings

ROUTES = {"generate": timed.generate, "own loop": timed.own_loop}


def measure(run: Run) -> None:
    """Whole calls, in alternating rounds, since a CPU's speed drifts. Stock's faster dtype depends on the CPU."""
    ours, bf16, fp32 = (from_pretrained(SMALL_MODEL, device_map="cpu") for _ in range(3))
    models = {OURS: ours, STOCK: timed.as_stock(bf16), f"{STOCK}, fp32": timed.as_stock(fp32).float()}
    ids = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)(PROMPT, return_tensors="pt").input_ids
    count, rounds = (8, 2) if run.quick else (64, 7)
    for route, answer in ROUTES.items():
        case = f"{route}, {torch.get_num_threads()} threads"
        with run.attempt(case, OURS):
            calls = {name: functools.partial(answer, model, ids, count) for name, model in models.items()}
            times = [{name: timings(call, ids.device, 1)[0] for name, call in calls.items()} for _ in range(1 + rounds)]
            for name in models:
                run.record(case, name, **{"tok/s": [count / each[name] for each in times[1:]]})
            best = max(list(models)[1:], key=lambda name, case=case: run.found(case, name, "tok/s"))  # type: ignore[misc]
            run.record(f"{route}, over the faster stock", OURS, times=[each[best] / each[OURS] for each in times[1:]])
