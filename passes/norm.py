"""A residual add and the RMSNorm after it become `add_rms_norm`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import stock
from .fusion import PatternPass, Skip
from .graph import Scope, name_of, shape_of, value_of
from .matcher import Match, Miss
from .pattern import Draw, Pattern


def example(draw: Draw) -> dict[str, Any]:
    return {"x": draw(4, 5, 32), "residual": draw(4, 5, 32), "weight": draw(32), "eps": 0.37}


def stock_code(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Callable[[], Any]:
    norm = stock.module("GptOssRMSNorm", len(weight), weight=weight, variance_epsilon=eps)

    def code() -> tuple[Tensor, Tensor]:
        total = residual + x
        return norm(total), total

    return code


def fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    results = torch.ops.gptoss.add_rms_norm(x, residual, weight, eps)
    return results[0], results[1]


class Norm(PatternPass):
    name = "norm"
    parameter = r"norm\.weight$"
    anchor = "weight"
    patterns = (Pattern(example, stock_code, fused, exact=True),)

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        inputs, total = match.inputs, value_of(match.results[1])
        if shape_of(inputs["x"]) != shape_of(inputs["residual"]):
            raise Miss("the add before it broadcasts")
        if any(value_of(node).device != total.device for node in inputs.values()):
            raise Miss("its inputs are on different devices")
        if value_of(match.results[0]).dtype != total.dtype:
            raise Miss("it changes the dtype")
        if value_of(inputs["x"]).dtype == value_of(inputs["residual"]).dtype:
            return super().replacement(match, scope)

        def widened(x: Tensor, residual: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
            return fused(x.to(total.dtype), residual.to(total.dtype), **rest)

        return widened, inputs | match.scalars

    def explain(self, miss: Miss, module: str) -> Miss:
        if str(miss).endswith("stands where stock has add") and miss.found is not None:
            if module == "layers.0.input_layernorm":
                return Skip("no residual add comes before the first norm")
            if name_of(miss.found) in ("an input", "getitem"):
                return Skip("the add before it is in another graph or checkpointed region")
        return miss
