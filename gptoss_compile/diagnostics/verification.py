"""`verify`: each fused op against stock and against fp32, on the model's own weights, one layer at a time."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .. import legacy
from ..hf.cover import as_stock
from ..hf.layers import cover_layers
from ..hf.parts import cover_parts
from ..hf.views import real_config
from ..ops.packed import Packed
from ..passes.fusion import Outcome
from ..passes.stock import ATTENTION_IMPLEMENTATION
from ..state import Kept, State, parts_of, required_state
from ..weights.experts import experts_of
from .accuracy import allowed_error, median_error

OPS = {"attention": "sink_attention", "norm": "add_rms_norm", "experts": "mxfp4_moe"}
Call = tuple[tuple[Any, ...], dict[str, Any], Any]  # A module's arguments and its first result.


@dataclass(frozen=True)
class Check:
    module: str
    pass_name: str
    op: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        what = f"{self.op} from the {self.pass_name} pass" if self.op else "the whole forward"
        return f"{self.module}: {what} has the error {self.error:.2e}, where {self.allowed:.2e} is allowed"


@dataclass(frozen=True)
class Verification:
    """True if every check passed."""

    checks: list[Check]

    @property
    def first_failure(self) -> Check | None:
        return next((check for check in self.checks if not check.ok), None)

    def __bool__(self) -> bool:
        return self.first_failure is None

    def __repr__(self) -> str:
        if self.first_failure:
            return f"Failed at {self.first_failure}"
        closest = max(self.checks, key=lambda check: check.error / max(check.allowed, 1e-30))
        return f"All {len(self.checks)} checks meet the accuracy rule. The closest is {closest}"


def _widened(value: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, value)


def _wide(weight: Tensor) -> Tensor:
    return Packed(weight.blocks, weight.scales, torch.float32) if isinstance(weight, Packed) else weight.float()


def _in_fp32(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Only this module's weights are widened, and only for the call."""
    weights = {name: _wide(weight.detach()) for name, weight in module.named_parameters()}
    with as_stock(), contextlib.ExitStack() as undo:
        for experts in experts_of(module):  # Their loop expands one expert at a time, where the others expand all.
            undo.callback(setattr, experts, "config", experts.config)
            experts.config = copy.copy(real_config(experts))
            experts.config._experts_implementation = "eager"
        return torch.func.functional_call(module, weights, _widened(args), _widened(kwargs))


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _stock_calls(backbone: Any, inputs: dict[str, Any]) -> dict[nn.Module, Call]:
    calls: dict[nn.Module, Call] = {}
    watched = [(layer, layer.self_attn, layer.mlp.experts) for layer in backbone.layers]
    with contextlib.ExitStack() as hooks, as_stock():
        for module in (backbone, *itertools.chain(*watched)):
            hooks.enter_context(
                module.register_forward_hook(
                    lambda m, *call: calls.update({m: (*call[:2], _first(call[2]))}), with_kwargs=True
                )
            )
        backbone(**inputs)
    return calls


def _op_checks(backbone: Any, calls: dict[nn.Module, Call], real: Tensor, state: State) -> Iterator[Check]:
    for number, layer in enumerate(backbone.layers):
        cover_parts(layer, state, f"layers.{number}")
        summands = calls[layer.self_attn][2], calls[layer][0][0]
        for name, part, args, kwargs in (
            ("attention", "self_attn", *calls[layer.self_attn][:2]),
            ("norm", "post_attention_layernorm", (summands[1] + summands[0],), {}),
            ("experts", "mlp.experts", *calls[layer.mlp.experts][:2]),
        ):
            module, path = layer.get_submodule(part), f"layers.{number}.{part}"
            ours, outcomes = _first(module(*args, **kwargs)), state.log.ran.get(path, "")
            if Outcome(name, path, "fused") in list(outcomes):
                if name == "norm":  # A layer's graph has the add in the op.
                    ours = torch.ops.gptoss.add_rms_norm(*summands, module.weight, module.variance_epsilon)[0]
                with as_stock():
                    results = ours, _first(module(*args, **kwargs)), _first(_in_fp32(module, *args, **kwargs))
                yield _check(path, name, *(x.flatten(0, -2)[real] for x in results))


def _check(module: str, pass_name: str, ours: Tensor, stock: Tensor, exact: Tensor) -> Check:
    allowed = allowed_error(median_error(stock, exact), stock.dtype)
    return Check(module, pass_name, OPS.get(pass_name, ""), median_error(ours, exact), allowed)


def verify(model: nn.Module, inputs: Tensor | Mapping[str, Any]) -> Verification:
    """Check an optimized model on token ids [B, L], or on a tokenizer's output. A hundred tokens or more are best.

    Each op gets the inputs that it has in a stock run, so the first check that fails names the cause.
    """
    outer, backbone = parts_of(model)
    legacy.upgrade(outer)
    state = required_state(backbone)
    given = {"input_ids": inputs} if isinstance(inputs, Tensor) else dict(inputs)
    arguments = {
        name: given[name].to(backbone.device)
        for name in ("input_ids", "attention_mask", "position_ids")
        if name in given
    }
    if "input_ids" not in arguments or arguments["input_ids"].dim() != 2 or not arguments["input_ids"].numel():
        raise ValueError("verify needs input_ids of the shape [batch, length], with at least one token")
    real = arguments.get("attention_mask", torch.ones_like(arguments["input_ids"])).flatten() != 0
    arguments |= {"use_cache": False, "return_dict": True}
    modes = {module: module.training for module in backbone.modules()}
    chosen, backbone.config._attn_implementation = backbone.config._attn_implementation, ATTENTION_IMPLEMENTATION
    try:
        with torch.no_grad():
            calls = _stock_calls(backbone.eval(), arguments)
            trial = State(replace(state.options, invariant=False), state.original)  # The ops get stock's masks.
            checks = list(_op_checks(backbone, calls, real, trial))
            exact = calls[backbone.layers[0]][0][0]
            for layer in backbone.layers:
                exact = _in_fp32(layer, exact, **calls[layer][1])
            results = backbone(**arguments)[0], calls[backbone][2], _in_fp32(backbone.norm, exact)
    finally:
        backbone.config._attn_implementation, state.kept = chosen, Kept()
        cover_layers(backbone.layers, state)
        for module, training in modes.items():
            module.training = training
    return Verification([*checks, _check("model", "", *(x.flatten(0, -2)[real] for x in results))])
