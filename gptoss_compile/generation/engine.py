"""The whole model as one function, from tokens to logits, for a model with no user code in it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, GptOssForCausalLM

from ..compile import kinds
from ..compile.graphs import Input
from ..compile.stand_in import parts_of
from ..compile.units import Bound
from ..hf import user_code
from ..hf.backbone import LAYER_KINDS, windows
from ..passes.stock import ATTENTION_IMPLEMENTATION
from ..runtime.batch import Attend, Batch, Numbers, upload
from ..runtime.cover import UNIT, stands_aside
from ..runtime.layers import bind_run
from ..runtime.model import cover_model, stock_behaviour
from ..runtime.replay import bucket, can_replay, replays_of
from ..state import State

STOCK_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample")
Taps = tuple[int, ...]  # The numbers of layers, other than the last, whose output is wanted.


class NeedsStockLoop(Exception):
    """The message completes "stock's loop, because ..."."""


class NotCaptured(Exception):
    """There is no CUDA graph for a call that may only replay one."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise NeedsStockLoop(reason)


def _is_lora_wrapper(model: Any, name: str) -> bool:
    """peft wraps a step while it generates, and adds inputs there only for prompt learning."""
    config = getattr(getattr(getattr(model, name), "__self__", None), "active_peft_config", None)
    return config is not None and not config.is_prompt_learning


def _check_around_layers(model: Any) -> None:
    backbone, config = model.model, model.config
    require(not stands_aside(), "the stock code was asked for")
    require(not any(user_code.GLOBAL_HOOKS), "there are global module hooks")
    modules = {"the model": model, "model": backbone, "lm_head": model.lm_head}
    modules |= {f"model.{name}": getattr(backbone, name) for name in ("embed_tokens", "rotary_emb", "norm")}
    for name, module in modules.items():
        require(not (found := user_code.around(module)), f"{name} {found}")
    for name in ("embed_tokens", "rotary_emb"):
        require(not (found := user_code.inside(getattr(backbone, name))), f"in model.{name}, {found}")
    for name in STOCK_STEPS:
        method = getattr(getattr(model, name), "__func__", None)
        plain = method is getattr(GenerationMixin, name) and user_code.is_library_function(method)
        require(plain or _is_lora_wrapper(model, name), f"{name} is overridden")
    require(
        type(model).forward is GptOssForCausalLM.forward and stock_behaviour(backbone), "the forward is not stock's"
    )
    require(not (model.training and model.is_gradient_checkpointing), "gradient checkpointing turns the cache off")
    require(getattr(config, "is_causal", True), "the model is not causal")
    require(config._attn_implementation == ATTENTION_IMPLEMENTATION, "another attention implementation was set")
    require(set(config.layer_types) <= set(LAYER_KINDS), "the model has layers of an unknown type")
    require(len(config.layer_types) >= len(backbone.layers) > 0, "the layers and their types differ in number")
    rope = backbone.rotary_emb.rope_type
    require("dynamic" not in rope and rope != "longrope", "the rotary frequencies change with the length")


