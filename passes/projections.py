"""Linear layers, with int8 weights or LoRA too, become `_linear`. Those of q, k and v join RoPE as `_qkv_rope`."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn.functional import dropout, linear

from .fusion import Outcome, Pass
from .graph import PATH, Scope, erase, has_one_dtype, is_linear, value_of
from .matcher import emit
from .rope import attentions, before_heads

ops = torch.ops.gptoss


class Projection(NamedTuple):
    """`nodes` compute it, and the last is its result."""

    nodes: list[Node]
    x: Any
    weight: Any
    bias: Any
    down: Any = None
    up: Any = None
    scaling: Any = 0.0
    dropout: float = 0.0

    def fields(self, before: Node) -> list[Any]:
        """Those of a `Dense`."""
        weight, scales = self.weight, None
        if _is_int8(value_of(weight)):
            weight, scales = emit(before, lambda weight: (weight.qdata, weight.scale.view(-1)), weight=weight)
        return [weight, self.bias, scales, self.down, self.up, self.scaling]


def _is_int8(weight: Any) -> bool:
    """torchao's weight-only form, with a scale for each row. It is symmetric, so its zero points are 0."""
    if type(weight).__name__ != "Int8Tensor" or list(weight.block_size) != [1, weight.shape[1]]:
        return False
    return weight.act_quant_kwargs is None and getattr(weight, "act_pre_scale", None) is None


def _base(node: Any) -> Projection | None:
    if node.target is not linear or len(node.args) != 3 or "lora_" in node.args[1].meta.get(PATH, "lora_"):
        return None
    known = is_linear(node) or _is_int8(value_of(node.args[1]))
    return Projection([node], *node.args) if known and has_one_dtype(node, *node.args) else None


def _adapted(result: Any) -> Projection | None:
    """peft's `(base(x) + up(down(dropout(x.to(...)))) * scaling).to(...)`, read from its end."""
    total = result.args[0] if result.target == "to" else result
    if total.target is not operator.add or not all(isinstance(part, Node) for part in total.args):
        return None
    base, scaled = _base(total.args[0]), total.args[1]
    if base is None or scaled.target is not operator.mul or not has_one_dtype(result, base.x):
        return None
    wide, scaling = scaled.args
    if not (is_linear(wide) and is_linear(narrow := wide.args[0])) or wide.args[2] or narrow.args[2]:
        return None
    nodes, x, rate = [narrow, wide, scaled, total, result], narrow.args[0], 0.0
    if x.target is dropout:
        nodes, x, rate = [x, *nodes], x.args[0], x.args[1]
    if x.target == "to" and x is not base.x:
        nodes, x = [x, *nodes], x.args[0]
    nodes = [*base.nodes, *nodes]
    if x is not base.x or any(len(node.users) > 1 for node in nodes[:-1]) or value_of(result).dim() < 2:
        return None
    return base._replace(nodes=nodes, down=narrow.args[1], up=wide.args[1], scaling=scaling, dropout=rate)


def projection_of(result: Node) -> Projection | None:
    return _base(result) or _adapted(result)


class MergedQkv(Pass):
    """The norm before them joins too."""

    name = "qkv"

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        return attentions(scope)

    def _merge(self, module: str, attention: Any) -> Outcome:
        rope, values = attention.args[0], attention.args[2]
        while rope.target is not ops._rope and rope.all_input_nodes:
            rope = rope.all_input_nodes[0]
        if rope.target is not ops._rope:
            return Outcome(self.name, module, "skipped", "RoPE is not fused")
        if values.target is operator.getitem and values.args[0].target is ops._cache_update:
            values = values.args[0].args[1]
        results = (*rope.args[:2], before_heads(values))
        parts = [part for result in results if (part := projection_of(result)) and len(result.users) == 1]
        rates = {part.dropout for part in parts if part.down is not None} or {0.0}
        if len(parts) < 3 or len({part.x for part in parts}) > 1 or len(rates) > 1:
            return Outcome(self.name, module, "skipped", "q, k and v are not linear layers with one adapter at most")
        x, nodes, last = parts[0].x, [node for part in parts for node in part.nodes], results[2]
        joins = x.target is ops._rms_norm and set(x.users) <= set(nodes)
        fields = [list(field) for field in zip(*(part.fields(last) for part in parts), strict=True)]
        arguments = *(x.args if joins else (x, None, 0.0)), *rope.args[2:], *fields, rates.pop(), False
        (merged,) = emit(last, lambda arguments: ops._qkv_rope(*arguments), arguments=arguments)
        (v,) = emit(last, lambda merged: merged[2], merged=merged)
        v.meta.update(last.meta)
        last.replace_all_uses_with(v)
        rope.replace_all_uses_with(merged)
        erase([*nodes, rope, *([x] if joins else [])])
        return Outcome(self.name, module, "fused")

    def run(self, scope: Scope) -> list[Outcome]:
        return [self._merge(*site) for site in list(self.sites(scope))]


class Linear(Pass):
    name = "linear"

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        """From the graph's end, so that an adapted layer is met before its base."""
        taken: set[Node] = set()
        for node in reversed(scope.graph.nodes):
            if node not in taken and (found := projection_of(node)):
                taken.update(found.nodes)
                yield found.weight.meta[PATH].rpartition(".")[0], node

    def run(self, scope: Scope) -> list[Outcome]:
        outcomes = []
        for module, node in list(self.sites(scope)):
            found: Any = projection_of(node)
            arguments = found.x, *found.fields(node), found.dropout, False
            (ours,) = emit(node, lambda arguments: ops._linear(*arguments), arguments=arguments)
            ours.meta.update(node.meta)
            node.replace_all_uses_with(ours)
            erase(found.nodes)
            outcomes.append(Outcome(self.name, module, "fused"))
        return outcomes[::-1]
