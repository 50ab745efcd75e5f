"""The causal LM's forward. One step of a caller's own loop goes to the `Engine`, and all else to the stock code.

The step's CUDA graph is replayed first, and the model is checked while the device works. If it has changed, the step
has only written a slot that the cache does not count.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from ..hf.overrides import is_inherited
from ..passes.stock import CACHE_ARGUMENT
from ..runtime import loss
from ..runtime.attention import cache_of
from ..runtime.batch import Batch, Numbers, table_of
from ..runtime.call import extent
from ..runtime.cover import stands_aside
from ..runtime.model import cover_head
from ..runtime.warm_up import warm_up
from ..state import State, state_of
from .conditions import NeedsStockLoop
from .engine import Engine, NotCaptured
from .step import Step, taps_for

POSITIONAL = ("input_ids", "attention_mask", "position_ids")
CONSUMED = {*POSITIONAL, "cache", "past_key_values", "inputs_embeds", "labels", "logits_to_keep", "return_dict"}
UNDERSTOOD = CONSUMED - {"inputs_embeds", "labels"} | {"use_cache", "output_hidden_states"}
RECORDED = ("output_attentions", "output_router_logits")
KEPT = "own loop"


class Tokens(NamedTuple):
    """One for each row of a cache."""

    ids: Tensor
    positions: Numbers
    table: Numbers
    cache: Any
    output_hidden_states: Any


def _are_ids(x: Any, *shapes: tuple[int, int]) -> bool:
    return type(x) is Tensor and x.dtype == torch.int64 and x.shape in shapes


def _read(config: Any, state: State, named: dict[str, Any]) -> Tokens | None:
    """None unless the call is such a step."""
    (ids, mask, positions), cache = map(named.get, POSITIONAL), cache_of(named)
    if torch.is_grad_enabled() or type(cache) is not DynamicCache or type(ids) is not Tensor or ids.dim() != 2:
        return None
    if not ((rows := len(ids)) and _are_ids(ids, (rows, 1)) and (past := int(cache.get_seq_length()))):
        return None
    if not all(
        name in UNDERSTOOD or value is None or (value is False and name in RECORDED) for name, value in named.items()
    ):
        return None
    kept, as_dict = named.get("logits_to_keep", 0), named.get("return_dict")
    if not (type(kept) is int and kept >= 0 and (config.return_dict if as_dict is None else as_dict)):
        return None
    if ids.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    if any(named.get(name, getattr(config, name, None)) for name in RECORDED):
        return None
    if mask is not None and not (type(mask) is Tensor and mask.shape == (rows, past + 1)):
        return None
    if positions is None and mask is not None and state.options.invariant:  # They then follow the mask.
        return None
    if not (positions is None or _are_ids(positions, (rows, 1), (1, 1))) or not (found := extent(mask, past + 1)):
        return None
    numbers = np.full(rows, past if positions is None else positions.cpu().numpy()[:, 0])
    table = table_of(np.arange(rows), past, np.ones(rows, np.int64), *found)
    return Tokens(ids[:, 0], numbers, table, cache, named.get("output_hidden_states", config.output_hidden_states))


def _start(engine: Engine, tokens: Tokens, captured: bool) -> Step | None:
    rows, taps = len(tokens.ids), taps_for(engine, tokens.output_hidden_states)
    layers = engine.adopt(tokens.cache, rows, 1)
    if not (layers and tokens.ids.device == engine.like.device):
        return None
    if not captured:
        warm_up(engine.model.model, engine.state, engine.like, [(rows, 1)], True, engine.model.lm_head)
    batch = Batch(tokens.table, 1, layers, engine.like, engine.state.options.invariant)
    return Step(engine, batch, engine.run(batch, tokens.ids, tokens.positions, None, taps, captured))


def _own_loop_step(model: Any, state: State, named: dict[str, Any]) -> Any:
    if not (tokens := _read(model.config, state, named)):
        return None
    last = state.kept.pop(KEPT, None)
    last, step = last if last and last.model is model else None, None
    with contextlib.suppress(NotCaptured, NeedsStockLoop):
        step = _start(last, tokens, captured=True) if last and last.may_run_ahead() else None
    try:
        engine = state.kept[KEPT] = last.renewed() if last else Engine(model, state).held()
        if not (step and engine.identity == step.engine.identity):
            step = _start(engine, tokens, captured=False)
    except NeedsStockLoop:
        return None
    if step is None:
        return None
    arguments = {}
    if engine.cut:
        arguments = {name: named[name] for name in named.keys() - CONSUMED}
        use_cache = model.config.use_cache if named.get("use_cache") is None else named["use_cache"]
        arguments |= {CACHE_ARGUMENT: tokens.cache, "position_ids": named.get("position_ids"), "use_cache": use_cache}
    logits, states = step.finish(named.get("attention_mask"), arguments, named.get("logits_to_keep", 0))
    return MoeCausalLMOutputWithPast(logits=logits, hidden_states=states, **{CACHE_ARGUMENT: tokens.cache})


def forward(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if stands_aside() or (state := state_of(model.model)) is None:
        return stock(*args, **kwargs)
    with state.log.call():
        named = dict(zip(POSITIONAL, args, strict=False), **kwargs)
        is_plain = len(named) == len(args) + len(kwargs) and is_inherited(model, stock)
        if is_plain and (outputs := _own_loop_step(model, state, named)):
            return outputs
        cover_head(model.lm_head, state)
        labels = kwargs.get("labels", args[5] if len(args) > 5 else None)
        if state.options.loss_only and model.training and labels is not None:
            return loss.forward(model, stock, *args, **kwargs)
        return stock(*args, **kwargs)
