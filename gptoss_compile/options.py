"""The options of `optimize`, checked."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .passes import PASSES

EXPERTS_CHOICES = ("auto", "dense", "mxfp4", "qat")
DUMP_VARIABLE = "GPTOSS_COMPILE_DUMP_DIR"


@dataclass(frozen=True)
class Options:
    experts: str = "auto"
    strict: bool = False
    disable: frozenset[str] = frozenset()
    dump_dir: Path | None = None
    loss_only: bool = False
    invariant: bool = False


def checked(
    experts: str,
    strict: bool,
    disable: Iterable[str],
    dump_dir: str | os.PathLike[str] | None,
    loss_only: bool,
    invariant: bool = False,
) -> Options:
    if experts not in EXPERTS_CHOICES:
        raise ValueError(f"experts must be one of {', '.join(map(repr, EXPERTS_CHOICES))}, not {experts!r}")
    names = [rewriter.name for rewriter in PASSES]
    disable = frozenset([disable] if isinstance(disable, str) else disable)
    if unknown := disable - set(names):
        raise ValueError(f"disable has no pass {sorted(map(str, unknown))[0]!r}. The passes are {', '.join(names)}")
    for name, flag in (("strict", strict), ("loss_only", loss_only), ("invariant", invariant)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    folder = dump_dir or os.environ.get(DUMP_VARIABLE)
    path = Path(folder).expanduser().absolute() if folder else None
    if path:
        path.mkdir(parents=True, exist_ok=True)
    return Options(experts, strict, disable, path, loss_only, invariant)
