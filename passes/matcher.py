"""Finding a traced pattern in a graph, and replacing it.

torch's matchers do not fit Dynamo's graphs: they take in-place calls for dead code, treat a size as either fixed or
free, and cannot say where a near miss differed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._pytree import tree_leaves

from .graph import Flow, has_effect, hint, is_size, name_of, shape_of, source_of, value_of
from .pattern import Pattern, Traced

REACH = 4  # A pattern's results are sought within this many times its length of the anchor's use.


class Miss(Exception):
    """Why a site stays stock. Of several attempts, the one with the most `progress` explains it best."""

    def __init__(self, reason: str, progress: float = float("inf"), found: Node | None = None) -> None:
        super().__init__(reason)
        self.progress, self.found = progress, found


@dataclass
class Match:
    pattern: Pattern
    traced: Traced
    flow: Flow
    nodes: dict[Node, Node] = field(default_factory=dict)  # From the pattern's to the graph's.
    scalars: dict[str, Any] = field(default_factory=dict)
    integers: list[tuple[int, Any, Node]] = field(default_factory=list)  # Compared once the inputs are known.

    @property
    def inputs(self) -> dict[str, Node]:
        return {name: self.flow.tensor(self.nodes[node]) for name, node in self.traced.inputs.items()}

    @property
    def results(self) -> list[Node]:
        return [self.nodes[node] for node in self.traced.results]

    @property
    def body(self) -> list[Node]:
        inner = {ours for theirs, ours in self.nodes.items() if theirs.op != "placeholder"}
        return sorted(inner, key=self.flow.position.__getitem__)

    def miss(self, node: Node, problem: str, at: Node | None = None) -> Miss:
        where = source_of(at if at is not None and node.op == "placeholder" else node)
        return Miss(f"{name_of(node)} at {where} {problem}", len(self.nodes), node)

    def unify_nodes(self, wanted: Node, found: Node, user: Node) -> None:
        if wanted in self.nodes:
            if self.nodes[wanted] is not found:
                raise self.miss(user, "reads another tensor than in stock")
        elif wanted.op == "placeholder":
            if not isinstance(value_of(self.flow.tensor(found)), torch.Tensor):
                raise self.miss(user, "takes a number where stock has a tensor")
            self.nodes[wanted] = found
        elif (wanted.op, wanted.target) != (found.op, found.target):
            raise self.miss(found, f"stands where stock has {name_of(wanted)}", user)
        elif any(ours is found and theirs.op != "placeholder" for theirs, ours in self.nodes.items()):
            raise self.miss(found, "serves twice where stock has two calls")
        else:
            self.nodes[wanted] = found
            self.unify(self.traced.flow.arguments[wanted], self.flow.arguments[found], found)

    def unify(self, wanted: Any, found: Any, user: Node) -> None:
        if isinstance(wanted, Node) and isinstance(found, Node):
            self.unify_nodes(wanted, found, user)
        elif isinstance(wanted, slice) and isinstance(found, slice):
            self.unify((wanted.start, wanted.stop, wanted.step), (found.start, found.stop, found.step), user)
        elif isinstance(wanted, dict) and isinstance(found, dict) and wanted.keys() == found.keys():
            self.unify(list(wanted.values()), [found[key] for key in wanted], user)
        elif isinstance(wanted, tuple | list) and isinstance(found, tuple | list) and len(wanted) == len(found):
            for pair in zip(wanted, found, strict=True):
                self.unify(*pair, user)
        elif not self._same_constant(wanted, found, user):
            raise self.miss(user, f"has {found} where stock has {wanted}")

    def _same_constant(self, wanted: Any, found: Any, user: Node) -> bool:
        if type(wanted) in (int, float):
            for sign in (1, -1):
                if name := self.traced.scalars.get(sign * wanted):
                    return type(found) in (int, float) and self.scalars.setdefault(name, sign * found) == sign * found
            if wanted in self.traced.sizes and isinstance(value_of(found), int | torch.SymInt):
                self.integers.append((wanted, hint(value_of(found)), user))
                return True
        # Under autocast, some steps of an fp32 model stay fp32. Our ops compute those in fp32 anyway.
        return wanted == found or (wanted is self.traced.dtype and found is torch.float32)

    def check_sizes(self) -> None:
        for name, node in self.inputs.items():
            if value_of(node).dim() != value_of(self.traced.inputs[name]).dim():
                raise Miss(f"{name} has {value_of(node).dim()} dimensions", len(self.nodes))
        sizes = self.pattern.sizes(**{name: shape_of(node) for name, node in self.inputs.items()})
        actual = dict(zip(self.traced.sizes, sizes, strict=True))
        for wanted, found, user in self.integers:
            if actual[wanted] != found:
                raise self.miss(user, f"has the size {found} where stock has {actual[wanted]}")

    def check_isolation(self) -> None:
        """Nothing else may read the values that vanish, or write while the op's work is in progress."""
        body, results, position = self.body, self.results, self.flow.position

        def inside(node: Node) -> bool:
            return node in body or (is_size(node) and all(map(inside, node.users)))

        for node in body:
            if node not in results and (reader := next((u for u in node.users if not inside(u)), None)):
                use = "returned" if reader.op == "output" else f"also read by {name_of(reader)} at {source_of(reader)}"
                raise Miss(f"the result of {name_of(node)} at {source_of(node)} is {use}")
        for node in self.flow.nodes[position[body[0]] : position[body[-1]]]:
            if node not in body and has_effect(node):
                raise Miss(f"{name_of(node)} at {source_of(node)} has a side effect in the middle of it")
        if max(map(position.__getitem__, self.inputs.values())) > min(map(position.__getitem__, results)):
            raise Miss("one of its inputs is computed after one of its results")


