"""RoPE on q and k becomes one kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import stock
from .fusion import PatternPass, Skip
from .graph import Scope, has_one_dtype, shape_of
from .matcher import Match
from .pattern import Draw, Pattern


def attentions(scope: Scope) -> Iterator[tuple[str, Any]]:
    for node in scope.graph.find_nodes(op="call_function", target=torch.ops.gptoss.sink_attention):
        yield scope.parameters[node.args[3]].rpartition(".")[0], node


def before_heads(node: Node) -> Any:
    """The tensor that was cut into heads on the way to `node`."""
    while node.target != "view" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.args[0] if node.args else node


def example(draw: Draw) -> dict[str, Any]:
    batch, length, head = 4, 5, 16
    angles = {name: draw(batch, length, head // 2) for name in ("cos", "sin")}
    return {"q": draw(batch, length, 6 * head), "k": draw(batch, length, 2 * head), **angles}


def stock_code(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Callable[[], Any]:
    rotate = stock.function("apply_rotary_pos_emb")
    return lambda: rotate(*(x.view((*x.shape[:-1], -1, 2 * cos.shape[-1])).transpose(1, 2) for x in (q, k)), cos, sin)


def fused(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, head: int = 16) -> tuple[Tensor, ...]:
    rotated = torch.ops.gptoss._rope(q, k, cos, sin)
    return tuple(torch.unflatten(rotated[part], 2, (-1, head)).transpose(1, 2) for part in range(2))


class Rope(PatternPass):
    name = "rope_store"
    anchor = "q"
    patterns = (Pattern(example, stock_code, fused, lambda q, cos, **_: (*q[:2], 2 * cos[2])),)

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        for module, attention in attentions(scope):
            yield module, before_heads(attention.args[0])

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        if not has_one_dtype(*match.inputs.values()):
            raise Skip("the projections and the angles differ in dtype")
        return fused, match.inputs | {"head": 2 * shape_of(match.inputs["cos"])[2]}
