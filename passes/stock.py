"""The stock code that patterns are traced from. It is looked up when traced, so a missing name costs one pass."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss import modeling_gpt_oss

# The traceable forms that `optimize` selects.
ATTENTION_IMPLEMENTATION = "eager"
EXPERTS_IMPLEMENTATION = "grouped_mm"
MASK_BUILDER = "eager_mask"
# After 5.17, only such experts mask the routes to other ranks.
EXPERT_PARALLEL: dict[str, Any] = {"_is_expert_parallel": True}
CACHE_ARGUMENT = list(inspect.signature(modeling_gpt_oss.GptOssModel.forward).parameters)[4]  # Renamed after 5.17.


def function(name: str) -> Callable[..., Any]:
    return getattr(modeling_gpt_oss, name)


def module(name: str, *arguments: Any, **attributes: Any) -> torch.nn.Module:
    """A stock module whose parameters and settings are the given tensors and numbers."""
    with torch.device("meta"):
        built = function(name)(*arguments)
    for attribute, value in attributes.items():
        if attribute not in EXPERT_PARALLEL:
            delattr(built, attribute)
        setattr(built, attribute, value)
    return built


def config(**settings: Any) -> GptOssConfig:
    made = GptOssConfig(**settings)
    made._experts_implementation = EXPERTS_IMPLEMENTATION
    return made