def nearby(flow: Flow, anchor: Node, length: int) -> list[Node]:
    """The nodes around an anchor's last use, nearest first."""
    middle = max(map(flow.position.__getitem__, anchor.users), default=0)
    around = flow.nodes[max(middle - REACH * length, 0) : middle + REACH * length]
    return sorted(around, key=lambda node: abs(flow.position[node] - middle))


def find(pattern: Pattern, traced: Traced, flow: Flow, name: str, anchor: Node) -> Match:
    """The occurrence of a pattern whose input `name` is `anchor`. Raises `Miss`."""
    candidates = nearby(flow, anchor, len(traced.flow.nodes))
    roots = traced.effects + traced.results
    misses = [Miss(f"no {name_of(roots[0])} follows it in this graph", 0)]

    def extend(match: Match, roots: list[Node]) -> Iterator[Match]:
        if not roots:
            yield match
        elif roots[0] in match.nodes:
            yield from extend(match, roots[1:])
        else:
            for found in (node for node in candidates if node.target == roots[0].target):
                attempt = replace(match, nodes={**match.nodes}, scalars={**match.scalars}, integers=[*match.integers])
                try:
                    attempt.unify_nodes(roots[0], found, found)
                except Miss as miss:
                    misses.append(miss)
                else:
                    yield from extend(attempt, roots[1:])

    for match in extend(Match(pattern, traced, flow, {traced.inputs[name]: anchor}), roots):
        match.check_sizes()
        match.check_isolation()
        return match
    raise max(misses, key=lambda miss: miss.progress)


def emit(before: Node, code: Callable[..., Any], **arguments: Any) -> list[Node]:
    """Add the calls that `code` makes to the graph, and return the nodes of its results."""
    graph, previous = before.graph, before.prev
    tracer = GraphAppendingTracer(graph)
    with graph.inserting_before(before):
        proxies = torch.fx.map_arg(arguments, lambda node: Proxy(node, tracer))  # type: ignore[arg-type, return-value]
        results = [proxy.node for proxy in tree_leaves(code(**proxies))]
    while (previous := previous.next) is not before:
        previous.meta.update(
            {key: before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in before.meta}
        )
    return results


def substitute(match: Match, code: Callable[..., Any], arguments: dict[str, Any], moved: dict[Node, Node]) -> None:
    """Replace a match by `code`. `moved` records the results' new nodes, which a later match may have as inputs."""
    arguments = {
        name: moved.get(value, value) if isinstance(value, Node) else value for name, value in arguments.items()
    }
    first = min(match.results, key=match.flow.position.__getitem__)
    for old, new in zip(match.results, emit(first, code, **arguments), strict=True):
        new.meta["example_value"] = value_of(old)
        old.replace_all_uses_with(new)
        moved[old] = new
    body = match.body
    for node in reversed(match.flow.nodes[match.flow.position[body[0]] : match.flow.position[body[-1]] + 1]):
        if node in body or (is_size(node) and not node.users):
            node.graph.erase_node(node)
