"""Reading a checkpoint into the stock model, with no more than one expert weight dense that need not be."""

import copy
from types import MethodType
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    GptOssForCausalLM,
    GptOssForSequenceClassification,
    GptOssForTokenClassification,
    GptOssModel,
    PreTrainedConfig,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..log import first_line
from ..ops import cpu, mxfp4
from ..ops.packed import Packed, empty_like, pack, trainable
from ..passes.experts import WEIGHTS
from . import checkpoint, offloading, placing, revisions
from . import experts as weights
from .checkpoint import Source, expert_key
from .checkpoint import read_config as read_config
from .rounding import Quantizer
from .saving import is_mxfp4
from .sharding import PARTS, UNROUNDED, own_slice, plan_for_parts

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
    """How each expert weight is loaded. The keys are `expert_key`'s."""

    def __init__(self, state: dict[str, Tensor], mode: str, packs: bool) -> None:
        stored = {expert_key(key): value for key, value in state.items()}
        self.quant_method, self.mode, self.quantizer = METHOD, mode, Quantizer()
        self.in_parts = {key.rpartition("_")[0] for key in stored if key.endswith(PARTS)}
        self.unrounded = {key for key in stored if key.endswith(UNROUNDED) and mode == "qat"}
        dense = [key for key in stored if key.endswith(WEIGHTS) and packs and mode != "dense"]
        self.to_pack = {key for key in dense if mode == "mxfp4" or checkpoint.looks_exact(stored[key])}
        self.replaces_head = False  # If it has another shape.
        self.card: int | None = None  # It packs what will lie in the host's memory.

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class _Loader(HfQuantizer):
    """Gives packed experts parameters under the checkpoint's names, and packs dense ones, while transformers loads."""

    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return expert_key(param_name) in self.quantization_config.to_pack

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return placing.PACKED_BYTES if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> "_Loader":
        return self

    def convert(self, tensors: dict[str, Any], model: Any, full_layer_name: str, **_: Any) -> dict[str, Tensor]:
        (dense,), settings = tensors.values(), self.quantization_config
        dense = (dense[0] if isinstance(dense, list) else dense).to(model.get_parameter(full_layer_name).dtype)
        convert = settings.quantizer if settings.mode == "mxfp4" else pack
        packed = None if dense.is_meta else convert(dense if settings.card is None else dense.to(settings.card))
        return {
            full_layer_name: dense if packed is None else nn.Parameter(packed.to(dense.device), requires_grad=False)
        }

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        settings = self.quantization_config
        self.pre_quantized = not settings.to_pack  # Otherwise transformers reads one tensor at a time.
        for path, experts in model.named_modules():
            for name in (name for name in WEIGHTS if expert_key(f"{path}.{name}") in settings.in_parts):
                parts = {part: getattr(empty_like(dense := getattr(experts, name)), part) for part in PARTS}
                parts |= {UNROUNDED: dense} if expert_key(f"{path}.{name}_{UNROUNDED}") in settings.unrounded else {}
                delattr(experts, name)
                for part, empty in parts.items():
                    experts.register_parameter(f"{name}_{part}", nn.Parameter(empty, requires_grad=False))
                experts._is_hf_initialized = True  # Stock's initialisation would look for the dense weights.
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), f"_{UNROUNDED}$"}
        plan_for_parts(model)
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        """transformers 5.17 does not compare shapes when a quantizer is at work."""
        for name, parameter in model.named_parameters():
            wanted = self.shapes.get(name, parameter.shape)
            if parameter.shape != wanted and name.startswith(HEAD) and self.quantization_config.replaces_head:
                parameter.data = parameter.new_empty(wanted).normal_(std=model.config.initializer_range)
            _check_shape(name, parameter.shape, wanted)
            cpu.prefer_huge_pages(parameter)
        for experts in weights.experts_of(model):
            _join_parts(experts)


def _check_shape(name: str, found: Any, wanted: Any) -> None:
    if tuple(found) != tuple(wanted):
        raise ValueError(
            f"the checkpoint's {name} has the shape {tuple(found)}, but its config calls for {tuple(wanted)}"
        )


class _Offloaded:
    """accelerate's store of a module's offloaded weights, which knows packed ones only by their parts."""

    def __init__(self, stored: Any, names: list[str], dtype: Any) -> None:
        self.stored, self.names, self.dtype = stored, names, dtype

    def __getitem__(self, name: str) -> Any:
        if name in self.names:
            return Packed(self.stored[f"{name}_blocks"], self.stored[f"{name}_scales"], self.dtype)
        return self.stored[name]


def _join_parts(experts: Any) -> None:
    names, dtype = [name for name in WEIGHTS if name not in experts._parameters], experts.down_proj_bias.dtype
    if getattr(hook := getattr(experts, "_hf_hook", None), "offload", False):
        hook.weights_map = _Offloaded(hook.weights_map, names, dtype)  # type: ignore[union-attr]
    for name in names:
        blocks, scales = (own_slice(experts._parameters.pop(f"{name}_{part}").data) for part in PARTS)
        values = experts._parameters.pop(f"{name}_{UNROUNDED}", None)
        packed = Packed(blocks, mxfp4.kernel_layout(scales), dtype) if values is None else trainable(own_slice(values))
        experts.register_parameter(name, nn.Parameter(packed, requires_grad=values is not None))
    # In stock's order, by which an optimizer's saved state finds its parameters.
    experts._parameters = dict(sorted(experts._parameters.items(), key=lambda item: ("down" in item[0], item[0])))


