"""Replacing a method on one object, in a way that survives `deepcopy` and pickling and can be undone."""

import functools
from collections.abc import Callable
from typing import Any


def override(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """`owner.name(...)` becomes `function(owner, stock, ...)`, where `stock` is what it was."""
    stock = getattr(owner, name, None)
    replacement = functools.partial(function, owner, stock)
    vars(replacement).update(__name__=name, replaces_own=name in vars(owner))
    if stock is not None:
        vars(replacement).update(__wrapped__=stock, __doc__=stock.__doc__)
    setattr(owner, name, replacement)


def is_overridden(owner: Any, name: str) -> bool:
    """Whether the method is ours. Something else may have wrapped it since."""
    method = vars(owner).get(name)
    return isinstance(method, functools.partial) and method.func.__module__.startswith("gptoss_compile.")


def remove_overrides(model: Any) -> None:
    for owner in model.modules():
        for name in [name for name in vars(owner) if is_overridden(owner, name)]:
            replacement = vars(owner).pop(name)
            if replacement.replaces_own:
                setattr(owner, name, replacement.__wrapped__)
