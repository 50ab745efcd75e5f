"""The mask that the layers are handed. It leads ours to the `Call`, and builds its values for code that reads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..hf.backbone import LAYER_KINDS
from .call import Call


class Mask(Tensor):
    """Stock's [B, 1, L, S] mask for one kind of layer. Once it is built, it may have been changed, and so it counts."""

    call: Call
    kind: str
    built: Tensor | None
    unread_for: set[Any]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, call: Call, kind: str, dtype: torch.dtype, device: torch.device) -> "Mask":
        shape = call.shape[0], 1, call.shape[1], call.sizes[kind][0]
        self = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.call, self.kind, self.built, self.unread_for = call, kind, None, set()
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def as_first_seen_by(self, layer: Any) -> "Mask":
        """Checkpointing must run a layer again by the same route, although a later hook has read the mask."""
        if self.built is None:
            self.unread_for.add(layer)
        elif self.call.finished and layer in self.unread_for:
            return Mask(self.call, self.kind, self.dtype, self.device)
        return self

    def anew(self) -> Tensor:
        mask, keys = self.call.masking(self.kind, self.device), self.shape[3]
        q = torch.empty(*self.shape[:3], 0, dtype=self.dtype, device=self.device)
        visible = mask.visible(*mask.ranges(q, q.new_empty(0, 0, keys)), 0, keys)
        return torch.where(visible, q.new_zeros(()), torch.finfo(self.dtype).min)

    def build(self) -> Tensor:
        if self.built is None:
            self.built = self.anew()
            self.call.built.add(self.kind)
        return self.built

    def _values(self) -> Tensor:
        return self.anew() if self.built is None else self.built

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._values().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values())

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.build().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Mask, Mask.build, (args, kwargs or {}))
        return op(*args, **kwargs)


class _Masks(dict[str, Mask]):
    """Stock's loop takes a mask just before each layer, which tells its calls from those that user code makes."""

    def __getitem__(self, kind: str) -> Mask:
        (mask := super().__getitem__(kind)).call.turn += 1
        return mask


@contextmanager
def masks_of(call: Call, like: Tensor) -> Iterator[dict[str, Mask]]:
    """For each kind of layer, while the backbone runs."""
    try:
        yield _Masks({kind: Mask(call, kind, like.dtype, like.device) for kind in LAYER_KINDS})
    finally:
        call.finished, call.batch, call.ahead = True, None, 0
