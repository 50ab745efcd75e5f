"""Reading a published MXFP4 checkpoint into the stock model without expanding it."""

import copy
import os
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoConfig,
    GptOssConfig,
    GptOssForCausalLM,
    GptOssForSequenceClassification,
    GptOssForTokenClassification,
    GptOssModel,
    PreTrainedConfig,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..log import first_line
from ..ops import cpu, mxfp4
from ..ops.packed import Packed, empty_like
from ..passes.experts import WEIGHTS
from . import experts as weights
from . import offloading, placing, revisions
from .sharding import PARTS, own_slice, plan_for_parts

METHOD = "gptoss_compile"  # A name of our own: stock's "mxfp4" entry stays as it is.
CHECKED_HERE = {"output_loading_info": True, "ignore_mismatched_sizes": True}  # Our errors name the tensor.
NO_HUB_KERNELS = {"use_kernels": False, "kernel_config": None}  # Our ops take their place, and need no network.
CLASSES = {
    kind.__name__: kind
    for kind in (GptOssForCausalLM, GptOssForSequenceClassification, GptOssForTokenClassification, GptOssModel)
}
LABELS = ("num_labels", "id2label", "label2id", "problem_type")
HEAD = "score."  # A classifier's own weights.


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
            cpu.prefer_huge_pages(parameter)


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
    is_path = not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1
    if is_path and not Path(source).exists():  # transformers would take it for a Hub name.
        raise FileNotFoundError(f"there is no folder {source}")
    if Path(source).is_dir() and not (Path(source) / "config.json").exists():
        raise FileNotFoundError(f"{source} is not a checkpoint: it has no config.json")
    config = AutoConfig.from_pretrained(source, **arguments)
    if not isinstance(config, GptOssConfig):
        raise TypeError(f"{source} is not a gpt-oss checkpoint: its model type is {config.model_type!r}")
    if not 1 <= config.num_experts_per_tok <= config.num_local_experts:
        raise ValueError(
            f"num_experts_per_tok is {config.num_experts_per_tok}, but {source} has {config.num_local_experts} experts"
        )
    return config


def _class_of(config: Any, has_labels: bool) -> Any:
    """The one that the config names. Labels make a sequence classifier of any that is not a classifier."""
    named = next((CLASSES[name] for name in config.architectures or () if name in CLASSES), GptOssForCausalLM)
    return GptOssForSequenceClassification if has_labels and named is not GptOssForTokenClassification else named


