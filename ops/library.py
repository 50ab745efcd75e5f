"""Defining the private ops that run in a decoder layer.

`torch.library.custom_op` costs tens of microseconds a call, and wants a backward for each op. These have none of
their own: where a gradient is needed, they run as steps that have one.
"""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
LIBRARY = torch.library.Library("gptoss", "FRAGMENT")
without_autograd = torch._C._AutoDispatchBelowAutograd  # Spares each op its look for inputs that need a gradient.


def needs_gradient(*arguments: Any) -> bool:
    """Lists count too, with None among their tensors."""
    return torch.is_grad_enabled() and any(
        needs_gradient(*each) if isinstance(each, list) else isinstance(each, Tensor) and each.requires_grad
        for each in arguments
    )


def refuse_second_derivative(*_: Any) -> NoReturn:
    """The backward of a backward. `once_differentiable` is not tied to its inputs, so `autograd.grad` would skip it."""
    raise RuntimeError(
        "gptoss_compile's ops have no second derivative, which torch.autograd.functional.jvp also takes. "
        "Use torch.func, or call gptoss_compile.restore(model) first"
    )


def private_op(
    fake: Callable[..., Any], steps: Callable[..., Any] | None = None, mutates: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """Register a function as `gptoss::_<its name>`. `steps` takes the same arguments, and is differentiable."""

    def register(function: Function) -> Function:
        name = f"_{function.__name__}"
        LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"gptoss::{name}", fake, lib=LIBRARY)
        op = getattr(torch.ops.gptoss, name).default

        def autograd(*arguments: Any) -> Any:
            if steps is not None and needs_gradient(*arguments):
                return steps(*arguments)
            with without_autograd():
                return op(*arguments)

        LIBRARY.impl(name, autograd, "Autograd")
        return function

    return register
