"""Reading a published MXFP4 checkpoint into the stock model without expanding it."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, GptOssConfig, GptOssForCausalLM
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..diagnostics.log import first_line
from ..ops import mxfp4
from ..ops.packed import Packed, empty_like
from ..passes.experts import WEIGHTS
from . import experts as weights
from .sharding import PARTS, own_slice, plan_for_parts

METHOD = "gptoss_compile"  # A name of our own: stock's "mxfp4" entry stays as it is.
CHECKED_HERE = {"output_loading_info": True, "ignore_mismatched_sizes": True}  # Our errors name the tensor.


@register_quantization_config(METHOD)
class _Settings(QuantizationConfigMixin):
    def __init__(self, **_: Any) -> None:
        self.quant_method = METHOD


@register_quantizer(METHOD)
class _Loader(HfQuantizer):
    """Gives the experts parameters under the checkpoint's names while transformers loads it."""

    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for experts in weights.experts_of(model):
            for name in WEIGHTS:
                empty = empty_like(experts._parameters.pop(name))
                for part in PARTS:
                    experts.register_parameter(
                        f"{name}_{part}", nn.Parameter(getattr(empty, part), requires_grad=False)
                    )
            experts._is_hf_initialized = True  # Stock's initialisation would look for the dense weights.
        plan_for_parts(model)
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        """transformers 5.17 does not compare shapes when a quantizer is at work."""
        for name, parameter in model.named_parameters():
            _check_shape(name, parameter.shape, self.shapes.get(name, parameter.shape))


def _check_shape(name: str, found: Any, wanted: Any) -> None:
    if tuple(found) != tuple(wanted):
        raise ValueError(
            f"the checkpoint's {name} has the shape {tuple(found)}, but its config calls for {tuple(wanted)}"
        )


class _Offloaded:
    """accelerate's store of a module's offloaded weights, which knows packed ones only by their parts."""

    def __init__(self, stored: Any, dtype: Any) -> None:
        self.stored, self.dtype = stored, dtype

    def __getitem__(self, name: str) -> Any:
        if name in WEIGHTS:
            return Packed(*(self.stored[f"{name}_{part}"] for part in PARTS), self.dtype)
        return self.stored[name]


def _join_parts(experts: Any) -> None:
    if getattr(hook := getattr(experts, "_hf_hook", None), "offload", False):
        hook.weights_map = _Offloaded(hook.weights_map, experts.down_proj_bias.dtype)  # type: ignore[union-attr]
    for name in WEIGHTS:
        blocks, scales = (own_slice(experts._parameters.pop(f"{name}_{part}").data) for part in PARTS)
        packed = Packed(blocks, mxfp4.kernel_layout(scales), experts.down_proj_bias.dtype)
        experts.register_parameter(name, nn.Parameter(packed, requires_grad=False))


def forget_quantizer(model: Any) -> None:
    """`Trainer` and peft treat a model that is marked as quantized in ways that do not fit packed experts."""
    for module in model.modules():
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(module).pop(name, None)
    vars(model.config).pop("quantization_config", None)


def is_mxfp4(config: Any) -> bool:
    settings = getattr(config, "quantization_config", None) or {}
    return dict(settings).get("quant_method") == "mxfp4"


def read_config(source: str | os.PathLike[str], **arguments: Any) -> GptOssConfig:
    if (path := Path(source)).is_absolute() and not path.exists():  # transformers would take it for a Hub name.
        raise FileNotFoundError(f"there is no folder {source}")
    config = AutoConfig.from_pretrained(source, **arguments)
    if not isinstance(config, GptOssConfig):
        raise TypeError(f"{source} is not a gpt-oss checkpoint: its model type is {config.model_type!r}")
    return config


def load(source: str | os.PathLike[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    """The stock causal LM, with packed experts if the checkpoint is MXFP4, and transformers' loading info."""
    if "quantization_config" in arguments:
        raise ValueError('from_pretrained takes no quantization_config: for dense experts, pass experts="dense"')
    config = copy.deepcopy(arguments.pop("config", None))
    if config is None:
        config = read_config(source, **{k: v for k, v in arguments.items() if "dtype" not in k})
        arguments = {k: v for k, v in arguments.items() if "dtype" in k or not hasattr(config, k)}
    if packed := is_mxfp4(config):
        config.quantization_config = {"quant_method": METHOD}
    try:
        model, info = GptOssForCausalLM.from_pretrained(source, config=config, **arguments | CHECKED_HERE)
    except SafetensorError as error:
        raise OSError(f"a weights file of {source} is truncated or damaged: {first_line(error)}") from error
    for name, found, wanted in info["mismatched_keys"]:
        _check_shape(name, found, wanted)
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    if packed:
        for experts in weights.experts_of(model):
            _join_parts(experts)
        forget_quantizer(model)
    return model, info


def hollow(source: str | os.PathLike[str]) -> Any:
    """A model that can be traced but not run, from the config alone. Each weight is one element, repeated.

    Dynamo cannot trace the stock masks on the meta device.
    """
    config = read_config(source)
    with torch.device("meta"):
        model = GptOssForCausalLM(config).to(torch.bfloat16).eval()

    def repeated(like: torch.Tensor) -> torch.Tensor:
        return torch.ones((), dtype=like.dtype).expand(like.shape)

    for module in model.modules():
        for name, like in [*module.named_buffers(recurse=False)]:
            setattr(module, name, repeated(like))
        for name, like in [*module.named_parameters(recurse=False)]:
            value = repeated(like)
            if name in WEIGHTS and is_mxfp4(config):
                value = Packed(*(repeated(getattr(empty_like(like), part)) for part in PARTS), like.dtype)
            setattr(module, name, nn.Parameter(value, requires_grad=False))
    return model


def is_on_hub_kernels(backbone: Any) -> bool:
    return any(type(module).__name__ == "Mxfp4GptOssExperts" for module in backbone.modules())


def reread_experts(model: Any, backbone: Any) -> None:
    """Hub kernels hold experts in a form that cannot be traced. Put the stock modules back, from the checkpoint."""
    config = backbone.config
    try:
        donor, _ = load(config._name_or_path, revision=getattr(config, "_commit_hash", None), dtype=backbone.dtype)
        pairs = list(zip(backbone.layers, donor.model.layers[: len(backbone.layers)], strict=True))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(
            f"this model's experts are on Hub kernels and cannot be reread from {config._name_or_path!r} "
            f"({first_line(error)}). Load it with gptoss_compile.from_pretrained instead"
        ) from error
    for layer, given in pairs:
        given.mlp.experts.to(next(layer.mlp.router.parameters()).device).requires_grad_(False)
    for layer, given in pairs:
        given.mlp.router, given.mlp.experts.config = layer.mlp.router, config
        layer.mlp = given.mlp.train(layer.training)
    forget_quantizer(model)
