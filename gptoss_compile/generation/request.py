"""What a `generate` call asks for, and whether our loop can give stock's results for it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..hf.hooks import first_hooked
from ..passes.stock import CACHE_ARGUMENT
from .pools import LAYER_KINDS

UNDERSTOOD = {"attention_mask", "position_ids", CACHE_ARGUMENT, "use_cache", "logits_to_keep", "tokenizer"}
STOCK_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample")


class NeedsStockLoop(Exception):
    """The message completes "stock's loop, because ..."."""


@dataclass(frozen=True)
class Request:
    """Rows are left-padded to one width, and the first `past` columns are in `cache`. Tensors are on the CPU."""

    given: Tensor  # The token ids as passed, which the result starts with.
    tokens: Tensor  # [B, width - past]
    positions: Tensor  # [B, width - past]
    padding: Tensor  # [B]
    past: int
    cache: Any  # None unless the caller will see it.

    @property
    def width(self) -> int:
        return self.past + self.tokens.shape[1]


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise NeedsStockLoop(reason)


def check_model(model: Any) -> None:
    every_module = torch.nn.modules.module
    _require(not every_module._global_forward_hooks, "there are global module hooks")
    _require(not every_module._global_forward_pre_hooks, "there are global module hooks")
    modules = dict(model.named_modules())
    hooked, dispatched = first_hooked(modules.items()), any("_hf_hook" in vars(module) for module in modules.values())
    _require(not hooked, f"{hooked} has a hook")
    _require(not dispatched, "the model is spread over devices or offloaded")
    for name in STOCK_STEPS:
        method = getattr(getattr(model, name), "__func__", None)
        _require(method is getattr(GenerationMixin, name) or _is_lora_wrapper(model, name), f"{name} is overridden")
    _require(not (model.training and model.is_gradient_checkpointing), "gradient checkpointing turns the cache off")
    _require(getattr(model.config, "is_causal", True), "the model is not causal")
    _require(set(model.config.layer_types) <= set(LAYER_KINDS), "the model has layers of an unknown type")
    rope = model.config.rope_parameters["rope_type"]
    _require("dynamic" not in rope and rope != "longrope", "the rotary frequencies change with the length")


def _is_lora_wrapper(model: Any, name: str) -> bool:
    """peft wraps a step while it generates, and adds inputs there only for prompt learning."""
    config = getattr(getattr(getattr(model, name), "__self__", None), "active_peft_config", None)
    return config is not None and not config.is_prompt_learning


def _visible_cache(cache: Any, config: Any, batch: int) -> Any:
    if not (config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)):
        _require(config.cache_implementation in (None, "dynamic", "static"), "the cache is offloaded or quantized")
        return None
    _require(type(cache) is DynamicCache and not cache.offloading, f"the caller sees the {type(cache).__name__}")
    for layer in cache.layers:
        _require(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer), "the cache has layers of its own kind")
        _require(not getattr(layer, "record_past", False), "the cache records its past")
        _require(not layer.get_seq_length() or len(layer.keys) == batch, "the cache has another batch size")
    return cache


def read(model: Any, input_ids: Tensor, config: Any, synced: bool, arguments: dict[str, Any]) -> Request:
    """Raises `NeedsStockLoop`."""
    _require(not synced, "ranks generate in step")
    _require(not config.is_assistant, "the model assists another")
    _require(arguments.get("use_cache"), "use_cache is off")
    _require(not (config.output_attentions or config.output_hidden_states), "attentions or hidden states are wanted")
    for name, value in arguments.items():
        _require(name in UNDERSTOOD or value is None or value is False, f"{name} was passed")
    check_model(model)

    batch, given = input_ids.shape
    cache = _visible_cache(arguments.get(CACHE_ARGUMENT), config, batch)
    past = 0 if cache is None else cache.get_seq_length()
    mask = arguments.get("attention_mask")
    if mask is None:  # transformers 5.27 drops a mask of ones.
        mask = torch.ones(batch, getattr(config, "_mask_length", past + given))
    mask = mask.cpu() != 0
    width = mask.shape[1]
    _require(batch and width > past and width in (given, past + given), "the mask, prompt and cache differ in length")
    _require(mask[:, -1].all() and (mask[:, 1:] >= mask[:, :-1]).all(), "the padding is not all on the left")
    tokens = input_ids.cpu()[:, past - width :]
    if not 0 <= tokens.min() <= tokens.max() < (vocabulary := model.get_input_embeddings().weight.shape[0]):
        raise IndexError(
            f"token ids must be from 0 to {vocabulary - 1}, not {int(tokens.min())} to {int(tokens.max())}"
        )
    pad = config._pad_token_tensor
    _require(batch == 1 or pad is None or 0 <= int(pad) < vocabulary, "the padding token is not in the vocabulary")
    positions = arguments["position_ids"].cpu()[:, past - width :].expand(tokens.shape)
    return Request(input_ids, tokens, positions, width - mask.sum(1), past, cache)
