"""transformers' continuous batching, on the layers' graphs.

The manager is stock's. It changes its model's attention implementation for as long as it lives, so it gets a shallow
copy with a config of its own, and the model stays usable meanwhile.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from ..diagnostics.log import NotFusedError
from ..hf.overrides import override
from ..runtime import memory
from ..runtime.batch import Attend
from ..runtime.warm_up import warm_up
from ..state import required_state
from .conditions import NeedsStockLoop, require
from .engine import Engine
from .paging import Layout

ATTENTION = "paged|gptoss_flash"  # For a name with "flash" in it, the manager builds no masks and uses CUDA graphs.
SPARING = 0.6  # The share of a capped or nearly full card that the manager may take. CUDA graphs need the rest.
SPARE = 1 << 30  # Bytes for what the manager does not count: cuBLAS, kernels and CUDA graphs. Stock leaves a tenth.
STOCK_BATCH = 8192  # Tokens.
LAYOUT = "_gptoss_compile_layout"
ENGINE = "_gptoss_compile_engine"
CHANGED = "the model changed while its batching manager was running. Stop the manager first, and then start another"
KEPT_MANAGER = "_cached_continuous_batching_manager"


def _forward(engine: Engine, input_ids: Tensor, position_ids: Tensor, cache: Any, **batch: Any) -> Any:
    config, layout = engine.model.config, getattr(cache, LAYOUT, None)
    if layout is None:  # The manager only wants to see the shapes of the keys and values.
        scratch = engine.like.new_empty(2, 1, config.num_key_value_heads, input_ids.shape[1], config.head_dim)
        return [cache.update(*scratch, layer, {}) for layer in range(config.num_hidden_layers)]
    positions, invariant = position_ids[0].long(), engine.state.options.invariant
    tables = layout.tables(positions, batch["cu_seq_lens_q"], batch["read_index"])

    def attend_in(layer: int) -> Attend:
        group, keys, values = layout.layers[layer]
        (table, pages), (_, size, _, window) = tables[group], layout.groups[group]
        slots = keys.transpose(0, 1), values.transpose(0, 1), layout.wheres[layer], window or 0, pages, size

        def attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
            result = torch.ops.gptoss._paged_attention(q, k, v, *rest, table, window, 0, invariant, *slots, False)
            for part, new in ((keys, k), (values, v)):  # Afterwards, because a ring loses keys that were still needed.
                part.index_copy_(0, batch["write_index"][group], new[0].transpose(0, 1))
            return result

        return attend

    (logits,) = engine.logits(input_ids[0], positions, attend_in, batch["logits_to_keep"].long())
    return MoeCausalLMOutputWithPast(logits=logits[None])


def _check_model(view: Any, processor: Any, stock: Callable[[], bool]) -> bool:
    """Behind `prepare_next_batch`, since a CUDA graph of the manager's runs none of our Python."""
    if has_work := stock():
        try:
            engine = vars(view)[ENGINE].renewed()
        except NeedsStockLoop as reason:
            raise RuntimeError(f"{CHANGED}: {reason}") from None
        if engine.identity != vars(view)[ENGINE].identity:
            raise RuntimeError(CHANGED)
        vars(view)[ENGINE] = engine
    return has_work


