"""Cutting a module's stock graph at the edges of the modules inside it.

Values are named by their nodes. Only tensors that own their memory cross a cut: a view, or an argument that merely
passes such a tensor on, is made again on the other side. So an edit in place reaches all that it would reach in stock.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ..passes.graph import PATH, is_size, normalize, value_of

KEPT_META = ("example_value", "stack_trace", "nn_module_stack", PATH)  # The rest would keep real weights alive.
RESHAPES = ("view", "reshape")
VIEWS = (*RESHAPES, "transpose")


class Edge(NamedTuple):
    """Where a module begins or ends. The first and the last are those of the traced module itself."""

    path: str
    leaves: bool
    markers: list[Node]  # Of its arguments, or of its results.


class Cuts(NamedTuple):
    """Edges, by their place in the graph."""

    replaced: frozenset[int] = frozenset()  # User code runs there, and may put other tensors in place of the values.
    read: frozenset[int] = frozenset()  # Their values are wanted.


class Value(NamedTuple):
    """An edge's tensor: the value `source`, seen with `dim` axes. User code may replace it, under `name`."""

    name: str
    source: str
    dim: int


def _is_marker(node: Node) -> bool:
    return node.target is torch.ops.gptoss._boundary


class StockGraph:
    def __init__(self, module: GraphModule, given: Sequence[Any], weights: Sequence[Any]) -> None:
        """`given` is what Dynamo would pass the placeholders."""
        normalize(module.graph)
        by_value = dict(zip(map(id, given), module.graph.find_nodes(op="placeholder"), strict=True))
        self.module, self.weights = module, [node.name if (node := by_value.get(id(x))) else None for x in weights]
        self.nodes: list[Node] = [node for node in module.graph.nodes if node.op != "output"]
        self.edges: list[Edge] = []
        self.edge_of: dict[Node, int] = {}  # A marker's own edge, and the next edge after any other node.
        for node in self.nodes:
            node.meta = {key: node.meta[key] for key in KEPT_META if key in node.meta}
            if _is_marker(node):
                if not self.edges or self.edges[-1][:2] != node.args[1:]:
                    self.edges.append(Edge(*node.args[1:], []))  # type: ignore[call-arg, arg-type]
                self.edges[-1].markers.append(node)
            self.edge_of[node] = len(self.edges) - _is_marker(node)
        self.inputs = tuple(node.name for node in self.edges[0].markers)

    def place(self, path: str, leaves: bool) -> int:
        return [edge[:2] for edge in self.edges].index((path, leaves))

    def _passes_on(self, node: Node, cuts: Cuts) -> bool:
        return _is_marker(node) and self.edge_of[node] != 0 and self.edge_of[node] not in cuts.replaced

    def _source(self, node: Any, cuts: Cuts, views: Sequence[str]) -> Node:
        while self._passes_on(node, cuts) or node.target in views:
            node = node.args[0]
        return node

    def values(self, place: int, cuts: Cuts, after: bool = False) -> list[Value]:
        """An edge's tensors as user code gets them there, or else `after` it has."""
        found = []
        for marker in self.edges[place].markers:
            source = self._source(marker if after or place == 0 else marker.args[0], cuts, RESHAPES)
            found.append(Value(marker.name, source.name, value_of(marker).dim()))
        return found

    def _needed_later(self, stop: int, cuts: Cuts) -> set[str]:
        names = {value.source for place in cuts.read | {len(self.edges) - 1} for value in self.values(place, cuts)}
        for node in self.nodes:
            if self.edge_of[node] > stop and not _is_marker(node):
                names |= {self._source(each, cuts, VIEWS).name for each in node.all_input_nodes}
        return names

    def between(self, start: int, stop: int, cuts: Cuts) -> tuple[GraphModule, tuple[str, ...]]:
        """The graph from one edge to a later one, with no markers, and the names of its results.

        Its placeholders keep their names: the weights, sizes and mask of the whole, and each value that it reads.
        """
        graph, copies = Graph(), dict[Node, Node]()
        last = graph._root

        def copy(node: Node) -> Node:
            nonlocal last
            if self._passes_on(node, cuts):
                return copy(node.args[0])  # type: ignore[arg-type]
            if node not in copies:
                is_earlier = self.edge_of[node] <= start and not (node.target in VIEWS or is_size(node))
                if node.op == "placeholder" or is_earlier:
                    with graph.inserting_after(last):
                        copies[node] = last = graph.placeholder(node.name)
                    last.meta = dict(node.meta)
                else:
                    copies[node] = graph.node_copy(node, copy)
            return copies[node]

        own = [node for node in self.nodes if start < self.edge_of[node] <= stop and not _is_marker(node)]
        for node in (*self.module.graph.find_nodes(op="placeholder"), *own):
            copy(node)
        needed = self._needed_later(stop, cuts)
        results = [node for node in own if node.name in needed and not is_size(node)]
        graph.output(tuple(copies[node] for node in results))
        for node in reversed(graph.nodes):
            if node.target in VIEWS and not node.users:
                graph.erase_node(node)
        return GraphModule(self.module, graph), tuple(node.name for node in results)
