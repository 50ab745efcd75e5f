"""Opening the models that earlier releases pickled.

Their patches are partials of `(function, owner, stock)`, which name modules that are gone. Each such name finds
`_first_use`, which takes off the old patches and puts on today's.
"""

import functools
import sys
import types
from typing import Any

from torch import nn
from transformers import GptOssModel, GptOssPreTrainedModel

from . import log, weights
from .hf.install import install
from .hf.views import ConfigView, real_config
from .state import state_of

GONE = ("adapters", "forward", "loss", "saving", "generation", "generation.batching", "generation.forward")
GONE += ("runtime.model", "runtime.layers", "runtime.parts", "runtime.attention")  # type: ignore[assignment]


class _Inherited:
    owner: object
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.owner), self.name)(self.owner, *args, **kwargs)


def _is_old(method: object) -> bool:
    return type(method) is functools.partial and getattr(method.func, "__module__", "").startswith(f"{__package__}.")


def upgrade(model: nn.Module) -> None:
    """The model's config gets back the implementations that those releases set aside."""
    is_old = False
    for module in model.modules():
        own = vars(module)
        for name, method in [(name, method) for name, method in own.items() if _is_old(method)]:
            is_old, stock = True, own.pop(name).args[1]
            if getattr(method, "replaces_own", False):
                own[name] = stock
        if own.pop("_gptoss_unit", 0) is None and isinstance(own.get("config"), ConfigView):
            own["config"] = real_config(module)
    outer = next((module for module in model.modules() if isinstance(module, GptOssPreTrainedModel)), None)
    for backbone in model.modules() if is_old else ():
        if isinstance(backbone, GptOssModel) and (state := state_of(backbone)):
            if "attention" in (original := vars(state.original)):
                config = backbone.config
                config._attn_implementation, config._experts_implementation = (
                    original.pop("attention"),
                    original.pop("experts"),
                )
            install(outer, backbone, state)


def _first_use(owner: nn.Module, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """If a wrapper holds on to the old patch, that only passes the call on."""
    name = next((name for name, method in vars(owner).items() if _is_old(method) and method.args[1] is stock), None)
    upgrade(owner)
    return (getattr(owner, name) if name else stock)(*args, **kwargs)


def _find(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return _first_use


def _alias(name: str, **names: object) -> None:
    vars(sys.modules.setdefault(f"{__package__}.{name}", types.ModuleType(f"{__package__}.{name}"))).update(names)


for _name in GONE:
    _alias(_name, __getattr__=_find)
_alias("hf.overrides", Inherited=_Inherited)
_alias("compile.units", Unit=lambda *_: None)
_alias("diagnostics.log", Compile=log.Compile)
vars(weights).update(move=_first_use)
