"""Noticing, in microseconds, that anything about some modules has changed but the values of their weights.

Dynamo's guards would do that in a millisecond, which is too long to spend on each layer of each token.
"""

import contextlib
import contextvars
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from ..hf import adapters, user_code
from ..hf.views import real_config
from .canonical import own_weights, plain_tensors
from .reads import Reads

_chosen = operator.itemgetter(adapters.ACTIVE, adapters.MERGED)
_size = operator.attrgetter("nbytes")
# These are made anew to the same effect. Nothing that is guarded holds the first, and the second is compared by value.
_REMADE = dict.fromkeys(("_gradient_checkpointing_func", adapters.ACTIVE))
_UNHELD = (bool, dict, list, set)
_stretch = contextvars.ContextVar[object]("stretch", default=None)


@contextlib.contextmanager
def checked_once() -> Iterator[None]:
    """For a stretch in which this thread runs no user code. A guard that has held in it is not checked again."""
    token = _stretch.set(object())
    try:
        yield
    finally:
        _stretch.reset(token)


def is_checked_once() -> bool:
    return _stretch.get() is not None


def _identities(own: dict[str, Any]) -> dict[str, int]:
    return dict(zip(named := own | _REMADE, map(id, named.values()), strict=True))


class Guard:
    """Over these modules but not their children, over the hooks on `hooked`, and over what their code `reads`."""

    def __init__(self, modules: Sequence[nn.Module], hooked: Iterable[nn.Module], reads: Iterable[Reads] = ()) -> None:
        dicts: list[dict[Any, Any]] = [
            own for each in modules for own in (vars(each), each._modules, each._parameters, each._buffers)
        ]
        dicts += [module._forward_hooks_always_called for module in modules]
        dicts += [vars(config) for module in modules if (config := real_config(module))]
        dicts += [hooks for module in hooked for hooks in user_code.hooks_of(module)]
        tensors = [x for module in modules for x in own_weights(module).values()]
        dicts += [vars(tensor) for tensor in tensors if hasattr(tensor, "__tensor_flatten__")]
        loras = [vars(module) for module in filter(adapters.is_lora, modules)]
        dicts += [own[name] for own in loras for name in adapters.DICTS]
        self.modules, self.reads = modules, [*set(reads)]
        self.dicts = [*{id(each): each for each in dicts if each}.values()]
        self.empty = [each for each in dicts if not each]  # Most are, and that is quicker to ask than a version.
        self.loras, self.chosen = loras, [(copy(own[adapters.ACTIVE]), copy(own[adapters.MERGED])) for own in loras]
        self.tensors = [part for tensor in tensors for part in plain_tensors(tensor)]
        self.identities = {id(vars(module)): _identities(vars(module)) for module in modules}
        # So that no id is reused. Containers that count are in `dicts`, and others may hold a user's activations.
        self.held = [x for module in modules for x in (vars(module) | _REMADE).values() if not isinstance(x, _UNHELD)]
        self.facts, self.versions = self._facts(), [*map(dict_version, self.dicts)]
        self.held_in: object = None

    def _facts(self) -> list[object]:
        """A weight that is given another view of its own memory keeps its address."""
        tensors, base = self.tensors, torch._C.TensorBase
        return [
            *map(base.data_ptr, tensors),
            *map(_size, tensors),
            *map(base.is_contiguous, tensors),
            *map(type, self.modules),
            *[(reads.hold(), reads.foreign) for reads in self.reads],
        ]

    def _are_dicts_as_they_were(self) -> bool:
        """A module's attribute that was set and set back counts as unchanged, as `training` is by every trainer."""
        if (versions := [*map(dict_version, self.dicts)]) != self.versions:
            changed = itertools.compress(self.dicts, map(operator.ne, versions, self.versions))
            if any(self.identities.get(id(each)) != _identities(each) for each in changed):
                return False
            self.versions = versions
        return True

    def holds(self) -> bool:
        if (stretch := _stretch.get()) and stretch is self.held_in:
            return True
        holds = not any(self.empty) and self._are_dicts_as_they_were()
        holds = holds and self._facts() == self.facts and [*map(_chosen, self.loras)] == self.chosen
        self.held_in = stretch if holds else None
        return holds

    def is_memory_there(self) -> bool:
        """Whether a graph of these weights can be launched without harm, whatever else has changed."""
        return [*map(torch._C.TensorBase.data_ptr, self.tensors)] == self.facts[: len(self.tensors)]

    def is_over_same_weights(self, other: "Guard") -> bool:
        return [*map(id, (*self.modules, *self.tensors))] == [*map(id, (*other.modules, *other.tensors))]

    def is_over_same_objects(self, other: "Guard") -> bool:
        """If so, keeping both keeps nothing more alive."""
        return self.is_over_same_weights(other) and [*map(id, self.held)] == [*map(id, other.held)]


def active_mode() -> str:
    """A mode of this thread that could change what any op computes, as the end of "because ...", or ""."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode AD is active"
    modes: list[object] = []
    if torch._C._len_torch_function_stack():
        modes += [x for x in torch.overrides._get_current_function_mode_stack() if type(x) is not DeviceContext]
    if is_watching_ops():  # torch's own dispatch modes count or save ops, and know ours as they know any custom op.
        stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        modes += [x for x in stack if not type(x).__module__.startswith("torch.")]
    if modes:
        return f"the mode {type(modes[0]).__name__} is active"
    return ""


def thread_state() -> tuple[object, ...]:
    """It changes when a mode, autocast, gradients or a global hook is turned on or off."""
    c = torch._C
    casts = c._is_any_autocast_enabled() and [
        (torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")
    ]
    modes = c._len_torch_function_stack(), c._len_torch_dispatch_stack(), c._are_functorch_transforms_active()
    return torch.is_grad_enabled(), casts, modes, forward_ad._current_level, any(user_code.GLOBAL_HOOKS)


def is_watching_ops() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if torch._C._is_any_autocast_enabled() and device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None
