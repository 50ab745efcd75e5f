"""Running an op for a batch of `torch.vmap`: the samples joined in one call where that is right, else one by one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_FOLDED_SAMPLES = 256  # Bounds the copies of what the samples share, and the grids of the kernels.


class Fold(NamedTuple):
    """The axes along which an op treats slices apart, so that samples may lie end to end. None is a new first axis.

    It serves if only `arguments` are batched, and the arguments named in `unless` are None or False.
    """

    arguments: Mapping[str, int | None]
    results: tuple[int | None, ...]
    unless: tuple[str, ...] = ()


def _any_given(value: Any) -> bool:
    return any(map(_any_given, value)) if isinstance(value, list) else value is not None and value is not False


def _sample(argument: Any, dim: Any, index: int) -> Any:
    if isinstance(argument, list):
        return [_sample(item, item_dim, index) for item, item_dim in zip(argument, dim, strict=True)]
    return argument if dim is None else argument.select(dim, index)


def _joined(x: Tensor, dim: int | None, axis: int | None, first: int, count: int) -> Tensor:
    samples = x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0).narrow(0, first, count)
    return samples if axis is None else samples.movedim(0, axis).flatten(axis, axis + 1)


def _parted(x: Tensor, axis: int | None, count: int) -> Tensor:
    return x if axis is None else x.unflatten(axis, (count, x.shape[axis] // count)).movedim(axis, 0)


def call_batched(
    op: Callable[..., Any], fold: Fold | None, size: int, arguments: dict[str, Any], dims: dict[str, Any]
) -> Tensor | tuple[Tensor, ...]:
    """`op` for each of `size` samples, which lie along `dims` of the arguments and along the first of each result."""

    def call(**changed: Any) -> tuple[Tensor, ...]:
        results = op(*(arguments | changed).values())
        return (results,) if isinstance(results, Tensor) else tuple(results)

    def folded(fold: Fold, first: int, count: int) -> list[Tensor]:
        axes = {name: axis for name, axis in fold.arguments.items() if arguments[name] is not None}
        results = call(**{name: _joined(arguments[name], dims[name], axes[name], first, count) for name in axes})
        return [_parted(result, axis, count) for result, axis in zip(results, fold.results, strict=True)]

    if not size:
        raise ValueError(f"{op}: vmap needs at least one sample")
    batched = {name for name, dim in dims.items() if _any_given(dim)}
    if fold and batched <= fold.arguments.keys() and not any(_any_given(arguments[name]) for name in fold.unless):
        firsts = range(0, size, MAX_FOLDED_SAMPLES)
        groups = [folded(fold, first, min(size - first, MAX_FOLDED_SAMPLES)) for first in firsts]
        results = tuple(torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*groups, strict=True))
    else:
        samples = [call(**{name: _sample(arguments[name], dims[name], i) for name in batched}) for i in range(size)]
        results = tuple(map(torch.stack, zip(*samples, strict=True)))
    return results if len(results) > 1 else results[0]
