"""Stock's eager attention becomes `sink_attention`."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import masks, stock
from .fusion import Outcome, PatternPass
from .graph import Scope, name_of, shape_of, value_of
from .matcher import Match, Miss
from .pattern import Draw, Pattern

DROPOUT = "attention dropout is on"
WEIGHTS_WANTED = "the attention weights are visible, through output_attentions, a hook, a wrapper or a graph break"


def example(draw: Draw, group: int, masked: bool) -> dict[str, Any]:
    batch, kv_heads, queries, keys, head = 4, 5, 7, 9, 16
    return {
        "q": draw(batch, kv_heads * group, queries, head),
        "k": draw(batch, kv_heads, keys, head),
        "v": draw(batch, kv_heads, keys, head),
        "sinks": 2 * draw(kv_heads * group),
        "scale": 0.43,
    } | ({"bias": draw(batch, 1, queries, keys)} if masked else {})


def sizes(q: Any, k: Any, group: int, **_: Any) -> tuple[int, ...]:
    return (*q, k[2]) if group == 1 else (*q, k[2], k[1], q[1] // k[1])


def stock_code(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, bias: Tensor | None = None
) -> Callable[[], Any]:
    attention = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], sinks=sinks, training=False)
    forward = stock.function("eager_attention_forward")
    return lambda: forward(attention, q, k, v, bias, scaling=scale)[0]


def fused(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, **masking: Tensor) -> Tensor:
    return torch.ops.gptoss.sink_attention(q, k, v, sinks, float(scale), causal=False, **masking).transpose(1, 2)


class Attention(PatternPass):
    name = "attention"
    parameter = r"\bsinks$"
    anchor = "sinks"
    patterns = tuple(
        Pattern(
            functools.partial(example, group=group, masked=masked),
            stock_code,
            fused,
            functools.partial(sizes, group=group),
        )
        for masked in (True, False)
        for group in (6, 1)
    )

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        inputs, dtype = match.inputs, value_of(match.results[0]).dtype
        q, k, v = (shape_of(inputs[name]) for name in "qkv")
        if k != v or q[0] != k[0] or q[1] % k[1]:
            raise Miss(f"q, k and v have the shapes {q}, {k} and {v}")
        if mask := inputs.get("bias"):
            if value_of(mask).requires_grad and torch.is_grad_enabled():
                raise Miss("the mask requires a gradient")
            if ranges := masks.describe(scope, mask):
                inputs = {name: node for name, node in inputs.items() if name != "bias"} | ranges
        # Autocast leaves q and k wider than v, and stock adds a mask of any dtype.
        casts = {name for name in "qkv" if value_of(inputs[name]).dtype != dtype}
        if "bias" in inputs and not value_of(inputs["bias"]).is_floating_point():
            casts.add("bias")

        def code(**arguments: Any) -> Tensor:
            return fused(**{name: value.to(dtype) if name in casts else value for name, value in arguments.items()})

        return code, inputs | match.scalars

    def explain(self, miss: Miss, module: str) -> Miss:
        if miss.found is not None and name_of(miss.found) == "dropout":
            return Miss(DROPOUT)
        return Miss(WEIGHTS_WANTED) if str(miss).endswith("is returned") else miss

    def run(self, scope: Scope) -> list[Outcome]:
        outcomes = super().run(scope)
        masks.erase_unused(scope)
        return outcomes
