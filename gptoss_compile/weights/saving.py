"""The published MXFP4 format: writing it, taking it back in `load_state_dict`, and the config that describes it."""

import inspect
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..ops import mxfp4
from ..ops.packed import OBSERVERS, Packed, is_packed
from ..passes.experts import WEIGHTS
from .experts import experts_of
from .sharding import PARTS, UNROUNDED, as_whole

PUBLISHED_SETTINGS: dict[str, Any] = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}
TWO_FORMATS = (
    "a checkpoint has one quantization_config, so it cannot hold packed experts beside other quantized weights. "
    'Call gptoss_compile.optimize(model, experts="dense") first'
)
TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
STAGING = ".incomplete"
WEIGHT_FILE = re.compile(
    r"(?:pytorch_)?(?P<name>(?:adapter_)?model(?:\.(?!safetensors|bin)[^.]+?)?)(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)"
    r"(?P<index>\.index(?P<variant>\.[^.]+)?\.json)?"
)
_described: weakref.WeakSet[Any] = weakref.WeakSet()  # Backbones whose configs follow their weights.
SIGNATURE = inspect.signature(PreTrainedModel.save_pretrained)


def is_mxfp4(config: Any) -> bool:
    return dict(getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def _declare(config: Any, packed: Iterable[bool]) -> None:
    """`packed` is for each layer. The settings of another quantizer stay."""
    packed, before = list(packed), getattr(config, "quantization_config", None)
    dense = [f"model.layers.{layer}.mlp" for layer, each in enumerate(packed) if not each]
    settings = PUBLISHED_SETTINGS | {"modules_to_not_convert": PUBLISHED_SETTINGS["modules_to_not_convert"] + dense}
    if any(packed) and (not before or is_mxfp4(config)) and before != settings:
        config.quantization_config = settings
    elif not any(packed) and is_mxfp4(config):
        del config.quantization_config


def describe(config: Any, model: nn.Module) -> None:
    """Make the config say which layers are packed. Without that, stock would load random experts in their place."""
    _declare(config, (all(is_packed(getattr(each, name)) for name in WEIGHTS) for each in experts_of(model)))
    if isinstance(model, PreTrainedModel):
        _described.add(model.base_model)


@OBSERVERS.append
def _describe_owners(changed: Tensor) -> None:
    for backbone in [each for each in _described if any(weight is changed for weight in each.parameters())]:
        describe(backbone.config, backbone)


def published(state: dict[str, Tensor], resumable: bool = False) -> dict[str, Tensor]:
    """A state dict with each packed layer as blocks and scales. The format cannot pack half of a layer."""
    result = {}
    for key, value in state.items():
        module, _, name = key.rpartition(".")
        if name not in WEIGHTS:
            result[key] = value
            continue
        parts = {"": value.plain() if isinstance(value, Packed) and not is_packed(value) else value}
        if isinstance(value, Packed) and all(is_packed(state.get(f"{module}.{other}", value)) for other in WEIGHTS):
            parts = {f"_{part}": getattr(value, part) for part in (*PARTS, *[UNROUNDED] * resumable)}
        elif isinstance(value, Packed) and is_packed(value):
            parts = {"": value.rounded()}
        bias = state.get(f"{key}_bias", value)
        result |= {
            key + suffix: as_whole(part.contiguous(), bias) for suffix, part in parts.items() if part is not None
        }
    return result


def load_parts(experts: Any, stock: Callable[..., Any], state: dict[str, Any], prefix: str, *args: Any) -> None:
    """Behind `load_state_dict`, to which a trainer gives what `save_pretrained` wrote, one file at a time."""
    state, missing, done = dict(state), args[2], []
    for name in WEIGHTS:
        key, weight = prefix + name, experts._parameters.get(name)
        parts = {part: state[f"{key}_{part}"] for part in (*PARTS, UNROUNDED) if f"{key}_{part}" in state}
        rounds = isinstance(weight, Packed) and weight.shared.rounds
        if rounds and UNROUNDED in parts:
            state[key] = parts[UNROUNDED]
        elif parts.keys() >= set(PARTS) and not rounds:
            state[key] = Packed(parts["blocks"], mxfp4.kernel_layout(parts["scales"]), experts.down_proj_bias.dtype)
        elif parts and isinstance(weight, Packed):
            for part in parts.keys() & PARTS:
                if not torch.equal(own := getattr(weight, part), given := parts[part].to(own.device)):
                    own.copy_(given)
                    weight.shared.values = None  # They round to other bytes, so they are not this checkpoint's.
            done.append(key)
        else:
            continue
        for part in parts:
            del state[f"{key}_{part}"]
    stock(state, prefix, *args)
    missing[:] = [key for key in missing if key not in done]


def _stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the expert weights that accelerate has offloaded, which transformers would look for under their parts."""
    for key, value in state.items():
        module, _, name = key.rpartition(".")
        if isinstance(value, Packed) and value.is_meta and hasattr(experts := model.get_submodule(module), "_hf_hook"):
            state = state | {key: experts._hf_hook.weights_map[name]}
    return state


def _family(file: Path) -> str | None:
    """The same for the weight files that a loader would take for one checkpoint's, in any format and sharding."""
    match = WEIGHT_FILE.fullmatch(file.name)
    return match and match["name"] + (match["variant"] or "")


def _commit(staged: Path, folder: Path) -> None:
    """Renames alone, which need no room. The old index goes first and the new one comes last, so shards never mix."""

    def is_index(file: Path) -> bool:
        return ".index." in file.name

    files = sorted(staged.iterdir(), key=is_index)
    for file in filter(Path.is_file, files):
        with file.open("rb+") as written:
            os.fsync(written.fileno())
    families = set(map(_family, files)) - {None}
    old = [file for file in folder.iterdir() if _family(file) in families]
    for file in filter(is_index, old):
        file.unlink()
    for file in files:
        file.replace(folder / file.name)
    for file in {file for file in old if not is_index(file)} - {folder / file.name for file in files}:
        file.unlink()


def save_pretrained(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Stock writes beside the old checkpoint, which is replaced only once the new one is whole."""
    named = SIGNATURE.bind(model, *args, **kwargs).arguments
    named = {name: value for name, value in named.items() if name not in ("self", "kwargs")} | named.get("kwargs", {})
    folder, state = Path(named.pop("save_directory")).absolute(), named.get("state_dict")
    state = _stored(model, model.state_dict() if state is None else state)
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is written.
        state = {key: value for key, value in state.items() if not isinstance(value, Packed)}
    if getattr(model, "hf_quantizer", None) and any(map(is_packed, state.values())):
        raise ValueError(TWO_FORMATS)
    state = published(state, resumable=bool(TRAINER_FOLDER.fullmatch(folder.name)))
    # After `dequantize=True`, transformers 5.17 loses the experts when it tries to undo its conversion.
    named |= {"state_dict": state, "save_original_format": False}
    if named.get("distributed_checkpoint") and any(key.endswith("_blocks") for key in state):
        raise ValueError("packed experts are saved in the published format, so leave out distributed_checkpoint")
    together = named.get("distributed_checkpoint") or folder.is_file()
    stages = not together and model.should_save_on_this_rank(named.get("is_main_process", True))
    staged = folder / STAGING / folder.name  # `push_to_hub` names its repository after the folder.
    _declare(
        model.config, (key.endswith("_blocks") for key in state if key.endswith(("down_proj", "down_proj_blocks")))
    )
    try:
        if stages:
            shutil.rmtree(staged.parent, ignore_errors=True)  # What a killed process left.
        stock(str(staged if stages else folder), **named)
    except BaseException:
        if stages:
            shutil.rmtree(staged.parent, ignore_errors=True)
        raise
    finally:
        describe(model.config, model)
    if stages:
        _commit(staged, folder)
        shutil.rmtree(staged.parent)
    if not together:
        model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))
