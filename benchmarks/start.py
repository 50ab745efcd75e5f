"""How long the first calls of `generate` take in a new process: on empty compile caches, then on warm ones."""

import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

from gptoss_compile import optimize

from . import models
from .harness import GIB, OURS, Run, require_memory, wall_seconds
from .whole import PROMPT, generate, prompts

CALLS = {"first": (1, PROMPT), "new length": (1, 3 * PROMPT + 1), "batch 8": (8, PROMPT), "batch 64": (64, PROMPT)}
NEW_TOKENS = 16


def _first_calls(shape: str, device: torch.device, caches: str) -> dict[str, float]:
    os.environ.update(TRITON_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches)
    model = optimize(models.build(shape, device))
    return {
        f"s {name}": wall_seconds(functools.partial(generate, model, prompts(model, *size), NEW_TOKENS), device, 1)
        for name, size in CALLS.items()
    }


def measure(run: Run) -> None:
    require_memory(0 if run.quick else 17 * GIB, run.device)
    with tempfile.TemporaryDirectory() as caches:
        for case in ("empty caches", "warm caches"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(_first_calls, "tiny" if run.quick else "20b", run.device, caches).result()
            run.record(case, OURS, "", **figures)
