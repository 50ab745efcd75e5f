"""A decoder layer's forward, for when it is really called: in training, beneath a wrapper, or by the user."""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssDecoderLayer

from ..compile import kinds
from ..compile.modules import BoundGraph, CompiledModule
from ..compile.tracing import Input
from ..engine.plan import Plan
from ..engine.runner import Runner
from ..log import Fallback
from ..ops.moe import sum_unread
from ..passes.graph import plain_path
from ..runtime import training
from ..state import State
from . import traced, user_code
from .attention import CACHE_NAMES, cache_of, inputs_of
from .cover import compiled_to_run, cover, require_plain
from .masks import Mask, call_of
from .parts import cover_parts
from .patching import Method, replacement

ARGUMENTS = tuple(inspect.signature(GptOssDecoderLayer.forward).parameters)[1:-1]
CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)


def cover_layers(layers: nn.Module, state: State) -> None:
    for path, layer in layers.named_modules(prefix="layers"):
        if isinstance(layer, GptOssDecoderLayer):
            cover(layer, state, plain_path(path), "layer.forward")
            cover_parts(layer, state, plain_path(path))


def _is_run_again(layer: Any, mask: object) -> bool:
    """By checkpointing, during the backward. Nothing then reads the layer's result."""
    if not (type(mask) is Mask and mask.call.is_finished and layer.gradient_checkpointing and layer.training):
        return False
    return (
        torch._C._current_graph_task_id() != -1 and layer in mask.call.backbone.layers and not user_code.around(layer)
    )


def _run(layer: Any, compiled: CompiledModule, bound: BoundGraph, named: dict[str, Any], hidden: Tensor) -> Tensor:
    if type(mask := named.pop("attention_mask", None)) is Mask:  # Our own checkpoint runs this alone again.
        mask = mask.as_first_seen_by(layer)
    compiled.found.plan = compiled.found.plan or Plan([layer])
    is_unread = _is_run_again(layer, mask) and not compiled.found.has_hooked_parts
    with sum_unread() if is_unread else contextlib.nullcontext():
        return Runner(compiled.found.plan, compiled.state, named, [mask], bound=bound)(hidden)


def _checkpoints(layer: Any) -> bool:
    return layer.gradient_checkpointing and layer.training and CHECKPOINTS_IN_FORWARD and torch.is_grad_enabled()


def _fused(layer: Any, compiled: CompiledModule, named: dict[str, Any]) -> Tensor:
    inputs, mask = inputs_of(named), named.get("attention_mask")
    bound = compiled.bind(kinds.LAYER, layer, tuple(map(Input.of, inputs)))
    if checkpoints := _checkpoints(layer):
        named |= dict.fromkeys(CACHE_NAMES & named.keys())
    if torch.is_grad_enabled() and call_of(mask) and cache_of(named) is None and not compiled.found.has_hooked_parts:
        with contextlib.suppress(Fallback):
            return training.recomputed(layer, bound, named["attention_mask"], inputs, _is_run_again(layer, mask))
    del named["hidden_states"]
    run = functools.partial(_run, layer, compiled, bound)
    if checkpoints:
        return layer._gradient_checkpointing_func(lambda hidden: run(dict(named), hidden), inputs[0])
    return run(named, inputs[0])


@torch.compiler.disable
def _forward(layer: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if compiled := compiled_to_run(layer):
        if type(mask := kwargs.get("attention_mask")) is Mask:
            kwargs["attention_mask"] = mask.as_first_seen_by(layer)
        try:
            require_plain(layer, stock)
            return _fused(layer, compiled, dict(zip(ARGUMENTS, args, strict=False), **kwargs))
        except Fallback as reason:
            compiled.runs_as_python(str(reason), exact=True)
            cover_parts(layer, compiled.state, compiled.path)
    return stock(*args, **kwargs)


@replacement("layer.forward")
def forward(layer: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if not traced.serves(kwargs.get("attention_mask")):
        return _forward(layer, stock, *args, **kwargs)
    named = dict(zip(ARGUMENTS, args, strict=False), **kwargs)
    checkpoints = _checkpoints(layer)
    result = traced.layer_result(layer, stock, named, layer._gradient_checkpointing_func if checkpoints else None)
    return stock(*args, **kwargs) if result is None else result
