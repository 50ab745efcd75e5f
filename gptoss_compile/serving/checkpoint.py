"""What the commands load."""

from typing import Any

import torch
from transformers import AutoTokenizer

from .. import from_pretrained
from ..weights import loading

USER_ERRORS = (OSError, ValueError, TypeError, RuntimeError, ImportError, IndexError, MemoryError)


def load_tokenizer(source: str, **arguments: Any) -> Any:
    """Call it before `load_model`, which takes far longer to fail."""
    loading.read_config(source, **arguments)
    try:
        return AutoTokenizer.from_pretrained(source, **arguments)
    except (OSError, ValueError) as error:
        reason = "it has no tokenizer.json" if "Couldn't instantiate" in str(error) else error
        raise OSError(f"cannot load the tokenizer of {source}: {reason}") from error


def load_model(source: str, device: str | int | None, invariant: bool, **arguments: Any) -> Any:
    if device is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = "auto" if torch.cuda.is_available() else str(accelerator or "cpu")
    return from_pretrained(source, device_map=device, **arguments | ({"invariant": True} if invariant else {}))
