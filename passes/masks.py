"""From stock's [B, 1, L, S] mask to the arguments of `sink_attention`, once for all the layers that share it."""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from . import stock
from .graph import Scope, value_of
from .matcher import emit


def reduce_mask(visible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's range of keys, and which keys any query sees. Inductor computes them without building the mask.

    That describes every mask that transformers builds. The indices stay int64: torch 2.11 cannot compile int32 ones
    at 131,072 tokens.
    """
    visible, keys = visible[:, 0], visible.size(3)
    key = visible.new_ones(keys, dtype=torch.int64).cumsum(0)
    start = torch.where(visible, key - 1, keys).amin(-1)
    end = torch.where(visible, key, 0).amax(-1)
    # If any query sees a key, the first whose range reaches it does.
    key_mask = visible.gather(1, torch.ops.gptoss._first_queries(end, keys)[:, None])[:, 0]
    return start, end, torch.ops.gptoss._checked_key_mask(key_mask, start, end, visible.sum(-1))


def _hide_lookups(node: Node, seen: set[Node]) -> None:
    """Those by which a mask reads the padding and the packed documents. Each result is linear in the length."""
    if node.target is operator.getitem and isinstance(node.args[1], tuple):
        if all(isinstance(value_of(index), Tensor) for index in node.args[1]):
            node.target, node.args = torch.ops.gptoss._lookup, (node.args[0], list(node.args[1]))
    elif isinstance(value := value_of(node), Tensor) and value.dim() == 4:
        for source in set(node.all_input_nodes) - seen:
            seen.add(source)
            _hide_lookups(source, seen)


def _is_built_by_stock(mask: Node) -> bool:
    if mask.target is not torch.where or len(mask.args) != 3:
        return False
    visible, _, hidden = mask.args
    lowest = torch.finfo(value_of(mask).dtype).min
    built_here = f" in {stock.MASK_BUILDER}\n" in mask.meta.get("stack_trace", "")
    return bool(built_here and hidden == lowest and value_of(visible).dim() == 4)


def _describe(scope: Scope, mask: Node) -> dict[str, Node]:
    if mask.op == "placeholder" and scope.outer is not None:
        return {name: scope.receive(node) for name, node in describe(scope.outer, scope.argument(mask)).items()}
    if _is_built_by_stock(mask):
        _hide_lookups(mask, set())
        nodes = emit(mask, reduce_mask, visible=mask.args[0])
        return dict(zip(("key_start", "key_end", "key_mask"), nodes, strict=True))
    return {}


def describe(scope: Scope, mask: Node) -> dict[str, Node]:
    """Arguments that stand for `mask`, or none if it may be anything."""
    if mask not in scope.masks:
        scope.masks[mask] = _describe(scope, mask)
    return scope.masks[mask]


def erase_unused(scope: Scope) -> None:
    for mask in scope.masks:
        if not mask.users and mask.op != "placeholder":
            scope.graph.erase_node(mask)
