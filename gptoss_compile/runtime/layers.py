"""A decoder layer's forward: its graph, alone or with the layers after it as one CUDA graph, or else the stock code.

Stock's loop still calls every layer, so hooks and wrappers on layers are plain Python, and see stock's arguments. A
CUDA graph ends before the next layer that has one. The layers that it has run then hand its result on.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssDecoderLayer

from ..compile import kinds
from ..compile.graphs import Input
from ..compile.units import Bound, Unit
from ..hf import user_code
from ..hf.overrides import is_overridden
from ..ops.moe import sum_unread
from ..passes.graph import plain_path
from ..state import State
from . import training
from .attention import attend_for, attention_inputs, cache_of, why_stock_attention
from .batch import Batch
from .call import Call
from .cover import OTHER_ARGUMENTS, UNIT, cover, obstacle, unit_of
from .mask import Mask
from .parts import cover_parts
from .replay import bucket, can_replay, replays_of

ARGUMENTS = tuple(inspect.signature(GptOssDecoderLayer.forward).parameters)[1:-1]
CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)  # After transformers 5.17.
FIRST_RUN = 6  # Layers. The device starts on them while the host looks the others over.


def cover_layers(backbone: Any, state: State) -> None:
    for number, layer in enumerate(backbone.layers):
        if isinstance(layer, GptOssDecoderLayer):
            cover(layer, state, f"layers.{number}", forward)
        else:
            for path, inner in layer.named_modules(prefix=f"layers.{number}"):
                if isinstance(inner, GptOssDecoderLayer):
                    cover(inner, state, plain_path(path), forward)


def is_bare(layer: Any) -> bool:
    """Whether calling it runs our forward and nothing else."""
    return is_overridden(layer, "forward") and type(layer) is GptOssDecoderLayer and not user_code.around(layer)


def bind_run(layers: Sequence[Any], first: int, inputs: tuple[Input, ...]) -> list[Bound]:
    """The graphs of the layers from `first` on, for as long as no user code runs before, inside or between them."""
    bounds: list[Bound] = []
    for index in range(first, len(layers)):
        layer = layers[index]
        if not is_bare(layer) or layer._modules["self_attn"].layer_idx != index:
            break
        unit = vars(layer)[UNIT]
        if not isinstance(bound := unit.bind(kinds.LAYER, layer, inputs), Bound):
            break
        unit.state.log.ran[unit.path] = bound.outcomes
        bounds.append(bound)
    return bounds


def _replayed(call: Call, batch: Batch, first: int, bounds: list[Bound], inputs: Sequence[Tensor]) -> Tensor:
    tokens, indices, rows = len(batch.table), range(first, first + len(bounds)), call.shape[0]
    form = length, size, *_ = batch.form(bucket(tokens))

    def body(hidden: Tensor, cos: Tensor, sin: Tensor, numbers: Tensor) -> list[Tensor]:
        (wheres, table, _), hidden = batch.split(numbers, size), hidden[None]
        for index, bound in zip(indices, bounds, strict=True):
            hidden = bound(
                hidden, cos[None], sin[None], batch.paged(wheres, table, length, index, call.windows[index])
            )[0]
        return [hidden[0]]

    flat = [(x if x.shape[0] == rows else x.expand(rows, -1, -1)).flatten(0, 1) for x in inputs]
    key = first, form, tuple(call.windows), *(bound.identity for bound in bounds)
    numbers = batch.uploaded(size)
    graphs, sizes = replays_of(call.state, numbers.device), [size] * 3 + [len(numbers)]
    (result,) = graphs.run(key, body, [*flat, numbers], sizes, settled=True)
    for index in indices if batch.layers else ():
        batch.layers[index].advance(call.shape[1])
    return (result if size == tokens else result[:tokens]).view_as(inputs[0])


def _try_replay(layer: Any, bound: Bound, named: dict[str, Any], inputs: Sequence[Tensor]) -> Tensor | None:
    mask = named["attention_mask"]
    call, cache, index = mask.call, cache_of(named), layer.self_attn.layer_idx
    if not (bound.capturable and (batch := call.open(cache, inputs[0]))):
        return None
    in_place = index < len(call.layers) and call.layers[index] is layer and call.kinds[index] == mask.kind
    wanted = call.recorded | named
    if not in_place or wanted["output_router_logits"]:
        return None
    if bool(batch.layers) != (cache is not None) or batch.like.dtype != bound.dtype:
        return None
    bounds = [bound]
    if not wanted["output_hidden_states"] and call.turn == index and is_bare(layer):
        bounds += bind_run(call.layers[: None if index else FIRST_RUN], index + 1, tuple(map(Input.of, inputs)))
    usable = [
        each.capturable and call.kinds[n] not in call.built and (cache is None or call.is_resident(n))
        for n, each in enumerate(bounds, index)
    ]
    if not (bounds := bounds[: [*usable, False].index(False)]):
        return None
    result = _replayed(call, batch, index, bounds, inputs)
    call.ahead = len(bounds) - 1
    return result


def _is_run_again(layer: Any, mask: Any) -> bool:
    """By checkpointing, during the backward. Nothing then reads the layer's result."""
    if not (type(mask) is Mask and mask.call.finished and layer.gradient_checkpointing and layer.training):
        return False
    return torch._C._current_graph_task_id() != -1 and layer in mask.call.layers and not user_code.around(layer)