def _build_processor(manager: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    processor = stock(*args, **kwargs)
    if hasattr(processor.cache, LAYOUT):  # transformers 5.17 comes here at each start, with the processor that it has.
        return processor
    override(processor, "prepare_next_batch", functools.partial(_check_model, manager.model))
    layout = Layout(processor.cache, manager.model.config.num_hidden_layers)
    vars(processor.cache).update({LAYOUT: layout, "extend_read_and_write_indices": layout.list_pages})
    override(processor.model_runner, "maybe_pad_inputs", layout.pad_pages)
    if processor.use_async_batching:
        override(processor.inputs_and_outputs, "infer_carry_over_ids", _carry_over)
    if manager.model.device.type == "cuda":
        override(processor, "reset", _reset_alone)
        override(processor.model_runner, "compute_batch", _compute_after_inputs)
        _take_workspace(processor)
    return processor


def _compute_after_inputs(runner: Any, stock: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Stock does not wait for the stream on which it fills a batch's inputs, and on which users edit weights."""
    runner.inputs_and_outputs.compute_stream.wait_stream(torch.cuda.current_stream(model.device))
    stock(model, *args, **kwargs)


def _carry_over(buffers: Any, stock: Callable[[], Tensor]) -> Tensor:
    """Stock makes a list as long as the largest batch for each step, which takes half as long as a short step."""
    most, used = buffers.max_batch_tokens, buffers.io_pairs[buffers.current_pair].host_io.num_q_tokens
    buffers.max_batch_tokens = used
    try:
        return torch.nn.functional.pad(stock(), (0, most - used), value=-1)
    finally:
        buffers.max_batch_tokens = most


def _take_workspace(processor: Any) -> None:
    """cuBLAS and cuBLASLt keep one for good, for each thread and stream. In the manager's pool it would keep that."""
    with torch.cuda.stream(processor.inputs_and_outputs.compute_stream):
        square = torch.ones(16, 16, device=processor.model_device)
        torch.addmm(square[0], square @ square, square)


def _reset_alone(processor: Any, stock: Callable[[], None]) -> None:
    """transformers 5.17 clears its buffers on a stream that is not ordered with the warm-up or the next batch."""
    torch.cuda.synchronize(processor.model_device)
    stock()
    torch.cuda.synchronize(processor.model_device)
    _take_workspace(processor)  # The manager's own thread starts here.


def _fit(config: Any, device: torch.device, width: int) -> None:
    """The manager knows of no cap on the process, fills a small card, and from 5.27 ignores memory in its batches."""
    if torch.cuda.get_per_process_memory_fraction(device) < 1:
        share = memory.freed(device) / torch.cuda.mem_get_info(device)[0]
        config.max_memory_percent = (config.max_memory_percent or SPARING) * share
    elif not (config.max_memory_percent or config.num_blocks or getattr(config, "num_sectors", None)):
        left = max(memory.unused(device), SPARE)
        config.max_memory_percent = max(1 - SPARE / left, SPARING) if left < 10 * SPARE else None
    if (tokens := memory.fitting_tokens(device, width)) < STOCK_BATCH:
        config.max_batch_tokens = config.max_batch_tokens or tokens


def _view_of(model: Any) -> Any:
    view = copy.copy(model)
    vars(view).pop(KEPT_MANAGER, None)  # One of stock's, from before `optimize` or from while there was a hook.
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
            engine = Engine(model.eval(), state)
            require(not engine.cut, engine.cut)
        except NeedsStockLoop as reason:
            if state.options.invariant:
                raise NotFusedError(f"invariant=True cannot be kept in continuous batching: {reason}") from None
            state.log.loop = f"continuous batching on stock's attention, because {reason}"
            state.log.warn_once(state.log.loop)
            return stock(generation_config, continuous_batching_config, *args, **kwargs)
    state.log.loop = "continuous batching, on the generation step"
    view: Any = state.kept.get("batching")
    if view is not None and vars(view)[ENGINE].identity != engine.identity:
        stop(model, lambda: None)  # A kept manager's CUDA graphs would be stale.
    if not hasattr(view, KEPT_MANAGER):
        with torch.no_grad():
            warm_up(model.model, state, engine.like, [(1, 8**power) for power in range(5)], False)
        view = _view_of(model)
        view.forward = functools.partial(_forward, engine)
        vars(view)[ENGINE] = engine
        view._supports_logits_to_keep = lambda: True
        state.kept["batching"] = view
    embedded = getattr(generation_config or model.generation_config, "continuous_batching_config", None)
    config = copy.copy(continuous_batching_config or embedded or ContinuousBatchingConfig())
    config.use_cuda_graph = engine.capturable and (True if config.use_cuda_graph is None else config.use_cuda_graph)
    if engine.like.is_cuda:
        _fit(config, engine.like.device, model.config.hidden_size)
    config.default_compile_level, config.varlen_compile_config, config.decode_compile_config = 0, None, None
    manager = type(model).init_continuous_batching(view, generation_config, config, *args, **kwargs)
    if manager is not getattr(view, KEPT_MANAGER, None):
        builder = "_build_cache_and_batch_processor"  # transformers 5.17 lacks it.
        override(manager, builder if hasattr(manager, builder) else "_create_batch_processor", _build_processor)
    return manager


def stop(model: Any, stock: Callable[[], None]) -> None:
    """Behind `destroy_cached_continuous_batching_manager`."""
    view = required_state(model.model).kept.pop("batching", None)
    if view is not None:
        type(model).destroy_cached_continuous_batching_manager(view)
    stock()
