"""The one runner: a forward through a stack of layers, as runs of graph segments with the user's hooks between them.

Between runs the values may lie in a CUDA graph's buffers. A hook gets a copy, which then takes the buffer's place. So
it may keep the tensor or change it, as in stock.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compile import kinds
from ..compile.guard import active_mode, autocast_dtype, is_checked_once, thread_state
from ..compile.modules import BoundGraph, with_axes
from ..compile.splitting import Cuts, Value
from ..compile.tracing import Input
from ..hf import hooks, user_code
from ..hf.attention import Attention, cache_of, inputs_of
from ..hf.context import Call, UserCodeFound
from ..hf.masks import Mask
from ..hf.outside import Outside
from ..hf.parts import cover_parts
from ..hf.recording import Recording, record
from ..log import Fallback
from ..runtime.cuda_graphs import MOST_NUMBERS, Buffer, Lease, can_replay
from ..state import State
from .plan import BEFORE, COS, HIDDEN, IDS, KEYS, LOGITS, POSITIONS, QUERIES, SIN, Piece, Place, Plan, Run, Setting
from .replay import Replay

MOST_PAGES = MOST_NUMBERS // 2  # In the block table of a step that is replayed.
# Tokens whose logits a graph gives. With more, a step waits for the device, and the copy would only cost.
MOST_LOGITS = 8


def _are_like(new: Sequence[object], old: Sequence[Tensor]) -> bool:
    return len(new) == len(old) and all(
        x is y or (type(x) in (Tensor, nn.Parameter) and (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device))  # type: ignore[attr-defined]
        for x, y in zip(new, old, strict=True)
    )


class Runner:
    """`named` is the layers' keyword arguments, and `masks` has each layer's own.

    Given `rotary`, it computes the angles itself. Given `bound`, there is one layer, whose own hooks are the caller's.
    """

    def __init__(
        self,
        plan: Plan,
        state: State,
        named: dict[str, Any],
        masks: Sequence[Any],
        rotary: nn.Module | None = None,
        bound: BoundGraph | None = None,
    ) -> None:
        self.plan, self.state, self.named, self.masks = plan, state, named, masks
        self.rotary, self.bound = rotary, bound
        self.call: Call | None = masks[0].call if type(masks[0]) is Mask else None
        self.cache, self.lease = cache_of(named), Lease(state)
        self.values: dict[str, Any] = {}  # Tensors, or buffers that hold them.
        self.entered: dict[str, hooks.Entered] = {}
        self.attention: Attention | None = None  # The latest that is watched.
        self.replay: Replay | None = None
        self.pauses = not is_checked_once()  # Otherwise nothing is gained by a short first run.
        if rotary:
            self.values[POSITIONS] = named["position_ids"][..., None]
        else:
            self.values[COS], self.values[SIN] = named["position_embeddings"]

    def _tensor(self, name: str) -> Tensor:
        if type(value := self.values[name]) is Buffer:
            value = value.holding(self.shape).part
            value = self.values[name] = (value[: len(self.values[POSITIONS])] if name in (COS, SIN) else value).clone()
        return value

    def _tensors(self, values: Sequence[Value]) -> tuple[Tensor, ...]:
        return tuple([with_axes(self._tensor(source), dim, self.shape) for _, source, dim in values])

    def _kwargs(self, index: int) -> dict[str, Any]:
        angles = self._tensor(COS), self._tensor(SIN)
        own = {"attention_mask": self.masks[index], "position_embeddings": angles}
        return own | self.named | own

    def _begin(self, index: int, embedding: Any = None, ends: tuple[nn.Module, ...] = ()) -> Place:
        """Before the first layer, or after user code has given a layer's result."""
        self.like = like = embedding.weight if embedding else self.values[HIDDEN]
        self.shape, self.mode = tuple(self.values[IDS if embedding else HIDDEN].shape[:2]), thread_state()
        hidden, rotary, grad = Input.hidden(like), self.rotary, torch.is_grad_enabled()
        self.may_replay = bool(self.call) and not grad and can_replay(self.shape[0] * self.shape[1], hidden.device)
        angles = hidden._replace(width=rotary.inv_freq.shape[0]) if rotary else Input.of(self.values[COS])  # type: ignore[index, arg-type]
        recording, autocast = self.call.recording if self.call else Recording.now(), autocast_dtype(hidden.device)
        self.setting = Setting(
            (hidden, angles, angles), recording, grad, autocast, rotary, self.bound, self.pauses, embedding, ends
        )
        return self.plan.start(index, self.setting)

    def _attention(self, piece: Piece) -> Attention:
        named = self.named | {"attention_mask": self.masks[piece.index]}
        attention = Attention(piece.attention, named, self.state.options.invariant, piece.is_watched)
        self.attention = attention if piece.is_watched else None
        return attention

    def _seen(self, index: int, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self.call
        q, k = (self._tensor(name).transpose(1, 2) for name in (QUERIES, KEYS))
        return q, k if self.cache is None else self.call.keys(index, k), sinks

    def _replayed(self, run: Run) -> bool:
        """Whether it could be."""
        call: Any = self.call
        if not (self.may_replay and run.can_capture) or call.is_mask_read:
            return False
        if self.replay is None or run.cache_indices:
            if not run.fits_cache(call.backbone, self.masks[0].kind if self.bound else None):
                return False
            if (
                not (batch := call.batch(self.cache, run.cache_indices, self.like))
                or batch.block_table.size > MOST_PAGES
            ):
                return False
            self.replay = self.replay or Replay(self.lease.on(batch.device), batch, self.shape, call.backbone.windows)
        self.replay(run, self.values)
        if run.cache_indices and self.cache is not None:
            call.advance(run.cache_indices)
        if (piece := run.pieces[-1]).is_watched:
            attention, heads = self._attention(piece), self.values[QUERIES].whole.shape[2]
            seen = functools.partial(self._seen, attention.index, attention.module.sinks)
            attention.saw(seen, heads, self.like.dtype, attention.module.scaling)
        return True

    def _wait(self) -> None:
        """Only a replay leaves no trace, and so only that may run before it is known that the call is wanted."""
        if self.call and self.call.gate:
            self.call.pass_gate()

    def _execute(self, run: Run) -> None:
        given = self._tensor(HIDDEN) if run.records and self.setting.recording.layers else None
        if (run.writes or run.cache_indices) and not self._replayed(run):
            self._wait()
            values, keep = {name: self._tensor(name) for name in run.reads}, self.call and self.call.keep
            prunes = run.stop.index == len(self.plan.layers) and run.pieces[-1].segment.fused("last_layer")
            prunes = prunes and not self.bound and run.pieces[-1].index not in self.setting.recording.layers
            run.compute(values, self.shape, self._attention, keep if prunes else None)  # type: ignore[arg-type]
            self.values.update({name: values[name] for name in run.writes if name in values})
            if self.call:
                self.call.is_kept = prunes
        if run.ran:
            self.state.log.ran.update(run.ran)
        for index, module, name in run.records:
            record(module, given, result := self._tensor(name))
            if index is not None:
                given = self._gave(index, result)

    def _gave(self, index: int, result: Tensor) -> Tensor:
        if self.call and index in self.call.taps:
            self.call.taps[index] = result
        return result

    def _module(self, place: Place) -> nn.Module:
        layer = self.plan.layers[place.index]
        return layer.get_submodule(place.path) if place.real else place.bound.owner.found.parts.get(place.path, layer)

    def _call_of(self, place: Place, values: Sequence[Value], has_kwargs: bool = True) -> hooks.Entered:
        """The module at this edge, with the arguments that stock would give it."""
        module = self._module(place)
        has_kwargs = has_kwargs or hooks.takes_kwargs(module)
        if place.path == kinds.ATTENTION_PATH:
            if not has_kwargs:
                return hooks.Entered(module, (), {})
            kwargs = {"hidden_states": self._tensors(values)[0]} | self._kwargs(place.index)
            kwargs["position_embeddings"] = kwargs.pop("position_embeddings")  # In stock's order.
            return hooks.Entered(module, (), kwargs)
        if place.path:
            return hooks.Entered(module, self._tensors(values), {})
        return hooks.Entered(module, self._tensors(values[:1]), self._kwargs(place.index) if has_kwargs else {})

    def _exit_of(self, place: Place) -> Place:
        edge, cuts = place.bound.graph.place(place.path, True), place.cuts
        return self.plan.at(place, edge, self.setting, Cuts(cuts.replaced | {edge}, cuts.read | {edge}), place.real)

    def _as_real(self, place: Place) -> Place:
        cover_parts(self.plan.layers[place.index], self.state, place.bound.owner.path)
        return self.plan.at(place, place.edge, self.setting, place.cuts, True)

    def _call_forward(self, place: Place) -> Place:
        """Of a module whose pre-hooks have left it, or its arguments, other than they were traced."""
        entered = self.entered.pop(place.path)
        cover_parts(self.plan.layers[place.index], self.state, place.bound.owner.path)
        return self._left_with(place, entered.after(entered.forward(*entered.args, **entered.kwargs)))

    def _enter(self, place: Place) -> Place:
        entered = self._call_of(place, place.values)
        if place.real:
            return self._left_with(place, entered.module(*entered.args, **entered.kwargs))
        args, kwargs, self.entered[place.path] = entered.args, dict(entered.kwargs), entered
        entered.before()
        others = dict(entered.kwargs)
        old, new = (
            (*x, named.pop("hidden_states")) if "hidden_states" in named else x
            for x, named in ((args, kwargs), (entered.args, others))
        )
        is_same = others.keys() == kwargs.keys() and all(others[name] is kwargs[name] for name in kwargs)
        if not (is_same and _are_like(new, old) and thread_state() == self.mode):
            return self._call_forward(place)
        self.values.update(zip(place.names, new, strict=False))
        return place

    def _leave(self, place: Place) -> Place:
        results = self._tensors(place.values)
        if not (entered := self.entered.pop(place.path, None)):
            if not self._module(place)._forward_hooks:
                return self._left(place, results, True)
            entered = self._call_of(place, place.arguments, False)
        if place.path == kinds.ATTENTION_PATH:
            attention, self.attention = self.attention, None
            result = entered.after(
                (results[0], attention and attention.take_weights(self.setting.recording.attentions))
            )[0]
            if attention:
                attention.settle()
        else:
            result = entered.after(given := results if len(results) > 1 else results[0])
        if len(results) > 1:
            return self._left(place, result, result is given or _are_like(result, results))
        return self._left(place, (result,), result is results[0] or _are_like([result], results))

    def _left_with(self, place: Place, result: Any) -> Place:
        """After the module that begins at `place` was really run."""
        place = self._exit_of(place)
        results = result[:1] if place.path == kinds.ATTENTION_PATH else result if len(place.values) > 1 else (result,)
        return self._left(place, results, False)

    def _left(self, place: Place, results: Sequence[Any], fit: bool) -> Place:
        """Go on with a module's results. They `fit` if they are like those that were traced."""
        self.values.update(zip(place.names, results, strict=True))
        fit = fit and thread_state() == self.mode
        if place.path:
            return place if fit else self._as_real(place)
        self._gave(place.index, results[0])
        return (
            self.plan.start(place.index + 1, self.setting) if fit and not place.real else self._resume(place.index + 1)
        )

    def _call_layer(self, index: int) -> None:
        hidden, kwargs = self._tensor(HIDDEN), self._kwargs(index)
        self._wait()
        self.replay = None
        self.lease.close()  # No value is left in a buffer, so the layer's own forward can have them.
        self.values[HIDDEN] = self._gave(index, self.plan.layers[index](hidden, **kwargs))

    def _resume(self, first: int) -> Place:
        """From the first of these layers whose arguments the graphs can take."""
        for index in range(first, len(self.plan.layers)):
            with contextlib.suppress(Fallback):
                hidden, *_ = inputs_of(self._kwargs(index) | {"hidden_states": self.values[HIDDEN]})
                if not (active_mode() or any(user_code.GLOBAL_HOOKS)) and (
                    not self.call or hidden.shape[:2] == self.call.shape
                ):
                    return self._begin(index)
            self._call_layer(index)
        return Place(len(self.plan.layers))

    def _step(self, place: Place) -> Place:
        if (run := self.plan.run_from(place, self.setting)) is None:
            return self._as_real(place) if place.leaves else self._call_forward(place)
        if run.calls_layer and self.bound:
            raise Fallback("it cannot be cut at its hooks")
        self._execute(run)
        place = run.stop
        if place.edge == BEFORE and not run.calls_layer:
            return place
        if self.call and self.call.refuses_user_code:
            raise UserCodeFound
        self._wait()
        if run.calls_layer:
            self._call_layer(place.index)
            return self._resume(place.index + 1)
        return self._leave(place) if place.leaves else self._enter(place)

    def _result(self) -> Tensor:
        result, call = self._tensor(HIDDEN), self.call
        if call and call.keep is not None and not (call.is_kept or self.bound):
            result, call.is_kept = result.index_select(1, call.keep), True
        return result

    def _run(self, place: Place) -> Tensor:
        try:
            while place.index < len(self.plan.layers):
                place = self._step(place)
            result = self._tensor(LOGITS) if LOGITS in self.values else self._result()
            self._wait()
            return result
        finally:
            if self.attention:
                self.attention.settle()
            self.lease.close()

    def __call__(self, hidden: Tensor) -> Tensor:
        """The last layer's result."""
        self.values[HIDDEN] = hidden
        return self._run(self._begin(0) if self.rotary or self.bound else self._resume(0))

    def logits(self, ids: Tensor, outside: Outside) -> Tensor:
        """Stock's two forwards, without their wrappers, which would take the host as long as all the rest."""
        call: Any = self.call
        model, inner = outside.model, outside.inner
        embedding = None if call.taps or not outside.looks_up(ids) else inner.embed_tokens
        self.values |= {IDS: ids[..., None]} if embedding else {HIDDEN: inner.embed_tokens.forward(ids)}
        has_ends = call.keep is None and ids.numel() <= MOST_LOGITS and not call.taps
        self.first = self._begin(0, embedding, (inner.norm, model.lm_head) if has_ends else ())
        result = self._run(self.first)
        return result if LOGITS in self.values else model.lm_head(inner.norm(result))
