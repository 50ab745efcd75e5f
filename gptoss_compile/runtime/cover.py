"""Putting our forward on a module, and deciding when it stands aside."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from ..compile.units import Unit
from ..hf import user_code
from ..hf.overrides import is_inherited, override
from ..hf.views import ConfigView, real_config
from ..state import State

UNIT = "_gptoss_unit"
OTHER_ARGUMENTS = "it was called with other arguments than stock gives it"
_as_stock = contextvars.ContextVar("as_stock", default=False)


@contextmanager
def as_stock() -> Iterator[None]:
    """Meanwhile, optimized models run their stock code on this thread."""
    token = _as_stock.set(True)
    try:
        yield
    finally:
        _as_stock.reset(token)


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def stands_aside() -> bool:
    """An export, a graph that someone else compiles of a part, `torch.func` and forward-mode AD get the stock code."""
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return True
    return _as_stock.get() or is_transformed()


def unit_of(module: Any) -> Unit | None:
    """None too if the model was restored while a wrapper held on to our forward."""
    return None if stands_aside() else vars(module).get(UNIT)


def cover(module: Any, state: State, path: str, function: Callable[..., Any]) -> None:
    """Make the module a unit, unless it is one. A wrapper that was there first keeps our forward from running."""
    unit = vars(module).get(UNIT)
    if unit is None:
        override(module, "forward", function)
        if isinstance(module, gpt_oss.GptOssExperts) and not user_code.has_stock_forward(module):
            module.config = ConfigView(module.config, "_experts_implementation")  # It comes back beneath the wrapper.
    if unit is None or unit.state is not state or unit.path != path:
        vars(module)[UNIT] = Unit(state, path)


def uncover(model: nn.Module) -> None:
    """Where a wrapper holds on to our forward, that stays, and stands aside until the module is a unit again."""
    for module in model.modules():
        vars(module).pop(UNIT, None)
        if isinstance(vars(module).get("config"), ConfigView):
            module.config = real_config(module)


def are_plain(*inputs: Any) -> bool:
    return all(type(x) in (Tensor, nn.Parameter) and x.numel() for x in inputs)


def obstacle(module: Any, stock: Any) -> str:
    if module._modules and any(user_code.GLOBAL_HOOKS):
        return "there are global module hooks"
    return "" if is_inherited(module, stock) else "it has a wrapped forward"
