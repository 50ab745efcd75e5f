"""Ops that write to packed experts. A write lands whole if MXFP4 holds its result exactly, and else changes nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import mxfp4, packed
from .reads import counting_writes, expanded, is_traced

aten = torch.ops.aten
ASSIGNMENTS = (aten.copy_, aten.fill_, aten.zero_)
ONE_BY_ONE: dict[Any, tuple[Any, int]] = {  # With the number of arguments that count.
    aten._foreach_copy_: (Tensor.copy_, 2),
    aten._foreach_lerp_: (Tensor.lerp_, 3),
    aten._foreach_zero_: (Tensor.zero_, 1),
}
Call = tuple[Any, Any, dict[str, Any]]  # An op, its arguments and its keyword arguments.


def refusal(what: Any) -> RuntimeError:
    return RuntimeError(
        f"{what} would write values that MXFP4 cannot hold to packed experts. "
        'Call gptoss_compile.optimize(model, experts="dense") first, or work on a copy from .dense()'
    )


def targets(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that `op` writes, if there are packed experts among them."""
    if op.namespace == "c10d":  # The schemas of collectives do not say.
        written = args[:1] if op.overloadpacket.__name__.endswith("_") else []
    else:
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        written = [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return list(written) if any(isinstance(x, packed.Expandable) for x in tree_leaves(written)) else []


def write(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.overloadpacket in ONE_BY_ONE:
        each, count = ONE_BY_ONE[op.overloadpacket]
        lists = (x if isinstance(x, list | tuple) else [x] * len(args[0]) for x in args[:count])
        for operands in zip(*lists, strict=True):
            each(*operands)
        return None
    if op.name() == "c10d::broadcast_":
        return _broadcast(op, *args)
    target, *others = targets(op, args, kwargs)
    if others or not isinstance(target, Tensor) or torch.Tag.inplace_view in op.tags:
        raise refusal(op)
    if is_traced(target):
        raise refusal(f"{op} under torch.compile")
    if target.is_meta or not target.numel():
        return target
    calls = [(op, args, kwargs)] if _moves_bytes(op, args) else _by_expert(op, args, kwargs)
    for experts, result in [_staged(*call) for call in calls]:
        with counting_writes():
            experts.blocks.copy_(result.blocks)
            experts.scales.copy_(result.scales)
    return target


def packed_or_refused(what: Any, dense: Tensor, before: "packed.Packed") -> "packed.Packed":
    if dense.is_meta or (result := packed.pack(dense)) is None:
        raise refusal(what)
    if (before.shape, before.device) == (result.shape, result.device):
        mxfp4.recode(result.blocks, result.scales, mxfp4.encoding(before.blocks, before.scales))
    return result


def _broadcast(op: Any, tensors: list[Tensor], *rest: Any) -> Any:
    """How DDP makes its ranks alike."""
    received, work = op(expanded(tensors), *rest)
    work.wait()
    for tensor, values in zip(tensors, received, strict=True):
        tensor.copy_(values)
    return tensors, work


def _moves_bytes(op: Any, args: Any) -> bool:
    """Whether this copies whole experts to as many."""
    if op is not aten.copy_.default or args[0].shape != args[1].shape:
        return False
    return all(isinstance(x, packed.Expandable) and x.whole() is not None for x in args[:2])


def _by_expert(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Call]:
    """The write as one for each expert, where it can be divided, so that only one is expanded at a time."""
    undivided: list[Call] = [(op, args, kwargs)]
    target, *rest = args
    if "out" in kwargs or len(target.experts) == 1:
        return undivided
    size = target.experts.nbytes // len(target.experts)
    dim = next((d for d, stride in enumerate(target.stride()) if stride * target.itemsize >= size), None)
    if dim is None or any(len(part.experts) > 1 for part in target.unbind(dim)):
        return undivided
    parts = target.unbind(dim)
    if op.overloadpacket in (*ASSIGNMENTS, aten.masked_fill_) or torch.Tag.pointwise in op.tags:

        def share(place: int) -> Any:
            return tree_map_only(Tensor, lambda x: x.expand(target.shape).select(dim, place) if x.dim() else x, rest)

        return [(op, (part, *share(place)), kwargs) for place, part in enumerate(parts)]
    if op is aten.index_put_.default and len(rest[0]) == 1 and not any(rest[2:]):
        index, values = rest[0][0], rest[1]
    elif op.overloadpacket in (aten.index_fill_, aten.index_copy_) and rest[0] % target.dim() == 0:
        index, values = rest[1], torch.as_tensor(rest[2], dtype=target.dtype)
    else:
        return undivided
    if dim or index.dim() != 1:
        return undivided
    places = torch.arange(len(parts))[index.cpu()].tolist()
    values = values.expand(len(places), *target.shape[1:]) if values.dim() else [values] * len(places)
    return [(aten.copy_.default, (parts[place], value), {}) for place, value in zip(places, values, strict=True)]


def _staged(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple["packed.Packed", "packed.Packed"]:
    """The experts that a call writes, and what they become. Nothing is changed yet."""
    (target,) = targets(op, args, kwargs)
    experts = target.experts
    if _moves_bytes(op, args):
        return experts, args[1].experts.clone()  # A later write may reach the source.
    if op.overloadpacket in ASSIGNMENTS and target.whole() is not None and _is_zero(*args[1:2]):
        return experts, packed.Packed(
            experts.blocks.new_zeros(()).expand_as(experts.blocks), experts.scales, experts.dtype
        )
    dense = experts.dense()
    view = target.within(dense)
    args, kwargs = tree_map_only(packed.Expandable, lambda x: view if x is target else x.dense(), (args, kwargs))
    op(*args, **kwargs)
    if view.shape != target.shape:  # `out=` resized it.
        raise refusal(op)
    return experts, packed_or_refused(op, dense, experts)


def _is_zero(value: Any = 0) -> bool:
    return not (isinstance(value, Tensor) and value.dim()) and bool(value == 0)