def load(source: str | os.PathLike[str], *, stays_packed: bool = True, **arguments: Any) -> tuple[Any, dict[str, Any]]:
    """The stock model, with packed experts if the checkpoint is MXFP4, and transformers' loading info.

    Without `stays_packed`, `device_map="auto"` leaves room to expand them.
    """
    if "quantization_config" in arguments:
        raise ValueError('from_pretrained takes no quantization_config: for dense experts, pass experts="dense"')
    config = copy.deepcopy(arguments.pop("config", None))
    has_labels = any(arguments.get(name) for name in LABELS) or getattr(config, "num_labels", 2) != 2
    may_lack_head = has_labels or config is not None or "architectures" in arguments
    if not isinstance(config, PreTrainedConfig):
        config = read_config(config or source, **{k: v for k, v in arguments.items() if "dtype" not in k})
        arguments = {k: v for k, v in arguments.items() if "dtype" in k or not hasattr(config, k)}
    kind, packed = _class_of(config, has_labels), is_mxfp4(config)
    offloaded = None
    if arguments.get("device_map") == "auto":
        dtype = arguments.get("dtype") or arguments.get("torch_dtype")
        sizes = placing.sizes_from(kind, config, dtype, packed and stays_packed)
        arguments["device_map"], offloaded = placing.choose(sizes, packed and stays_packed, arguments.get("max_memory"))
    if packed:
        config.quantization_config = {"quant_method": METHOD}
    try:
        model, info = kind.from_pretrained(source, config=config, **arguments | CHECKED_HERE | NO_HUB_KERNELS)
    except SafetensorError as error:
        raise OSError(f"a weights file of {source} is truncated or damaged: {first_line(error)}") from error
    for name, found, wanted in info["mismatched_keys"]:
        if not (name.startswith(HEAD) and arguments.get("ignore_mismatched_sizes")):
            _check_shape(name, found, wanted)
    if missing := sorted(name for name in info["missing_keys"] if not (may_lack_head and name.startswith(HEAD))):
        raise ValueError(f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    if packed:
        for experts in weights.experts_of(model):
            _join_parts(experts)
        forget_quantizer(model)
    if offloaded:
        vars(offloading.place(model, *offloaded)).pop("hf_device_map", None)
    return model, info


def hollow(source: str | os.PathLike[str]) -> Any:
    """A model that can be traced but not run, from the config alone. Each weight is one element, repeated."""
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
            elif name in WEIGHTS:  # `grouped_mm` checks a matrix's strides. This memory is never touched.
                value = torch.empty(like.shape[1:], dtype=like.dtype).expand(like.shape)
            setattr(module, name, nn.Parameter(value, requires_grad=False))
    return model


def is_on_hub_kernels(backbone: Any) -> bool:
    return any(type(module).__name__ == "Mxfp4GptOssExperts" for module in backbone.modules())


def reset_kernels(model: Any) -> None:
    """Undo `use_kernels`, whose forwards the passes would not know. `model` is the outermost stock model."""
    modules = [*model.modules()]
    modules += [function for module in modules for function in getattr(module, "_kernel_funcs", {}).values()]
    if not (model.use_kernels or any("_kernel_repo" in vars(module) for module in modules)):
        return
    if hasattr(model, "reset_kernels"):
        model.reset_kernels()
        return
    for module in modules:  # transformers 5.17 has no way back.
        name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
        if hasattr(module, "kernel_layer_name") and isinstance(vars(module).get(name), MethodType):
            del vars(module)[name]
            if name != "forward":
                setattr(module, name, MethodType(type(module).forward, module))
    model._use_kernels = False


def _has_biases_of(donor: Any, backbone: Any) -> bool:
    """Hub kernels leave the experts' biases readable, which tells one checkpoint from another."""
    return len(backbone.layers) <= len(donor.layers) and all(
        torch.equal(*(getattr(layer.mlp.experts, f"{name}_bias").to("cpu", backbone.dtype) for layer in layers))
        for layers in zip(backbone.layers, donor.layers, strict=False)
        for name in WEIGHTS
    )


def _donor(backbone: Any) -> Any:
    """The backbone as it was loaded, in host memory."""
    if not (folders := revisions.folders(backbone.config)):
        raise ValueError("it is neither a folder nor in the Hub's cache")
    donors = (load(folder, dtype=backbone.dtype, device_map="cpu")[0].base_model for folder in folders)
    fitting = [donor for donor in donors if _has_biases_of(donor, backbone)]
    if len(fitting) != 1:
        raise ValueError("several cached revisions fit it" if fitting else "the experts there have other biases")
    return fitting[0]


def reread_experts(model: Any, backbone: Any) -> None:
    """Hub kernels hold experts in a form that cannot be traced. Put the stock modules back, from the checkpoint."""
    config = backbone.config
    try:
        donor = _donor(backbone)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(
            f"this model's experts are on Hub kernels and cannot be reread from {config._name_or_path!r} "
            f"({first_line(error)}). Load it with gptoss_compile.from_pretrained instead"
        ) from error
    for layer, given in zip(backbone.layers, donor.layers, strict=False):
        device, earlier = layer.mlp.experts.down_proj_bias.device, layer.mlp.experts
        given.mlp.router, given.mlp.experts.config = layer.mlp.router, config
        layer.mlp = given.mlp.train(layer.training)
        # Emptied first, because hooks and bound methods keep the module alive until the next garbage collection.
        for name in (*WEIGHTS, *(f"{name}_precision_config" for name in WEIGHTS)):
            setattr(earlier, name, None)
        layer.mlp.experts.requires_grad_(False).to(device)
    forget_quantizer(model)
