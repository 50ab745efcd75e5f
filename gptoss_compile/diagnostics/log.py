"""What was compiled for a model, and what ran in its latest call."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..passes.fusion import Outcome

# A child of transformers' logger, so that its handler and verbosity apply.
logger = logging.getLogger("transformers.gptoss_compile")


class NotFusedError(RuntimeError):
    """Under `strict=True`, something would have run as stock."""


@dataclass(frozen=True)
class Compile:
    graph: str
    cause: str
    seconds: float


@dataclass
class Log:
    compiles: dict[int, Compile] = field(default_factory=dict)  # By the graph's number.
    described: dict[str, dict[str, Any]] = field(default_factory=dict)  # What the latest graph of each kind is for.
    ran: dict[str, list[Outcome] | str] = field(default_factory=dict)  # By module: its graph's outcomes, or why none.
    loop: str = ""  # Which loop the latest `generate` took, and why.
    notes: list[str] = field(default_factory=list)
    calls: int = 0
    depth: int = 0

    def add(self, graph: Any, kind: str, path: str, description: dict[str, Any]) -> None:
        """A graph's cause is the first thing in which its module differs from that of the graph before it."""
        if graph.number not in self.compiles:
            before, self.described[kind] = self.described.get(kind), description
            changed = [
                name for name in description | (before or {}) if description.get(name) != (before or {}).get(name)
            ]
            cause = (
                f"{path}.{changed[0]} is {description.get(changed[0], 'gone')}" if before and changed else "first call"
            )
            self.compiles[graph.number] = Compile(kind, cause, graph.seconds)

    @contextmanager
    def call(self) -> Iterator[None]:
        """The forwards of one `generate` count as one call."""
        if not self.depth:
            self.ran, self.calls = {}, self.calls + 1
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def warn_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            warnings.warn(f"gptoss_compile: {note}", stacklevel=2)


def refuse_misses(outcomes: Iterable[Outcome]) -> None:
    if misses := [outcome for outcome in outcomes if outcome.status == "declined"]:
        first, more = misses[0], f" (and {len(misses) - 1} more)" if len(misses) > 1 else ""
        raise NotFusedError(f"the {first.pass_name} pass did not fuse {first.module}{more}: {first.reason}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
