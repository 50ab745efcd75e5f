"""`device_map="auto"`. accelerate spreads a model over every card, which is slower than one that has room."""

import copy
from typing import Any

import torch
from accelerate.utils import get_max_memory

from ..ops import mxfp4
from ..passes.experts import WEIGHTS

FULLEST = 0.85  # Of a card's free memory. The rest is for the cache and the activations.
PACKED_BYTES = 1 / 2 + 1 / mxfp4.BLOCK  # For each value.


def weight_bytes(kind: Any, config: Any, dtype: Any, packed: bool) -> float:
    """`dtype` is as `from_pretrained` takes it."""
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    size = next(each.itemsize for each in (dtype, config.dtype, torch.float32) if isinstance(each, torch.dtype))
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):
        parameters = kind(config).named_parameters()
    return sum(p.numel() * (PACKED_BYTES if packed and name.endswith(WEIGHTS) else size) for name, p in parameters)


def one_card_or_auto(needed: float, max_memory: dict[Any, Any] | None) -> Any:
    """The device map for the first card that has room."""
    cards = {card: free for card, free in get_max_memory(copy.copy(max_memory)).items() if isinstance(card, int)}
    return next(({"": card} for card, free in cards.items() if needed <= FULLEST * free), "auto")
