"""What a checkpoint holds, found as transformers will find it, before any weight is read."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GptOssConfig
from transformers.integrations.peft import maybe_load_adapters
from transformers.modeling_utils import _get_resolved_checkpoint_files, get_state_dict_dtype, load_state_dict

from ..ops import mxfp4
from ..ops.packed import pack

Source = str | os.PathLike[str]
WHERE = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")
EXPERT_KEY = re.compile(r"layers\.\d+\.mlp\.experts\.\w+$")  # Without the prefix, which differs between classes.


def where(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in WHERE if arguments.get(name) is not None}


def _check_exists(source: Source | None) -> None:
    """transformers would take a missing folder for a Hub name."""
    is_path = not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1
    if source is not None and is_path and not Path(source).exists():
        raise FileNotFoundError(f"there is no folder {source}")


def base_and_adapter(source: Source, arguments: dict[str, Any]) -> tuple[Any, str | None]:
    """A folder that LoRA training saved names the checkpoint that it belongs to."""
    _check_exists(source)
    adapter, base, _ = maybe_load_adapters(source, where(arguments), **arguments.get("adapter_kwargs") or {})
    _check_exists(base)
    return base, None if base == source else str(adapter)  # transformers loads one that lies beside the weights.


def read_config(source: Source, **arguments: Any) -> GptOssConfig:
    source = source if Path(source).is_file() else base_and_adapter(source, arguments)[0]
    folder = Path(source, arguments.get("subfolder") or "")
    if Path(source).is_dir() and not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} is not a checkpoint: it has no config.json")
    config = AutoConfig.from_pretrained(source, **arguments)
    if not isinstance(config, GptOssConfig):
        raise TypeError(f"{source} is not a gpt-oss checkpoint: its model type is {config.model_type!r}")
    if not 1 <= config.num_experts_per_tok <= config.num_local_experts:
        raise ValueError(
            f"num_experts_per_tok is {config.num_experts_per_tok}, but {source} has {config.num_local_experts} experts"
        )
    return config


def tensors(source: Source | None, config: Any, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """They are mapped from their files, and not read. There are none in a format that only transformers knows."""
    if source is None or arguments.get("gguf_file"):
        return arguments.get("state_dict") or {}
    variant, safetensors, own_name = *map(arguments.get, ("variant", "use_safetensors")), "transformers_weights"
    try:
        files, _ = _get_resolved_checkpoint_files(
            source, variant, None, safetensors, None, False, getattr(config, own_name, None), where(arguments)
        )
    except OSError:  # Loading will say what is wrong.
        return {}
    weights_only = arguments.get("weights_only", True)
    return {key: x for file in files for key, x in load_state_dict(file, weights_only=weights_only).items()}


def expert_key(key: str) -> str:
    return match[0] if (match := EXPERT_KEY.search(key)) else ""


def dtype_of(state: dict[str, Tensor], config: Any, arguments: dict[str, Any]) -> Any:
    """The one that it will load in. The published config names none, so the weights decide."""
    dtype = arguments.get("dtype") or arguments.get("torch_dtype") or "auto"
    dtype = dtype.get("", torch.get_default_dtype()) if isinstance(dtype, dict) else dtype
    dtype = (config.dtype or get_state_dict_dtype(state)) if dtype == "auto" else dtype
    return getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype


def looks_exact(weight: Tensor) -> bool:
    """By a corner of each expert. Training leaves next to no block as MXFP4 holds it."""
    return weight.dim() == 3 and pack(weight[:, : mxfp4.BLOCK, : mxfp4.BLOCK]) is not None
