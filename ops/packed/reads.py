"""Ops that read packed experts. Views expand nothing, copies of whole experts stay packed, and the rest is dense."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import mxfp4, packed

aten = torch.ops.aten
NO_SPLIT = (
    "packed experts cannot be split. For FSDP, pass each gate_up_proj and down_proj in ignored_params. "
    'Otherwise slice them, or call gptoss_compile.optimize(model, experts="dense") first'
)


def read(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0]
    if op.overloadpacket is aten.set_:
        raise RuntimeError(packed.NO_MEMORY)
    if isinstance(first, packed.Packed):
        if op in (aten.detach.default, aten.alias.default):
            with _as_mode_of(first):
                alias = packed.Packed(first.blocks, first.scales, first.dtype)
            return return_and_correct_aliasing(op, args, kwargs, alias) if is_traced(first) else alias
        if op in (aten.clone.default, aten._to_copy.default):
            like = op(first.blocks.new_empty((0, 0, 0), dtype=first.dtype), *args[1:], **kwargs)
            if like.is_floating_point():
                blocks, scales = (part.to(like.device, copy=True) for part in (first.blocks, first.scales))
                return packed.Packed(blocks, scales, like.dtype)
        if op is aten.split.Tensor:  # How FSDP shards a parameter. It would keep the expanded pieces.
            raise RuntimeError(NO_SPLIT)
    if op.is_view and isinstance(first, packed.Expandable):
        with _disable_current_modes():
            whole = torch.empty(first.experts.shape, dtype=first.experts.dtype, device="meta")
            shaped = op(first.within(whole), *args[1:], **kwargs)
        return tree_map_only(Tensor, lambda like: _view(first, like), shaped)
    if not is_traced(args) and (result := _without_expanding(op, args, kwargs)) is not None:
        return result
    args, kwargs = expanded((args, kwargs))
    return op(*args, **kwargs)


def expanded(tree: Any) -> Any:
    return tree_map_only(packed.Expandable, lambda tensor: tensor.dense(), tree)


def is_traced(tree: Any) -> bool:
    """Whether a compiler is tracing, so that there are no values to look at."""
    return any(isinstance(x, packed.Expandable) and is_fake(x.experts.blocks) for x in tree_leaves(tree))


def counting_writes() -> Any:
    """Autograd saves the bytes, so it must see their views and writes, which it does not from inside a dispatch."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def _as_mode_of(base: Tensor) -> Any:
    """A view shares its base's version counter, so only one of an inference tensor may be an inference tensor."""
    return torch.inference_mode(torch.is_inference_mode_enabled() and base.is_inference())


def _without_expanding(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first, *rest = args
    if op in (aten.cat.default, aten.stack.default):
        return _joined(op is aten.stack.default, *args)
    if not isinstance(first, packed.Packed):
        return None
    if op is aten.index.Tensor and len(rest[0]) == 1 and rest[0][0].dim() == 1:
        return _selected(first, lambda part: op(part, *rest))
    if op is aten.index_select.default and rest[0] in (0, -3):
        return _selected(first, lambda part: op(part, 0, rest[1]))
    if (
        op is aten.zeros_like.default
        and torch._C._current_graph_task_id() == -1  # A backward goes on to write a gradient there.
        and (like := op(first.blocks.new_empty(0, dtype=first.dtype), **kwargs)).is_floating_point()
    ):
        return packed.Packed(*(op(part, device=like.device) for part in (first.blocks, first.scales)), like.dtype)
    if op.__name__.startswith("new_") or "_like." in op.__name__:  # These take no values.
        return op(first.blocks.new_empty((), dtype=first.dtype).expand(first.shape), *expanded(rest), **kwargs)
    return None


def _view(base: "packed.Expandable", like: Tensor) -> Tensor:
    """`like` is the same view of a dense tensor with no data."""
    source, offset = base.experts, int(like.storage_offset())
    _, k, n = source.shape
    size = max(k * n * source.itemsize // like.itemsize, 1)
    end = offset + sum((length - 1) * stride for length, stride in zip(like.shape, like.stride(), strict=True))
    first, last = (offset // size, end // size) if like.numel() else (0, -1)
    if last >= len(source):  # `as_strided` cannot leave the experts of a slice.
        raise RuntimeError(packed.NO_MEMORY)
    run = like.dtype == source.dtype and like.shape[1:] == (k, n) and like.stride()[1:] == (n, 1)
    run = run and like.stride(0) > 0 and not like.stride(0) % size and not offset % size
    reached = slice(first, last + 1, like.stride(0) // size if run else 1)
    with _as_mode_of(base):
        with counting_writes():
            parts = source.blocks[reached], source.scales[reached]
        experts = packed.Packed(*parts, source.dtype)
        return experts if run else packed.PackedView(experts, like.shape, like.stride(), offset % size, like.dtype)


def _selected(weight: "packed.Packed", select: Any) -> Tensor:
    return packed.Packed(select(weight.blocks), mxfp4.kernel_layout(select(weight.scales)), weight.dtype)


def _joined(stacks: bool, tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    wholes = [x.whole() if isinstance(x, packed.Expandable) and x.dim() == 3 - stacks else None for x in tensors]
    runs = [run for run in wholes if run is not None]
    if dim not in (0, -3) or len(runs) < len(tensors) or len({(run.shape[1:], run.dtype) for run in runs}) > 1:
        return None
    blocks, scales = torch.cat([run.blocks for run in runs]), torch.cat([run.scales for run in runs])
    return packed.Packed(blocks, mxfp4.kernel_layout(scales), runs[0].dtype)
