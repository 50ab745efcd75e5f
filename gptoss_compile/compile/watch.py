"""Noticing, in microseconds, that anything about a module has changed but the values of its weights.

Dynamo's guards would do that in a millisecond, which is too long to spend on each layer of each token.
"""

import operator
from collections.abc import Iterable, Sequence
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
    """Over these modules and not their children, and the hooks on `hooked`. `containers` are compared by value."""

    def __init__(
        self, modules: Sequence[nn.Module], hooked: Iterable[nn.Module], containers: Iterable[Any] = ()
    ) -> None:
        dicts = [vars(modeling_gpt_oss), *map(vars, modules)]
        dicts += [own for module in modules for own in (module._modules, module._parameters, module._buffers)]
        dicts += [vars(config) for module in modules if (config := real_config(module))]
        dicts += [getattr(module, name) for module in hooked for name in user_code.HOOKS]
        tensors = [x for each in modules for x in (each._parameters | each._buffers).values() if x is not None]
        dicts += [vars(tensor) for tensor in tensors if hasattr(tensor, "__tensor_flatten__")]
        settings = [vars(module)[name] for module in filter(adapters.is_lora, modules) for name in adapters.SETTINGS]
        dicts += [each for each in settings if isinstance(each, dict)]
        self.modules, self.dicts = modules, [*{id(each): each for each in dicts if each}.values()]
        self.empty = [each for each in dicts if not each]  # Most are, and that is quicker to ask than a version.
        self.others: list[Any] = [*map(vars, set(map(type, modules))), *containers]
        self.others += [each for each in settings if isinstance(each, list)]
        self.copies = [each.copy() for each in self.others]
        self.parts = [part for tensor in tensors for part in parts_of(tensor)]
        self.facts = self._facts()

    def _facts(self) -> list[Any]:
        """A weight that is given another view of its own memory keeps its address."""
        parts, base = self.parts, torch._C.TensorBase
        layouts = *map(base.data_ptr, parts), *map(_size, parts), *map(base.is_contiguous, parts)
        return [layouts, *map(dict_version, self.dicts), *map(type, self.modules)]

    def changed(self) -> bool:
        return any(self.empty) or self._facts() != self.facts or self.others != self.copies
