"""The mask that the layers are handed. It leads ours to the `Call`, and builds its values for code that reads them."""

import functools

import torch
from torch import Tensor, nn

from .context import Call
from .lazy import Lazy


def _values(call: Call, kind: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    return call.masking(kind, device).dense((call.shape[0], 1, call.shape[1], call.key_count(kind)), dtype, device)


class Mask(Lazy):
    """Stock's [B, 1, L, S] mask for one kind of layer."""

    call: Call
    kind: str
    unread_for: set[nn.Module]

    @classmethod
    def of(cls, call: Call, kind: str, dtype: torch.dtype, device: torch.device) -> "Mask":
        shape = call.shape[0], 1, call.shape[1], call.key_count(kind)
        self = cls(functools.partial(_values, call, kind, dtype, device), shape, dtype, device)
        self.call, self.kind, self.unread_for = call, kind, set()
        return self

    def build(self) -> Tensor:
        self.call.is_mask_read = True
        return super().build()

    def as_first_seen_by(self, layer: nn.Module) -> "Mask":
        """Checkpointing must run a layer again by the same route, although a later hook has read the mask."""
        if self.built is None:
            self.unread_for.add(layer)
        elif self.call.is_finished and layer in self.unread_for:
            return Mask.of(self.call, self.kind, self.dtype, self.device)
        return self


def masks_of(call: Call, dtype: torch.dtype, device: torch.device) -> dict[str, Mask]:
    return {kind: Mask.of(call, kind, dtype, device) for kind in call.backbone.window_of}


def call_of(mask: object) -> Call | None:
    """If it is one of our masks, and still says what the call does."""
    return mask.call if type(mask) is Mask and mask.built is None else None
