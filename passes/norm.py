"""A residual add and the RMSNorm after it become `add_rms_norm`. A norm with no add before it becomes `_rms_norm`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import stock
from .fusion import PatternPass
from .graph import Scope, shape_of, value_of
from .matcher import Match, Miss
from .pattern import Draw, Pattern


def example(draw: Draw) -> dict[str, Any]:
    return {"x": draw(4, 5, 32), "residual": draw(4, 5, 32), "weight": draw(32), "eps": 0.37}


def stock_code(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Callable[[], Any]:
    norm = stock.module("GptOssRMSNorm", len(weight), weight=weight, variance_epsilon=eps).forward

    def code() -> tuple[Tensor, Tensor]:
        total = residual + x
        return norm(total), total

    return code


def fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    results = torch.ops.gptoss.add_rms_norm(x, residual, weight, eps)
    return results[0], results[1]


def alone_example(draw: Draw) -> dict[str, Any]:
    return {"x": draw(4, 5, 32), "weight": draw(32), "eps": 0.37}


def alone_code(x: Tensor, weight: Tensor, eps: float) -> Callable[[], Any]:
    norm = stock.module("GptOssRMSNorm", len(weight), weight=weight, variance_epsilon=eps).forward
    return lambda: norm(x)


def alone_fused(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.ops.gptoss._rms_norm(x, weight, eps)


class Norm(PatternPass):
    name = "norm"
    parameter = r"norm\.weight$"
    anchor = "weight"
    patterns = (
        Pattern(example, stock_code, fused, exact=True),
        Pattern(alone_example, alone_code, alone_fused, exact=True),
    )

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        inputs, total = match.inputs, value_of(match.results[1] if "residual" in match.inputs else match.inputs["x"])
        residual = inputs.get("residual", inputs["x"])
        if shape_of(inputs["x"]) != shape_of(residual):
            raise Miss("the add before it broadcasts")
        if any(value_of(node).device != total.device for node in inputs.values()):
            raise Miss("its inputs are on different devices")
        if value_of(match.results[0]).dtype != total.dtype:
            raise Miss("it changes the dtype")
        if value_of(inputs["x"]).dtype == value_of(residual).dtype:
            return super().replacement(match, scope)

        def widened(x: Tensor, residual: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
            return fused(x.to(total.dtype), residual.to(total.dtype), **rest)

        return widened, inputs | match.scalars
