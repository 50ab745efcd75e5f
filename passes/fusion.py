"""What every pass does: visit its sites, replace those that match, and say what became of each."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch.fx import Node

from .graph import Flow, Scope, value_of
from .matcher import Match, Miss, find, substitute
from .pattern import Pattern, Unavailable, traced


@dataclass(frozen=True)
class Outcome:
    """What one pass did at one module. "skipped" means that there was nothing to fuse, or that the user said not to."""

    pass_name: str
    module: str
    status: Literal["fused", "declined", "skipped"]
    reason: str = ""


@functools.cache
def warn_off(name: str, reason: str) -> None:
    """Once, however many graphs the pass fails in."""
    warnings.warn(f"gptoss_compile: the {name} pass is off, because {reason}", stacklevel=1)


class Skip(Miss):
    """Not a failure: the site has nothing to fuse."""


class Pass:
    name: ClassVar[str]
    parameter: ClassVar[str]  # A regular expression for the parameter that marks a site.

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        """Each module that this pass is for, with a node to start from."""
        for node, path in scope.parameters.items():
            if re.search(self.parameter, path) and any(not _runs_region(user) for user in node.users):
                yield path.rpartition(".")[0], node

    def run(self, scope: Scope) -> list[Outcome]:
        raise NotImplementedError


def _runs_region(node: Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


class PatternPass(Pass):
    """A pass that replaces stock code."""

    patterns: ClassVar[tuple[Pattern, ...]]
    anchor: ClassVar[str]  # The pattern input that a site's node is.

    def dtypes(self, anchor: Node) -> list[torch.dtype]:
        """The activations' likely dtypes: the parameter's own, or autocast's, or a narrower model's around it."""
        own = value_of(anchor).dtype
        return [own, torch.bfloat16, torch.float16] if own == torch.float32 else [own]

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The code to put in a match's place, and its arguments. Raises `Miss` if a condition fails."""
        return match.pattern.fused, match.inputs | match.scalars

    def explain(self, miss: Miss, module: str) -> Miss:
        """A miss in the user's terms, where the pass knows its cause."""
        return miss

    def _find(self, flow: Flow, anchor: Node) -> Match:
        misses = []
        for dtype in self.dtypes(anchor):
            for pattern in self.patterns:
                example = traced(pattern, value_of(anchor).device, dtype)
                if isinstance(example, Unavailable):
                    raise example
                try:
                    return find(pattern, example, flow, self.anchor, anchor)
                except Miss as miss:
                    if miss.progress == float("inf"):
                        raise
                    misses.append(miss)
        raise max(misses, key=lambda miss: miss.progress)

    def run(self, scope: Scope) -> list[Outcome]:
        flow, outcomes, found, unavailable = Flow(scope.graph), [], [], None
        for module, anchor in self.sites(scope):
            try:
                match = self._find(flow, anchor)
                found.append((match, *self.replacement(match, scope)))
                outcomes.append(Outcome(self.name, module, "fused"))
            except Unavailable as refusal:
                unavailable = str(refusal)
                outcomes.append(Outcome(self.name, module, "declined", unavailable))
            except Miss as miss:
                why = self.explain(miss, module)
                outcomes.append(
                    Outcome(self.name, module, "skipped" if isinstance(why, Skip) else "declined", str(why))
                )
        if unavailable:
            warn_off(self.name, unavailable)
        moved: dict[Node, Node] = {}
        for match, code, arguments in found:
            substitute(match, code, arguments, moved)
        return outcomes
