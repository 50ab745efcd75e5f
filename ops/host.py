"""Tensors that lie in the host's memory, but that torch and the kernels take for a GPU's.

Pinned memory has one address for both, so any kernel can read it, at the speed of the bus.
"""

import weakref

import numpy as np
import torch
from torch import Tensor

PAGE = 4096
_addresses: set[int] = set()


def _unpin(address: int, memory: Tensor, device: torch.device) -> None:
    """`memory` is an argument so that it outlives this call. Kernels may still be reading it."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
    _addresses.discard(address)


class _Pinned:
    """The tensor that torch makes of this keeps it alive."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def on_host(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of a dense tensor, with its strides, whose `device` is a GPU."""
    size = -(-tensor.nbytes // PAGE) * PAGE  # torch's own pinned allocator would round it up to a power of two.
    memory = torch.from_numpy(np.empty(size + PAGE, np.uint8))  # numpy asks for huge pages, which pin twice as fast.
    memory = memory[-memory.data_ptr() % PAGE :][:size]
    memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)
    pinned = _Pinned(address := memory.data_ptr(), size)
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, 0))
        _addresses.add(address)
        weakref.finalize(pinned, _unpin, address, memory, device).atexit = False
        return torch.as_tensor(pinned, device=device).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def is_on_host(tensor: Tensor) -> bool:
    return bool(_addresses) and tensor.untyped_storage().data_ptr() in _addresses
