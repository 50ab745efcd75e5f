"""peft's LoRA on expert weights (`target_parameters`), in a form that Dynamo can trace.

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


def _forward(outermost: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    experts, weights = outermost.get_base_layer(), {}
    if kwargs or any(wrapper.merged for wrapper in _wrappers(outermost)):
        return stock(*args, **kwargs)
    for wrapper in _wrappers(outermost):
        for adapter in [] if wrapper.disable_adapters else wrapper.active_adapters:
            if adapter in wrapper.lora_A:
                left, right, scaling = wrapper.get_delta_factors(adapter)
                weight = weights.get(wrapper.parameter_name, wrapper.get_param())
                weights[wrapper.parameter_name] = torch.baddbmm(weight, left, right, alpha=scaling)
    return torch.func.functional_call(experts, weights, args)


def make_traceable(backbone: Any) -> None:
    """peft may wrap the experts at any time, so this is called before each forward."""
    for layer in backbone.layers:
        if (experts := layer.mlp.experts) in _wrappers(experts) and not is_overridden(experts, "forward"):
            override(experts, "forward", _forward)
