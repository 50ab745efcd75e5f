"""From a rewritten graph to a function that any like module, cache and size can call.

It runs without Inductor: after the passes nearly all of it is our own kernels, and CUDA graphs hide the launches.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..log import require
from ..passes.graph import erase, is_size, name_of, source_of, value_of
from ..passes.last_layer import KEEP
from .splitting import StockGraph

ops = torch.ops.gptoss
FLAGGED = (ops._linear, ops._qkv_rope, ops._route, ops._norm_route, ops._experts)  # Each ends with `invariant`.
ROW_BY_ROW = {  # Their results for one token cannot depend on another's.
    *("_rms_norm", "add_rms_norm", "_rope", "__call__", "add", "columns", "getitem", "output"),
    *("view", "reshape", "transpose", "contiguous", "flatten", "unflatten"),
}


def _uncast(node: Any) -> Any:
    return node.args[0] if node.target == "to" else node


def _hand_over_attention(graph: Graph, attend: Node) -> None:
    """The update of the cache and the attention over it become one call of `attend(q, k, v, sinks, scale)`."""
    for update in graph.find_nodes(op="call_function", target=ops._cache_update):
        attention: Any = next(iter(graph.find_nodes(op="call_function", target=ops.sink_attention)), None)
        require(attention, "attention is not fused")
        q, k, v = map(_uncast, attention.args[:3])
        is_direct = (k.args, v.args) == ((update, 0), (update, 1)) and attention.kwargs["bias"].op == "placeholder"
        require(is_direct, "something comes between attention and its cache or mask")
        replaced = {*attention.args[:3], k, v, update} - {q}
        with graph.inserting_before(attention):  # torch 2.11's Dynamo could not follow `operator.call`.
            call = graph.call_method("__call__", (attend, q, *update.args, *attention.args[3:5]))
        attention.replace_all_uses_with(call, propagate_meta=True)
        erase({*replaced, attention})


def _make_invariant(graph: Graph, inputs: Sequence[Node]) -> None:
    reached = set(inputs)
    for node in graph.nodes:
        if not (reached.isdisjoint(node.all_input_nodes) or is_size(node)):
            reached.add(node)
            if node.target in FLAGGED:
                node.update_arg(len(node.args) - 1, True)
            else:
                require(name_of(node) in ROW_BY_ROW, f"{name_of(node)} at {source_of(node)} is not one of our kernels")


def lower(module: GraphModule, whole: StockGraph, invariant: bool) -> tuple[GraphModule, tuple[str, ...], bool]:
    """A graph of `(*weights, *values, shape, attend, keep)`, the names of those values, and whether it attends.

    `shape` is the open sizes of the module's first input. Raises `Fallback`.
    """
    graph, lowered = module.graph, Graph()
    placeholders = {node.target: node for node in graph.find_nodes(op="placeholder")}
    with graph.inserting_after([*placeholders.values()][-1]):
        attend = graph.placeholder("attend")
    _hand_over_attention(graph, attend)
    values = [placeholders[node.name] for node in whole.nodes if node.op != "placeholder" and node.name in placeholders]
    if invariant:
        _make_invariant(graph, values)

    arguments = [*map(placeholders.get, whole.weights), *values]
    copies = {node: lowered.placeholder(f"argument_{place}") for place, node in enumerate(arguments)}
    shape, copies[attend], copies[placeholders.get(KEEP)] = map(lowered.placeholder, ("shape", "attend", KEEP))
    first = [str(size) for size in value_of(whole.edges[0].markers[0]).shape]
    axes = {str(size): (node, axis) for node in values for axis, size in enumerate(value_of(node).shape)}
    for node in graph.nodes:
        if node.op != "placeholder":
            copies[node] = copy = lowered.node_copy(node, copies.__getitem__)
            copy.meta = {}
            if isinstance(node.target, torch._ops.OpOverloadPacket):
                copy.target = node.target.default
        elif node not in copies and node.users:
            require(not isinstance(value_of(node), Tensor), f"it reads {node.name}, which is not among its weights")
            if (size := str(value_of(node))) in first:
                copies[node] = lowered.call_function(operator.getitem, (shape, first.index(size)))
            else:
                copies[node] = lowered.call_method("size", (copies[axes[size][0]], axes[size][1]))
    return GraphModule(module, lowered), tuple(str(node.target) for node in values), bool(attend.users)
