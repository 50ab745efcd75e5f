"""For tests that pin down how a model is rewritten."""

from torch import nn
from torch.fx import GraphModule

from .compile import kinds
from .compile.canonical import canonical_copy, describe
from .compile.splitting import Cuts
from .compile.traces import trace_for
from .compile.tracing import Mode
from .diagnostics.reporting import layer_inputs
from .hf import user_code
from .passes import LAYER_PASSES, MAIN_PASSES
from .passes.render import layer_lines
from .state import parts_of, required_state

__all__ = ["snapshot"]


def snapshot(model: nn.Module, layer: int = 1, after: str = MAIN_PASSES[-1].name) -> str:
    """One decoder layer's graph, as text for `expecttest`. Nothing is computed.

    `after` names a pass, or is "stock". By default the public ops are in the graph, and none of the private ones.
    """
    _, backbone = parts_of(model)
    options, count = required_state(backbone).options, len(backbone.layers)
    names = ["stock", *(each.name for each in (*options.passes, *LAYER_PASSES))]
    if not -count <= layer < count:
        raise IndexError(f"the model has no layer {layer}: it has {count}")
    if after not in names:
        raise ValueError(f"after must be one of {', '.join(names)}, not {after!r}")
    module, stages = backbone.layers[layer], dict[str, str]()

    def observe(stage: str, graph: GraphModule) -> None:
        stages[stage] = "\n".join(line.text for line in layer_lines(graph))

    if not (obstacle := user_code.inside(module, dict.fromkeys(kinds.LAYER.parts, module))):
        trace = trace_for(kinds.LAYER, module, describe(canonical_copy(module)), Mode(layer_inputs(backbone)), options)
        if trace.graph and not trace.reads.foreign:
            chosen = (*options.passes, *LAYER_PASSES)[: names.index(after)]
            trace.rewritten(0, len(trace.graph.edges) - 1, Cuts(), chosen, observe)
            return stages[after]
        obstacle = trace.reads.foreign or trace.obstacle
    return f"The layer runs as Python, because {obstacle}"
