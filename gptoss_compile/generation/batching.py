"""transformers' continuous batching, on the graph of the generation step.

The manager is stock's. It changes its model's attention implementation for as long as it lives, so it gets a shallow
copy with a config of its own, and the model stays usable meanwhile.
"""

import copy
import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from transformers import ContinuousBatchingConfig
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from ..diagnostics.log import NotFusedError
from ..hf.overrides import override
from ..state import required_state
from .decoder import engine_of
from .paging import Layout
from .pools import LAYER_KINDS
from .request import NeedsStockLoop, check_model
from .step import Keys, Step

ATTENTION = "paged|gptoss_flash"  # For a name with "flash" in it, the manager builds no masks and uses CUDA graphs.
KV_PADDING = 1 << 18  # The manager captures a graph for each multiple of this. Our kernels never read the padding.
LAYOUT = "_gptoss_compile_layout"
KEPT_MANAGER = "_cached_continuous_batching_manager"


def _with_attention_as_argument(step: Step) -> Step:
    """The step with one more argument, last: the function to call in place of `sink_attention`."""
    graph = copy.deepcopy(step.graph.graph)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        attend = graph.placeholder("attend")
    for node in graph.find_nodes(op="call_function", target=torch.ops.gptoss.sink_attention):
        node.target, node.args, node.kwargs = operator.call, (attend, *node.args[:5]), {}
    return replace(step, graph=GraphModule(step.graph, graph))


def _forward(step: Step, input_ids: Tensor, position_ids: Tensor, cache: Any, **batch: Any) -> Any:
    """The graph stores each layer's new keys and values in one scratch cache, from which they go to their pages."""
    config, layout = step.model.config, getattr(cache, LAYOUT, None)
    shape = 2, 1, config.num_key_value_heads, input_ids.shape[1], config.head_dim
    scratch = input_ids.new_empty(shape, dtype=step.model.dtype)
    if layout is None:  # The manager only wants to see the shapes of the keys and values.
        return [cache.update(*scratch, layer, {}) for layer in range(config.num_hidden_layers)]
    positions, layers = position_ids.long(), iter(layout.layers)
    tables = layout.tables(positions[0], batch["cu_seq_lens_q"], batch["read_index"])

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor:
        group, keys, values = next(layers)
        result = torch.ops.gptoss._paged_attention(q, k, v, sinks, scale, keys, values, *tables[group])
        for pages, new in ((keys, k), (values, v)):  # Afterwards, because a ring loses keys that were still needed.
            pages.index_copy_(0, batch["write_index"][group], new[0].transpose(0, 1))
        return result

    slots = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    keys = dict.fromkeys(LAYER_KINDS, Keys(slots, slots, slots))
    caches = dict.fromkeys(LAYER_KINDS, itertools.repeat(scratch))
    step = replace(step, arguments=[*step.arguments, attend])
    return MoeCausalLMOutputWithPast(logits=step(input_ids, positions, batch["logits_to_keep"].long(), keys, caches))


def _build_processor(manager: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    processor = stock(*args, **kwargs)
    layout = Layout(processor.cache, manager.model.config.num_hidden_layers)
    vars(processor.cache).update({LAYOUT: layout, "extend_read_and_write_indices": layout.list_pages})
    if manager.model.device.type == "cuda":
        override(processor, "reset", _reset_alone)
    return processor


def _reset_alone(processor: Any, stock: Callable[[], None]) -> None:
    """transformers 5.17 clears its buffers on a stream that is not ordered with the warm-up or the next batch."""
    torch.cuda.synchronize(processor.model_device)
    stock()
    torch.cuda.synchronize(processor.model_device)


def _view_of(model: Any) -> Any:
    view = copy.copy(model)
    view.config = copy.deepcopy(model.config)
    view.config._attn_implementation = ATTENTION
    return view


def start(
    model: Any,
    stock: Callable[..., Any],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Behind `init_continuous_batching`."""
    state = required_state(model.model)
    with state.log.call():
        try:
            check_model(model.eval())
            step = engine_of(model, state).tracer.bind(model)
        except (NeedsStockLoop, NotFusedError) as reason:
            if state.options.strict and isinstance(reason, NotFusedError):
                raise
            state.log.loop = f"continuous batching on stock's attention, because {reason}"
            state.log.warn_once(state.log.loop)
            return stock(generation_config, continuous_batching_config, *args, **kwargs)
    state.log.loop = "continuous batching, on the generation step"
    identity, view = state.compiled.get("batching", (None, None))
    if identity != step.identity:  # A kept manager's CUDA graphs would be stale.
        stop(model, lambda: None)
    if not hasattr(view, KEPT_MANAGER):
        view = _view_of(model)
        view.forward = functools.partial(_forward, _with_attention_as_argument(step))
        view._supports_logits_to_keep = lambda: True
        state.compiled["batching"] = step.identity, view
    embedded = getattr(generation_config or model.generation_config, "continuous_batching_config", None)
    config = copy.copy(continuous_batching_config or embedded or ContinuousBatchingConfig())
    config.use_cuda_graph = step.capturable and (True if config.use_cuda_graph is None else config.use_cuda_graph)
    config.kv_padding_interval_size = config.kv_padding_interval_size or KV_PADDING
    config.default_compile_level, config.varlen_compile_config, config.decode_compile_config = 0, None, None
    manager = type(model).init_continuous_batching(view, generation_config, config, *args, **kwargs)
    if manager is not getattr(view, KEPT_MANAGER, None):
        builder = "_build_cache_and_batch_processor"  # transformers 5.17 lacks it.
        override(manager, builder if hasattr(manager, builder) else "_create_batch_processor", _build_processor)
    return manager


def stop(model: Any, stock: Callable[[], None]) -> None:
    """Behind `destroy_cached_continuous_batching_manager`."""
    _, view = required_state(model.model).compiled.pop("batching", (None, None))
    if view is not None:
        type(model).destroy_cached_continuous_batching_manager(view)
    stock()
