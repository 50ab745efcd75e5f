"""Reading Dynamo's graphs. What is assumed about their form is assumed here."""

import inspect
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

IN_PLACE_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "imod", "iand", "ior", "ixor"}
SIZES = (int, torch.SymInt, torch.Size)
PATH = "gptoss_path"  # The key, in a placeholder's `meta`, of its parameter's path.
WRAPPER_MODULES = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+|_checkpoint_wrapped_module)\b")


def value_of(node: Any) -> Any:
    """A node's fake tensor or symbolic integer."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def hint(size: int | torch.SymInt) -> Any:
    """What a size was in the call being compiled. Unlike `int`, this adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(map(hint, value_of(node).shape))


def name_of(node: Node) -> str:
    if node.op == "placeholder":
        return "an input"
    return getattr(node.target, "__name__", str(node.target)).removesuffix(".default")


def source_of(node: Node) -> str:
    """The innermost file and line that made a node."""
    frames = re.findall(r'File ".*?([^/\\"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else "an unknown line"


def _written_arguments(node: Node) -> list[bool]:
    schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
    if schema is not None:
        return [argument.is_write for argument in schema.arguments]
    name = name_of(node)
    if getattr(node.target, "__module__", None) == "_operator":
        return [name in IN_PLACE_OPERATORS]
    return [node.op.startswith("call") and name.endswith("_") and not name.endswith("__"), "out" in node.kwargs]


def has_effect(node: Node) -> bool:
    """Whether it may write to a tensor or switch a mode, so that no work may move across it."""
    if any(_written_arguments(node)) or isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    for_effect_alone = node.op.startswith("call") and not node.users and value_of(node) is None
    return for_effect_alone or bool(node.kwargs.get("inplace")) or name_of(node).startswith("_enter_")


class Flow:
    """A graph's arguments with in-place calls threaded in: whatever reads a tensor reads its last writer."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.arguments: dict[Node, Any] = {}
        self.written: dict[Node, Node] = {}  # From a writer to the node that made the tensor.
        latest: dict[Node, Node] = {}
        for node in self.nodes:
            self.arguments[node] = map_arg((node.args, node.kwargs), lambda n: latest.get(self.tensor(n), n))
            if node.args and isinstance(node.args[0], Node) and any(_written_arguments(node)[:1]):
                self.written[node] = self.tensor(node.args[0])
                latest[self.written[node]] = node

    def tensor(self, node: Node) -> Node:
        return self.written.get(node, node)


def _is_idle_dropout(node: Node) -> bool:
    if node.target is not torch.nn.functional.dropout:
        return False
    call = inspect.signature(torch.nn.functional.dropout).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    return call.arguments["p"] == 0 or not call.arguments["training"]


def _symbol(node: Node) -> Any:
    value = value_of(node)
    return value.node.expr if isinstance(value, torch.SymInt) else None


def is_size(node: Node) -> bool:
    return node.target == "size" or (node.op != "placeholder" and isinstance(value_of(node), SIZES))


def normalize(graph: Graph) -> None:
    """Drop idle dropout and unread items, and take sizes from the inputs, so that they keep no replaced node alive."""
    symbols = {_symbol(node): node for node in graph.find_nodes(op="placeholder") if _symbol(node) is not None}
    for node in reversed(graph.nodes):
        if _is_idle_dropout(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif is_size(node) and (symbol := _symbol(node)) is not None and (symbol in symbols or symbol.is_Integer):
            node.replace_all_uses_with(symbols[symbol] if symbol in symbols else int(symbol))
        if not node.users and node.target in (operator.getitem, "size"):
            graph.erase_node(node)


def erase(nodes: Collection[Node]) -> None:
    """Nodes that only each other read."""
    for node in reversed(next(iter(nodes)).graph.nodes):
        if node in nodes:
            node.graph.erase_node(node)


def has_one_dtype(*nodes: Any) -> bool:
    return len({value_of(node).dtype for node in nodes if node is not None}) == 1


def local_source(node: Any) -> Node:
    """The inverse of `local_part`."""
    return node.args[0] if "to_local" in name_of(node) else node


def local_part(node: Node) -> Node:
    """A DTensor's `to_local()`, and any other tensor itself."""
    return next((user for user in node.users if "to_local" in name_of(user)), node)


def is_linear(node: Any) -> bool:
    """`F.linear` of a plain matrix, with its bias or None."""
    if node.target is not torch.nn.functional.linear or len(node.args) != 3:
        return False
    weight = value_of(node.args[1])
    return weight.dim() == 2 and not hasattr(weight, "__tensor_flatten__")


@dataclass
class Scope:
    """A graph to rewrite: the forward, or the body of a checkpointed region in it."""

    module: GraphModule
    parameters: dict[Node, str]  # Placeholders by their path in the model, such as `layers.0.self_attn.sinks`.
    outer: "Scope | None" = None
    call: Node | None = None  # The node of `outer` that runs this graph.
    masks: dict[Node, dict[str, Node]] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return self.module.graph

    def argument(self, placeholder: Node) -> Any:
        """What `outer` passes for a placeholder."""
        assert self.call is not None
        return self.call.args[1 + self.graph.find_nodes(op="placeholder").index(placeholder)]

    def receive(self, outer_node: Node) -> Node:
        """Pass one more value in from `outer`."""
        assert self.call is not None
        self.call.args = (*self.call.args, outer_node)
        with self.graph.inserting_after(self.graph.find_nodes(op="placeholder")[-1]):
            placeholder = self.graph.placeholder(f"outer_{outer_node.name}")
        placeholder.meta.update(outer_node.meta)
        return placeholder

    def walk(self) -> Iterator["Scope"]:
        yield self
        for call in self.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
            body = Scope(getattr(self.module, call.args[0].target), {}, self, call)
            for inner, outer in zip(body.graph.find_nodes(op="placeholder"), call.args[1:], strict=True):
                if outer in self.parameters:
                    body.parameters[inner] = inner.meta[PATH] = self.parameters[outer]
            yield from body.walk()


def plain_path(path: str) -> str:
    """A path as in the bare backbone, without what heads, peft and checkpoint wrappers add."""
    return re.sub(r"^(.*\.)?(?=layers\.\d)|^(.*\.)?model\.", "", WRAPPER_MODULES.sub("", path))


def name_parameters(module: GraphModule, inputs: list[Any], paths: Mapping[int, str]) -> None:
    """`paths` names parameters by `id`. Others are named by how Dynamo reached them."""
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if id(given) in paths:
            node.meta[PATH] = plain_path(paths[id(given)])
        elif "_parameters_" in node.name and isinstance(given, torch.Tensor):
            node.meta[PATH] = plain_path(".".join(re.split("_modules_|_parameters_", node.name.rstrip("_"))[1:]))


def scopes(module: GraphModule) -> list[Scope]:
    parameters = {node: node.meta[PATH] for node in module.graph.find_nodes(op="placeholder") if PATH in node.meta}
    return list(Scope(module, parameters).walk())
