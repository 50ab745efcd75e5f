"""A prompt needs logits for its last token alone, so the last layer's router and experts can skip the others."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .fusion import Outcome, Pass
from .graph import Scope, name_of

KEEP = "keep"  # The input that this pass adds.
PER_TOKEN = ["flatten", "_experts", "output"]  # What follows `_norm_route`. Each treats every token on its own.


def columns(x: Tensor, keep: Tensor | None) -> Tensor:
    return x if keep is None else x.index_select(1, keep)


def _after(route: Node) -> list[str]:
    reached = [route]
    for node in route.graph.nodes:
        if any(source in reached for source in node.all_input_nodes):
            reached.append(node)
    return [name_of(node) for node in reached[1:] if node.target is not operator.getitem]


class LastLayer(Pass):
    name = "last_layer"

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        for route in scope.graph.find_nodes(op="call_function", target=torch.ops.gptoss._norm_route):
            yield scope.parameters[route.args[2]].rsplit(".", 2)[0] + ".mlp", route

    def _prune(self, module: str, route: Any) -> Outcome:
        if _after(route) != PER_TOKEN:
            return Outcome(self.name, module, "skipped", "more than the fused experts follow the router")
        graph = route.graph
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            keep = graph.placeholder(KEEP)
        with graph.inserting_before(route):
            x, residual = (graph.call_function(columns, (whole, keep)) for whole in route.args[:2])
        for new in (x, residual):
            new.meta.update(route.meta, example_value=route.args[0].meta["example_value"])
        route.args = x, residual, *route.args[2:]
        return Outcome(self.name, module, "fused")

    def run(self, scope: Scope) -> list[Outcome]:
        return [self._prune(*site) for site in list(self.sites(scope))]
