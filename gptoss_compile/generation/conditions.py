"""What must hold of the code around the layers, for us to step over them in its place."""

from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, GptOssForCausalLM

from ..hf import user_code
from ..hf.backbone import LAYER_KINDS, is_recording
from ..passes.stock import ATTENTION_IMPLEMENTATION
from ..runtime.cover import stands_aside
from ..runtime.model import stock_behaviour

STOCK_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample")


class NeedsStockLoop(Exception):
    """The message completes "stock's loop, because ..."."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise NeedsStockLoop(reason)


def _is_lora_wrapper(model: Any, name: str) -> bool:
    """peft wraps a step while it generates, and adds inputs there only for prompt learning."""
    config = getattr(getattr(getattr(model, name), "__self__", None), "active_peft_config", None)
    return config is not None and not config.is_prompt_learning


def check_around_layers(model: Any) -> None:
    backbone, config = model.model, model.config
    require(not stands_aside(), "the stock code was asked for")
    require(not is_recording(), "it was called from a forward that records its layers' outputs")
    require(not any(user_code.GLOBAL_HOOKS), "there are global module hooks")
    modules = {"the model": model, "model": backbone}
    modules |= {f"model.{name}": getattr(backbone, name) for name in ("embed_tokens", "rotary_emb")}
    for name, module in modules.items():
        require(not (found := user_code.around(module)), f"{name} {found}")
    for name in ("embed_tokens", "rotary_emb"):
        require(not (found := user_code.inside(getattr(backbone, name))), f"in model.{name}, {found}")
    require(type(backbone.embed_tokens.weight) in (Tensor, nn.Parameter), "the embedding is quantized or sharded")
    require(backbone.embed_tokens.max_norm is None, "the embedding rescales its own weights")
    for name in STOCK_STEPS:
        method = getattr(getattr(model, name), "__func__", None)
        plain = method is getattr(GenerationMixin, name) and user_code.is_library_function(method)
        require(plain or _is_lora_wrapper(model, name), f"{name} is overridden")
    require(
        type(model).forward is GptOssForCausalLM.forward and stock_behaviour(backbone), "the forward is not stock's"
    )
    require(not (model.training and model.is_gradient_checkpointing), "gradient checkpointing turns the cache off")
    require(getattr(config, "is_causal", True), "the model is not causal")
    require(config._attn_implementation == ATTENTION_IMPLEMENTATION, "another attention implementation was set")
    require(set(config.layer_types) <= set(LAYER_KINDS), "the model has layers of an unknown type")
    require(len(config.layer_types) >= len(backbone.layers) > 0, "the layers and their types differ in number")
    rope = backbone.rotary_emb.rope_type
    require("dynamic" not in rope and rope != "longrope", "the rotary frequencies change with the length")
