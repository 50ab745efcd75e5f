"""A tensor that stands for a dense expert weight and holds its MXFP4 bytes."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from . import mxfp4

aten = torch.ops.aten
COPIES = (aten.clone.default, aten._to_copy.default, aten.to.dtype, aten.to.dtype_layout, aten.to.device)


class Packed(Tensor):
    """Has the shape [E, K, N] and dtype of the stock parameter, and expands itself for any op that reads it.

    So stock code gives right results on it, slowly. The experts pass hands `blocks` and `scales` to `mxfp4_moe`.
    """

    blocks: Tensor
    scales: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, blocks: Tensor, scales: Any = None, dtype: Any = None, requires_grad: bool = False) -> Any:
        if isinstance(blocks, Packed):  # accelerate rebuilds a parameter as type(p)(value, requires_grad=...).
            return torch.nn.Parameter(blocks, requires_grad=False)
        self = cls._make_wrapper_subclass(cls, mxfp4.dense_shape(blocks), dtype=dtype, device=blocks.device)
        self.blocks, self.scales = blocks, scales
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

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

    def dense(self) -> Tensor:
        return mxfp4.dequantize(self.blocks, self.scales, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        if op in (aten.detach.default, aten.alias.default):
            return return_and_correct_aliasing(op, args, kwargs, Packed(weight.blocks, weight.scales, weight.dtype))
        if op in COPIES:
            like = op(weight.blocks.new_empty(0, dtype=weight.dtype), *args[1:], **kwargs)
            if op in COPIES[2:] and (like.dtype, like.device) == (weight.dtype, weight.device):
                return weight
            if like.is_floating_point():
                blocks, scales = (part.to(like.device, copy=True) for part in (weight.blocks, weight.scales))
                return Packed(blocks, scales, like.dtype)
        if op is aten.copy_.default and isinstance(weight, Packed):
            source = args[1] if isinstance(args[1], Packed) else pack(args[1].expand(weight.shape))
            if source is not None and source.shape == weight.shape:
                weight.blocks.copy_(source.blocks)
                weight.scales.copy_(source.scales)
                return weight
        if op._schema.is_mutable and isinstance(kwargs.get("out", weight), Packed):
            raise RuntimeError(
                f"{op} would write values that MXFP4 cannot hold to packed experts. "
                'Call gptoss_compile.optimize(model, experts="dense") first.'
            )
        if op is aten.split.Tensor:  # How FSDP shards a parameter. It would keep the expanded pieces.
            raise RuntimeError(
                "packed experts cannot be split. For FSDP, pass each gate_up_proj and down_proj in ignored_params"
            )
        args, kwargs = tree_map_only(Packed, Packed.dense, (args, kwargs))
        return op(*args, **kwargs)


def pack(dense: Tensor) -> Packed | None:
    """The stock parameter [E, K, N] as MXFP4, or None if that would change any value."""
    parts = []
    for expert in dense.detach():
        if (part := mxfp4.pack_exactly(expert.T)) is None:
            return None
        parts.append(part)
    blocks, scales = (torch.stack(part) for part in zip(*parts, strict=True))
    return Packed(blocks, mxfp4.kernel_layout(scales), dense.dtype)


def empty_like(dense: Tensor) -> Packed:
    experts, k, n = dense.shape
    scales = dense.new_empty((experts, n, k // mxfp4.BLOCK), dtype=torch.uint8)
    return Packed(scales.new_empty(*scales.shape, mxfp4.BLOCK // 2), scales, dense.dtype)
