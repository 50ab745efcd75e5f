"""`save_pretrained` for a model with packed experts: the published MXFP4 format."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ops.packed import Packed
from ..passes.experts import WEIGHTS
from .sharding import PARTS, as_whole

PUBLISHED_SETTINGS = {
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


def published(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with each packed weight as its blocks and scales."""
    result = {}
    for key, value in state.items():
        if isinstance(value, Packed):
            for part in PARTS:
                result[f"{key}_{part}"] = as_whole(getattr(value, part).contiguous(), state.get(f"{key}_bias", value))
        else:
            result[key] = value
    return result


def save_pretrained(
    model: Any,
    stock: Callable[..., Any],
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    state = model.state_dict() if state_dict is None else state_dict
    if getattr(model, "hf_quantizer", None) and any(isinstance(value, Packed) for value in state.values()):
        raise ValueError(TWO_FORMATS)
    # After `dequantize=True`, transformers 5.17 loses the experts when it tries to undo its conversion.
    kwargs["save_original_format"] = False
    packed = {isinstance(value, Packed) for key, value in state.items() if key.endswith(WEIGHTS)}
    if packed != {True}:  # The format has no way to mix packed and dense layers.
        state = {key: value.dense() if isinstance(value, Packed) else value for key, value in state.items()}
        return stock(save_directory, is_main_process, state, *args, **kwargs)
    model.config.quantization_config = PUBLISHED_SETTINGS
    try:
        return stock(save_directory, is_main_process, published(state), *args, **kwargs)
    finally:
        del model.config.quantization_config
