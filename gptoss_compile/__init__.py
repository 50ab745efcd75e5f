"""Engine speed for the stock Hugging Face gpt-oss model. Importing this package registers `torch.ops.gptoss.*`."""

from typing import Any

from .api import from_pretrained, optimize, restore
from .compile.backend import rewrite
from .compile.modules import CompiledModule
from .diagnostics.reporting import Report, report
from .diagnostics.verification import Verification, verify
from .hf.patching import revived
from .log import NotFusedError
from .options import Options
from .state import Original, State

__all__ = [
    "NotFusedError",
    "Report",
    "Verification",
    "from_pretrained",
    "optimize",
    "report",
    "restore",
    "rewrite",
    "verify",
]


def _revive(kind: str, *arguments: Any) -> object:
    """The only name of ours that a pickled model holds, beside its packed weights. So modules are free to move."""
    if kind == "state":
        return State(Options(**arguments[0]), Original(**arguments[1]))
    return (revived if kind == "module" else CompiledModule)(*arguments)
