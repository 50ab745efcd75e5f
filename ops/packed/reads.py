"""Ops that read packed experts. Views expand nothing, copies of whole experts stay packed, and the rest is dense."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import mxfp4, packed

aten = torch.ops.aten
NO_SPLIT = (
    "packed experts cannot be split. For FSDP, pass each gate_up_proj and down_proj in ignored_params. "
    'Otherwise slice them, or call gptoss_compile.optimize(model, experts="dense") first'
)
PRODUCTS = ("mm", "mv", "bmm", "addmm", "addmv", "baddbmm", "_grouped_mm")
HALF_SCALES = (104, 140)  # Between these, fp16 holds every value of a block.
Convert = Callable[[Tensor], Tensor]


def read(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0]
    if op.overloadpacket is aten.set_:
        raise RuntimeError(packed.NO_MEMORY)
    if isinstance(first, packed.Expandable) and first.shared.values is not None and not first.shared.rounds:
        return op(first.plain(), *args[1:], **kwargs)
    if isinstance(first, packed.Packed):
        if op in (aten.detach.default, aten.alias.default):
            with _as_mode_of(first):
                alias = _joined_to(first, packed.Packed(first.blocks, first.scales, first.dtype))
            return return_and_correct_aliasing(op, args, kwargs, alias) if is_traced(first) else alias
        if op in (aten.clone.default, aten._to_copy.default):
            return _copied(first, lambda x: op(x, *args[1:], **kwargs))
        if op.__name__.startswith("new_") or "_like." in op.__name__:  # These take no values.
            return op(first.blocks.new_empty((), dtype=first.dtype).expand(first.shape), *expanded(args[1:]), **kwargs)
        if op is aten.split.Tensor:  # How FSDP shards a parameter. It would keep the expanded pieces.
            raise RuntimeError(NO_SPLIT)
    if op.is_view and isinstance(first, packed.Expandable):
        return _views(first, lambda x: op(x, *args[1:], **kwargs))
    if not is_traced(args) and (result := _without_expanding(op, args, kwargs)) is not None:
        return result
    args, kwargs = tree_map_only(packed.Expandable, lambda x: _as_read_by(op, x), (args, kwargs))
    return op(*args, **kwargs)


def _as_read_by(op: Any, tensor: "packed.Expandable") -> Tensor:
    """Under quantization-aware training a forward sees the rounding, and an optimizer or a copy the trained values."""
    owner = tensor if tensor.owner is None else tensor.owner
    adapted = op is aten.add.Tensor and isinstance(owner, nn.Parameter) and not owner.requires_grad
    in_forward = adapted or op.overloadpacket.__name__ in PRODUCTS or op.namespace == "transformers"
    return tensor.rounded() if in_forward and tensor.shared.rounds else tensor.plain()


def expanded(tree: Any) -> Any:
    return tree_map_only(packed.Expandable, lambda tensor: tensor.plain(), tree)


def is_traced(tree: Any) -> bool:
    """Whether a compiler is tracing, so that there are no values to look at."""
    return any(isinstance(x, packed.Expandable) and is_fake(x.experts.blocks) for x in tree_leaves(tree))


def counting_writes() -> Any:
    """Autograd saves the bytes, so it must see their views and writes, which it does not from inside a dispatch."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def _as_mode_of(base: Tensor) -> Any:
    """A view shares its base's version counter, so only one of an inference tensor may be an inference tensor."""
    return torch.inference_mode(torch.is_inference_mode_enabled() and base.is_inference())


def _copied(weight: "packed.Packed", convert: Convert) -> Tensor:
    like = convert(weight.blocks.new_empty((0, 0, 0), dtype=weight.dtype))
    if like.dtype not in mxfp4.DTYPES:
        return convert(weight.plain())
    if weight.unrounded is not None:
        return packed.trainable(convert(weight.unrounded))
    blocks, scales = (part.to(like.device, copy=True) for part in (weight.blocks, weight.scales))
    result = packed.Packed(blocks, scales, like.dtype)
    narrows = like.dtype != weight.dtype and torch.float16 in (like.dtype, weight.dtype)
    if narrows and not (result.is_meta or is_traced(weight) or result.scales.equal(result.scales.clamp(*HALF_SCALES))):
        dense = convert(weight.plain())
        if (exact := packed.pack(dense, result)) is None:
            return dense
        result = exact
    result.shared.rounds = weight.shared.rounds
    return result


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
    return None


def _joined_to(base: "packed.Expandable", view: "packed.Expandable", *steps: Convert) -> "packed.Expandable":
    """Let a write that expands `view` reach `base` too."""
    vars(view).update(shared=base.shared, route=base.route + steps, owner=base if base.owner is None else base.owner)
    return view


def _views(base: "packed.Expandable", take: Callable[[Tensor], Any]) -> Any:
    with _disable_current_modes():
        shaped = take(base.within(torch.empty(base.experts.shape, dtype=base.experts.dtype, device="meta")))
    if isinstance(shaped, Tensor):
        return _joined_to(base, _view(base, shaped), take)
    return [_joined_to(base, _view(base, like), take, itemgetter(place)) for place, like in enumerate(shaped)]


def _view(base: "packed.Expandable", like: Tensor) -> "packed.Expandable":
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


def _selected(weight: "packed.Packed", select: Convert) -> Tensor:
    result = packed.Packed(select(weight.blocks), mxfp4.kernel_layout(select(weight.scales)), weight.dtype)
    result.shared.rounds = weight.shared.rounds
    result.shared.values = None if weight.unrounded is None else select(weight.unrounded)
    return result


def _joined(stacks: bool, tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    wholes = [x.whole() if isinstance(x, packed.Expandable) and x.dim() == 3 - stacks else None for x in tensors]
    runs = [run for run in wholes if run is not None]
    if dim not in (0, -3) or len(runs) < len(tensors) or len({(run.shape[1:], run.dtype) for run in runs}) > 1:
        return None
    blocks, scales = torch.cat([run.blocks for run in runs]), torch.cat([run.scales for run in runs])
    return packed.Packed(blocks, mxfp4.kernel_layout(scales), runs[0].dtype)
