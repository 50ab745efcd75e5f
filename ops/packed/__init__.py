"""Tensors that stand for a dense expert weight, or for a view of one, and hold its MXFP4 bytes."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from .. import mxfp4
from . import reads, writes

NO_MEMORY = (
    "packed experts have no dense memory to share. For a copy, call .dense() on them. "
    'To expand them in the model, call gptoss_compile.optimize(model, experts="dense")'
)
ENCODING = "_mxfp4_encoding"  # On an expanded parameter, so that packing it again gives the checkpoint's bytes.
OBSERVERS: list[Callable[[Tensor], None]] = []  # Called with a parameter that may have become packed, or dense.
FIELDS = ("blocks", "scales", "experts", "shared", "route", "owner", "_is_param")
# After `dense.data = packed`, torch would read from address 0. Its CUDA builds can give a storage an error to raise
# instead. In its CPU builds `dense` inherits a dispatch key that has no kernels.
_set_error = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_KEYS = None if _set_error else torch._C.DispatchKeySet(torch._C._dispatch_key_parse("CustomRNGKeyId"))


@dataclass(eq=False)
class Shared:
    """What a packed weight and all its views have in common."""

    blocks: Tensor
    scales: Tensor
    dtype: torch.dtype
    values: Tensor | None = None  # The dense weight, from the first write that MXFP4 cannot hold.
    rounds: bool = False  # Quantization-aware training: the bytes stay, as the rounding of `values`.
    parameters: int = 0  # How many of these tensors are parameters.


class _Address(float):
    """Compares as the address of the blocks. ctypes takes no float, so it asks for a pointer and gets a dense copy's.

    safetensors reads tensors that way, and has no hook for subclasses.
    """

    tensor: "Expandable"

    @property
    def _as_parameter_(self) -> int:
        if isinstance(self.tensor, nn.Parameter) or not self.tensor.is_cpu:  # A parameter would keep the copy for good.
            raise RuntimeError("a packed parameter has no address. Save state_dict(), or call save_pretrained")
        dense = self.tensor.dense()
        weakref.finalize(self.tensor, id, dense)  # Keeps it alive.
        return dense.data_ptr()


class Expandable(Tensor):
    """Expands itself for an op that reads it, and packs again what an op writes."""

    experts: "Packed"  # The experts that it reaches. Its strides and offset refer to their dense form.
    shared: Shared
    route: tuple[Callable[[Tensor], Tensor], ...] = ()  # The views that lead to it from the whole weight.
    owner: Tensor | None = None  # The parameter, or else the first tensor, that it is a view of.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __deepcopy__ = None  # type: ignore[assignment]  # Copies are made as pickles are.

    def __init__(self, *_: Any, **__: Any) -> None:
        if _set_error and not is_fake(self.experts.blocks):
            _set_error(self.untyped_storage()._cdata, NO_MEMORY)

    @classmethod
    @torch.compiler.disable  # After a graph break, Dynamo would trace this frame too.
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Under `inference_mode`, ops such as `reshape` and `to` arrive whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return (writes.write if writes.targets(op, args, kwargs) else reads.read)(op, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            return writes.assign(self, value)
        if name == "_is_param" and name not in vars(self):  # How `nn.Parameter` marks a tensor subclass.
            self.shared.parameters += 1
            self.owner = None
        return super().__setattr__(name, value)

    def within(self, dense: Tensor) -> Tensor:
        """The same view of `dense`, which stands for `self.experts`."""
        return dense.view(-1).view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def rounded(self) -> Tensor:
        """What the bytes hold, as a plain tensor."""
        return self.within(mxfp4.dequantize(self.experts.blocks, self.experts.scales, self.experts.dtype))

    def plain(self) -> Tensor:
        """A view of the shared values, or a copy if there are only bytes."""
        if (values := self.shared.values) is None:
            return self.rounded()
        for view in self.route:
            values = view(values)
        return values

    def dense(self) -> Tensor:
        """A plain copy."""
        return self.plain() if self.shared.values is None else self.plain().clone(memory_format=torch.contiguous_format)

    def whole(self) -> "Packed | None":
        """The experts, if this is exactly one or all of them, and their bytes are all that there is to it."""
        same = self.dtype == self.experts.dtype and self.numel() == self.experts.numel() and self.is_contiguous()
        fits = same and self.shape in (self.experts.shape, self.experts.shape[1:])
        return self.experts if fits and self.shared.values is None else None

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:  # The array would be expected to share memory.
            raise RuntimeError(NO_MEMORY)
        return self.dense().numpy(force=True)

    def storage(self) -> Any:
        """safetensors and accelerate find tied weights by this, where `untyped_storage` has no address."""
        blocks = self.experts.blocks
        start = blocks.storage_offset()
        return torch.TypedStorage(wrap_storage=blocks.untyped_storage()[start:], dtype=blocks.dtype, _internal=True)

    def data_ptr(self) -> Any:
        if self.is_meta or is_fake(self.experts.blocks):
            return 0
        address = _Address(self.experts.blocks.data_ptr())
        address.tensor = self
        return address

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().clone().__reduce_ex__(protocol)


class Packed(Expandable):
    """Has the shape [E, K, N] and dtype of the stock parameter, so stock code gives right results on it, slowly.

    The experts pass hands `blocks` and `scales` to `mxfp4_moe`. Writes in place keep both, and `.data =` replaces them.
    """

    blocks: Tensor
    scales: Tensor

    def __new__(cls, blocks: Tensor, scales: Any = None, dtype: Any = None, requires_grad: bool = False) -> Any:
        if isinstance(blocks, Packed):  # accelerate rebuilds a parameter as type(p)(value, requires_grad=...).
            return nn.Parameter(blocks, requires_grad=False)
        shape = mxfp4.dense_shape(blocks)
        self = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=blocks.device, _extra_dispatch_keys=_KEYS)
        vars(self).update(blocks=blocks, scales=scales, shared=Shared(blocks, scales, self.dtype))
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_packed(self):
            return super().__reduce_ex__(protocol)
        state = {name: value for name, value in vars(self).items() if name not in FIELDS[:-1]}
        state |= {"requires_grad": self.requires_grad, "rounds": self.shared.rounds, "values": self.unrounded}
        return Packed, (self.blocks, self.scales, self.dtype), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases saved the blocks and scales here, and nothing else of ours."""
        vars(self).update({name: state.pop(name) for name in ("blocks", "scales") if name in state})
        self.shared = Shared(
            self.blocks, self.scales, self.dtype, state.pop("values", None), state.pop("rounds", False)
        )
        for name, value in state.items():
            setattr(self, name, value)
        Expandable.__init__(self)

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

    @property
    def unrounded(self) -> Tensor | None:
        """The trained values, of which the bytes are the rounding."""
        return None if self.shared.values is None else self.plain()

    def rounded(self) -> Tensor:
        return mxfp4.dequantize(self.blocks, self.scales, self.dtype)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """A slice with a step is copied, as a dense one would be."""
        return super().contiguous(memory_format=memory_format) if self.blocks.is_contiguous() else self.clone()


