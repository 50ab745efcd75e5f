"""All the patches that `optimize` puts on a model."""

from typing import Any

from torch import nn
from transformers import GptOssForCausalLM

from ..state import ATTRIBUTE, State
from ..weights import experts, merging, saving
from . import backbone as backbone  # These register their replacements.
from . import generate, generate_batch, loss  # noqa: F401
from .layers import cover_layers
from .parts import cover_end
from .patching import patch, replacement

BATCHING = ("init_continuous_batching", "destroy_cached_continuous_batching_manager")

replacement("model.save_pretrained")(saving.save_pretrained)
replacement("model.get_memory_footprint")(experts.memory_footprint)
replacement(f"layers.{merging.UNLOAD}")(merging.unload)
replacement("experts._apply")(experts.move)
replacement("experts._load_from_state_dict")(saving.load_parts)


def install(outer: Any, inner: Any, state: State) -> None:
    """`inner` is the backbone, which may be `outer` itself."""
    setattr(inner, ATTRIBUTE, state)
    patch(inner, "backbone.forward", "backbone._apply")
    patch(inner.layers, f"layers.{merging.UNLOAD}")
    saving.describe(outer.config, inner)
    for module in (outer, inner):
        patch(module, "model.save_pretrained", "model.get_memory_footprint")
    for module in experts.experts_of(inner):
        patch(module, "experts._apply", "experts._load_from_state_dict")
    cover_layers(inner.layers, state)
    cover_end(inner.norm, state, "norm", backbone.gpt_oss.GptOssRMSNorm)
    if isinstance(outer, GptOssForCausalLM):
        patch(outer, *(f"model.{name}" for name in ("forward", *generate.PATCHES, *BATCHING)))
        cover_end(outer.lm_head, state, "lm_head", nn.Linear)
