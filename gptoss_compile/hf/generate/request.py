"""What a `generate` call asks for, and whether our loop can give stock's results for it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from ...engine.sequence import Numbers
from ...log import require
from ...passes.stock import CACHE_ARGUMENT
from .. import user_code

RECORDED = ("output_hidden_states", "output_attentions")
UNDERSTOOD = {
    "attention_mask",
    "position_ids",
    "inputs_embeds",
    "logits_to_keep",
    CACHE_ARGUMENT,
    "use_cache",
    *RECORDED,
}
STOCK_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample")


@dataclass(frozen=True)
class Request:
    """Rows are left-padded to one width, and the first `past` columns are in `cache`."""

    given: Tensor  # The token ids as passed, which the result starts with.
    tokens: Numbers | None  # [B, width - past], unless the prompts are embeddings.
    positions: Numbers  # [B, width - past]
    padding: Numbers  # [B]
    past: int
    cache: Any
    arguments: dict[str, Any]  # For the model.

    @property
    def width(self) -> int:
        return self.past + self.positions.shape[1]


def is_callers(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def _is_lora_wrapper(model: Any, name: str) -> bool:
    """peft wraps a step while it generates, and adds inputs there only for prompt learning."""
    config = getattr(getattr(getattr(model, name), "__self__", None), "active_peft_config", None)
    return config is not None and not config.is_prompt_learning


def _cache(model: Any, cache: Any, config: Any) -> Any:
    """One that the caller will not see can be of our kind, whatever they asked for."""
    if type(cache) is DynamicCache or config.return_dict_in_generate or is_callers(cache):
        return cache
    require(config.cache_implementation == "static", "the cache is offloaded or quantized")
    return DynamicCache(config=model.config)


def read(model: Any, input_ids: Tensor, config: Any, synced: bool, arguments: dict[str, Any]) -> Request:
    """Raises `Fallback`."""
    require(not synced, "ranks generate in step")
    require(not config.is_assistant, "the model assists another")
    require(arguments.get("use_cache"), "use_cache is off")
    for name in STOCK_STEPS:
        method = getattr(getattr(model, name), "__func__", None)
        is_plain = method is getattr(GenerationMixin, name) and user_code.is_library_callable(method)
        require(is_plain or _is_lora_wrapper(model, name), f"{name} is overridden")
    for name, value in arguments.items():
        require(name in UNDERSTOOD or value is None or value is False, f"{name} was passed")
    require(not arguments["position_ids"].is_floating_point(), "the positions are fractions")
    if input_ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"input_ids must be int64 or int32, not {input_ids.dtype}")

    embeddings, cache = arguments.get("inputs_embeds"), _cache(model, arguments.get(CACHE_ARGUMENT), config)
    batch, given = (input_ids if embeddings is None else embeddings).shape[:2]
    require(type(cache) is DynamicCache, f"the caller sees the {type(cache).__name__}")
    past, mask = int(cache.get_seq_length()), arguments.get("attention_mask")
    if mask is None:  # transformers 5.27 drops a mask of ones.
        mask = torch.ones(batch, getattr(config, "_mask_length", past + given), device="cpu")
    real = (mask != 0).cpu().numpy()
    width = real.shape[1]
    widths = (given, past + given) if embeddings is None else (given,)
    require(batch and width > past and width in widths, "the mask, prompt and cache differ in length")
    require(real[:, -1].all() and (real[:, 1:] >= real[:, :-1]).all(), "the padding is not all on the left")
    tokens = input_ids.cpu().long().numpy()[:, past - width :] if embeddings is None else None
    embedding = model.get_input_embeddings()
    vocabulary = getattr(embedding, "num_embeddings", model.config.vocab_size)
    is_plain = type(embedding) is torch.nn.Embedding and not user_code.around(embedding)
    if is_plain and tokens is not None and (tokens.min() < 0 or tokens.max() >= vocabulary):
        raise IndexError(f"token ids must be from 0 to {vocabulary - 1}, not {tokens.min()} to {tokens.max()}")
    pad = config._pad_token_tensor
    require(batch == 1 or pad is None or 0 <= int(pad) < vocabulary, "the padding token is not in the vocabulary")
    positions = arguments["position_ids"].cpu().long()[:, past - width :].expand(batch, width - past).numpy()
    return Request(input_ids, tokens, positions, width - real.sum(1), past, cache, arguments | {CACHE_ARGUMENT: cache})
