"""The options of `optimize`, checked."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .passes import PASSES
from .passes.fusion import Pass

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
    passes: tuple[Pass, ...] = ()


def checked(
    experts: str,
    strict: bool,
    disable: Iterable[str],
    dump_dir: str | os.PathLike[str] | None,
    loss_only: bool,
    invariant: bool = False,
    passes: Iterable[Pass] = (),
) -> Options:
    if experts not in EXPERTS_CHOICES:
        raise ValueError(f"experts must be one of {', '.join(map(repr, EXPERTS_CHOICES))}, not {experts!r}")
    passes = (passes,) if isinstance(passes, Pass) else tuple(passes)
    for each in passes:
        if not (isinstance(each, Pass) and isinstance(getattr(each, "name", None), str)):
            raise TypeError(f"passes takes instances of a PatternPass that has a name, not {each!r}")
    names = [rewriter.name for rewriter in (*passes, *PASSES)]
    if len({*names, "stock"}) <= len(names):
        raise ValueError(f"each pass needs a name of its own, but they are {', '.join(names)}")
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
    return Options(experts, strict, disable, path, loss_only, invariant, passes)
