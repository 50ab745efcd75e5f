"""Checking, timing and recording."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import Tensor

from gptoss_compile.diagnostics.log import first_line

GIB = 1 << 30
OURS = "ours"
TOLERANCE = 0.02  # A result that is further from the reference is not timed. The tests apply the stricter rule.
Calls = Sequence[Callable[[], Any]]  # The same work on different data, which together overflows L2.


class Skip(Exception):
    """Why something cannot be measured here."""


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def wall_seconds(call: Callable[[], Any], device: torch.device, repeats: int = 3) -> float:
    """The median. The caller has warmed `call` up."""
    times = []
    for _ in range(repeats):
        synchronize(device)
        started = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def device_seconds(calls: Calls, device: torch.device) -> float:
    """For one of the calls. On CUDA they are replayed as a graph, so that the host's overhead is left out."""

    def everything() -> None:
        for call in calls:
            call()

    everything()
    if device.type != "cuda":
        return wall_seconds(everything, device) / len(calls)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        everything()
    once = wall_seconds(graph.replay, device, 1)
    replays = max(int(0.02 / once), 1)  # Enough to hide the wait for the last one.
    return (
        wall_seconds(lambda: [graph.replay() for _ in range(replays)], device, 5 if once < 0.1 else 1)
        / replays
        / len(calls)
    )


def require_memory(size: float, device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if size > free:
        raise Skip(f"needs about {size / GIB:,.0f} GiB")


@contextmanager
def peak_memory(device: torch.device) -> Iterator[dict[str, float]]:
    """On CUDA, the most that tensors took meanwhile, filled in when the block ends."""
    figures: dict[str, float] = {}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    yield figures
    if device.type == "cuda":
        figures["GiB"] = torch.cuda.max_memory_allocated(device) / GIB


def require_cuda(device: torch.device) -> None:
    if device.type != "cuda":
        raise Skip("needs a CUDA device")


def relative_error(value: Tensor, exact: Tensor) -> float:
    return float((value.float() - exact.float()).norm() / exact.float().norm())


@dataclass
class Run:
    """The rows of one suite. Each is printed as it comes."""

    device: torch.device
    quick: bool  # Only the smaller sizes.
    rows: list[dict[str, Any]] = field(default_factory=list)

    def record(self, case: str, contender: str, note: str = "", **figures: float) -> None:
        self.rows.append({"case": case, "contender": contender, **{k: float(f"{v:.4g}") for k, v in figures.items()}})
        self.rows[-1] |= {"note": note} if note else {}
        shown = "  ".join(
            f"{value:>9,.{1 if value < 1000 else 0}f} {unit}" if value >= 10 else f"{value:>9.3g} {unit}"
            for unit, value in figures.items()
        )
        print(f"{case:<46} {contender:<24} {shown}  {note}".rstrip(), flush=True)

    @contextmanager
    def attempt(self, case: str, contender: str) -> Iterator[None]:
        """A peer may be missing, or fail in any way. We may only lack the device or its memory."""
        try:
            yield
        except Exception as error:
            if contender.startswith(OURS) and not isinstance(error, Skip | torch.OutOfMemoryError):
                raise
            reason = "out of memory" if isinstance(error, torch.OutOfMemoryError) else first_line(error)[:150]
            self.record(case, contender, f"skipped: {reason}")

    def compare(
        self,
        case: str,
        contenders: Mapping[str, Callable[[], Calls]],
        error: Callable[[str, Any], float],
        figures: Callable[[float], dict[str, float]] = lambda seconds: {"µs": seconds * 1e6},
    ) -> None:
        """`error` takes a contender's name and the result of its first call."""
        for name, prepare in contenders.items():
            with self.attempt(case, name):
                calls = prepare()
                if not (found := error(name, calls[0]())) < TOLERANCE:
                    raise ArithmeticError(f"{name} is off by {found:.1%} at {case}")
                self.record(case, name, **figures(device_seconds(calls, self.device)))
