"""How long a first call takes in a new process, on compile caches of its own. Loading the model is not timed."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch

from gptoss_compile import optimize

from . import models, speculation, timed
from .harness import GIB, OURS, Run, free_memory, require_memory, wall_seconds
from .training import lora_step

NEW_TOKENS, EACH = 16, 18 * GIB
COLD, WARM, SHALLOW, DEEP = "generate", "generate, warm caches", "generate, 4 layers", "generate, 36 layers"
LAYERS = {SHALLOW: 4, DEEP: 36}


def _seconds(call: Callable[..., Any], model: Any, ids: torch.Tensor, *args: Any, **kwargs: Any) -> float:
    return wall_seconds(lambda: call(model, ids, *args, **kwargs), ids.device, 1)


def _generate(model: Any) -> float:
    return _seconds(timed.generate, model, timed.prompts(model, 1, timed.PROMPT), NEW_TOKENS)


def _forward(model: Any) -> float:
    return _seconds(type(model).__call__, model, timed.prompts(model, 2, 128))


def _own_loop(model: Any) -> float:
    return _seconds(timed.own_loop, model, timed.prompts(model, 1, timed.PROMPT), 32)


def _lookup(model: Any) -> float:
    ids, drafts = speculation.prompt(timed.PROMPT, timed.PROMPT, model.device), speculation.DRAFTS
    return _seconds(timed.generate, speculation.counting(model), ids, 2 * NEW_TOKENS, prompt_lookup_num_tokens=drafts)


def _lora(model: Any) -> float:
    return lora_step(optimize(model, loss_only=True), 512, repeats=0)["s first call"]


CASES = {  # The slowest starts first, and the two depths are neighbours, so that they meet the same load.
    "LoRA step, 512 tokens": _lora,
    COLD: _generate,
    SHALLOW: _generate,
    DEEP: _generate,
    "own loop, 32 steps": _own_loop,
    "prompt lookup": _lookup,
    "forward, 2 x 128": _forward,
    WARM: _generate,
}


def _use_caches(folder: str) -> None:
    for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = os.path.join(folder, variable)


def _first_call(case: str, shape: str, device: torch.device) -> float:
    settings = {"num_hidden_layers": LAYERS[case]} if case in LAYERS else {}
    with torch.no_grad():
        return CASES[case](optimize(models.build(shape, device, **settings)))


def measure(run: Run) -> None:
    """The processes import together, and then run as many at a time as the card has room for."""
    require_memory(0 if run.quick else 21 * GIB, run.device)
    cases = [case for case in CASES if run.wants(case, OURS) or (case == COLD and run.wants(WARM, OURS))]
    at_once = max(min(free_memory(run.device) // EACH, len(cases)), 1) if run.device.type == "cuda" else 1
    note = f"one run, up to {at_once} processes at a time on {os.cpu_count()} cores" if at_once > 1 else "one run"
    processes = {case: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for case in cases}
    jobs: dict[str, Future[None]] = {}

    def job(case: str) -> None:
        with run.attempt(case, OURS), processes[case] as process:
            if case == WARM:
                jobs[COLD].result()
            seconds = process.submit(_first_call, case, "tiny" if run.quick else "20b", run.device).result()
            run.record(case, OURS, note, s=seconds)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(at_once) as slots:
        for case, process in processes.items():
            process.submit(_use_caches, os.path.join(scratch, str(cases.index(COLD if case == WARM else case))))
            jobs[case] = slots.submit(job, case)
    run.ratio("36 layers over 4", "s", (DEEP, OURS), (SHALLOW, OURS))
