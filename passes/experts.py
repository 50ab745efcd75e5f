"""The stock experts, where their weights are packed, become `mxfp4_moe`."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..ops import mxfp4
from ..ops.packed import Packed
from . import stock
from .fusion import Outcome, PatternPass
from .graph import Scope, local_part, value_of
from .matcher import Match, Miss
from .pattern import Draw, Pattern

DENSE = "the expert weights are dense"
WEIGHTS = ("gate_up_proj", "down_proj")
Term = tuple[Tensor, Tensor, float]  # LoRA's factors [E, K, r] and [E, r, N], and their scaling.


def _weight(draw: Draw, experts: int, n: int, k: int) -> Tensor:
    """A dense weight for stock, which carries its packed form for us."""
    blocks = (draw(experts, n, k // mxfp4.BLOCK, mxfp4.BLOCK // 2).float() * 1000).long().to(torch.uint8)
    scales = (draw(experts, n, k // mxfp4.BLOCK).float() + 123).to(torch.uint8)
    weight = mxfp4.dequantize(blocks, scales, draw().dtype)
    vars(weight).update(blocks=blocks, scales=scales)
    return weight


def example(draw: Draw) -> dict[str, Any]:
    tokens, top_k, experts, hidden, inner = 7, 4, 6, 64, 96
    return {
        "x": draw(tokens, hidden),
        "indices": draw(tokens, experts).topk(top_k).indices,
        "weights": draw(tokens, top_k),
        "gate_up_proj": _weight(draw, experts, 2 * inner, hidden),
        "gate_up_proj_bias": draw(experts, 2 * inner),
        "down_proj": _weight(draw, experts, hidden, inner),
        "down_proj_bias": draw(experts, hidden),
        "alpha": 1.31,
        "limit": 1.73,
    }


def sizes(x: Any, indices: Any, down_proj: Any, **_: Any) -> tuple[int, ...]:
    (tokens, top_k), experts = indices, down_proj[0]
    return tokens, top_k, tokens * top_k, x[1], experts, experts - 1


def stock_code(x: Tensor, indices: Tensor, weights: Tensor, **settings: Any) -> Callable[[], Any]:
    count, inner, hidden = settings["down_proj"].shape
    config = stock.config(num_local_experts=count, intermediate_size=inner, hidden_size=hidden)
    experts = stock.module("GptOssExperts", config, **settings).forward
    return lambda: experts(x, indices, weights)


def sharded_example(draw: Draw) -> dict[str, Any]:
    """Under expert parallelism, a route to another rank has the index one past the last."""
    arguments = example(draw)
    return arguments | {"indices": arguments["indices"] + 1}


def sharded_code(**arguments: Any) -> Callable[[], Any]:
    return stock_code(**arguments, **stock.EXPERT_PARALLEL)


def fused(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_proj: Packed,
    gate_up_proj_bias: Tensor,
    down_proj: Packed,
    down_proj_bias: Tensor,
    alpha: float,
    limit: float,
) -> Tensor:
    gate_up = gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias
    down = down_proj.blocks, down_proj.scales, down_proj_bias
    return torch.ops.gptoss.mxfp4_moe(x, indices, weights, *gate_up, *down, float(alpha), float(limit))


def _factors(terms: list[Term]) -> tuple[Any, Any, Any]:
    """Several adapters are one of a larger rank."""
    if len(terms) < 2:
        return terms[0] if terms else (None, None, 0.0)
    return torch.cat([left * scaling for left, _, scaling in terms], 2), torch.cat([term[1] for term in terms], 1), 1.0


def adapted(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    alpha: float,
    limit: float,
    terms: dict[str, list[Term]],
    trains: bool,
    **named: Any,
) -> Tensor:
    """`fused`, with low-rank terms added to the packed weights, or with a gradient for those weights."""
    packed = [part for name in WEIGHTS for part in (named[name].blocks, named[name].scales, named[f"{name}_bias"])]
    first, second = (_factors(terms[name]) for name in WEIGHTS)
    dense = [torch.ops.gptoss._gradient_like(named[name]) for name in WEIGHTS if trains]
    low_rank = [*first[:2], *second[:2], *dense], [first[2], second[2]]
    return torch.ops.gptoss._experts(x, indices, weights, *packed, float(alpha), float(limit), None, *low_rank, False)


def _low_rank_terms(weight: Any) -> tuple[Node, list[Any]]:
    """A weight as what it is built on, and the products that are added to that. The op reads factors of any dtype."""
    scaled = weight.args[1] if weight.target is operator.add else None
    if not isinstance(scaled, Node) or scaled.target is not operator.mul:
        return weight, []
    product: Any = scaled.args[0]
    if product.target is not torch.bmm:
        return weight, []
    base, terms = _low_rank_terms(weight.args[0])
    factors = (factor.args[0] if factor.target == "to" else factor for factor in product.args)
    return base, [*terms, (*factors, scaled.args[1])]


class Experts(PatternPass):
    name = "experts"
    parameter = r"gate_up_proj_bias$"
    anchor = "gate_up_proj_bias"
    patterns = (Pattern(example, stock_code, fused, sizes), Pattern(sharded_example, sharded_code, fused, sizes))

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        for module, bias in super().sites(scope):
            yield module, local_part(bias)

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        arguments, terms = match.inputs | match.scalars, {}
        for name in WEIGHTS:
            arguments[name], terms[name] = _low_rank_terms(arguments[name])
            if not isinstance(value_of(arguments[name]), Packed):
                raise Miss(f"{name} is dense or computed in the graph")
        trains = torch.is_grad_enabled() and any(value_of(arguments[name]).requires_grad for name in WEIGHTS)
        if trains or any(terms.values()):
            return adapted, arguments | {"terms": terms, "trains": trains}
        return fused, arguments

    def run(self, scope: Scope) -> list[Outcome]:
        if any(isinstance(value_of(node), Packed) for node in scope.graph.find_nodes(op="placeholder")):
            outcomes = super().run(scope)
            for node in reversed(scope.graph.nodes):
                if not node.users and node.target in (operator.add, operator.mul, torch.bmm, "to"):
                    scope.graph.erase_node(node)
            return outcomes
        return [Outcome(self.name, module, "skipped", DENSE) for module, _ in self.sites(scope)]
