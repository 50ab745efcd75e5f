"""A decoder layer of a graph in a few lines, for snapshots and drawings.

It leaves out sizes, lookups and calls that only rearrange a tensor, which is where versions and devices differ.
"""

import operator
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .graph import PATH, is_size, name_of, value_of

REARRANGING = {"view", "reshape", "transpose", "contiguous", "unsqueeze", "flatten", "unflatten", "expand", "getitem"}
LOOKUPS = {"getattr", "_cache_update", "get_device_capability"}
LAYER_CLASS = "GptOssDecoderLayer"


@dataclass(frozen=True)
class Line:
    node: Node
    text: str
    reads: list[int]  # The lines whose results it takes.


def _first_layer(module: GraphModule) -> list[Node]:
    """In a graph of many, as the backend gets. Any other graph is shown whole."""
    layers: dict[Any, list[Node]] = {}
    for node in module.graph.nodes:
        paths = (path for path, kind in node.meta.get("nn_module_stack", {}).values() if LAYER_CLASS in str(kind))
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            layers[node] = list(getattr(module, node.args[0].target).graph.nodes)
        elif (path := next(paths, None)) is not None:
            layers.setdefault(path, []).append(node)
    return next(iter(layers.values())) if len(layers) > 1 else list(module.graph.nodes)


def layer_lines(module: GraphModule) -> list[Line]:
    nodes = _first_layer(module)
    lines: list[Line] = []
    numbers: dict[Node, int] = {}
    outside: dict[Node, str] = {}

    def show(value: Any, reads: list[int]) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(show(item, reads) for item in value)}]"
        if not isinstance(value, Node):
            return f"{value:.4g}" if isinstance(value, float) else str(value).removeprefix("torch.")
        if PATH in value.meta:
            return re.sub(r"^layers\.\d+\.(self_attn\.|mlp\.(experts\.)?)?", "", value.meta[PATH])
        if value in numbers:
            reads.append(numbers[value])
            return f"v{numbers[value]}"
        if is_size(value) or isinstance(value_of(value), torch.SymInt):
            return "_"
        if value.target is operator.getitem and name_of(value.args[0]) == "_cache_update":  # type: ignore[arg-type]
            return show(value.args[0].args[value.args[1]], reads)  # type: ignore[union-attr, index]
        if value.target is getattr:
            return f"{show(value.args[0], reads)}.{value.args[1]}"
        if value.op != "placeholder" and name_of(value) in REARRANGING and value in nodes:
            picks = value.target is operator.getitem and not isinstance(value_of(value.args[0]), torch.Tensor)
            return show(value.args[0], reads) + (f"[{value.args[1]}]" if picks else "")
        return outside.setdefault(value, f"in{len(outside)}")

    for node in nodes:
        if node.op.startswith("call") and not is_size(node) and name_of(node) not in (*REARRANGING, *LOOKUPS):
            reads: list[int] = []
            arguments = [show(value, reads) for value in node.args]
            arguments += [f"{name}={show(value, reads)}" for name, value in node.kwargs.items()]
            prefix = "gptoss." if str(node.target).startswith("gptoss.") else ""
            numbers[node] = len(lines)
            lines.append(Line(node, f"v{len(lines)} = {prefix}{name_of(node)}({', '.join(arguments)})", reads))
    return lines
