"""peft's `merge_and_unload` over packed experts: it starts only if the result fits, and rounds layer by layer."""

import warnings
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from torch import nn

from ..ops.packed import Expanded, Packed
from ..passes.experts import WEIGHTS
from . import experts as weights
from .offloading import GIB
from .placing import room_on
from .saving import describe

UNLOAD = "unload_and_optionally_merge_module"  # peft leaves a module that has this method to unload itself.
SCRATCH = 5  # In bf16 weights, what one merge holds beside its result: a difference in fp32, twice, and a copy.


def _adapted(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """peft's outermost wrappers, each with its parent and its name there."""
    for name, child in [*parent.named_children()]:
        if hasattr(child, UNLOAD) or hasattr(child, "get_base_layer"):
            yield parent, name, child
        else:
            yield from _adapted(child)


def _check_room(layers: Any, names: list[str] | None, rounds: bool) -> None:
    sizes: dict[torch.device, dict[int, int]] = {}
    for wrapper in layers.modules():
        if getattr(wrapper, "parameter_name", None) in WEIGHTS and isinstance(weight := wrapper.get_param(), Packed):
            chosen = set(wrapper.active_adapters if names is None else names) - set(wrapper.merged_adapters)
            if not (weight.is_meta or chosen.isdisjoint(wrapper.lora_A)):
                sizes.setdefault(weight.device, {})[id(weight)] = weight.nbytes
    for device, own in sizes.items():
        needed = (SCRATCH + 2 * rounds) * max(own.values()) + (0 if rounds else sum(own.values()))
        free = room_on(device.index) if device.type == "cuda" else psutil.virtual_memory().available
        if needed > free:
            advice = "" if rounds else '. Under gptoss_compile.optimize(model, experts="mxfp4") they stay packed'
            raise MemoryError(
                f"merging into the experts needs {needed / GIB:.1f} GiB on {device}, which has {free / GIB:.1f}{advice}"
            )


def unload(layers: Any, _: None, merge: bool, safe_merge: bool, adapter_names: list[str] | None) -> nn.Module:
    """On the list of layers, which peft asks before it changes any of them.

    It unloads every adapter in them, because peft would move those that remain to the first layer's device.
    """
    from peft.tuners.tuners_utils import onload_layer

    quantizer = vars(layers).get(weights.QUANTIZER)
    if merge:
        _check_room(layers, adapter_names, quantizer is not None)
    for parent, name, wrapper in _adapted(layers):
        if not hasattr(wrapper, "lora_A"):
            vars(layers)["weight"] = None  # peft's other methods copy this attribute of the module that we return.
        with onload_layer(wrapper), warnings.catch_warnings():
            warnings.filterwarnings("ignore" if quantizer else "once", "gptoss_compile: a write")
            if hasattr(wrapper, UNLOAD):
                base = getattr(wrapper, UNLOAD)(merge=merge, safe_merge=safe_merge, adapter_names=adapter_names)
            else:
                base = wrapper.get_base_layer()
                if merge:
                    wrapper.merge(safe_merge=safe_merge, adapter_names=adapter_names)
        setattr(parent, name, base)
        for key in (key for key in WEIGHTS if type(getattr(base, key, None)) is Expanded):
            getattr(base, key).__class__ = nn.Parameter
            if quantizer and (packed := weights.converted(base, key, quantizer)) is not None:
                weights.replace(base, key, packed, False)
    for experts in weights.experts_of(layers)[:1]:
        describe(experts.config, layers)
    if quantizer and (summary := quantizer.summary()):
        vars(layers)[weights.QUANTIZER] = type(quantizer)()
        warnings.warn(f"gptoss_compile: {summary}", stacklevel=1)
    return layers
