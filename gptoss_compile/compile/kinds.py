"""The kinds of module that get a graph, and how each is called to trace it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from ..passes import LAYER_PASSES, LOSS_PASSES
from ..passes.fusion import Pass
from ..passes.stock import CACHE_ARGUMENT
from .tracing import results


class Kind(NamedTuple):
    name: str
    path: str  # Where such a module could lie in a model. The passes find their sites by it.
    call: Callable[..., Tensor]
    attends: bool = False
    passes: tuple[Pass, ...] = LAYER_PASSES


class _Cache:
    """It never reads the layer's number, so one graph serves every layer."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return torch.ops.gptoss._cache_update(keys, values)


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _attending(module: Any, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
    arguments = {"attention_mask": mask, "position_embeddings": (cos, sin), CACHE_ARGUMENT: _Cache()}
    return results(_first(module(hidden, **arguments)))


def _plain(module: Any, *inputs: Tensor) -> Tensor:
    result = module(*inputs)
    return results(*result) if isinstance(result, tuple) else results(result)


def _loss(head: Any, hidden: Tensor, targets: Tensor, count: Tensor | None = None) -> Tensor:
    """`targets` are the shifted labels, with one more axis."""
    logits = head(hidden)
    return results(ForCausalLMLoss(logits, None, logits.shape[-1], count, shift_labels=targets))


LAYER = Kind("layer", "layers.0", _attending, True)
ATTENTION = Kind("attention", "layers.0.self_attn", _attending, True)
MLP = Kind("mlp", "layers.0.mlp", _plain)
ROUTER = Kind("router", "layers.0.mlp.router", _plain)
EXPERTS = Kind("experts", "layers.0.mlp.experts", _plain)
NORM = Kind("norm", "norm", _plain)
HEAD = Kind("head", "lm_head", _plain)
LOSS = Kind("loss", "lm_head", _loss, passes=LOSS_PASSES)
