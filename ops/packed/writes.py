"""Ops that write to packed experts. They stay packed if MXFP4 holds the result exactly, and else are expanded."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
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
EXPANDED = (
    "gptoss_compile: a write that MXFP4 cannot hold expanded a layer's experts, which now run as stock, at nearly four "
    'times the size. gptoss_compile.optimize(model, experts="mxfp4") would round them'
)
Call = tuple[Any, Any, dict[str, Any]]  # An op, its arguments and its keyword arguments.


def refusal(what: Any) -> RuntimeError:
    return RuntimeError(
        f"{what} needs dense memory, which packed experts lack. "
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
    target, *others = written = targets(op, args, kwargs)
    written = [x for x in tree_leaves(written) if isinstance(x, packed.Expandable)]
    if torch.Tag.inplace_view in op.tags:
        raise refusal(op)
    if is_traced(written):
        raise refusal(f"{op} under torch.compile")
    alone = not others and isinstance(target, packed.Expandable)
    if alone and (target.is_meta or not target.numel() or _wrote_bytes(op, target, args, kwargs)):
        return target
    rounded = {x.shared for x in written if x.shared.rounds}
    for tensor in written:
        _expand(tensor)
    args, kwargs = expanded((args, kwargs))
    result = op(*args, **kwargs)
    with counting_writes():
        for shared in rounded:
            mxfp4.round_into(shared.blocks, shared.scales, shared.values)
    return target if alone else result


def _wrote_bytes(op: Any, target: "packed.Expandable", args: Any, kwargs: dict[str, Any]) -> bool:
    """All of them or none. A random op is not tried, since it would then draw twice."""
    if target.shared.values is not None or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    staged = []
    for call in [(op, args, kwargs)] if _moves_bytes(op, args) else _by_expert(op, args, kwargs):
        experts, result = _staged(*call)
        if result is None:
            return False
        staged.append((experts, result))
    with counting_writes():
        for experts, result in staged:
            experts.blocks.copy_(result.blocks)
            experts.scales.copy_(result.scales)
    return True


def _expand(tensor: Any) -> None:
    """Give it dense values, which its other views see too. Its owner becomes a plain tensor, unless it `rounds`."""
    if not isinstance(tensor, packed.Expandable) or (shared := tensor.shared).values is not None:
        return
    owner: Any = tensor if tensor.owner is None else tensor.owner
    owns = getattr(owner, "shared", None) is shared and not shared.rounds  # It may have been given other data since.
    is_parameter = owns and isinstance(owner, nn.Parameter)
    if shared.parameters > is_parameter and not shared.rounds:  # The kernels would go on reading another's bytes.
        raise refusal("an inexact write to bytes that another parameter shares")
    if is_parameter:
        warnings.warn(EXPANDED, stacklevel=1)
    with torch.inference_mode(False), torch.no_grad():
        shared.values = mxfp4.dequantize(shared.blocks, shared.scales, shared.dtype)
        if owns and owner.grad_fn is None:
            parts = owner.experts.blocks, owner.experts.scales
            packed.become(owner, owner.plain(), packed.Expanded)
            if is_parameter:
                packed.remember_encoding(owner, *parts)


def assign(tensor: Tensor, value: Tensor) -> None:
    """Behind `.data =`. As for any tensor, earlier views keep the earlier values."""
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    if not packed.is_packed(value):
        value = expanded(value)
    if isinstance(tensor, packed.Packed) and tensor.shared.rounds and value.dim() == 3:
        value = value if isinstance(value, packed.Packed) and value.shared.rounds else packed.trainable(value)
    elif isinstance(tensor, packed.Packed) and not isinstance(value, packed.Packed):
        if not tensor.requires_grad and (exact := packed.pack(value, tensor)) is not None:
            value = exact
        elif isinstance(tensor, nn.Parameter):
            warnings.warn(EXPANDED, stacklevel=1)
    packed.become(tensor, value, packed.Expanded)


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


def _staged(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple["packed.Packed", "packed.Packed | None"]:
    """The experts that a call writes, and what they become if MXFP4 holds that. Nothing is changed yet."""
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
    args, kwargs = tree_map_only(packed.Expandable, lambda x: view if x is target else x.plain(), (args, kwargs))
    op(*args, **kwargs)
    if view.shape != target.shape:  # `out=` resized it.
        raise refusal(op)
    return experts, packed.pack(dense, experts)


def _is_zero(value: Any = 0) -> bool:
    return not (isinstance(value, Tensor) and value.dim()) and bool(value == 0)
