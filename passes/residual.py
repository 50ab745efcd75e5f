"""The add that ends a layer joins the experts' last kernel, so that no fusion crosses into the next layer."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from .fusion import Outcome, Pass
from .graph import PATH, Scope, erase, has_one_dtype, local_source, shape_of

ops = torch.ops.gptoss
RESIDUAL = 11  # Its place among the arguments of `_experts`.


def _only_user(node: Node, target: Any) -> Any:
    return next(iter(node.users)) if [user.target for user in node.users] == [target] else None


class Residual(Pass):
    name = "residual"

    def sites(self, scope: Scope) -> Iterator[tuple[str, Node]]:
        for node in scope.graph.nodes:
            if node.target in (ops.mxfp4_moe, ops._experts):
                yield local_source(node.args[5]).meta[PATH].rpartition(".")[0], node

    def _join(self, module: str, node: Any) -> Outcome:
        if node.target is ops.mxfp4_moe:
            node.target, node.args = ops._experts, (*node.args, None, [None] * 4, [0.0] * 2, False)
        shaped = _only_user(node, "reshape")
        total = shaped and _only_user(shaped, operator.add)
        if not (total and total.args[1] is shaped and _only_user(total, "output")):
            return Outcome(self.name, module, "skipped", "no add ends this graph")
        if not has_one_dtype(*total.args) or shape_of(total.args[0]) != shape_of(shaped):
            return Outcome(self.name, module, "skipped", "the add changes the dtype or the shape")
        total.prepend(node)
        node.update_arg(RESIDUAL, total.args[0])
        node.meta["example_value"] = total.meta["example_value"]
        total.replace_all_uses_with(node)
        erase([shaped, total])
        return Outcome(self.name, module, "fused")

    def run(self, scope: Scope) -> list[Outcome]:
        return [self._join(*site) for site in list(self.sites(scope))]
