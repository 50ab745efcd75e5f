"""Checking, timing and recording."""

import gc
import re
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import Tensor

from gptoss_compile.log import first_line

GIB = 1 << 30
OURS, STOCK = "ours", "stock"
REPEATS = 3
TOLERANCE = 0.02  # A result that is further from the reference is not timed. The tests apply the stricter rule.
Calls = Sequence[Callable[[], Any]]  # The same work on different data, which together overflows L2.
Figures = dict[str, Any]  # For each unit a number, or a list of samples. "note" is text.


class Skip(Exception):
    """Why something cannot be measured here."""


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def timings(call: Callable[[], Any], device: torch.device, repeats: int = REPEATS) -> list[float]:
    """Wall seconds. The caller has warmed `call` up."""
    times = []
    for _ in range(repeats):
        synchronize(device)
        started = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return times


def wall_seconds(call: Callable[[], Any], device: torch.device, repeats: int = REPEATS) -> float:
    return statistics.median(timings(call, device, repeats))


def device_timings(calls: Calls, device: torch.device) -> list[float]:
    """For one of the calls. On CUDA they are replayed as a graph, so that the host's overhead is left out."""

    def everything() -> None:
        for call in calls:
            call()

    everything()
    if device.type != "cuda":
        return [seconds / len(calls) for seconds in timings(everything, device)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        everything()
    replays = max(int(0.02 / wall_seconds(graph.replay, device, 1)), 1)  # Enough to hide the wait for the last one.
    times = timings(lambda: [graph.replay() for _ in range(replays)], device)
    return [seconds / replays / len(calls) for seconds in times]


def free_memory(device: torch.device) -> int:
    gc.collect()
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def require_memory(size: float, device: torch.device) -> None:
    if size > free_memory(device):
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


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _shown(value: float) -> str:
    return f"{value:,.{1 if value < 1000 else 0}f}" if value >= 10 else f"{value:.3g}"


@dataclass
class Run:
    """The rows of one suite. Each is printed as it comes."""

    device: torch.device
    quick: bool  # Only the smaller sizes.
    only: str = ""  # A pattern to search for in "case: contender".
    capped: bool = False  # Whether fitting in memory is what is being tested.
    failed: bool = False
    rows: list[dict[str, Any]] = field(default_factory=list)

    def record(self, case: str, contender: str, note: str = "", **figures: Any) -> None:
        """Of a list of samples, the row holds the median, and the least and the greatest under "spread"."""
        row: dict[str, Any] = {"case": case, "contender": contender}
        shown = []
        for unit, value in figures.items():
            samples = value if isinstance(value, list) else [value]
            row[unit] = _rounded(statistics.median(samples))
            shown.append(f"{_shown(row[unit]):>7} {unit}")
            if samples[1:]:
                row.setdefault("spread", {})[unit] = [_rounded(min(samples)), _rounded(max(samples))]
                shown[-1] += f" ({_shown(min(samples))} to {_shown(max(samples))})"
        self.rows.append(row | ({"note": note} if note else {}))
        print(f"{case:<44} {contender:<18} {'  '.join(shown)}  {note}".rstrip(), flush=True)

    @contextmanager
    def attempt(self, case: str, contender: str) -> Iterator[None]:
        """An error becomes a row. A peer may fail in any way. Ours and stock may only lack the device or its memory."""
        try:
            yield
        except Exception as error:
            no_memory = isinstance(error, torch.OutOfMemoryError)
            reason = "out of memory" if no_memory else first_line(error)[:200]
            if isinstance(error, Skip) or (no_memory and not self.capped) or not contender.startswith((OURS, STOCK)):
                self.record(case, contender, f"skipped: {reason}")
            else:
                self.failed = True
                traceback.print_exception(error, limit=-4, chain=False)
                self.record(case, contender, f"failed: {type(error).__name__}: {reason}")

    def wants(self, case: str, contender: str) -> bool:
        return bool(re.search(self.only, f"{case}: {contender}"))

    def measure(self, case: str, contender: str, figures: Callable[..., Figures], *args: Any, **kwargs: Any) -> None:
        """A row of what `figures` returns for these arguments, or of its error."""
        if self.wants(case, contender):
            with self.attempt(case, contender):
                self.record(case, contender, **figures(*args, **kwargs))

    def found(self, case: str, contender: str, unit: str) -> float | None:
        rows = (row for row in self.rows if (row["case"], row["contender"]) == (case, contender))
        return next((row[unit] for row in rows if unit in row), None)

    def ratio(self, name: str, unit: str, above: tuple[str, str], below: tuple[str, str]) -> None:
        """A row for the ratio of two medians, each named by its case and contender, if both were measured."""
        if (first := self.found(*above, unit)) and (second := self.found(*below, unit)):
            self.record(name, above[1], times=first / second)

    def compare(
        self,
        case: str,
        contenders: Mapping[str, Callable[[], Calls]],
        error: Callable[[str, Any], float],
        figures: Callable[[list[float]], Figures] = lambda times: {"µs": [seconds * 1e6 for seconds in times]},
    ) -> None:
        """`error` takes a contender's name and the result of its first call."""

        def checked(name: str) -> Figures:
            calls = contenders[name]()
            if not (found := error(name, calls[0]())) < TOLERANCE:
                raise ArithmeticError(f"{name} is off by {found:.1%} at {case}")
            return figures(device_timings(calls, self.device))

        for name in contenders:
            self.measure(case, name, checked, name)
