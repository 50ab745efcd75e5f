"""A prompt needs logits for its last token alone, so the last layer's router and experts can skip the others."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .fusion import Outcome, Pass
from .graph import Scope, name_of, value_of

ALL = slice(None)
# What follows `_norm_route` in the last layer, besides taking results apart. Each treats every token on its own.
PER_TOKEN = ["flatten", "mxfp4_moe", "reshape", "add_rms_norm"]


def columns(x: Tensor, wanted: Tensor) -> Tensor:
    """A decode step has one column, and needs no kernel to pick it."""
    return x if x.shape[1] == len(wanted) == 1 else x[:, wanted]


def _picks_columns(node: Any) -> bool:
    index = node.args[1] if node.target is operator.getitem else None
    return isinstance(index, tuple) and index[::2] == (ALL, ALL) and isinstance(index[1], Node)


def _between(route: Node) -> tuple[list[Node], list[Any]]:
    """The calls that depend on `route`, up to those that pick columns, and the latter."""
    reached, calls, picks = {route}, [], []
    for node in route.graph.nodes:
        if reached.isdisjoint(node.all_input_nodes):
            continue
        if _picks_columns(node):
            picks.append(node)
        else:
            reached.add(node)
            if node.target is not operator.getitem or isinstance(value_of(node.args[0]), Tensor):
                calls.append(node)
    return calls, picks


class LastLayer(Pass):
    name = "last_layer"

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        for route in scope.graph.find_nodes(op="call_function", target=torch.ops.gptoss._norm_route)[-1:]:
            yield scope.parameters[route.args[2]].rsplit(".", 2)[0] + ".mlp", route

    def _prune(self, module: str, route: Any) -> Outcome:
        calls, picks = _between(route)
        if [*map(name_of, calls)] != PER_TOKEN or len(picks) != 1 or calls[-1].args[1].args != (route, 1):  # type: ignore[union-attr]
            return Outcome(self.name, module, "skipped", "more than the fused experts and norm follow the router")
        (pick,), graph, reshape = picks, route.graph, calls[2]
        with graph.inserting_before(route):
            x, residual = (graph.call_function(columns, (whole, pick.args[1][1])) for whole in route.args[:2])
        for new in (x, residual):
            new.meta.update(route.meta, example_value=pick.meta["example_value"])
        route.args = x, residual, *route.args[2:]
        reshape.target, reshape.args = "reshape_as", (reshape.args[0], x)
        pick.replace_all_uses_with(pick.args[0])
        graph.erase_node(pick)
        return Outcome(self.name, module, "fused")

    def run(self, scope: Scope) -> list[Outcome]:
        return [self._prune(*site) for site in list(self.sites(scope))]