def _may_recompute(layer: Any, call: Call, bound: Bound, named: dict[str, Any], inputs: Sequence[Tensor]) -> bool:
    """That hides the gradient of the router's logits. With trl's kind of checkpointing, they only balance the load."""
    if call.holes is not None or not training.can_recompute(bound, *inputs[1:]):
        return False
    function = layer._gradient_checkpointing_func if layer.gradient_checkpointing and layer.training else None
    balances = getattr(function, "keywords", {}).get("use_reentrant") is False
    return balances or not (call.recorded | named)["output_router_logits"]


def _run(layer: Any, unit: Unit, bound: Bound, named: dict[str, Any], cache: Any, *inputs: Tensor) -> Tensor:
    if type(mask := named.get("attention_mask")) is Mask:  # Our own checkpoint runs this alone again.
        named = named | {"attention_mask": mask.as_first_seen_by(layer)}
    with sum_unread() if _is_run_again(layer, mask) else contextlib.nullcontext():
        return bound(*inputs, attend_for(layer.self_attn, unit, named, cache))[0]


def forward(layer: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (unit := unit_of(layer)):
        return stock(*args, **kwargs)
    mask = kwargs.get("attention_mask")
    if type(mask) is Mask:
        if mask.call.ahead:
            mask.call.ahead -= 1
            return args[0]
        kwargs["attention_mask"] = mask = mask.as_first_seen_by(layer)
    named = dict(zip(ARGUMENTS, args, strict=False), **kwargs)
    inputs = attention_inputs(named)
    bound = obstacle(layer, stock) or (
        unit.bind(kinds.LAYER, layer, tuple(map(Input.of, inputs))) if inputs else OTHER_ARGUMENTS
    )
    if isinstance(bound, Bound):
        bound = why_stock_attention(layer.self_attn, named) or bound
    if inputs is None or not isinstance(bound, Bound):
        unit.runs_as_python(str(bound), exact=True)
        cover_parts(layer, unit.state, unit.path)
        return stock(*args, **kwargs)
    unit.state.log.ran[unit.path] = bound.outcomes
    checkpoints, cache = layer.gradient_checkpointing and layer.training, cache_of(named)
    own_checkpoint = checkpoints and CHECKPOINTS_IN_FORWARD and torch.is_grad_enabled()
    if type(mask) is Mask and mask.built is None and can_replay(len(mask.call.table)):
        call, window = mask.call, mask.call.window(mask.kind)
        if not torch.is_grad_enabled():
            if not checkpoints and (result := _try_replay(layer, bound, named, inputs)) is not None:
                return result
        elif (cache is None or own_checkpoint) and _may_recompute(layer, call, bound, named, inputs):
            return training.recomputed(call, bound, window, inputs, _is_run_again(layer, mask))
    if own_checkpoint:
        run = functools.partial(_run, layer, unit, bound, named, None)
        return layer._gradient_checkpointing_func(lambda hidden: run(hidden, *inputs[1:]), inputs[0])
    return _run(layer, unit, bound, named, cache, *inputs)
