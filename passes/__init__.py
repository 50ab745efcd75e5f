"""The passes that rewrite Dynamo's graph of the stock model into our ops, in order."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from .. import ops as ops  # Registers them.
from .attention import Attention
from .decode import Linear, MergedQkv, RopeStore, Router
from .experts import Experts
from .fusion import Outcome, Pass
from .graph import PATH, normalize, scopes
from .last_layer import LastLayer
from .loss import Loss
from .norm import Norm

FORWARD_PASSES: tuple[Pass, ...] = (Attention(), Experts(), Norm())
STEP_PASSES: tuple[Pass, ...] = (*FORWARD_PASSES, RopeStore(), MergedQkv(), Router(), Linear(), LastLayer())
LOSS_PASSES: tuple[Pass, ...] = (*FORWARD_PASSES, Loss())
PASSES: tuple[Pass, ...] = tuple(dict.fromkeys((*STEP_PASSES, *LOSS_PASSES)))
DISABLED = "the pass is disabled"


def rewrite(
    module: GraphModule,
    inputs: list[Any],
    passes: Sequence[Pass],
    disable: Collection[str] = (),
    paths: Mapping[int, str] | None = None,
    observe: Callable[[str, GraphModule], None] = lambda stage, module: None,
) -> list[Outcome]:
    """Rewrite `module` in place. `paths` names parameters by `id`, and `observe` sees the graph at each stage."""
    outcomes: list[Outcome] = []
    regions = scopes(module, inputs, paths or {})
    for scope in regions:
        normalize(scope.graph)
        for node, path in scope.parameters.items():
            node.meta[PATH] = path
    observe("stock", module)
    for rewriter in passes:
        for scope in regions:
            if rewriter.name in disable:
                outcomes += [Outcome(rewriter.name, site, "skipped", DISABLED) for site, _ in rewriter.sites(scope)]
            else:
                outcomes += rewriter.run(scope)
        observe(rewriter.name, module)
    for scope in regions:
        scope.graph.lint()
        scope.module.recompile()
    return outcomes
