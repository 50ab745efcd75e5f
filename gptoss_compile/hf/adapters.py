"""peft's LoRA on expert and router weights (`target_parameters`), in a form that Dynamo can trace.

peft registers and removes a parametrization in every forward, which changes the module's class each time. Here the
same weight is passed to the same stock forward as an argument.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .overrides import is_overridden, override


def _wrappers(module: Any) -> Iterator[Any]:
    """There is one for each weight, nested."""
    while type(module).__name__ == "ParamWrapper" and hasattr(module, "get_delta_factors"):
        yield module
        module = module.base_layer


def _adapted(wrapper: Any, adapter: str, weight: torch.Tensor) -> torch.Tensor:
    if weight.dim() == 2:
        return weight + wrapper.get_delta_weight(adapter)
    left, right, scaling = wrapper.get_delta_factors(adapter)
    return torch.baddbmm(weight, left, right, alpha=scaling)


def _forward(outermost: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or any(wrapper.merged for wrapper in _wrappers(outermost)):
        return stock(*args, **kwargs)
    weights: dict[str, torch.Tensor] = {}
    for wrapper in _wrappers(outermost):
        for adapter in [] if wrapper.disable_adapters else wrapper.active_adapters:
            if adapter in wrapper.lora_A:
                name = wrapper.parameter_name
                weights[name] = _adapted(wrapper, adapter, weights.get(name, wrapper.get_param()))
    return torch.func.functional_call(outermost.get_base_layer(), weights, args)


def make_traceable(backbone: Any) -> None:
    """peft may wrap the modules at any time, so this is called before each forward."""
    for layer in backbone.layers:
        for module in (layer.mlp.router, layer.mlp.experts):
            if module in _wrappers(module) and not is_overridden(module, "forward"):
                override(module, "forward", _forward)
