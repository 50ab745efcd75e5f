"""Noticing, in microseconds, that anything about a module has changed but the values of its weights.

Dynamo's guards would do that in a millisecond, which is too long to spend on each layer of each token.
"""

import operator
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version
from transformers.models.gpt_oss import modeling_gpt_oss

from ..hf import adapters, user_code
from ..hf.views import real_config
from .stand_in import parts_of

_size = operator.attrgetter("nbytes")


class Watch:
    """The module's own hooks are left out: they run outside its forward."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = modules = list(root.modules())
        self.dicts = [vars(modeling_gpt_oss), *map(vars, modules)]
        self.dicts += [own for module in modules for own in (module._modules, module._parameters, module._buffers)]
        self.dicts += [vars(config) for module in modules if (config := real_config(module))]
        self.dicts += [getattr(module, name) for module in modules[1:] for name in user_code.HOOKS]
        tensors = [*root.parameters(), *root.buffers()]
        self.dicts += [vars(tensor) for tensor in tensors if hasattr(tensor, "__tensor_flatten__")]
        settings = [vars(module)[name] for module in filter(adapters.is_lora, modules) for name in adapters.SETTINGS]
        self.dicts += [each for each in settings if isinstance(each, dict)]
        self.others: list[Any] = [
            *map(vars, set(map(type, modules))),
            *(each for each in settings if isinstance(each, list)),
        ]
        self.copies = [each.copy() for each in self.others]
        self.parts = [part for tensor in tensors for part in parts_of(tensor)]
        self.facts = self._facts()

    def _facts(self) -> list[Any]:
        """A weight that is given another view of its own memory keeps its address."""
        parts, base = self.parts, torch._C.TensorBase
        layouts = *map(base.data_ptr, parts), *map(_size, parts), *map(base.is_contiguous, parts)
        return [layouts, *map(dict_version, self.dicts), *map(type, self.modules)]

    def changed(self) -> bool:
        return self._facts() != self.facts or self.others != self.copies
