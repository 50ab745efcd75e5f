"""A copy of a module with all that like modules differ in left out, and its description, which names its graph."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..hf import adapters, user_code
from ..hf.views import real_config, view_of

# No stock forward computes with these. The cache and the masks, which do, are given by the caller of the graph.
NEUTRAL = {"layer_idx": 0, "layer_type": None, "sliding_window": None, "gradient_checkpointing": False}
UNREAD = ("_is_hf_initialized", "_gradient_checkpointing_func", "_gptoss_unit", "_compiled_call_impl")
BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
SCALARS = (bool, int, float, str, type(None), torch.dtype)


def stand_in(module: Any, convert: Callable[[Any], Any] = lambda value: value) -> Any:
    """It has no hooks and no overrides. `convert` is applied to each weight, and to each LoRA scaling."""
    copy = view_of(
        module, user_code.known_class(module), **{name: collections.OrderedDict() for name in user_code.HOOKS}
    )
    attributes = vars(copy)
    for name in (*user_code.UNREAD, *UNREAD):
        attributes.pop(name, None)
    attributes.update({name: value for name, value in NEUTRAL.items() if hasattr(module, name)})
    attributes["training"] = bool(module.training and (attributes.get("attention_dropout") or attributes.get("p")))
    if "config" in attributes:
        attributes["config"] = real_config(module)
    for name in ("_parameters", "_buffers"):
        attributes[name] = {key: value if value is None else convert(value) for key, value in attributes[name].items()}
    copy._modules.update({name: stand_in(child, convert) for name, child in module._modules.items()})
    if adapters.is_lora(copy):
        copy.scaling = {name: convert(float(scaling)) for name, scaling in copy.scaling.items()}
        return adapters.anonymous(copy)
    return copy


def weights_of(copy: nn.Module) -> dict[str, Any]:
    """What a graph takes as arguments, by path."""
    found: dict[str, Any] = {}
    for path, module in copy.named_modules(remove_duplicate=False):
        own = module._parameters | module._buffers
        if adapters.is_lora(module):
            own = own | {f"lora_scaling.{name}": scaling for name, scaling in vars(module)["scaling"].items()}
        found |= {f"{path}.{name}".lstrip("."): value for name, value in own.items() if value is not None}
    return found


def parts_of(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold a tensor's values."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), Tensor):
                yield from parts_of(part)
    else:
        yield tensor


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        context = value.__tensor_flatten__() if hasattr(value, "__tensor_flatten__") else ""
        return f"{value.dtype} {list(value.shape)} on {value.device} {context}".strip()
    if isinstance(value, list | tuple | dict):
        return tuple(map(_described, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, SCALARS) else type(value).__name__


def describe(copy: nn.Module) -> dict[str, Any]:
    """Stand-ins with equal descriptions trace to the same graph."""
    found = {path: _described(value) for path, value in weights_of(copy).items() if isinstance(value, Tensor)}
    for path, module in copy.named_modules(remove_duplicate=False):
        own: dict[str, Any] = {"class": (type(module), *filter(callable, vars(type(module)).values()))}
        for name, value in vars(module).items():
            if name == "config":
                own[name] = value._attn_implementation, value._experts_implementation
            elif name not in BOOKKEEPING and not (name == "scaling" and adapters.is_lora(module)):
                own[name] = _described(value)
        found |= {f"{path}.{name}".lstrip("."): value for name, value in own.items()}
    return found
