"""Guessing the next few tokens of one row: by looking them up in the text so far, or with a smaller model."""

from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from ...engine.sequence import Numbers
from ...log import require
from ...passes.stock import CACHE_ARGUMENT
from ..behaviour import LAYER_KINDS


class Drafter:
    most: int  # Tokens in a draft.
    taps: tuple[int, ...] = ()  # The layers whose results it `read`s.

    def read(self, states: torch.Tensor) -> None:
        """Given [tokens, len(taps) * hidden size] for each token of the text that the model has taken, in order."""
        raise NotImplementedError

    def has_draft(self, text: Numbers) -> bool:
        """Asked after every token, so it must be quick."""
        return True

    def draft(self, text: Numbers, count: int) -> list[int]:
        raise NotImplementedError


class Lookup(Drafter):
    """What followed the first earlier occurrence of the text's last few tokens."""

    def __init__(self, most: int, longest: int) -> None:
        if most <= 0 or longest <= 0:
            raise ValueError("prompt_lookup_num_tokens and max_matching_ngram_size must be at least 1")
        self.most, self.longest = most, longest

    def has_draft(self, text: Numbers) -> bool:
        return bool((text[:-1] == text[-1]).any())

    def draft(self, text: Numbers, count: int) -> list[int]:
        (ends,) = (text[:-1] == text[-1]).nonzero()
        for back in range(1, min(self.longest, len(text))):
            if not len(longer := ends[(ends >= back) & (text[ends - back] == text[-1 - back])]):
                break
            ends = longer
        return text[ends[0] + 1 :][:count].tolist() if len(ends) else []


class Assistant(Drafter):
    """Its greedy tokens. A cache made without a config keeps every key, and so can always be cropped."""

    def __init__(self, model: Any) -> None:
        self.model, self.most, self.cache = model, model.generation_config.num_assistant_tokens or 20, DynamicCache()
        self.seen: Numbers = np.empty(0, np.int64)

    def draft(self, text: Numbers, count: int) -> list[int]:
        shared = min(len(self.seen), len(text) - 1)
        shared = int(np.append(self.seen[:shared] != text[:shared], True).argmax())
        if shared < len(self.seen):
            self.cache.crop(shared - len(self.seen))
        tokens = [torch.from_numpy(text[None, shared:]).to(self.model.device)]
        settings = {CACHE_ARGUMENT: self.cache, "use_cache": True, "return_dict": True}
        settings |= {"logits_to_keep": 1} if self.model._supports_logits_to_keep() else {}
        for _ in range(count):
            tokens.append(self.model(tokens[-1], **settings).logits[:, -1:].argmax(-1))
        drafted = torch.cat(tokens[1:], 1)[0].tolist()
        self.seen = np.append(text, np.array(drafted[:-1], np.int64))
        return drafted


def drafter_for(config: Any, assistant: Any, arguments: dict[str, Any]) -> Drafter:
    """Raises `Fallback`."""
    for name in ("assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type"):
        require(not getattr(config, name, None), f"{name} is set")
    if config.prompt_lookup_num_tokens is not None:
        return Lookup(config.prompt_lookup_num_tokens, config.max_matching_ngram_size or 2)
    require(arguments.get("assistant_tokenizer") is None, "the assistant has another tokenizer")
    kinds = set(getattr(assistant.config, "layer_types", None) or ())
    plain = kinds <= set(LAYER_KINDS) and not (
        assistant.config.is_encoder_decoder or getattr(assistant, "_is_stateful", False)
    )
    require(plain and assistant._supports_default_dynamic_cache(), "the assistant is not a plain decoder")
    return Assistant(assistant)
