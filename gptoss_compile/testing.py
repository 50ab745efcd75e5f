"""For tests that pin down how a model is rewritten."""

from typing import Any

from torch import nn

from .diagnostics.reporting import dry_run
from .passes.render import layer_lines
from .state import parts_of, required_state

__all__ = ["snapshot"]


def snapshot(model: nn.Module, layer: int = 1, **inputs: Any) -> str:
    """One decoder layer of an optimized model's rewritten graph, as text for `expecttest`. Nothing is computed.

    `inputs` are arguments of the backbone's forward. The default is a few tokens and no cache.
    """
    _, backbone = parts_of(model)
    _, graph = dry_run(backbone, required_state(backbone), inputs)
    return "\n".join(line.text for line in layer_lines(graph, layer))
