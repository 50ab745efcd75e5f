"""peft's LoRA layers, and copies of them that trace to one graph whatever an adapter's name and strength.

For expert and router weights (`target_parameters`), peft registers and removes a parametrization in every forward,
which Dynamo cannot trace. A copy passes the same weight to the same stock forward as an argument.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

DICTS, ACTIVE, MERGED = ("scaling", "lora_variant"), "_active_adapter", "merged_adapters"  # peft edits these in place.
PARTS = ("lora_A", "lora_B", "lora_dropout")


def _is(module: Any, name: str, file: str = "layer") -> bool:
    return type(module).__name__ == name and type(module).__module__ == f"peft.tuners.lora.{file}"


def is_lora(module: Any) -> bool:
    is_linear = _is(module, "Linear") or _is(module, "TorchaoLoraLinear", "torchao")  # That differs only in merging.
    return is_linear or (_is(module, "ParamWrapper") and hasattr(module, "get_delta_factors"))


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters or layer.merged else [a for a in layer.active_adapters if a in layer.lora_A]


def is_plain(module: Any) -> bool:
    """Not a variant such as DoRA, not scaled by a tensor, and not about to unmerge itself."""
    if not is_lora(module) or (module.merged and module.disable_adapters):
        return False
    active = _active(module)
    return module.lora_variant.keys().isdisjoint(active) and all(
        type(module.scaling[a]) in (int, float) for a in active
    )


def base_of(module: Any) -> Any:
    return module.get_base_layer() if is_lora(module) else module


def _wrappers(module: Any) -> Iterator[Any]:
    """There is one for each weight, nested."""
    while _is(module, "ParamWrapper"):
        yield module
        module = module.base_layer


def _adapted(wrapper: Any, adapter: str, weight: torch.Tensor) -> torch.Tensor:
    if weight.dim() == 2:
        product = wrapper.lora_B[adapter].weight @ wrapper.lora_A[adapter].weight
        return weight + (product * wrapper.scaling[adapter]).to(weight.dtype)
    left, right, scaling = wrapper.get_delta_factors(adapter)
    return weight + torch.bmm(left, right) * scaling


def _forward(outermost: Any, *args: Any) -> Any:
    weights: dict[str, torch.Tensor] = {}
    for wrapper in _wrappers(outermost):
        for adapter in wrapper.active_adapters:
            name = wrapper.parameter_name
            weights[name] = _adapted(wrapper, adapter, weights.get(name, wrapper.get_param()))
    return torch.func.functional_call(outermost.get_base_layer(), weights, args)


def anonymous(layer: Any) -> nn.Module:
    """Reduce a copy of a layer to its active adapters, numbered. With none, that is its base layer."""
    names = {name: str(number) for number, name in enumerate(_active(layer))}
    if not names:
        return layer.base_layer
    for key, value in vars(layer).items():
        if type(value) is dict and not key.startswith("_"):
            vars(layer)[key] = {new: value[old] for old, new in names.items() if old in value}
    for part in PARTS:
        parts = layer._modules[part]
        parts._modules = {new: parts[old] for old, new in names.items()}
    vars(layer).update(_active_adapter=[*names.values()], _disable_adapters=False, lora_alpha={})
    if _is(layer, "ParamWrapper"):
        layer.forward = functools.partial(_forward, layer)
    return layer
