"""What was compiled for a model, what ran in its latest call, and the one way to say that a fast path cannot run."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from .passes.fusion import Outcome

# A child of transformers' logger, so that its handler and verbosity apply.
logger = logging.getLogger("transformers.gptoss_compile")


class NotFusedError(RuntimeError):
    """Under `strict=True` or `invariant=True`, something would have run as stock."""


class Fallback(Exception):
    """A fast path is not known to give stock's results. The message completes "it runs as stock, because ..."."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Fallback(reason)


def why_not(check: Callable[..., object], *args: object) -> str:
    """The reason of the `Fallback` that a check raises, or ""."""
    try:
        check(*args)
    except Fallback as reason:
        return str(reason)
    return ""


@dataclass(frozen=True)
class Compile:
    graph: str
    cause: str
    seconds: float


@dataclass
class Log:
    compiles: dict[int, Compile] = field(default_factory=dict)  # By the trace's number.
    described: dict[str, Mapping[str, object]] = field(default_factory=dict)  # The latest module of each kind.
    ran: dict[str, list[Outcome] | str] = field(default_factory=dict)  # By module: its graph's outcomes, or why none.
    loop: str = ""  # Which loop the latest `generate` took, and why.
    shared_tokens: int = 0
    notes: list[str] = field(default_factory=list)
    calls: int = 0
    depth: int = 0

    def add(self, number: int, seconds: float, kind: str, path: str, description: Mapping[str, object]) -> None:
        """Note a trace. Its cause is the first thing in which its module differs from the one traced before."""
        if number not in self.compiles:
            before, self.described[kind] = self.described.get(kind, description), description
            changed = [name for name in {**description, **before} if description.get(name) != before.get(name)]
            cause = f"{path}.{changed[0]} is {description.get(changed[0], 'gone')}" if changed else "first call"
            self.compiles[number] = Compile(kind, cause, seconds)

    @contextmanager
    def call(self) -> Iterator[None]:
        """The forwards of one `generate` count as one call."""
        if not self.depth:
            self.ran, self.shared_tokens, self.calls = {}, 0, self.calls + 1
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
