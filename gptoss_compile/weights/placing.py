"""`device_map="auto"`. accelerate would spread a model over every card, and offload whole layers at each step."""

import copy
from typing import Any, NamedTuple

import torch
from accelerate.utils import get_max_memory

from ..ops import mxfp4
from ..passes.experts import WEIGHTS
from .offloading import WORKING, Sizes, sizes_of

PACKED_BYTES = 1 / 2 + 1 / mxfp4.BLOCK  # For each value.


class Placement(NamedTuple):
    device_map: Any
    offloaded: tuple[int, float] | None = None  # The card and its budget, for `offloading.place` after loading.


def sizes_from(kind: Any, config: Any, dtype: Any, packed: bool) -> Sizes:
    """`dtype` is as `from_pretrained` takes it."""
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    size = next(each.itemsize for each in (dtype, config.dtype, torch.float32) if isinstance(each, torch.dtype))
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):
        model = kind(config)
    return sizes_of(model, lambda name, p: p.numel() * (PACKED_BYTES if packed and name.endswith(WEIGHTS) else size))


def _allowed(card: int) -> float:
    """torch can cap what the process takes."""
    if not torch.cuda.is_available():
        return float("inf")
    total = torch.cuda.get_device_properties(card).total_memory
    return total * torch.cuda.get_per_process_memory_fraction(card) - torch.cuda.memory_allocated(card)


def choose(sizes: Sizes, packed: bool, max_memory: dict[Any, Any] | None) -> Placement:
    """The first card that has room, or else all the cards, or else the largest and the host. Raises `MemoryError`."""
    free = get_max_memory(copy.copy(max_memory))
    cards = {card: min(size, _allowed(card)) for card, size in free.items() if isinstance(card, int)}
    if roomy := [card for card, size in cards.items() if sizes.whole + WORKING <= size]:
        return Placement({"": roomy[0]})
    if not (cards and packed) or sizes.whole <= sum(size - WORKING for size in cards.values()):
        return Placement("auto")
    card = max(cards, key=cards.__getitem__)
    sizes.check_host(sizes.layers_on_card(cards[card]) or 0, free.get("cpu", float("inf")))
    return Placement("cpu", (card, cards[card]))
