"""Everything outside a module that some code looks up: globals, attributes of packages and classes, and registries.

It is derived from the names in the code itself, so nobody keeps a list of what could be patched.
"""

import gc
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType

import torch
from torch._C._dynamo.guards import dict_version
from transformers.utils.generic import GeneralInterface

from ..hf import user_code
from ..log import require

Namespace = dict[str, object]
# Calls and operators reach these with no name in the code.
IMPLICIT = {"forward", "__call__", *(name for name in vars(torch._C.TensorBase) if name.startswith("__"))}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names_in(code: CodeType) -> set[str]:
    """Strings count, for `getattr` and for registries."""
    return {name for each in _nested(code) for name in (*each.co_names, *each.co_consts) if isinstance(name, str)}


def code_under(*functions: object) -> set[CodeType]:
    """The code of these functions, of their decorators, and of the functions of the same file that they name."""
    found, queue = set[CodeType](), list(functions)
    for function in queue:
        if inspect.isfunction(function) and (code := function.__code__) not in found:
            found.add(code)
            named = map(function.__globals__.get, _names_in(code))
            queue += [x for x in named if inspect.isfunction(x) and x.__globals__ is function.__globals__]
            queue.append(getattr(function, "__wrapped__", None))
    return found


def _namespace(owner: type | ModuleType) -> Namespace:
    """A class shows only a view of its dictionary, which has no version."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)


class Reads:
    """What `codes` find under each of their names now. `classes` are those of the objects that they are given."""

    def __init__(self, codes: Iterable[CodeType], classes: Iterable[type], names: Iterable[str] = ()) -> None:
        modules = {code: user_code.library_module(code.co_filename) for code in codes}
        modules = {code: name for code, name in modules.items() if name in sys.modules and "gptoss_compile" not in name}
        self.names = {*IMPLICIT, *names}.union(*map(_names_in, modules))
        owners: list[type | ModuleType] = [sys.modules[name] for name in sorted({*modules.values()})]
        owners += [base for kind in (*classes, torch.Tensor) for base in kind.__mro__[:-1]]
        self.namespaces: dict[str, Namespace] = {}
        for owner in owners:
            if owner.__name__ not in self.namespaces:
                self.namespaces[owner.__name__] = namespace = _namespace(owner)
                for name, value in self._found_in(namespace).items():
                    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in user_code.LIBRARIES:
                        owners.append(value)
                    elif isinstance(value, GeneralInterface):
                        self.namespaces |= {name: value._global_mapping, f"{name}.local": value._local_mapping}
        self.found = [*map(self._found_in, self.namespaces.values())]
        self.versions = [*map(dict_version, self.namespaces.values())]
        self.held, self.foreign = True, self._foreign(self.found)

    def _found_in(self, namespace: Namespace) -> Namespace:
        return {name: namespace[name] for name in self.names & namespace.keys()}

    def _foreign(self, found: list[Namespace]) -> str:
        for owner, values in zip(self.namespaces, found, strict=True):
            for name, value in values.items():
                if callable(value) and not user_code.is_library_callable(value):
                    return f"{owner}.{name} is patched"
        return ""

    def hold(self) -> bool:
        """Whether each name still finds the same object. `foreign` then says which finds user code, if any does."""
        if (versions := [*map(dict_version, self.namespaces.values())]) != self.versions:
            now = [*map(self._found_in, self.namespaces.values())]
            self.held = all(
                old.keys() == new.keys() and all(old[name] is new[name] for name in old)
                for old, new in zip(self.found, now, strict=True)
            )
            self.foreign, self.versions = self._foreign(now), versions
        return self.held


class StockCode:
    """Stock functions that do not run on a fast path, because our own code stands in for them."""

    def __init__(self, *functions: tuple[type | ModuleType, str], names: Iterable[str] = ()) -> None:
        self.functions, self.names = functions, [*names, *(name for _, name in functions)]
        self.reads: Reads | None = None

    def _read(self) -> Reads:
        codes = code_under(*(getattr(owner, name) for owner, name in self.functions))
        return Reads(codes, [owner for owner, _ in self.functions if isinstance(owner, type)], self.names)

    def check(self) -> Reads:
        """Raises `Fallback` while any of it is patched. The result stays the same object while nothing changes."""
        if self.reads is None or not (self.reads.hold() or self.reads.foreign):
            self.reads = self._read()
        require(not self.reads.foreign, self.reads.foreign)
        return self.reads