def forget_quantizer(model: Any) -> None:
    """`Trainer` and peft treat a model that is marked as quantized in ways that do not fit packed experts."""
    for module in model.modules():
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(module).pop(name, None)
    vars(model.config).pop("quantization_config", None)


def _class_of(config: Any, has_labels: bool) -> Any:
    """The one that the config names. Labels make a sequence classifier of any that is not a classifier."""
    named = next((CLASSES[name] for name in config.architectures or () if name in CLASSES), GptOssForCausalLM)
    return GptOssForSequenceClassification if has_labels and named is not GptOssForTokenClassification else named


def load(source: Source, *, experts: str = "auto", **arguments: Any) -> tuple[Any, dict[str, Any]]:
    """The stock model, with its experts as that option of `optimize` has them, and transformers' loading info."""
    if "quantization_config" in arguments:
        raise ValueError('from_pretrained takes no quantization_config: for dense experts, pass experts="dense"')
    # transformers would load an adapter too, but then return the loading info of that alone.
    source, adapter = checkpoint.base_and_adapter(source, arguments)
    adapter_arguments = (arguments.pop("adapter_kwargs", None) or {}) if adapter else {}
    config = copy.deepcopy(arguments.pop("config", None))
    has_labels = any(arguments.get(name) for name in LABELS) or getattr(config, "num_labels", 2) != 2
    may_lack_head = has_labels or config is not None or "architectures" in arguments
    if not isinstance(config, PreTrainedConfig):
        config = read_config(config or source, **{k: v for k, v in arguments.items() if "dtype" not in k})
        arguments = {
            k: v for k, v in arguments.items() if "dtype" in k or k in checkpoint.WHERE or not hasattr(config, k)
        }
    if is_mxfp4(config):  # The files say which layers are packed, whichever config comes with them.
        del config.quantization_config
    kind, offloaded = _class_of(config, has_labels), None
    try:
        state = checkpoint.tensors(source, config, arguments)
        packs = not (getattr(config, "quantization_config", None) or arguments.get("distributed_config"))
        settings, dtype = _Settings(state, experts, packs), checkpoint.dtype_of(state, config, arguments)
        del state
        settings.replaces_head = bool(arguments.get("ignore_mismatched_sizes"))
        if arguments.get("device_map") == "auto":
            packed = set() if experts == "dense" else settings.in_parts | settings.to_pack
            sizes, all_packed = placing.sizes_from(kind, config, dtype, packed)
            arguments["device_map"], offloaded = placing.choose(sizes, all_packed, arguments.get("max_memory"))
            settings.card = offloaded[0] if offloaded else None
        if is_ours := bool(settings.in_parts or settings.to_pack):
            arguments |= {"quantization_config": settings, "dtype": dtype}
        model, info = kind.from_pretrained(source, config=config, **arguments | CHECKED_HERE | NO_HUB_KERNELS)
    except SafetensorError as error:
        raise OSError(f"a weights file of {source} is truncated or damaged: {first_line(error)}") from error
    for name, found, wanted in info["mismatched_keys"]:
        if not (name.startswith(HEAD) and settings.replaces_head):
            _check_shape(name, found, wanted)
    if missing := sorted(name for name in info["missing_keys"] if not (may_lack_head and name.startswith(HEAD))):
        raise ValueError(f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    if is_ours:
        forget_quantizer(model)
    backbone = model.base_model
    if experts in ("dense", "qat"):
        weights.install(backbone, weights.plan(backbone, experts), weights.keys(backbone))
    elif experts == "mxfp4":
        vars(backbone.layers)[weights.QUANTIZER] = settings.quantizer
    if offloaded:
        vars(offloading.place(model, *offloaded)).pop("hf_device_map", None)
    if adapter:
        name = arguments.get("adapter_name", "default")
        model.load_adapter(adapter, name, adapter_kwargs=checkpoint.where(arguments) | adapter_arguments)
    return model, info


def hollow(source: Source) -> Any:
    """A model that can be traced but not run, from the config alone. Each weight is one element, repeated."""
    config = read_config(source)
    with torch.device("meta"):
        model = GptOssForCausalLM(config).to(torch.bfloat16).eval()

    def repeated(like: torch.Tensor) -> torch.Tensor:
        return torch.ones((), dtype=like.dtype).expand(like.shape)

    dense = dict(config.quantization_config).get("modules_to_not_convert") if is_mxfp4(config) else ["model"]
    for path, module in model.named_modules():
        for name, like in [*module.named_buffers(recurse=False)]:
            setattr(module, name, repeated(like))
        for name, like in [*module.named_parameters(recurse=False)]:
            value = repeated(like)
            if name in WEIGHTS and should_convert_module(path, dense):
                value = Packed(repeated(empty_like(like).blocks), repeated(empty_like(like).scales), like.dtype)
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
