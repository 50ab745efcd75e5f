"""Packing and unpacking a model's expert weights."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from ..ops import mxfp4
from ..ops.packed import Packed
from ..passes.experts import WEIGHTS
from .sharding import as_whole, is_sliced, own_slice

ENCODING = "_mxfp4_encoding"  # On an unpacked parameter, so that packing it again gives the checkpoint's bytes.


def experts_of(backbone: nn.Module) -> list[Any]:
    return [module for module in backbone.modules() if isinstance(module, GptOssExperts)]


def _slots(backbone: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each expert weight's key, module and name. The key stays the same if peft wraps the module."""
    for layer, experts in enumerate(experts_of(backbone)):
        for name in WEIGHTS:
            yield f"{layer}.{name}", experts, name


def packed_weights(backbone: nn.Module) -> list[Packed]:
    return [w for _, experts, name in _slots(backbone) if isinstance(w := getattr(experts, name), Packed)]


def converted(backbone: nn.Module, convert: Callable[[Tensor], Packed | None]) -> dict[str, Packed] | None:
    """Every dense expert weight as `convert` packs it, or None if one cannot be. The model is not changed."""
    results = {}
    for key, experts, name in _slots(backbone):
        weight = getattr(experts, name)
        if isinstance(weight, Packed):
            continue
        plain = type(weight) is nn.Parameter and not weight.is_meta  # Not under FSDP, parametrized or offloaded.
        if not (plain or is_sliced(experts)) or (packed := convert(own_slice(weight.detach()))) is None:
            return None
        if (earlier := getattr(weight, ENCODING, None)) is not None and earlier.shape[:-1] == packed.scales.shape:
            mxfp4.recode(packed.blocks, packed.scales, earlier)
        results[key] = packed
    return results


def install(backbone: nn.Module, packed: dict[str, Packed]) -> set[str]:
    """Returns the keys of the weights that this froze."""
    frozen = set()
    for key, experts, name in _slots(backbone):
        if key in packed:
            if getattr(experts, name).requires_grad:
                frozen.add(key)
            setattr(experts, name, nn.Parameter(packed[key], requires_grad=False))
    return frozen


def unpack(backbone: nn.Module, trainable: set[str]) -> None:
    """A weight that packing froze trains again, unless something such as peft has since frozen its bias too."""
    for key, experts, name in _slots(backbone):
        if isinstance(weight := getattr(experts, name), Packed):
            bias = getattr(experts, f"{name}_bias")
            trains = weight.requires_grad or (key in trainable and bias.requires_grad)
            dense = nn.Parameter(as_whole(weight.dense(), bias), requires_grad=trains)
            if not weight.is_meta:
                setattr(dense, ENCODING, mxfp4.encoding(weight.blocks, weight.scales).cpu())
            setattr(experts, name, dense)


def move(experts: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Behind `.to()`. torch converts a tensor subclass by swapping it, which Dynamo's weak references would forbid."""
    for name in WEIGHTS:
        if isinstance(experts._parameters.get(name), Packed):
            weight = getattr(experts, name)
            fresh = Packed(weight.blocks, weight.scales, weight.dtype)
            setattr(experts, name, nn.Parameter(fresh, requires_grad=weight.requires_grad))
    return stock(*args, **kwargs)


def keys(backbone: nn.Module) -> set[str]:
    return {key for key, _, _ in _slots(backbone)}


def trains_around_frozen(backbone: nn.Module) -> bool:
    """Whether training is set to reach the experts, as it is in a full fine-tune, although they are packed."""
    return any(isinstance(e.down_proj, Packed) and e.down_proj_bias.requires_grad for e in experts_of(backbone))
