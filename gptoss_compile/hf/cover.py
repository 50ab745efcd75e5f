"""Putting our forward on a module, and deciding when it stands aside."""

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..compile.canonical import COMPILED
from ..compile.guard import active_mode
from ..compile.modules import CompiledModule, compiled_of
from ..log import require
from ..state import State
from . import patching, user_code
from .views import ConfigView, real_config

_as_stock = contextvars.ContextVar("as_stock", default=False)


@contextmanager
def as_stock() -> Iterator[None]:
    """Meanwhile, optimized models run their stock code on this thread."""
    token = _as_stock.set(True)
    try:
        yield
    finally:
        _as_stock.reset(token)


def stands_aside() -> bool:
    return torch.compiler.is_compiling() or _as_stock.get()


def compiled_to_run(module: nn.Module) -> CompiledModule | None:
    return None if stands_aside() else compiled_of(module)


def cover(module: nn.Module, state: State, path: str, key: str) -> None:
    """`key` names the replacement for its forward."""
    compiled = vars(module).get(COMPILED)
    if compiled is None or compiled.state is not state or compiled.path != path:
        patching.patch(module, key)
        vars(module)[COMPILED] = CompiledModule(state, path)


def come_back_beneath(module: nn.Module, setting: str) -> None:
    """Under a wrapper, the stock forward still finds our op, by way of transformers' registry for this setting."""
    if not isinstance(module.config, ConfigView):
        module.config = ConfigView(module.config, setting)  # type: ignore[assignment]


def uncover(model: nn.Module) -> None:
    patching.unpatch(model)
    for module in model.modules():
        vars(module).pop(COMPILED, None)
        if isinstance(vars(module).get("config"), ConfigView):
            module.config = real_config(module)


def require_plain(module: nn.Module, stock: patching.Method) -> None:
    """Raises `Fallback` unless the module's graph would do all that its forward does."""
    require(not (mode := active_mode()), mode)
    require(not (module._modules and any(user_code.GLOBAL_HOOKS)), "there are global module hooks")
    require(patching.is_inherited(module, stock), "it has a wrapped forward")
