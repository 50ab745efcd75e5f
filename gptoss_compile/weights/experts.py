"""Packing and unpacking a model's expert weights. Each parameter stays the same object throughout."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from ..ops import mxfp4
from ..ops.packed import ENCODING, Expanded, Packed, become, bytes_held, empty_like, pack, remember_encoding, trainable
from ..passes.experts import WEIGHTS
from .rounding import Quantizer
from .sharding import as_whole, is_sliced, own_slice

QUANTIZER = "_gptoss_quantizer"  # On the layers, under experts="mxfp4": it rounds what is loaded or merged.


class Plan(NamedTuple):
    mode: str  # The `experts` option.
    packed: dict[str, Packed]  # For the weights that are dense now, by key.
    whole: bool  # Whether every layer will be packed, or else none was asked to be.
    quantizer: Quantizer


def experts_of(backbone: nn.Module) -> list[Any]:
    return [module for module in backbone.modules() if isinstance(module, GptOssExperts)]


def _slots(backbone: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each expert weight's key, module and name. The key stays the same if peft wraps the module."""
    for layer, experts in enumerate(experts_of(backbone)):
        for name in WEIGHTS:
            yield f"{layer}.{name}", experts, name


def keys(backbone: nn.Module) -> set[str]:
    return {key for key, _, _ in _slots(backbone)}


def packed_weights(backbone: nn.Module) -> list[Packed]:
    return [w for _, experts, name in _slots(backbone) if isinstance(w := getattr(experts, name), Packed)]


def bytes_saved(backbone: nn.Module) -> int:
    """A weight that trains under experts="qat" holds more than a dense one."""
    return sum(weight.nbytes - bytes_held(weight) for weight in packed_weights(backbone))


def converted(experts: Any, name: str, convert: Callable[[Tensor], Packed | None]) -> Packed | None:
    """A dense weight as `convert` packs it. The module is not changed."""
    weight = getattr(experts, name)
    plain = (
        type(weight) in (nn.Parameter, Expanded) and not weight.is_meta
    )  # Not under FSDP, parametrized or offloaded.
    if not (plain or is_sliced(experts)) or (packed := convert(own_slice(weight.detach()))) is None:
        return None
    if (earlier := getattr(weight, ENCODING, None)) is not None and earlier.shape[:-1] == packed.scales.shape:
        mxfp4.recode(packed.blocks, packed.scales, earlier)
    return packed


def _for_training(dense: Tensor) -> Packed | None:
    return exact if (exact := pack(dense)) is not None or dense.shape[1] % mxfp4.BLOCK else trainable(dense)


def plan(backbone: Any, mode: str) -> Plan:
    """What `install` will pack. A layer's two weights are packed together or not at all. The model is not changed."""
    quantizer = vars(backbone.layers).get(QUANTIZER) or Quantizer()
    convert, packed, whole = {"mxfp4": quantizer, "qat": _for_training}.get(mode, pack), dict[str, Packed](), True
    for layer, experts in enumerate(experts_of(backbone) if mode != "dense" else ()):
        dense = [name for name in WEIGHTS if not isinstance(getattr(experts, name), Packed)]
        found = {f"{layer}.{name}": x for name in dense if (x := converted(experts, name, convert)) is not None}
        if len(found) == len(dense):
            packed |= found
        elif mode == "auto":
            whole = False
        else:
            raise ValueError(
                f'experts="{mode}" needs expert weights that are in memory, whole, and a multiple of 32 wide'
            )
    return Plan(mode, packed, whole, quantizer)


def replace(experts: Any, name: str, value: Tensor, trains: bool) -> None:
    weight = getattr(experts, name)
    if isinstance(weight, DTensor) or isinstance(value, DTensor):  # Its class has another layout.
        setattr(experts, name, nn.Parameter(value, requires_grad=trains))
    else:
        become(weight, value)
        if not weight.requires_grad_(trains).requires_grad:
            weight.grad = None  # An optimizer would go on applying it.


def _trains(key: str, experts: Any, name: str, frozen: set[str]) -> bool:
    """A weight that packing froze trains again, unless something such as peft has since frozen its bias too."""
    weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias")
    waits = isinstance(weight, Packed) and not weight.shared.rounds and key in frozen
    return weight.requires_grad or (waits and bias.requires_grad)


def _unpack(experts: Any, name: str, trains: bool) -> None:
    if type(weight := getattr(experts, name)) is Expanded:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
    elif isinstance(weight, Packed):
        parts = weight.blocks, weight.scales
        replace(experts, name, as_whole(weight.rounded(), getattr(experts, f"{name}_bias")), trains)
        remember_encoding(getattr(experts, name), *parts)


@torch.inference_mode(False)
def install(backbone: Any, plan: Plan, frozen: set[str]) -> set[str]:
    """`frozen` has the keys of the weights that are frozen only because they are packed. Returns those of now."""
    still_frozen = set()
    for key, experts, name in _slots(backbone):
        weight, trains = getattr(experts, name), _trains(key, experts, name, frozen)
        value = plan.packed.pop(key, weight)
        others = [
            plan.packed.get(key.replace(name, other), getattr(experts, other)) for other in WEIGHTS if other != name
        ]
        if plan.mode == "dense" or not all(isinstance(x, Packed) for x in (value, *others)):
            _unpack(experts, name, trains)
        elif plan.mode == "qat":
            replace(experts, name, value if trains and value.shared.rounds else trainable(value), trains)
        elif value is not weight or weight.shared.rounds:
            replace(experts, name, Packed(value.blocks, value.scales, value.dtype), False)
            still_frozen |= {key} if trains else set()
        else:
            still_frozen |= {key} & frozen
    vars(backbone.layers).pop(QUANTIZER, None)
    vars(backbone.layers).update({QUANTIZER: Quantizer()} if plan.mode == "mxfp4" else {})
    return still_frozen


def unpack(backbone: nn.Module, frozen: set[str]) -> None:
    backbone = getattr(backbone, "base_model", backbone)
    install(backbone, plan(backbone, "dense"), frozen)


def move(
    experts: Any, stock: Callable[..., Any], convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """Behind `.to()`. torch would swap a tensor subclass, which it refuses once there is a view or a trace of it."""
    packed = {name: weight for name, weight in experts._parameters.items() if isinstance(weight, Packed)}
    for weight in packed.values():
        with torch.no_grad():
            if (moved := convert(weight)) is not weight:
                if weight.is_meta and not isinstance(moved, Packed) and moved.dtype == weight.dtype:  # `to_empty`
                    moved = empty_like(moved)
                    moved.scales.zero_()
                    moved.shared.rounds = weight.shared.rounds
                become(weight, moved)
    experts._parameters.update(dict.fromkeys(packed))
    try:
        return stock(convert, *args, **kwargs)
    finally:
        experts._parameters.update(packed)


def memory_footprint(model: Any, stock: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    """Behind `get_memory_footprint`, which counts each parameter as dense."""
    return stock(*args, **kwargs) + sum(bytes_held(p) - p.nbytes for p in model.parameters())


def trains_around_frozen(backbone: nn.Module) -> bool:
    """Whether training is set to reach the experts, as it is in a full fine-tune, although they are all frozen."""
    layers = [(e.down_proj, e.down_proj_bias) for e in experts_of(backbone)]
    waiting = any(isinstance(w, Packed) and not w.shared.rounds and bias.requires_grad for w, bias in layers)
    return waiting and not any(w.requires_grad for w, _ in layers)
