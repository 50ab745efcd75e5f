"""`lm_head` and the cross entropy of its logits become `_linear_loss`, where nothing else reads the logits."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import cross_entropy

from .fusion import Outcome, Pass
from .graph import Scope, is_linear, name_of, shape_of, source_of, value_of
from .matcher import Miss, emit

PLAIN = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


def fused(x: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype, ignore_index: int, reduction: str) -> Tensor:
    losses = torch.ops.gptoss._linear_loss(x.flatten(0, -2).to(dtype), weight.to(dtype), target, ignore_index)[0]
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


def _chain(weight: Node) -> list[Node]:
    """The nodes from the product to the loss. Raises `Miss`."""
    chain = [user for user in weight.users if is_linear(user) and user.args[2] is None]
    if len(chain) != 1:
        raise Miss("lm_head is not one linear layer without a bias")
    while chain[-1].target is not cross_entropy:
        reader, *others = chain[-1].users
        if others or reader.target not in ("float", "view", cross_entropy) or reader.args[0] is not chain[-1]:
            raise Miss(f"the logits are read by {name_of(reader)} at {source_of(reader)}")
        chain.append(reader)
    return chain


def _settings(loss: Node, product: Node) -> dict[str, Any]:
    call = inspect.signature(cross_entropy).bind(*loss.args, **loss.kwargs)
    call.apply_defaults()
    given = call.arguments
    by_token = shape_of(given["input"])[1:] == shape_of(product)[-1:] and value_of(given["target"]).dtype == torch.int64
    if not by_token or any(given[name] != value for name, value in PLAIN.items()) or given["reduction"] == "none":
        raise Miss("the loss is not a plain cross entropy")
    if value_of(loss).dtype != torch.float32 or value_of(product).dtype == torch.float64:
        raise Miss("the loss is not computed in fp32")
    return {name: given[name] for name in ("target", "ignore_index", "reduction")}


class Loss(Pass):
    name = "loss"
    parameter = r"lm_head\.weight$"

    def _fuse(self, scope: Scope, weight: Node) -> None:
        product, *_, loss = chain = _chain(weight)
        arguments = _settings(loss, product) | {"x": product.args[0], "dtype": value_of(product).dtype}
        (ours,) = emit(loss, fused, weight=weight, **arguments)
        ours.meta.update(loss.meta)
        loss.replace_all_uses_with(ours)
        for node in reversed(chain):
            scope.graph.erase_node(node)

    def run(self, scope: Scope) -> list[Outcome]:
        outcomes = []
        for module, weight in list(self.sites(scope)):
            try:
                self._fuse(scope, weight)
                outcomes.append(Outcome(self.name, module, "fused"))
            except Miss as miss:
                outcomes.append(Outcome(self.name, module, "declined", str(miss)))
        return outcomes
