"""One graph of the stock model that serves both the prefill and the decode steps of the fast loop.

It runs without Inductor: after the passes nearly all of it is our own kernels, and a CUDA graph hides the rest. So
every size can be left open, and Dynamo's guards are checked once for each `generate` and not once for each token.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from ..compile.compiler import Backend, Compiled, hand_back, mark_dynamic
from ..diagnostics.log import logger
from ..forward import as_stock
from ..hf import adapters
from ..ops.packed import Packed
from ..ops.target import has_kernels
from ..passes import STEP_PASSES
from ..passes.stock import CACHE_ARGUMENT
from ..state import State
from .pools import FULL, LAYER_KINDS, SLIDING
from .request import NeedsStockLoop


class Keys(NamedTuple):
    """For one kind of layer: where the new tokens' keys and values go, and the slots each sees. All [B, L]."""

    slots: Tensor
    start: Tensor
    end: Tensor


class Inputs(NamedTuple):
    embeddings: Tensor  # [B, L, hidden]
    positions: Tensor  # [B, L]
    wanted: Tensor  # The columns that get logits.
    full: Keys
    sliding: Keys
    caches: list[tuple[Tensor, Tensor]]  # Each layer's keys and values, [B, H_kv, slots, D].


class _Cache:
    """As much of a transformers cache as the attention layers use."""

    def __init__(self, inputs: Inputs, kinds: list[str]) -> None:
        self.inputs, self.kinds = inputs, kinds

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        slots = (self.inputs.full if self.kinds[layer] == FULL else self.inputs.sliding).slots
        for cache, states in zip(self.inputs.caches[layer], (keys, values), strict=True):
            torch.ops.gptoss._store(cache, slots, states if states.dtype == cache.dtype else states.to(cache.dtype))
        return self.inputs.caches[layer]


def _logits(model: Any, inputs: Inputs) -> Tensor:
    kinds, masks = model.config.layer_types, {}
    for kind, keys in ((FULL, inputs.full), (SLIDING, inputs.sliding)):
        if kind in kinds[: len(inputs.caches)]:
            slots = inputs.caches[kinds.index(kind)][0].size(2)
            masks[kind] = torch.ops.gptoss._range_mask(keys.start, keys.end, slots, inputs.embeddings.dtype)
    return model(
        inputs_embeds=inputs.embeddings,
        position_ids=inputs.positions,
        attention_mask=masks,
        logits_to_keep=inputs.wanted,
        use_cache=True,
        return_dict=True,
        output_router_logits=False,
        output_hidden_states=False,
        output_attentions=False,
        **{CACHE_ARGUMENT: _Cache(inputs, kinds)},
    ).logits


def _example(model: Any) -> Inputs:
    """Inputs whose open sizes all differ, so that no pattern takes one for another."""
    config, (batch, length, wanted), slots = model.config, (5, 7, 3), dict(zip(LAYER_KINDS, (11, 13), strict=True))

    def tensor(*shape: int, dtype: torch.dtype = torch.int64, open_sizes: tuple[int, ...] = (0, 1)) -> Tensor:
        return mark_dynamic(torch.zeros(shape, dtype=dtype, device=model.device), open_sizes)

    def keys() -> Keys:
        return Keys(*(tensor(batch, length) for _ in Keys._fields))

    def cache(kind: str) -> Tensor:
        shape = batch, config.num_key_value_heads, slots[kind], config.head_dim
        # Only stock's attention reads the number of slots, and a graph in which that remains is not used.
        return tensor(*shape, dtype=model.dtype, open_sizes=(0,))

    return Inputs(
        tensor(batch, length, config.hidden_size, dtype=model.get_input_embeddings().weight.dtype),
        tensor(batch, length),
        tensor(wanted, open_sizes=(0,)),
        keys(),
        keys(),
        [(cache(kind), cache(kind)) for kind in config.layer_types[: config.num_hidden_layers]],
    )


def _addresses(argument: Any) -> Any:
    if isinstance(argument, Packed):
        return _addresses(argument.blocks), _addresses(argument.scales)
    return (argument.data_ptr(), argument.stride()) if isinstance(argument, Tensor) else argument


@dataclass
class Step:
    """The graph with the model's current weights. It lives for one `generate`."""

    model: Any
    graph: GraphModule
    arguments: list[Any]
    places: dict[int, int]  # From a graph argument to the leaf of `Inputs` that it is.
    capturable: bool

    @property
    def identity(self) -> Any:
        """Differs whenever a CUDA graph of this step would be stale."""
        fixed = [argument for place, argument in enumerate(self.arguments) if place not in self.places]
        return self.graph, [*map(_addresses, (*fixed, *self.model.get_input_embeddings().parameters()))]

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor,
        keys: dict[str, Keys],
        caches: Mapping[str, Iterable[Tensor]],
    ) -> Tensor:
        """Logits [B, wanted, vocabulary]. For each kind of layer, `caches` has [layers, 2, B, H_kv, slots, D]."""
        config, layers = self.model.config, {kind: iter(cache) for kind, cache in caches.items()}
        halves = [
            half for kind in config.layer_types[: config.num_hidden_layers] for half in next(layers[kind]).unbind()
        ]
        embeddings = self.model.get_input_embeddings()(tokens)
        leaves = embeddings, positions, wanted, *keys[FULL], *keys[SLIDING], *halves  # In the order of `Inputs`.
        arguments = [leaves[self.places[i]] if i in self.places else given for i, given in enumerate(self.arguments)]
        return self.graph.forward(*arguments)[0]


class Tracer:
    def __init__(self, model: Any, state: State) -> None:
        backend = Backend("generation step", model, state.options, state.log, STEP_PASSES, hand_back)
        self.log, self.compiled = state.log, Compiled(_logits, backend, whole=True, dynamic=False)
        self.example: tuple[Any, Any] = None, None
        logger.warning("gptoss_compile: compiling the generation step, which happens once")

    def bind(self, model: Any) -> Step:
        """Dynamo traces again if anything but the values and addresses of the weights has changed."""
        adapters.make_traceable(model.model)
        with torch.inference_mode(False), torch.no_grad(), as_stock():
            if self.example[0] != (key := (model.device, model.dtype, model.get_input_embeddings().weight.dtype)):
                self.example = key, _example(model)
            example = self.example[1]
            graph, arguments = self.compiled.bind(model, example)
        outcomes = next(reversed(self.log.ran)).outcomes
        if unfused := [o for o in outcomes if o.pass_name == "attention" and o.status != "fused"]:
            self.log.ran.popitem()
            raise NeedsStockLoop(f"attention is not fused: {unfused[0].reason}")
        leaves = {id(leaf): number for number, leaf in enumerate(tree_leaves(example))}
        places = {place: leaves[id(argument)] for place, argument in enumerate(arguments) if id(argument) in leaves}
        # Stock's experts read their token counts on the host, except through the bf16 grouped product of sm_90.
        fused = all(outcome.status == "fused" for outcome in outcomes if outcome.pass_name == "experts")
        capturable = has_kernels(example.embeddings) and (fused or _has_grouped_kernel(example.embeddings))
        return Step(model, graph, arguments, places, capturable)


def _has_grouped_kernel(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and not torch.version.hip and torch.cuda.get_device_capability(x.device) == (9, 0)
