"""Calling a module's hooks as `nn.Module.__call__` does, around a forward that runs in a graph."""

from typing import Any

from torch import nn
from torch.utils.hooks import BackwardHook

from . import user_code


def has_entry_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


def has_exit_hooks(module: nn.Module) -> bool:
    """A pre-hook counts, since it may add a forward hook for this very call."""
    return has_entry_hooks(module) or user_code.is_active(module._forward_hooks)


def takes_kwargs(module: nn.Module) -> bool:
    return bool(module._forward_hooks_with_kwargs)


class Entered:
    """One call of a module, with its arguments."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.backward: BackwardHook | None = None

    def before(self) -> None:
        module, self.forward = self.module, self.module.forward
        backward = module._get_backward_hooks()[0], module._get_backward_pre_hooks()
        for key, hook in [*module._forward_pre_hooks.items()]:
            if key not in module._forward_pre_hooks_with_kwargs:
                if (result := hook(module, self.args)) is not None:
                    self.args = result if isinstance(result, tuple) else (result,)
            elif (result := hook(module, self.args, self.kwargs)) is not None:
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise RuntimeError(
                        f"forward pre-hook must return None or (new_args, new_kwargs), but got {result}."
                    )
                self.args, self.kwargs = result
        if any(backward):
            self.backward = BackwardHook(module, *backward)
            self.args = self.backward.setup_input_hook(self.args)

    def after(self, result: Any) -> Any:
        module = self.module
        for key, hook in [*module._forward_hooks.items()]:
            given = (self.args, self.kwargs) if key in module._forward_hooks_with_kwargs else (self.args,)
            result = result if (other := hook(module, *given, result)) is None else other
        return self.backward.setup_output_hook(result) if self.backward else result
