"""The one way to patch: a method of one object is replaced, and the object's copies and pickles get the same patch.

A replacement is registered under a key such as "layer.forward", which ends in the method's name. Pickles hold the keys.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import nn

Method = Callable[..., Any]
Function = TypeVar("Function", bound=Method)
PATCHES = "_gptoss_patches"  # On a patched object: for each key, the method of its own that it had before, or None.
REPLACEMENTS: dict[str, Method] = {}


class Patch(NamedTuple):
    key: str
    name: str
    inherited: Method | None  # The class's method when the patch was made.


def replacement(key: str) -> Callable[[Function], Function]:
    """Register `function(owner, stock, *args, **kwargs)`, where `stock` is the method that it stands before."""

    def register(function: Function) -> Function:
        REPLACEMENTS[key] = function
        return function

    return register


def _decorator(patch: Patch, inherited: Any) -> Method:
    """Shaped as an ordinary decorator, since tools such as nnsight rebuild those around a method of their own."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if inherited is not patch.inherited:
            return REPLACEMENTS[patch.key](self, lambda *a, **k: inherited(self, *a, **k), *args, **kwargs)
        own = getattr(self, PATCHES).get(patch.key)
        # Dynamo can make a partial, but no bound method.
        stock = own or (inherited and functools.partial(getattr(type(self), patch.name), self))
        return REPLACEMENTS[patch.key](self, stock, *args, **kwargs)

    return functools.wraps(inherited)(method) if inherited else method


@functools.cache
def _method(kind: type, key: str) -> Method:
    name = key.partition(".")[2]
    return _decorator(Patch(key, name, inherited := getattr(kind, name, None)), inherited)


METHOD_CODE = _decorator(Patch("", "", None), None).__code__
COPYING = ("module.__reduce_ex__", "module._replicate_for_data_parallel")


def is_ours(owner: object, method: object) -> bool:
    return type(method) is MethodType and method.__self__ is owner and getattr(method, "__code__", 0) is METHOD_CODE


def is_inherited(owner: object, method: object) -> bool:
    """Whether it is the class's own `forward`. A wrapper that is taken off may leave that as a bound method."""
    if isinstance(method, functools.partial):
        is_bound = len(method.args) == 1 and method.args[0] is owner and not method.keywords
        return is_bound and method.func is type(owner).forward  # type: ignore[attr-defined]
    return type(method) is MethodType and method.__self__ is owner and method.__func__ is type(owner).forward  # type: ignore[attr-defined]


def beneath(owner: object, name: str) -> Method | None:
    """The method of the object's own that our patch of that name stands before."""
    return next((own for key, own in vars(owner).get(PATCHES, {}).items() if key.endswith(f".{name}")), None)


def _install(owner: object, key: str) -> None:
    kind: Any = type(owner)
    vars(owner)[key.partition(".")[2]] = MethodType(_method(kind, key), owner)


def patch(owner: object, *keys: str) -> None:
    for key in (*keys, *COPYING):
        if key not in (patches := vars(owner).get(PATCHES, {})):
            vars(owner)[PATCHES] = patches | {key: vars(owner).get(key.partition(".")[2])}
            _install(owner, key)


def unpatch(model: nn.Module) -> None:
    """A patch that a wrapper holds on to must stay. It stands aside while the model is not optimized."""
    for owner in model.modules():
        attributes, patches = vars(owner), vars(owner).pop(PATCHES, {})
        names = {key: key.partition(".")[2] for key in patches}
        held = {key for key, name in names.items() if name in attributes and not is_ours(owner, attributes[name])}
        if held:
            attributes[PATCHES] = {key: patches[key] for key in (*held, *COPYING)}
        for key in patches.keys() - attributes.get(PATCHES, {}).keys():
            attributes.pop(names[key], None)
            if patches[key] is not None:
                attributes[names[key]] = patches[key]


def revived(kind: type, keys: list[str]) -> object:
    """An empty object with these patches, for a copy's or a pickle's state to fill."""
    owner: object = object.__new__(kind)
    for key in keys:
        _install(owner, key)
    return owner


@replacement("module.__reduce_ex__")
def _reduce(owner: nn.Module, stock: Method, protocol: int) -> tuple[object, ...]:
    from .. import _revive

    state = {name: value for name, value in stock(max(protocol, 2))[2].items() if not is_ours(owner, value)}
    return _revive, ("module", type(owner), list(state[PATCHES])), state


@replacement("module._replicate_for_data_parallel")
def _replicate(owner: nn.Module, stock: Method) -> nn.Module:
    replica = stock()
    replica.__dict__.update(
        {name: MethodType(x.__func__, replica) for name, x in vars(owner).items() if is_ours(owner, x)}
    )
    return replica
