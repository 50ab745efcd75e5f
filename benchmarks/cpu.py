"""The 20b on a CPU at batch 1, beside the limit that memory bandwidth sets."""

import functools
import multiprocessing
import resource
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

from gptoss_compile import from_pretrained, optimize

from . import models, steps
from .harness import GIB, OURS, Run, Skip, require_memory, wall_seconds
from .whole import PROMPT, generate, prompts

CPU = torch.device("cpu")
NEW_TOKENS, ROUNDS = 64, 7
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def _save(shape: str, folder: str) -> None:
    optimize(models.build(shape, CPU)).save_pretrained(folder, max_shard_size="2GB")


def _read_rate() -> float:
    values = torch.ones(GIB // 4)
    return values.nbytes / wall_seconds(values.sum, CPU, 31)


def _measure(folder: str) -> dict[str, float]:
    """The bandwidth of a shared machine drifts, so it is measured between the answers, and counts towards the peak."""
    model = from_pretrained(folder, strict=True)
    ids = prompts(model, 1, PROMPT)
    generate(model, ids, 2)
    rounds = [
        (_read_rate(), *(wall_seconds(functools.partial(generate, model, ids, n), CPU, 1) for n in (1, NEW_TOKENS)))
        for _ in range(ROUNDS)
    ]
    rate, prefill, total = map(statistics.median, zip(*rounds, strict=True))
    return {
        "tok/s": (NEW_TOKENS - 1) / (total - prefill),
        "tok/s at the limit": rate / sum(steps.bytes_read(model, PROMPT).values()),
        "GB/s read": rate / 1e9,
        "prefill tok/s": PROMPT / prefill,
        "GiB resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT / GIB,
    }


def measure(run: Run) -> None:
    """Saving and loading each get a new process, so that the peak is the loaded model's own."""
    if run.device != CPU:
        raise Skip("needs --device cpu")
    require_memory(0 if run.quick else 18 * GIB, CPU)
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, processes:
        processes.submit(_save, "tiny" if run.quick else "20b", folder).result()
        figures = processes.submit(_measure, folder).result()
    run.record(f"decode, batch 1, {torch.get_num_threads()} threads", OURS, "", **figures)
