"""What the commands load. Mistakes are caught before the weights are read, which takes far longer."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from .. import from_pretrained

USER_ERRORS = (OSError, ValueError, TypeError, RuntimeError, ImportError, IndexError, MemoryError)
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def check_device(name: str | int | None) -> None:
    if name is None or name in DEVICE_MAPS:
        return
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"--device {name}: it should be auto, or a device such as cpu or cuda:0") from error
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise ValueError(f"--device {name}: torch finds {f'only {count}' if count else 'no'} {device.type} device here")


def load_tokenizer(source: str, **arguments: Any) -> Any:
    try:
        return AutoTokenizer.from_pretrained(source, **arguments)
    except (OSError, ValueError) as error:
        is_missing = Path(source).is_dir() and not (Path(source) / "tokenizer.json").exists()
        reason = "it has no tokenizer.json" if is_missing else error
        raise OSError(f"cannot load the tokenizer of {source}: {reason}") from error


def load_model(source: str, device: str | int | None, invariant: bool, **arguments: Any) -> Any:
    if device is None:
        device = "auto" if torch.cuda.is_available() else "cpu"
    return from_pretrained(source, device_map=device, invariant=invariant, **arguments)
