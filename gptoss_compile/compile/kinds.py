"""The kinds of module that get a graph, and how each is called to trace it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from ..passes import LAYER_PASSES, LOSS_PASSES
from ..passes.fusion import Pass
from ..passes.stock import CACHE_ARGUMENT

ATTENTION_PATH, ROUTER_PATH = "self_attn", "mlp.router"
LAYER_PARTS = (
    *("input_layernorm", ATTENTION_PATH, "post_attention_layernorm", "mlp", ROUTER_PATH, "mlp.experts"),
    *(f"{ATTENTION_PATH}.{name}_proj" for name in "qkvo"),
)


class Kind(NamedTuple):
    name: str
    path: str  # Where such a module could lie in a model. The passes find their sites by it.
    call: Callable[..., Any]
    attends: bool = False
    passes: tuple[Pass, ...] = LAYER_PASSES
    parts: tuple[str, ...] = ()  # The modules inside it at whose edges its graph can be cut.


class _Cache:
    """It never reads the layer's number, so one graph serves every layer."""

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return torch.ops.gptoss._cache_update(keys, values)


def _attending(module: nn.Module, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
    result = module(hidden, attention_mask=mask, position_embeddings=(cos, sin), **{CACHE_ARGUMENT: _Cache()})
    return result[0] if isinstance(result, tuple) else result


def _plain(module: nn.Module, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
    return module.forward(*inputs)  # Its hooks, the global ones too, are seen to by whoever calls it.


def _loss(head: nn.Module, hidden: Tensor, targets: Tensor, count: Tensor | None = None) -> Tensor:
    """`targets` are the shifted labels, with one more axis."""
    logits = head(hidden)
    return ForCausalLMLoss(logits, None, logits.shape[-1], count, shift_labels=targets)


LAYER = Kind("layer", "layers.0", _attending, True, parts=LAYER_PARTS)
ATTENTION = Kind("attention", "layers.0.self_attn", _attending, True)
MLP = Kind("mlp", "layers.0.mlp", _plain)
ROUTER = Kind("router", "layers.0.mlp.router", _plain)
EXPERTS = Kind("experts", "layers.0.mlp.experts", _plain)
NORM = Kind("norm", "norm", _plain)
HEAD = Kind("head", "lm_head", _plain)
LOSS = Kind("loss", "lm_head", _loss, passes=LOSS_PASSES)
BY_NAME = {kind.name: kind for kind in (LAYER, ATTENTION, MLP, ROUTER, EXPERTS, NORM, HEAD, LOSS)}
