"""Replacing a method on one object, in a way that survives `deepcopy` and pickling and can be undone."""

import functools
from collections.abc import Callable
from typing import Any


class Inherited:
    """The method of the object's class. It is looked up at each call, since the class may be patched or swapped."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.owner), self.name)(self.owner, *args, **kwargs)


def override(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """`owner.name(...)` becomes `function(owner, stock, ...)`, where `stock` is what it was."""
    stock, own = getattr(owner, name, None), name in vars(owner)
    replacement = functools.partial(function, owner, stock if own or stock is None else Inherited(owner, name))
    vars(replacement).update(__name__=name, replaces_own=own)
    if stock is not None:
        vars(replacement).update(__wrapped__=stock, __doc__=stock.__doc__)
    setattr(owner, name, replacement)


def is_ours(method: Any) -> bool:
    return type(method) is functools.partial and method.func.__module__.startswith("gptoss_compile.")


def is_overridden(owner: Any, name: str) -> bool:
    """Whether the method is ours. Something else may have wrapped it since."""
    return is_ours(vars(owner).get(name))


def is_inherited(owner: Any, stock: Any) -> bool:
    """Whether `stock` is the class's own `forward`. A wrapper that is taken off may leave it as a bound method."""
    if type(stock) is Inherited:
        return stock.owner is owner
    return getattr(stock, "__func__", None) is type(owner).forward and stock.__self__ is owner


def remove_overrides(model: Any) -> None:
    for owner in model.modules():
        for name in [name for name in vars(owner) if is_overridden(owner, name)]:
            replacement = vars(owner).pop(name)
            if replacement.replaces_own:
                setattr(owner, name, replacement.__wrapped__)
