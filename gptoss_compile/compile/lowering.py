"""From a rewritten graph to a function that any like module, cache and size can call.

It runs without Inductor: after the passes nearly all of it is our own kernels, and CUDA graphs hide the launches.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..passes.graph import erase, is_size, name_of, source_of, value_of
from ..passes.last_layer import KEEP
from .tracing import Untraceable

ops = torch.ops.gptoss
FLAGGED = (ops._linear, ops._qkv_rope, ops._route, ops._norm_route, ops._experts)  # Each ends with `invariant`.
ROW_BY_ROW = {  # Their results for one token cannot depend on another's.
    *("_rms_norm", "add_rms_norm", "_rope", "call", "add", "columns", "getitem", "output"),
    *("view", "reshape", "transpose", "contiguous", "flatten", "unflatten"),
}


def expose_router_logits(module: GraphModule) -> None:
    """They become the last result, for `output_router_logits`."""
    output = module.graph.output_node()
    for choice in module.graph.find_nodes(op="call_function", target=torch.topk):
        output.args = ((*output.args[0], choice.args[0]),)  # type: ignore[misc]


def _uncast(node: Any) -> Any:
    return node.args[0] if node.target == "to" else node


def _hand_over_attention(graph: Graph, attend: Node) -> None:
    """The update of the cache and the attention over it become one call of `attend(q, k, v, sinks, scale)`."""
    for update in graph.find_nodes(op="call_function", target=ops._cache_update):
        attention: Any = next(iter(graph.find_nodes(op="call_function", target=ops.sink_attention)), None)
        if attention is None:
            raise Untraceable("attention is not fused")
        q, k, v = map(_uncast, attention.args[:3])
        if (k.args, v.args) != ((update, 0), (update, 1)) or attention.kwargs["bias"].op != "placeholder":
            raise Untraceable("something comes between attention and its cache or mask")
        replaced = {*attention.args[:3], k, v, update} - {q}
        attention.target, attention.kwargs = operator.call, {}
        attention.args = attend, q, *update.args, *attention.args[3:5]
        erase(replaced)


def _why_not_invariant(graph: Graph, inputs: Sequence[Node]) -> str:
    reached = set(inputs)
    for node in graph.nodes:
        if not (reached.isdisjoint(node.all_input_nodes) or is_size(node)):
            reached.add(node)
            if node.target in FLAGGED:
                node.update_arg(len(node.args) - 1, True)
            elif name_of(node) not in ROW_BY_ROW:
                return f"{name_of(node)} at {source_of(node)} is not one of our kernels"
    return ""


def lower(
    module: GraphModule, given: list[Any], weights: Sequence[Any], inputs: Sequence[Any], invariant: bool
) -> GraphModule:
    """A graph of `(*weights, *inputs, attend, keep)`. `given` is what Dynamo would pass the placeholders."""
    graph, lowered = module.graph, Graph()
    placeholders = graph.find_nodes(op="placeholder")
    by_value = dict(zip(map(id, given), placeholders, strict=False))
    with graph.inserting_after(placeholders[-1]):
        attend = graph.placeholder("attend")
    _hand_over_attention(graph, attend)
    tensors = [by_value[id(x)] for x in inputs if id(x) in by_value]
    if invariant and (cause := _why_not_invariant(graph, tensors)):
        raise Untraceable(cause)

    arguments = [by_value.get(id(x)) for x in (*weights, *inputs)]
    arguments += attend, next((node for node in placeholders if node.target == KEEP), None)
    names = [lowered.placeholder(f"argument_{place}") for place in range(len(arguments) - 2)]
    names += lowered.placeholder("attend", default_value=None), lowered.placeholder(KEEP, default_value=None)
    copies = dict(zip(arguments, names, strict=True))
    axes = {str(size): (node, axis) for node in tensors[::-1] for axis, size in enumerate(value_of(node).shape)}
    for node in graph.nodes:
        if node.op != "placeholder":
            copies[node] = copy = lowered.node_copy(node, copies.__getitem__)
            copy.meta = {}  # Fake tensors would keep Dynamo's state alive.
            if isinstance(node.target, torch._ops.OpOverloadPacket):
                copy.target = node.target.default
        elif node not in copies and node.users:
            if isinstance(value_of(node), Tensor):
                raise Untraceable(f"it reads {node.name}, which is not among its weights")
            source, axis = axes[str(value_of(node))]
            copies[node] = lowered.call_method("size", (copies[source], axis))
    return GraphModule(module, lowered)