class PackedView(Expandable):
    """Any view of packed experts that is not a run of whole experts. It is copied and saved as a plain tensor."""

    def __new__(cls, experts: Packed, shape: Any, strides: Any, offset: int, dtype: torch.dtype) -> Any:
        self = cls._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=experts.device, _extra_dispatch_keys=_KEYS
        )
        route = (lambda dense: dense.view(-1).view(dtype).as_strided(shape, strides, offset),)
        vars(self).update(experts=experts, shared=experts.shared, route=route)
        return self

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, torch.dtype]]:
        return ["experts"], (self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Packed], rest: Any, shape: Any, strides: Any) -> "PackedView":
        return PackedView(inner["experts"], shape, strides, *rest)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.experts._stable_hash_for_caching(), self.shape, self.stride(), self.__tensor_flatten__()))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __deepcopy__(self, memo: Any) -> Tensor:  # type: ignore[override]
        return self.dense().clone()

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)


class Expanded(nn.Parameter):
    """A parameter that a write expanded. It can still be given the packed values that were taken from it before."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and isinstance(value, Expandable):
            return writes.assign(self, value)
        return super().__setattr__(name, value)


torch.serialization.add_safe_globals([Packed])


def is_packed(tensor: Any) -> bool:
    """A view that was taken before a write expanded its weight is still a `Packed`, but its bytes are stale."""
    return isinstance(tensor, Packed) and (tensor.shared.values is None or tensor.shared.rounds)


def bytes_held(tensor: Tensor) -> int:
    if not isinstance(tensor, Packed):
        return tensor.nbytes
    return tensor.blocks.nbytes + tensor.scales.nbytes + (0 if tensor.unrounded is None else tensor.nbytes)


def pack(dense: Tensor, before: Tensor | None = None) -> Packed | None:
    """The stock parameter [E, K, N] as MXFP4, or None if that would change any value.

    Blocks that hold the values of the packed tensor `before` get its bytes too.
    """
    if dense.dim() != 3 or dense.shape[1] % mxfp4.BLOCK or dense.dtype not in mxfp4.DTYPES or dense.is_meta:
        return None
    packed = empty_like(dense)
    for expert, blocks, scales in zip(dense.detach(), packed.blocks, packed.scales, strict=True):
        if (parts := mxfp4.pack_exactly(expert.T)) is None:
            return None
        blocks[:], scales[:] = parts
    if isinstance(before, Packed) and (before.shape, before.device) == (dense.shape, dense.device):
        mxfp4.recode(packed.blocks, packed.scales, mxfp4.encoding(before.blocks, before.scales))
    return packed


def trainable(weight: Tensor) -> Packed:
    """A weight that takes any write, and whose bytes follow as its rounding. Matrix products see only those."""
    if isinstance(weight, Packed):
        result = Packed(weight.blocks, weight.scales, weight.dtype)
    else:
        result = empty_like(weight)
        result.shared.values = weight.detach().contiguous()
        mxfp4.round_into(result.blocks, result.scales, result.shared.values)
    result.shared.rounds = True
    return result


def empty_like(dense: Tensor) -> Packed:
    experts, k, n = dense.shape
    scales = torch.empty((experts, k // mxfp4.BLOCK, n), dtype=torch.uint8, device=dense.device).mT
    return Packed(scales.new_empty(*scales.shape, mxfp4.BLOCK // 2), scales, dense.dtype)


def become(tensor: Any, value: Tensor, dense_class: type = nn.Parameter) -> None:
    """`tensor.data = value`, between packed and dense too. Optimizers hold parameters, so each must stay one object.

    `torch.utils.swap_tensors` refuses a tensor that has a view, or one of Dynamo's weak references.
    """
    other, is_parameter, grad, trains = (
        value.detach(),
        isinstance(tensor, nn.Parameter),
        tensor.grad,
        tensor.requires_grad,
    )
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    kind = type(other) if isinstance(other, Expandable) or not is_parameter else dense_class
    torch._C._swap_tensor_impl(tensor, other)
    before = {name: vars(tensor).pop(name) for name in FIELDS if name in vars(tensor)}
    vars(tensor).pop(ENCODING, None)
    vars(tensor).update(vars(other))
    if vars(tensor).get("owner") is tensor:
        del tensor.owner
    tensor.__class__, other.__class__, other.__dict__ = kind, type(tensor), before
    if before.get("_is_param"):
        before["shared"].parameters -= 1
    if is_parameter and isinstance(tensor, Expandable):
        tensor._is_param = True
    tensor.requires_grad = trains and tensor.is_floating_point()
    if grad is not None and grad.shape == tensor.shape:
        tensor.grad = grad.to(tensor.device, tensor.dtype)
    for name, own in hooks.items():
        if own is not None:
            setattr(tensor, name, own)
    for observer in OBSERVERS if is_parameter else ():
        observer(tensor)


def remember_encoding(dense: Tensor, blocks: Tensor, scales: Tensor) -> None:
    if not dense.is_meta:
        setattr(dense, ENCODING, mxfp4.encoding(blocks, scales).cpu())
