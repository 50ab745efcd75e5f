"""The causal LM's forward under `loss_only=True`: one graph through to the loss, which does not return the logits."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from .forward import ARGUMENTS, run
from .state import state_of


@torch.compiler.disable
def _train(model: Any, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    state = state_of(model.model)
    if state is None:
        return stock(**arguments)
    as_dict = arguments.pop("return_dict", None)
    outputs = MoeCausalLMOutputWithPast(
        **run(model.model, state, "loss", model, stock, arguments | {"return_dict": True})
    )
    return outputs if (model.config.return_dict if as_dict is None else as_dict) else outputs.to_tuple()


def forward(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = dict(zip((*ARGUMENTS, "labels", "use_cache"), args, strict=False))
    if not model.training or (named | kwargs).get("labels") is None or len(args) > len(named):
        return stock(*args, **kwargs)
    return _train(model, stock, dict(**named, **kwargs))
