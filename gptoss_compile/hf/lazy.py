"""A tensor that computes its values only if something reads them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Lazy(Tensor):
    """Once it is `built`, it may have been changed."""

    make: Callable[[], Tensor]
    built: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Self:
        self: Any = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.make, self.built = make, None
        return self

    def __init__(self, *_: object) -> None:
        pass

    def build(self) -> Tensor:
        if self.built is None:
            with torch.no_grad():
                self.built = self.make()
        return self.built

    def peek(self) -> Tensor:
        """Its values, for code that only reads them."""
        with torch.no_grad():
            return self.make() if self.built is None else self.built

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.peek().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.peek().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.peek())

    def tolist(self) -> list[Any]:
        return self.peek().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.build().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Lazy, lambda lazy: lazy.build(), (args, kwargs or {}))
        return op(*args, **kwargs)
