"""Argument checks shared by the ops' real and fake implementations."""

from collections.abc import Sequence

from torch import Tensor


def check_shape(op: str, name: str, tensor: Tensor, shape: Sequence[int], like: Tensor) -> None:
    """Kernels trust sizes and devices, so a mismatch must stop here."""
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{op}: {name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != like.device:
        raise ValueError(f"{op}: {name} is on {tensor.device}, but the input is on {like.device}")


def check_float(op: str, name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise TypeError(f"{op}: {name} must be of a float dtype, not {tensor.dtype}")
