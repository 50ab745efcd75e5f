"""The stock experts, where their weights are packed, become `mxfp4_moe`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import mxfp4
from ..ops.packed import Packed
from . import stock
from .fusion import Outcome, PatternPass
from .graph import Scope, value_of
from .matcher import Match, Miss
from .pattern import Draw, Pattern

DENSE = "the expert weights are dense"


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
    experts = stock.module("GptOssExperts", config, **settings)
    return lambda: experts(x, indices, weights)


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


class Experts(PatternPass):
    name = "experts"
    parameter = r"gate_up_proj_bias$"
    anchor = "gate_up_proj_bias"
    patterns = (Pattern(example, stock_code, fused, sizes),)

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        for name in ("gate_up_proj", "down_proj"):
            node = match.inputs[name]
            if not isinstance(value_of(node), Packed):
                raise Miss(f"{name} is computed in the graph, as peft's target_parameters does it")
            if value_of(node).requires_grad and torch.is_grad_enabled():
                raise Miss(f"{name} is packed but requires a gradient")
        return super().replacement(match, scope)

    def run(self, scope: Scope) -> list[Outcome]:
        if any(isinstance(value_of(node), Packed) for node in scope.graph.find_nodes(op="placeholder")):
            return super().run(scope)
        return [Outcome(self.name, module, "skipped", DENSE) for module, _ in self.sites(scope)]
