"""The router becomes `_route`, or `_norm_route` with the `add_rms_norm` before it."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import norm, stock
from .fusion import Outcome, PatternPass, Skip
from .graph import Scope, has_one_dtype, value_of
from .matcher import Match
from .pattern import Draw, Pattern


def example(draw: Draw) -> dict[str, Any]:
    return {"x": draw(20, 32), "router": draw(9, 32) / 4, "bias": draw(9), "top_k": 6}


def stock_code(x: Tensor, router: Tensor, bias: Tensor, top_k: int) -> Callable[..., Any]:
    route = stock.module("GptOssTopKRouter", stock.config(), weight=router, bias=bias, top_k=top_k).forward
    return lambda rows=x: route(rows)[::-1]


def fused(x: Tensor, router: Tensor, bias: Tensor, top_k: int) -> tuple[Tensor, ...]:
    results = torch.ops.gptoss._route(x, router, bias, top_k, False)
    return results[2], results[1], results[0]


def normed_code(router: Tensor, bias: Tensor, top_k: int, **normed: Any) -> Callable[[], Any]:
    route = stock_code(normed["x"], router, bias, top_k)

    def code() -> tuple[Tensor, ...]:
        hidden, total = norm.fused(**normed)
        rows = hidden.reshape(-1, hidden.shape[-1])
        return *route(rows), rows, total, hidden

    return code


def normed_fused(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, router: Tensor, bias: Tensor, top_k: int
) -> tuple[Tensor, ...]:
    results = torch.ops.gptoss._norm_route(x, residual, weight, eps, router, bias, top_k, False)
    return results[4], results[3], results[2], results[0].flatten(0, 1), results[1], results[0]


def _compute_first(node: Node) -> None:
    """Move what makes a weight to the graph's start, out of the way between the norm and the router."""
    if node.op != "placeholder":
        node.graph.find_nodes(op="placeholder")[-1].append(node)
        for source in node.all_input_nodes:
            _compute_first(source)


class Router(PatternPass):
    name = "router"
    parameter = r"router\.weight$"
    anchor = "router"
    patterns = (
        Pattern(lambda draw: example(draw) | norm.example(draw), normed_code, normed_fused, lambda x, **_: x[2:]),
        Pattern(example, stock_code, fused),
    )

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        """Under LoRA, the weight is the sum that the parameter goes into."""
        for module, weight in super().sites(scope):
            while total := next((user for user in weight.users if user.target is operator.add), None):
                weight = total
            yield module, weight

    def run(self, scope: Scope) -> list[Outcome]:
        for _, weight in list(self.sites(scope)):
            _compute_first(weight)
        return super().run(scope)

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        if hasattr(value_of(match.inputs["router"]), "__tensor_flatten__"):
            raise Skip("the router's weight is quantized")
        if not has_one_dtype(match.results[2], *(match.inputs[name] for name in ("x", "router", "bias"))):
            raise Skip("the router and its input differ in dtype")
        return super().replacement(match, scope)
