"""A model that does not fit on the card: its dense weights go there, and as many layers' experts as have room.

The other experts and the embedding lie in pinned host memory, where the kernels reach them. To torch they are the
card's tensors, so every route and the CUDA graphs work as they do for a model that fits.
"""

from typing import Any, NamedTuple

import psutil
import torch

from ..ops.host import is_on_host, on_host
from ..ops.packed import Packed, become, bytes_held
from ..passes.experts import WEIGHTS
from .experts import experts_of

GIB = 1 << 30
WORKING = 3 * GIB // 2  # For the cache and the activations.


class Sizes(NamedTuple):
    """In bytes."""

    dense: float  # Without the embedding.
    embedding: float
    experts: float  # Of one layer.
    layers: int

    @property
    def whole(self) -> float:
        return self.dense + self.embedding + self.experts * self.layers

    def layers_on_card(self, budget: float) -> int | None:
        """None if everything fits. A long prompt brings one more layer's experts there at a time."""
        if self.whole + WORKING <= budget:
            return None
        least = self.dense + self.experts + WORKING
        if budget < least:
            raise MemoryError(f"the model needs {least / GIB:.1f} GiB on the card at least, but has {budget / GIB:.1f}")
        return min(int((budget - least) // self.experts), self.layers)

    def check_host(self, layers_on_card: int, allowed: float) -> None:
        needed = self.embedding + self.experts * (self.layers - layers_on_card)
        if needed > (free := min(allowed, psutil.virtual_memory().available)):
            raise MemoryError(f"the model needs {needed / GIB:.1f} GiB of host memory, but has {free / GIB:.1f}")


def sizes_of(model: Any, bytes_of: Any) -> Sizes:
    """`bytes_of` takes a parameter's name and the parameter."""
    sizes = {name: bytes_of(name, parameter) for name, parameter in model.named_parameters()}
    experts, layers = sum(size for name, size in sizes.items() if name.endswith(WEIGHTS)), len(experts_of(model))
    tied = getattr(model.config, "tie_word_embeddings", False)  # The head reads all of it for every token.
    embedding = 0 if tied else sum(size for name, size in sizes.items() if "embed_tokens" in name)
    return Sizes(sum(sizes.values()) - experts - embedding, embedding, experts / layers, layers)


def place(model: Any, device: torch.device | str | int, budget: float) -> Any:
    """`budget` is the bytes that the model may take on the card while it runs. Its experts are packed."""
    device, sizes = torch.empty(0, device=device).device, sizes_of(model, lambda _, weight: bytes_held(weight))
    if (on_card := sizes.layers_on_card(budget)) is not None:
        for experts in experts_of(model)[on_card:]:
            for weight in (weight for weight in experts.parameters() if isinstance(weight, Packed)):
                moved = Packed(on_host(weight.blocks, device), on_host(weight.scales, device), weight.dtype)
                moved.shared.rounds = weight.shared.rounds
                moved.shared.values = None if weight.unrounded is None else weight.unrounded.to(device)
                become(weight, moved)
        if sizes.embedding:
            embedding = model.get_input_embeddings().weight
            embedding.data = on_host(embedding.detach(), device)
    return model.to(device)


def on_the_host(backbone: Any) -> tuple[list[int], int]:
    """The layers whose experts lie there, and the bytes of all that does."""
    weights = [[getattr(experts, name) for name in WEIGHTS] for experts in experts_of(backbone)]
    layers = [n for n, pair in enumerate(weights) if isinstance(pair[0], Packed) and is_on_host(pair[0].blocks)]
    embedding = [weight for weight in backbone.embed_tokens.parameters() if is_on_host(weight)]
    return layers, sum(map(bytes_held, (*embedding, *(w for n in layers for w in weights[n]))))
