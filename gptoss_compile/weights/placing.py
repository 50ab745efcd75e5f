"""`device_map="auto"`. accelerate would spread a model over every card, and offload whole layers at each step."""

import copy
from typing import Any, NamedTuple

import torch
from accelerate.utils import get_max_memory

from ..ops import mxfp4
from ..passes.experts import WEIGHTS
from .checkpoint import expert_key
from .offloading import WORKING, Sizes, sizes_of

PACKED_BYTES = 1 / 2 + 1 / mxfp4.BLOCK  # For each value.


class Placement(NamedTuple):
    device_map: Any
    offloaded: tuple[int, float] | None = None  # The card and its budget, for `offloading.place` after loading.


def sizes_from(kind: Any, config: Any, dtype: Any, packed: set[str]) -> tuple[Sizes, bool]:
    """`packed` has the keys of the expert weights that will be. The second result is whether that is all of them."""
    size = dtype.itemsize if isinstance(dtype, torch.dtype) else 4  # Loading refuses any other.
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):
        model = kind(config)
    sizes = sizes_of(model, lambda name, p: p.numel() * (PACKED_BYTES if expert_key(name) in packed else size))
    return sizes, len(packed) >= len(WEIGHTS) * sizes.layers


def _allowed(card: int) -> float:
    """torch can cap what the process takes."""
    if not torch.cuda.is_available():
        return float("inf")
    total = torch.cuda.get_device_properties(card).total_memory
    return total * torch.cuda.get_per_process_memory_fraction(card) - torch.cuda.memory_allocated(card)


def room_on(card: int) -> float:
    """With what torch has cached."""
    cached = torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card)
    return min(torch.cuda.mem_get_info(card)[0] + cached, _allowed(card))


def choose(sizes: Sizes, packed: bool, max_memory: dict[Any, Any] | None) -> Placement:
    """The first card that has room, or else all the cards, or else the largest and the host. Raises `MemoryError`."""
    free = get_max_memory(copy.copy(max_memory))
    if "mps" in free and not max_memory:  # There are no kernels for it, and the CPU's read the same memory.
        return Placement("cpu")
    cards = {card: min(size, _allowed(card)) for card, size in free.items() if isinstance(card, int)}
    if roomy := [card for card, size in cards.items() if sizes.whole + WORKING <= size]:
        return Placement({"": roomy[0]})
    if not (cards and packed) or sizes.whole <= sum(size - WORKING for size in cards.values()):
        return Placement("auto")
    card = max(cards, key=cards.__getitem__)
    sizes.check_host(sizes.layers_on_card(cards[card]) or 0, free.get("cpu", float("inf")))
    return Placement("cpu", (card, cards[card]))
