"""The stock code that patterns are traced from. It is looked up when traced, so a missing name costs one pass."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss import modeling_gpt_oss

# The forms that are traced, whichever of the library's own the model is set to.
ATTENTION_IMPLEMENTATION = "eager"
EXPERTS_IMPLEMENTATION = "grouped_mm"
MASK_BUILDER = "eager_mask"
# After 5.17, only such experts mask the routes to other ranks.
EXPERT_PARALLEL: dict[str, Any] = {"_is_expert_parallel": True}
CACHE_ARGUMENT = list(inspect.signature(modeling_gpt_oss.GptOssModel.forward).parameters)[4]  # Renamed after 5.17.


def function(name: str) -> Callable[..., Any]:
    return getattr(modeling_gpt_oss, name)


def module(name: str, *arguments: Any, **attributes: Any) -> torch.nn.Module:
    """A stock module whose parameters and settings are the given tensors and numbers.

    Our patterns call its `forward`, so that no global hook is traced into them.
    """
    with torch.device("meta"):
        built = function(name)(*arguments)
    for attribute, value in attributes.items():
        if attribute not in EXPERT_PARALLEL:
            delattr(built, attribute)
        setattr(built, attribute, value)
    return built


def traceable(config: GptOssConfig) -> GptOssConfig:
    """Set a config of our own to the forms that the patterns have."""
    config._attn_implementation, config._experts_implementation = ATTENTION_IMPLEMENTATION, EXPERTS_IMPLEMENTATION
    return config


def config(**settings: Any) -> GptOssConfig:
    return traceable(GptOssConfig(**settings))


def implementations(root: torch.nn.Module) -> list[str]:
    """The names under which the module's attention and experts look themselves up in transformers' registries."""
    configs = [vars(each)["config"] for each in root.modules() if "config" in vars(each)]
    configs = [vars(each).get("config", each) for each in configs]  # Through a view.
    return sorted(
        {name for each in configs for name in (each._attn_implementation, each._experts_implementation) if name}
    )


def is_plain_attention(name: str | None) -> bool:
    """Whether this implementation computes what eager attention does. A paged one also handles a cache of its own."""
    return name in (None, ATTENTION_IMPLEMENTATION) or bool(re.fullmatch(r"(?!paged).*(flash|flex_attention).*", name))


def unknown_implementation(root: torch.nn.Module) -> str:
    for each in root.modules():
        if isinstance(each, modeling_gpt_oss.GptOssAttention) and not is_plain_attention(
            each.config._attn_implementation
        ):
            return f"the attention implementation was set to {each.config._attn_implementation}"
    return ""
