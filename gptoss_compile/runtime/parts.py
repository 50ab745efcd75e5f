"""The forwards of a layer's parts, for when user code inside the layer makes it run as Python, and of norm and head."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from ..compile import kinds
from ..compile.graphs import Input
from ..compile.units import Bound, Unit
from ..hf import adapters
from ..hf.views import IMPLEMENTATION, ConfigView, real_config
from ..passes.graph import plain_path
from ..state import State
from . import attention as self_attention
from .cover import OTHER_ARGUMENTS, are_plain, cover, obstacle, unit_of

KINDS: dict[type, kinds.Kind] = {
    gpt_oss.GptOssAttention: kinds.ATTENTION,
    gpt_oss.GptOssMLP: kinds.MLP,
    gpt_oss.GptOssTopKRouter: kinds.ROUTER,
    gpt_oss.GptOssExperts: kinds.EXPERTS,
    gpt_oss.GptOssRMSNorm: kinds.NORM,
    nn.Linear: kinds.HEAD,
}
SIGNATURES = {kinds.MLP: (1, 2), kinds.ROUTER: (1, 3), kinds.EXPERTS: (3, 1), kinds.NORM: (1, 1), kinds.HEAD: (1, 1)}


def cover_parts(root: Any, state: State, path: str) -> None:
    """Done when they are first needed, since peft and users add and replace modules at any time."""
    for name, child in root.named_children():
        inner, kind = plain_path(f"{path}.{name}"), KINDS.get(type(adapters.base_of(child)))
        if kind in (None, kinds.HEAD):
            cover_parts(child, state, inner)
        else:
            cover(child, state, inner, self_attention.forward if kind is kinds.ATTENTION else forward)


def _run(module: Any, unit: Unit, reason: str, args: tuple[Any, ...]) -> Any:
    """The graph's results, or None if the stock code must run."""
    kind = KINDS.get(type(adapters.base_of(module)), kinds.EXPERTS)
    inputs, outputs = SIGNATURES[kind]
    if not reason and (len(args) != inputs or not are_plain(*args)):
        reason = OTHER_ARGUMENTS
    bound = reason or unit.bind(kind, module, tuple(map(Input.of, args)))
    if isinstance(bound, Bound):
        unit.state.log.ran[unit.path] = bound.outcomes
        results = bound(*args)
        return results[0] if outputs == 1 else results[:outputs]
    comes_back = isinstance(vars(module).get("config"), ConfigView) and bool(reason)
    unit.runs_as_python(bound, exact=kind is kinds.MLP or comes_back)
    cover_parts(module, unit.state, unit.path)
    return None


def forward(module: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Behind each part that takes tensors alone."""
    if unit := unit_of(module):
        reason = OTHER_ARGUMENTS if kwargs else obstacle(module, stock)
        if (results := _run(module, unit, reason, args)) is not None:
            return results
    return stock(*args, **kwargs)


def _experts(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    if (unit := unit_of(module)) and (
        result := _run(module, unit, OTHER_ARGUMENTS if kwargs else "", args)
    ) is not None:
        return result
    chosen = real_config(module)._experts_implementation
    return ALL_EXPERTS_FUNCTIONS.get_interface(chosen, type(module).forward.__wrapped__)(module, *args, **kwargs)


ExpertsInterface.register(IMPLEMENTATION, _experts)
