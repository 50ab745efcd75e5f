"""The passes for the generation step. They build on the ops that the main passes put in, and need no gradients."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import norm, stock
from .fusion import Outcome, Pass, PatternPass
from .graph import PATH, Scope, is_linear, value_of
from .matcher import Match, Miss, emit
from .pattern import Draw, Pattern

ops = torch.ops.gptoss


def _attentions(scope: Scope) -> Iterator[tuple[str, Node]]:
    for node in scope.graph.find_nodes(op="call_function", target=ops.sink_attention):
        yield scope.parameters[node.args[3]].rpartition(".")[0], node


def _one_dtype(*nodes: Any) -> bool:
    return len({value_of(node).dtype for node in nodes if node is not None}) == 1


def _is_plain_linear(node: Any) -> bool:
    return is_linear(node) and _one_dtype(node, *node.args)


def rope_example(draw: Draw) -> dict[str, Any]:
    batch, length, head, kv_heads, slots = 4, 5, 16, 2, 7
    return {
        "q": draw(batch, length, 3 * kv_heads * head),
        **{name: draw(batch, length, kv_heads * head) for name in ("k", "v")},
        **{name: draw(batch, length, head // 2) for name in ("cos", "sin")},
        **{name: draw(batch, kv_heads, slots, head) for name in ("keys", "values")},
        "slots": draw(batch, slots).topk(length).indices,
    }


def rope_code(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> Callable[[], Any]:
    rotate = stock.function("apply_rotary_pos_emb")

    def code() -> Tensor:
        query, key, value = (x.view((*x.shape[:-1], -1, keys.shape[-1])).transpose(1, 2) for x in (q, k, v))
        query, key = rotate(query, key, cos, sin)
        ops._store(keys, slots, key)
        ops._store(values, slots, value)
        return query

    return code


def rope_fused(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    rotated = ops._rope_store(q, k, v, cos, sin, keys, values, slots)
    return rotated.unflatten(2, (-1, keys.size(3))).transpose(1, 2)


class RopeStore(PatternPass):
    """RoPE on q and k, and both cache writes, in one kernel."""

    name = "rope_store"
    anchor = "keys"
    patterns = (Pattern(rope_example, rope_code, rope_fused, lambda q, keys, **_: (*q[:2], keys[3])),)

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        for module, attention in _attentions(scope):
            yield module, attention.all_input_nodes[1]

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        if not _one_dtype(*(node for name, node in match.inputs.items() if name != "slots")):
            raise Miss("the projections and the cache differ in dtype")
        return super().replacement(match, scope)


class MergedQkv(Pass):
    """The three projections join `_rope_store`'s kernel."""

    name = "qkv"

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        for module, attention in _attentions(scope):
            for user in attention.all_input_nodes[1].users:
                if user.target is ops._rope_store:
                    yield module, user

    def _merge(self, module: str, node: Any) -> Outcome:
        projections = node.args[:3]
        if not all(_is_plain_linear(p) and PATH in p.args[1].meta and len(p.users) == 1 for p in projections):
            return Outcome(self.name, module, "skipped", "q, k and v are not plain linear layers, as under LoRA")
        inputs, weights, biases = zip(*(projection.args for projection in projections), strict=True)
        if len(set(inputs)) > 1 or len({bias is None for bias in biases}) > 1:
            return Outcome(self.name, module, "skipped", "q, k and v differ in their input or in having a bias")
        node.target, node.args = ops._qkv_rope_store, (inputs[0], list(weights), list(biases), *node.args[3:])
        for projection in projections:
            node.graph.erase_node(projection)
        return Outcome(self.name, module, "fused")

    def run(self, scope: Scope) -> list[Outcome]:
        return [self._merge(*site) for site in list(self.sites(scope))]


def router_example(draw: Draw) -> dict[str, Any]:
    return norm.example(draw) | {"router": draw(9, 32) / 4, "bias": draw(9), "top_k": 6}


def router_code(router: Tensor, bias: Tensor, top_k: int, **normed: Any) -> Callable[[], Any]:
    route = stock.module("GptOssTopKRouter", stock.config(), weight=router, bias=bias, top_k=top_k)

    def code() -> tuple[Tensor, ...]:
        hidden, total = norm.fused(**normed)
        rows = hidden.reshape(-1, hidden.shape[-1])
        _, weights, indices = route(rows)
        return weights, indices, rows, total

    return code


def router_fused(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, router: Tensor, bias: Tensor, top_k: int
) -> tuple[Tensor, ...]:
    results = ops._norm_route(x, residual, weight, eps, router, bias, top_k)
    return results[2], results[3], results[0].flatten(0, 1), results[1]


class Router(PatternPass):
    """The router's logits join `add_rms_norm`'s kernel, and its top-k and softmax become one more."""

    name = "router"
    parameter = r"router\.weight$"
    anchor = "router"
    patterns = (Pattern(router_example, router_code, router_fused, lambda x, **_: x[2:]),)

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        """Under LoRA, the weight is the sum that the parameter goes into."""
        for module, weight in super().sites(scope):
            yield module, next((user for user in weight.users if user.target is operator.add), weight)

    def replacement(self, match: Match, scope: Scope) -> tuple[Callable[..., Any], dict[str, Any]]:
        if not _one_dtype(match.results[0], *(match.inputs[name] for name in ("x", "router", "bias"))):
            raise Miss("the router and its input differ in dtype")
        return super().replacement(match, scope)


class Linear(Pass):
    """The remaining projections and `lm_head` get a kernel for few tokens."""

    name = "linear"

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        for node in scope.graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
            if _is_plain_linear(node) and "lora_" not in (path := scope.parameters.get(node.args[1], "lora_")):
                yield path.rpartition(".")[0], node

    def run(self, scope: Scope) -> list[Outcome]:
        outcomes = []
        for module, node in list(self.sites(scope)):
            (ours,) = emit(node, lambda arguments: ops._linear(*arguments), arguments=node.args)
            ours.meta.update(node.meta)
            node.replace_all_uses_with(ours)
            scope.graph.erase_node(node)
            outcomes.append(Outcome(self.name, module, "fused"))
        return outcomes
