"""The causal LM's forward. One step of a caller's own loop goes to the `Engine`, and all else to the stock code.

Looking every module over takes about as long as the step. So the step's CUDA graph is replayed first, and the model is
checked while the device works. If it has changed, the step has only written a slot that the cache does not count.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from ..hf.overrides import is_inherited
from ..passes.stock import CACHE_ARGUMENT
from ..runtime import loss
from ..runtime.attention import cache_of
from ..runtime.batch import Batch, table_of
from ..runtime.cache import adopt
from ..runtime.cover import stands_aside
from ..runtime.layers import is_bare
from ..runtime.model import cover_head
from ..runtime.warm_up import warm_up
from ..state import State, state_of
from .engine import Engine, NeedsStockLoop, NotCaptured

PLAIN = {"input_ids", CACHE_ARGUMENT, "past_key_values", "use_cache", "return_dict"}
RECORDED = ("output_attentions", "output_hidden_states", "output_router_logits")


def _is_step(config: Any, ids: Any, named: dict[str, Any]) -> bool:
    named = {name: value for name, value in named.items() if value is not None}  # peft passes every argument.
    if torch.is_grad_enabled() or not (named.keys() <= PLAIN and type(cache := cache_of(named)) is DynamicCache):
        return False
    if not (type(ids) is Tensor and ids.dtype == torch.int64 and ids.shape[1:] == (1,) and cache.get_seq_length()):
        return False
    return bool(named.get("return_dict", config.return_dict)) and not any(getattr(config, n, None) for n in RECORDED)


def _step(engine: Engine, ids: Tensor, cache: Any, captured: bool) -> Tensor | None:
    config, rows, past = engine.model.config, len(ids), cache.get_seq_length()
    layers = adopt(cache, engine.windows, (rows, config.num_key_value_heads, config.head_dim), engine.like, 1)
    if not (rows and layers and ids.device == engine.like.device):
        return None
    if not captured:
        warm_up(engine.model.model, engine.state, engine.like, [(rows, 1)], True, engine.model.lm_head)
    table = table_of(np.arange(rows), past, np.ones(rows, np.int64))
    batch = Batch(table, 1, layers, engine.like, engine.state.options.invariant)
    return engine.run(batch, ids[:, 0], np.full(rows, past), captured=captured)[0]


def _own_loop_step(model: Any, state: State, ids: Tensor, cache: Any) -> Any:
    """The last engine is kept with its weights' memory, which its graph may read once more."""
    (last, memory), logits = state.kept.pop("own loop", (None, None)), None
    with contextlib.suppress(NotCaptured):
        logits = last and _step(last, ids, cache, captured=True)
    try:
        engine = Engine(model, state) if last or all(map(is_bare, model.model.layers)) else None
    except NeedsStockLoop:
        return None
    if engine is None:
        return None
    if last is None or engine.identity != last.identity:
        logits, memory = None, engine.memory()
    if logits is None and (logits := _step(engine, ids, cache, captured=False)) is None:
        return None
    state.kept["own loop"] = engine, memory
    for layer in cache.layers[: len(engine.layers)]:
        layer.advance(1)
    return MoeCausalLMOutputWithPast(logits=logits[:, None], **{CACHE_ARGUMENT: cache})


def forward(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if stands_aside() or (state := state_of(model.model)) is None:
        return stock(*args, **kwargs)
    with state.log.call():
        ids: Any = args[0] if args else kwargs.get("input_ids")
        is_step = len(args) + ("input_ids" in kwargs) == 1 and _is_step(model.config, ids, kwargs)
        if is_step and is_inherited(model, stock) and (outputs := _own_loop_step(model, state, ids, cache_of(kwargs))):
            return outputs
        cover_head(model.lm_head, state)
        labels = kwargs.get("labels", args[5] if len(args) > 5 else None)
        if state.options.loss_only and model.training and labels is not None:
            return loss.forward(model, stock, *args, **kwargs)
        return stock(*args, **kwargs)
