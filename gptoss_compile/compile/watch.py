"""Noticing, in microseconds, that anything about a module has changed but the values of its weights.

Dynamo's guards would do that in a millisecond, which is too long to spend on each layer of each token.
"""

import itertools
import operator
from typing import Any

import torch
from torch import nn
from transformers.models.gpt_oss import modeling_gpt_oss

from ..hf import adapters, user_code
from ..hf.views import real_config
from .stand_in import parts_of

_dtype = operator.attrgetter("dtype")


class Watch:
    """The module's own hooks are left out: they run outside its forward."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = modules = list(root.modules())
        self.holders: list[Any] = [own for module in modules for own in (module._parameters, module._buffers) if own]
        tensors = [tensor for own in self.holders for tensor in own.values() if tensor is not None]
        self.holders += [vars(tensor) for tensor in tensors if hasattr(tensor, "__tensor_flatten__")]
        self.parts = [part for tensor in tensors for part in parts_of(tensor)]
        self.held, self.facts = self._held(), self._facts()
        live = [vars(modeling_gpt_oss), *map(vars, set(map(type, modules))), *map(vars, modules)]
        live += [vars(config) for module in modules if (config := real_config(module))][:1]
        live += [module._modules for module in modules]
        live += [getattr(module, name) for module in modules[1:] for name in user_code.HOOKS]
        live += [vars(module)[name] for module in filter(adapters.is_lora, modules) for name in adapters.SETTINGS]
        self.empty = [container for container in live if not container]
        self.live = [container for container in live if container and not isinstance(container, str)]
        self.copies = [container.copy() for container in self.live]

    def _held(self) -> list[Any]:
        return [*itertools.chain.from_iterable(map(dict.values, self.holders))]

    def _facts(self) -> list[Any]:
        """A weight that is given another view of its own memory keeps its address."""
        parts, base = self.parts, torch._C.TensorBase
        layouts = *map(base.data_ptr, parts), *map(base.numel, parts), *map(base.is_contiguous, parts)
        return [layouts, *map(_dtype, parts), *map(type, self.modules)]

    def changed(self) -> bool:
        """Tensors are compared by identity first, since `==` would compare their values."""
        held = self._held()
        if any(self.empty) or len(held) != len(self.held) or not all(map(operator.is_, held, self.held)):
            return True
        try:
            return self.live != self.copies or self._facts() != self.facts
        except (RuntimeError, ValueError):  # An attribute that is a tensor or an array was replaced.
            return True
