"""Objects that stand for a config or a module and differ from it in one thing."""

from typing import Any

from torch import nn

IMPLEMENTATION = "gptoss"  # The name of our attention and experts in transformers' registries.


class ConfigView:
    """Reads and writes go to `config`, but `setting` reads as our implementation."""

    def __init__(self, config: Any, setting: str) -> None:
        vars(self).update({"config": config, setting: IMPLEMENTATION})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.config, name, value)


class Proxy:
    """Reads go to `inner`, but for these attributes. Unlike `view_of`, it is something that Dynamo can follow."""

    def __init__(self, inner: object, **attributes: Any) -> None:
        self.inner = inner
        for name, value in attributes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def real_config(module: Any) -> Any:
    config = vars(module).get("config")
    return config.config if isinstance(config, ConfigView) else config


def view_of(module: nn.Module, kind: type | None = None, **attributes: Any) -> Any:
    """A shallow copy, whose children can be swapped without touching the module's."""
    view: Any = object.__new__(kind or type(module))
    vars(view).update(vars(module), _modules=dict(module._modules), **attributes)
    return view
