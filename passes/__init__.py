"""The passes that rewrite Dynamo's graph of the stock model into our ops, in order."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import GraphModule

from .. import ops as ops  # Registers them.
from .attention import Attention
from .experts import Experts
from .fusion import Outcome, Pass, warn_off
from .fusion import PatternPass as PatternPass
from .graph import normalize, scopes
from .last_layer import LastLayer
from .loss import Loss
from .matcher import Miss as Miss
from .norm import Norm
from .pattern import Pattern as Pattern
from .projections import Linear, MergedQkv
from .residual import Residual
from .rope import Rope
from .router import Router

MAIN_PASSES: tuple[Pass, ...] = (Attention(), Experts(), Norm())  # They put in the public ops.
LAYER_PASSES: tuple[Pass, ...] = (*MAIN_PASSES, Rope(), MergedQkv(), Router(), Linear(), Residual(), LastLayer())
LOSS_PASSES: tuple[Pass, ...] = (Loss(),)
PASSES: tuple[Pass, ...] = (*LAYER_PASSES, *LOSS_PASSES)
Observer = Callable[[str, GraphModule], None]  # Given the stage's name.
DISABLED = "the pass is disabled"


def _at_every_site(rewriter: Pass, module: GraphModule, status: Any, reason: str) -> list[Outcome]:
    sites = [site for scope in scopes(module) for site, _ in rewriter.sites(scope)]
    return [Outcome(rewriter.name, site, status, reason) for site in sites]


def _run(rewriter: Pass, module: GraphModule) -> list[Outcome]:
    """A pass that raises is undone, since the graph ran without it."""
    regions = scopes(module)
    before = [copy.deepcopy(scope.graph) for scope in regions]
    try:
        outcomes = [outcome for scope in regions for outcome in rewriter.run(scope)]
        for scope in regions:
            scope.graph.lint()
        return outcomes
    except Exception as error:
        for scope, graph in zip(regions, before, strict=True):
            scope.module.graph = graph
        reason = f"it raised {type(error).__name__}: {error}".partition("\n")[0]
        warn_off(rewriter.name, reason)
        return [Outcome(rewriter.name, "", "declined", reason)]


def _unless_taken(outcome: Outcome, earlier: list[Outcome]) -> Outcome:
    """It is no miss that a user's pass has left no stock code at a site."""
    ours = {each.name for each in PASSES}
    takers = [o.pass_name for o in earlier if (o.module, o.status) == (outcome.module, "fused")]
    if outcome.status == "declined" and (taker := next((name for name in takers if name not in ours), None)):
        return Outcome(outcome.pass_name, outcome.module, "skipped", f"the {taker} pass took it")
    return outcome


def run(
    module: GraphModule, passes: Sequence[Pass], disable: Collection[str] = (), observe: Observer = lambda *_: None
) -> list[Outcome]:
    """Rewrite a graph whose parameters are named, in place. `observe` sees it at each stage."""
    outcomes: list[Outcome] = []
    for scope in scopes(module):
        normalize(scope.graph)
    observe("stock", module)
    for rewriter in passes:
        off = rewriter.name in disable
        found = _at_every_site(rewriter, module, "skipped", DISABLED) if off else _run(rewriter, module)
        outcomes += [_unless_taken(outcome, outcomes) for outcome in found]
        observe(rewriter.name, module)
    for scope in scopes(module):
        scope.module.recompile()
    return outcomes
