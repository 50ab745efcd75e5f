"""A copy of a module without all that like modules differ in, and its description, which names its trace."""

import collections
import copy as copying
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from ..hf import adapters, patching, user_code
from ..hf.views import real_config, view_of
from ..passes import stock

Weight = Tensor | float  # A LoRA scaling is a number.
# No stock forward computes with these. The cache and the masks, which do, are given by the caller of the graph.
NEUTRAL = {"layer_idx": 0, "layer_type": None, "sliding_window": None, "gradient_checkpointing": False}
COMPILED = "_gptoss_compiled"  # The attribute that holds a module's `CompiledModule`.
UNREAD = ("_is_hf_initialized", "_gradient_checkpointing_func", "_compiled_call_impl", COMPILED, patching.PATCHES)
BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
SCALARS = (bool, int, float, str, type(None), torch.dtype)


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """Plain attributes count: `DataParallel`'s replicas and `prune` keep weights there."""
    named = module._parameters | module._buffers | vars(module)
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def canonical_copy(module: Any, convert: Callable[[Any], Weight] = lambda value: value) -> Any:
    """It has no hooks and no patches. `convert` is applied to each weight, and to each LoRA scaling."""
    hooks = {name: collections.OrderedDict[int, object]() for name in user_code.HOOKS}
    copy = view_of(module, user_code.known_class(module), **hooks)
    attributes, weights = vars(copy), own_weights(module)
    for name in (*user_code.UNREAD, *UNREAD, *weights):
        attributes.pop(name, None)
    attributes.update({name: value for name, value in NEUTRAL.items() if hasattr(module, name)})
    attributes["training"] = bool(module.training and (attributes.get("attention_dropout") or attributes.get("p")))
    if "config" in attributes:
        attributes["config"] = stock.traceable(copying.copy(real_config(module)))
    absent = dict.fromkeys(module._parameters | module._buffers)
    attributes.update(_parameters=absent | {name: convert(x) for name, x in weights.items()}, _buffers={})
    copy._modules.update({name: canonical_copy(child, convert) for name, child in module._modules.items()})
    if adapters.is_lora(copy):
        copy.scaling = {name: convert(float(scaling)) for name, scaling in copy.scaling.items()}
        return adapters.anonymous(copy)
    return copy


def weights_of(copy: nn.Module) -> dict[str, Weight]:
    """What a graph takes as arguments, by path."""
    found: dict[str, Weight] = {}
    for path, module in copy.named_modules(remove_duplicate=False):
        own: dict[str, Weight] = {**own_weights(module)}
        if adapters.is_lora(module):
            own |= {f"lora_scaling.{name}": scaling for name, scaling in vars(module)["scaling"].items()}
        found |= {f"{path}.{name}".lstrip("."): value for name, value in own.items()}
    return found


def plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Those that hold the values of a tensor, which may be of a subclass."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), Tensor):
                yield from plain_tensors(part)
    else:
        yield tensor


def _described(value: object) -> object:
    if isinstance(value, Tensor):
        context = value.__tensor_flatten__() if hasattr(value, "__tensor_flatten__") else ""
        subclass = "" if type(value) in (Tensor, nn.Parameter, FakeTensor) else type(value).__name__
        return f"{value.dtype} {list(value.shape)} on {value.device} {subclass} {context}".strip()
    if isinstance(value, list | tuple | dict):
        return tuple(map(_described, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, SCALARS) else type(value).__name__


def describe(copy: nn.Module) -> dict[str, object]:
    """Copies with equal descriptions trace to the same graph, for as long as the trace's `Reads` hold."""
    found = {path: _described(value) for path, value in weights_of(copy).items() if isinstance(value, Tensor)}
    for path, module in copy.named_modules(remove_duplicate=False):
        own: dict[str, object] = {"class": type(module)}
        for name, value in vars(module).items():
            if name not in BOOKKEEPING and not (name == "scaling" and adapters.is_lora(module)):
                own[name] = _described(value)
        found |= {f"{path}.{name}".lstrip("."): value for name, value in own.items()}
    return found
