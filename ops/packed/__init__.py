"""Tensors that stand for a dense expert weight, or for a view of one, and hold its MXFP4 bytes."""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from .. import mxfp4
from . import reads, writes

NO_MEMORY = (
    "packed experts have no dense memory to share. For a copy, call .dense() on them. "
    'To expand them in the model, call gptoss_compile.optimize(model, experts="dense")'
)


def _called_from(*packages: str) -> bool:
    """Whether one of these called the method that asks."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in packages


class Expandable(Tensor):
    """Expands itself for an op that reads it, and packs again what an op writes."""

    experts: "Packed"  # The experts that it reaches. Its strides and offset refer to their dense form.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init__(self, *_: Any, **__: Any) -> None:
        if not is_fake(self.experts.blocks):  # After `dense.data = packed`, torch would read from address 0.
            torch._C._set_storage_data_ptr_access_error_msg(super().untyped_storage()._cdata, NO_MEMORY)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Expandable.__init__(self)

    @classmethod
    @torch.compiler.disable  # After a graph break, Dynamo would trace this frame too.
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Under `inference_mode`, ops such as `reshape` and `to` arrive whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return (writes.write if writes.targets(op, args, kwargs) else reads.read)(op, args, kwargs)

    def within(self, dense: Tensor) -> Tensor:
        """The same view of `dense`, which stands for `self.experts`."""
        return dense.view(-1).view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def dense(self) -> Tensor:
        """A plain copy."""
        return self.within(self.experts.dense())

    def whole(self) -> "Packed | None":
        """The experts, if this is exactly one or all of them."""
        same = self.dtype == self.experts.dtype and self.numel() == self.experts.numel() and self.is_contiguous()
        return self.experts if same and self.shape in (self.experts.shape, self.experts.shape[1:]) else None

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """As for any tensor, earlier views keep the earlier values."""
        if isinstance(self, Packed) and isinstance(value, Tensor) and not isinstance(value, Packed):
            value = writes.packed_or_refused("assigning to .data", value, self)
        if type(value) is not type(self):
            raise writes.refusal("assigning to .data of a view")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self).update({name: vars(value)[name] for name in ("blocks", "scales", "experts") if name in vars(value)})

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if self.device.type == "cpu" or not force:  # The array would be expected to share memory.
            raise RuntimeError(NO_MEMORY)
        return self.dense().numpy(force=True)

    # safetensors reads memory by address and has no hook for subclasses, so it alone is given an expansion: other
    # callers only compare addresses, and would expand every weight. It and accelerate find tied weights by their
    # storage. An empty one at the address of the blocks is tied to no other, and spares loading an expansion.

    def untyped_storage(self) -> Any:
        if not _called_from("safetensors", "accelerate") or self.is_meta:
            return super().untyped_storage()
        start = self.experts.blocks.storage_offset()
        return self.experts.blocks.untyped_storage()[start:start]

    def data_ptr(self) -> int:
        if not _called_from("safetensors") or self.device.type != "cpu":
            return 0
        if isinstance(self, torch.nn.Parameter):  # It would keep its expansion for as long as the model lives.
            raise RuntimeError("safetensors cannot save a packed parameter. Save state_dict(), or call save_pretrained")
        dense = self.dense()
        weakref.finalize(self, id, dense)  # Keeps it alive.
        return dense.data_ptr()


class Packed(Expandable):
    """Has the shape [E, K, N] and dtype of the stock parameter, so stock code gives right results on it, slowly.

    The experts pass hands `blocks` and `scales` to `mxfp4_moe`. Writes in place keep both, and `.data =` replaces them.
    """

    blocks: Tensor
    scales: Tensor

    def __new__(cls, blocks: Tensor, scales: Any = None, dtype: Any = None, requires_grad: bool = False) -> Any:
        if isinstance(blocks, Packed):  # accelerate rebuilds a parameter as type(p)(value, requires_grad=...).
            return torch.nn.Parameter(blocks, requires_grad=False)
        self = cls._make_wrapper_subclass(cls, mxfp4.dense_shape(blocks), dtype=dtype, device=blocks.device)
        self.blocks, self.scales = blocks, scales
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["blocks", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "Packed":
        return Packed(inner["blocks"], inner["scales"], dtype)

    def _stable_hash_for_caching(self) -> str:
        """What torch's compile caches key on."""
        return repr((self, self.requires_grad, self.blocks.stride(), self.scales.stride()))

    @property
    def experts(self) -> "Packed":  # type: ignore[override]
        return self

    def dense(self) -> Tensor:
        return mxfp4.dequantize(self.blocks, self.scales, self.dtype)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """A slice with a step is copied, as a dense one would be."""
        return super().contiguous(memory_format=memory_format) if self.blocks.is_contiguous() else self.clone()


class PackedView(Expandable):
    """Any view of packed experts that is not a run of whole experts. It is copied and saved as a plain tensor."""

    def __new__(cls, experts: Packed, shape: Any, strides: Any, offset: int, dtype: torch.dtype) -> Any:
        self = cls._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=experts.device)
        self.experts = experts
        return self

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, torch.dtype]]:
        return ["experts"], (self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Packed], rest: Any, shape: Any, strides: Any) -> "PackedView":
        return PackedView(inner["experts"], shape, strides, *rest)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.experts._stable_hash_for_caching(), self.shape, self.stride(), self.__tensor_flatten__()))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dense())

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().clone().__reduce_ex__(protocol)


torch.serialization.add_safe_globals([Packed])


def pack(dense: Tensor) -> Packed | None:
    """The stock parameter [E, K, N] as MXFP4, or None if that would change any value."""
    if dense.dim() != 3 or dense.shape[1] % mxfp4.BLOCK or not dense.is_floating_point():
        return None
    packed = empty_like(dense)
    for expert, blocks, scales in zip(dense.detach(), packed.blocks, packed.scales, strict=True):
        if (parts := mxfp4.pack_exactly(expert.T)) is None:
            return None
        blocks[:], scales[:] = parts
    return packed


def empty_like(dense: Tensor) -> Packed:
    experts, k, n = dense.shape
    scales = torch.empty((experts, k // mxfp4.BLOCK, n), dtype=torch.uint8, device=dense.device).mT
    return Packed(scales.new_empty(*scales.shape, mxfp4.BLOCK // 2), scales, dense.dtype)