class Engine:
    """The graphs with the model's weights as they are now. Making one raises `NeedsStockLoop`."""

    def __init__(self, model: Any, state: State) -> None:
        backbone, config = model.model, model.config
        cover_model(backbone, state, model.lm_head)
        _check_around_layers(model)
        self.model, self.state, self.windows = model, state, windows(config)[: len(backbone.layers)]
        self.like = backbone.embed_tokens.weight.new_empty(0)
        hidden = Input(self.like.dtype, 3, backbone.embed_tokens.weight.shape[1], self.like.device)
        angles = hidden._replace(width=len(backbone.rotary_emb.inv_freq))
        layers = list(backbone.layers)
        self.layers = bind_run(layers, 0, (hidden, angles, angles))
        if (number := len(self.layers)) < len(layers):
            found = user_code.around(layers[number]) or "does not run as one graph, or not in its own place"
            raise NeedsStockLoop(f"model.layers.{number} {found}")
        self.norm, self.head = (
            self._bind(kinds.NORM, backbone.norm, hidden),
            self._bind(kinds.HEAD, model.lm_head, hidden),
        )
        bounds, rotary = (*self.layers, self.norm, self.head), backbone.rotary_emb
        require(not any(bound.autocasts for bound in bounds), "autocast changes the model's dtype")
        self.capturable, self.prunes = (
            all(bound.capturable for bound in bounds),
            self.layers[-1].graph.fused("last_layer"),
        )
        ends = [(x.data_ptr(), x.stride(), x.dtype) for x in (backbone.embed_tokens.weight, rotary.inv_freq)]
        self.identity = repr((ends, rotary.attention_scaling, self.windows)), *(bound.identity for bound in bounds)

    def _bind(self, kind: kinds.Kind, module: Any, hidden: Input) -> Bound:
        unit = vars(module).get(UNIT)
        bound = unit.bind(kind, module, (hidden,)) if unit else f"it is a {type(module).__name__}"
        if not isinstance(bound, Bound):
            raise NeedsStockLoop(f"the {kind.name} runs as Python: {bound}")
        self.state.log.ran[unit.path] = bound.outcomes  # type: ignore[union-attr]
        return bound

    def memory(self) -> list[Any]:
        """The storage of every weight. It outlives a weight that is given other data."""
        tensors = (*self.model.parameters(), *self.model.buffers())
        return [part.untyped_storage() for tensor in tensors for part in parts_of(tensor)]

    def is_current(self) -> bool:
        try:
            return Engine(self.model, self.state).identity == self.identity
        except NeedsStockLoop:
            return False

    def logits(
        self, ids: Tensor, positions: Tensor, attend: Callable[[int], Attend], keep: Tensor | None, taps: Taps = ()
    ) -> list[Tensor]:
        """For tokens [T], the logits [T or len(keep), vocabulary]. `attend` is given a layer's number.

        With `taps`, those layers' outputs [T, len(taps) * hidden size] follow them.
        """
        backbone, last, tapped = self.model.model, len(self.layers) - 1, {}
        hidden = backbone.embed_tokens.forward(ids[None])
        angles = backbone.rotary_emb.forward(hidden, positions[None])
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, *angles, attend(index), keep if index == last else None)[0]
            if index in taps:
                tapped[index] = hidden
        if keep is not None and not self.prunes:
            hidden = hidden.index_select(1, keep)
        logits = self.head(self.norm(hidden)[0])[0][0]
        return [logits, torch.cat([tapped[n][0] for n in taps], 1)] if taps else [logits]

    def run(
        self,
        batch: Batch,
        ids: Tensor,
        positions: Numbers,
        keep: Numbers | None = None,
        taps: Taps = (),
        captured: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """`logits` over resident layers, whose length it leaves as it is, and states [T, len(taps) * hidden size]."""
        tokens, kept = len(ids), () if keep is None else (keep,)
        if not (self.capturable and can_replay(tokens)):
            if captured:
                raise NotCaptured
            on_device = [upload(numbers, self.like.device) for numbers in (positions, *kept)]
            wanted = on_device[1] if kept else None
            results = self.logits(
                ids.to(self.like.device), on_device[0], lambda n: batch.attend(n, self.windows[n]), wanted, taps
            )
            return results[0], results[1] if taps else None
        form = length, size, *_ = batch.form(bucket(tokens))

        def body(ids: Tensor, numbers: Tensor) -> list[Tensor]:
            wheres, table, rest = batch.split(numbers, size)
            wanted = rest[size:] if kept else None
            attends = [batch.paged(wheres, table, length, *layer) for layer in enumerate(self.windows)]
            return self.logits(ids, rest[:size], attends.__getitem__, wanted, taps)

        numbers = torch.from_numpy(batch.numbers(size, positions, positions[:1].repeat(size - tokens), *kept))
        inputs = [ids, numbers.pin_memory() if self.like.is_cuda else numbers]
        key = self.identity, form, len(numbers), taps
        graphs = replays_of(self.state, self.like.device)
        if captured and not graphs.is_captured(key):
            raise NotCaptured
        results = graphs.run(key, body, inputs, [size, len(numbers)])
        logits = results[0]
        return logits if kept or size == tokens else logits[:tokens], results[1][:tokens] if taps else None
