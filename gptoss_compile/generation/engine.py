"""The model as one function, from tokens to logits, or to where the first user code runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compile import kinds
from ..compile.graphs import Input
from ..compile.units import Bound
from ..compile.watch import Watch
from ..hf import user_code
from ..hf.backbone import is_recording, windows
from ..runtime.batch import Attend, Batch, Numbers, upload
from ..runtime.cache import adopt
from ..runtime.cover import UNIT, are_plain, stands_aside
from ..runtime.layers import bind_run
from ..runtime.model import cover_model, stock_behaviour
from ..runtime.replay import bucket, can_replay, replays_of
from ..state import State
from .conditions import NeedsStockLoop, check_around_layers, require

Taps = tuple[int, ...]  # Of transformers' hidden states: 0 is the embedding, and the last is after the final norm.


class NotCaptured(Exception):
    """There is no CUDA graph for a call that may only replay one."""


def _cut(model: Any, number: int) -> str:
    """What keeps the graph from going on after `number` layers, or ""."""
    if number < len(layers := model.model.layers):
        found = user_code.around(layers[number]) or "does not run as one graph, or not in its own place"
        return f"model.layers.{number} {found}"
    ends = {"model.norm": model.model.norm, "lm_head": model.lm_head}
    return next((f"{name} {found}" for name, module in ends.items() if (found := user_code.around(module))), "")


def _modes(device: torch.device) -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return stands_aside(), is_recording(), autocast


class Engine:
    """The graphs with the model's weights as they are now. Making one raises `NeedsStockLoop`."""

    def __init__(self, model: Any, state: State) -> None:
        backbone, config = model.model, model.config
        cover_model(backbone, state, model.lm_head)
        check_around_layers(model)
        self.model, self.state, self.windows = model, state, windows(config)[: len(backbone.layers)]
        self.like = backbone.embed_tokens.weight.new_empty(0)
        hidden = Input(self.like.dtype, 3, backbone.embed_tokens.weight.shape[1], self.like.device)
        angles = hidden._replace(width=len(backbone.rotary_emb.inv_freq))
        layers = list(backbone.layers)
        self.layers = bind_run(layers, 0, (hidden, angles, angles))
        self.cut, self.flags = _cut(model, len(self.layers)), stock_behaviour(backbone).flags
        self.norm, self.head = (
            self._bind(kinds.NORM, backbone.norm, hidden),
            self._bind(kinds.HEAD, model.lm_head, hidden),
        )
        bounds, rotary = (*self.layers, self.norm, self.head), backbone.rotary_emb
        require(not any(bound.autocasts for bound in bounds), "autocast changes the model's dtype")
        self.capturable = all(bound.capturable for bound in bounds)
        self.draws = any(bound.drops_out for bound in bounds)
        ends = [(x.data_ptr(), x.stride(), x.dtype) for x in (backbone.embed_tokens.weight, rotary.inv_freq)]
        between = repr((ends, rotary.attention_scaling, self.windows, bool(self.cut)))
        self.identity = between, *(bound.identity for bound in bounds)

        called = [*layers[: len(self.layers) + 1], backbone.norm, model.lm_head]
        units = [unit for module in called if (unit := vars(module).get(UNIT)) and unit.watch]
        around = [model, backbone, backbone.embed_tokens, rotary, backbone.layers]
        self.watches = [Watch(around, around + called, [config.layer_types, *user_code.GLOBAL_HOOKS])]
        self.watches += [unit.watch for unit in units]
        own = [vars(module)[UNIT].watch for module in (backbone.norm, model.lm_head)]
        self.hidden, self.ends = hidden, [] if _cut(model, len(layers)) else [self.watches[0], *own]
        self.memory: list[Any] = []
        self.addresses: list[int] = []
        self.modes = _modes(self.like.device)
        self.ran = {unit.path: state.log.ran[unit.path] for unit in units if unit.path in state.log.ran}

    def _bind(self, kind: kinds.Kind, module: Any, hidden: Input) -> Bound:
        unit = vars(module).get(UNIT)
        bound = unit.bind(kind, module, (hidden,)) if unit else f"it is a {type(module).__name__}"
        if not isinstance(bound, Bound):
            raise NeedsStockLoop(f"the {kind.name} runs as Python: {bound}")
        self.state.log.ran[unit.path] = bound.outcomes  # type: ignore[union-attr]
        return bound

    def renewed(self) -> "Engine":
        """Itself if nothing has changed, which is quick to see. Raises `NeedsStockLoop`."""
        if any(map(Watch.changed, self.watches)) or self.modes != _modes(self.like.device):
            return Engine(self.model, self.state).held()
        self.state.log.ran |= self.ran
        return self

    def adopt(self, cache: Any, rows: int, count: int, expected: int = 0) -> list[Any]:
        """The cache's layers, resident and with room for `count` more columns, or none if it is of another kind."""
        shape = rows, self.model.config.num_key_value_heads, self.model.config.head_dim
        return adopt(cache, self.windows, shape, self.like, count, expected) or []

    def held(self) -> "Engine":
        """Its weights' memory then outlives a weight that is given other data."""
        self.memory = [part.untyped_storage() for watch in self.watches for part in watch.parts]
        self.addresses = [*map(torch.UntypedStorage.data_ptr, self.memory)]
        return self

    def may_run_ahead(self) -> bool:
        """Whether a step does no harm if it proves stale or needless. It must be `held` once user code may run."""
        if not self.capturable or self.draws:
            return False
        moved = self.addresses != [*map(torch.UntypedStorage.data_ptr, self.memory)]
        return not (self.memory and (moved or self.watches[0].changed()))  # A new embedding may allow other ids.

    def logits(
        self, ids: Tensor, positions: Tensor, attend: Callable[[int], Attend], keep: Tensor | None, taps: Taps = ()
    ) -> list[Tensor]:
        """For tokens [T], the logits [T or len(keep), vocabulary]. `attend` is given a layer's number.

        With `taps`, those states [T, len(taps) * hidden size] follow them. If the graph is `cut`, the results are what
        the next layer takes instead: the hidden states, cos, sin and the positions.
        """
        backbone, last = self.model.model, len(self.layers) - 1
        hidden = backbone.embed_tokens.forward(ids[None])
        angles, tapped = backbone.rotary_emb.forward(hidden, positions[None]), {0: hidden}
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, *angles, attend(index), keep if index == last else None)[0]
            if index + 1 in taps:
                tapped[index + 1] = hidden
        if self.cut:
            return [hidden[0], angles[0][0], angles[1][0], positions.clone()]
        if keep is not None and not self.layers[-1].graph.fused("last_layer"):
            hidden = hidden.index_select(1, keep)
        tapped[last + 1] = hidden = self.norm(hidden)[0]
        logits = self.head(hidden)[0][0]
        return [logits, torch.cat([tapped[n][0] for n in taps], 1)] if taps else [logits]

    def after_layers(self, hidden: Any) -> Tensor | None:
        """The logits for a step's states [B, 1, hidden size], or None if the norm and the head must be called."""
        like = self.like
        if not (self.ends and self.capturable and are_plain(hidden) and Input.of(hidden) == self.hidden):
            return None
        if hidden.shape[1] != 1 or torch.is_grad_enabled() or not can_replay(rows := len(hidden)):
            return None
        if any(map(Watch.changed, self.ends)) or self.modes != _modes(like.device):
            return None
        key = self.norm.identity, self.head.identity, (size := bucket(rows))

        def body(hidden: Tensor) -> list[Tensor]:
            return [self.head(self.norm(hidden.transpose(0, 1))[0])[0].transpose(0, 1)]

        (logits,) = replays_of(self.state, like.device).run(key, body, [hidden], [size])
        return logits if size == rows else logits[:rows]

    def run(
        self,
        batch: Batch,
        ids: Tensor,
        positions: Numbers,
        keep: Numbers | None = None,
        taps: Taps = (),
        captured: bool = False,
    ) -> list[Tensor]:
        """`logits` over resident layers, whose length it leaves as it is."""
        tokens, kept = len(ids), () if keep is None else (keep,)
        if not (self.capturable and can_replay(tokens)):
            if captured:
                raise NotCaptured
            on_device = [upload(numbers, self.like.device) for numbers in (positions, *kept)]
            wanted = on_device[1] if kept else None
            return self.logits(
                ids.to(self.like.device), on_device[0], lambda n: batch.attend(n, self.windows[n]), wanted, taps
            )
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
        return results if size == tokens else [x if kept and x is results[0] else x[:tokens] for x in results]
