"""For tests that pin down how a model is rewritten."""

import inspect
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import GraphModule

from .compile import graphs, kinds
from .diagnostics.reporting import layer_inputs
from .hf import user_code
from .passes import MAIN_PASSES
from .passes.render import layer_lines
from .state import parts_of, required_state

__all__ = ["snapshot"]


def snapshot(model: nn.Module, layer: int = 1, **inputs: Any) -> str:
    """One decoder layer's graph, once the public ops are in it, as text for `expecttest`. Nothing is computed.

    `inputs` are arguments of the backbone's forward. One graph serves them all, so they change nothing.
    """
    _, backbone = parts_of(model)
    inspect.signature(backbone.forward).bind(**inputs)
    module, stages = backbone.layers[min(layer, len(backbone.layers) - 1)], []

    def observe(stage: str, graph: GraphModule) -> None:
        stages.append("\n".join(line.text for line in layer_lines(graph)))

    obstacle = user_code.inside(module)
    if not obstacle:
        options, mode = required_state(backbone).options, graphs.Mode(layer_inputs(backbone), None, False)
        kind = kinds.LAYER._replace(passes=MAIN_PASSES)
        obstacle = graphs.build(kind, module, mode, replace(options, invariant=False), observe).obstacle
    return stages[-1] if stages else f"The layer runs as Python, because {obstacle}"
