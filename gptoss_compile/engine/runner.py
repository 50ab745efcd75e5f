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
from ..compile.guard import active_mode, autocast_dtype
from ..compile.modules import Attend, BoundGraph, with_axes
from ..compile.splitting import Cuts, Value
from ..compile.tracing import Input
from ..hf import hooks, user_code
from ..hf.attention import Attention, cache_of, inputs_of
from ..hf.context import Call
from ..hf.masks import Mask
from ..hf.parts import cover_parts
from ..hf.recording import Recording, record
from ..log import Fallback
from ..runtime.cuda_graphs import MOST_NUMBERS, Buffer, Lease, bucket, can_replay
from ..state import State
from .batch import Batch, pinned
from .plan import BEFORE, COS, HIDDEN, KEYS, POSITIONS, QUERIES, SIN, Piece, Place, Plan, Run, Setting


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
        self.plan, self.state, self.named, self.masks, self.rotary, self.bound = (
            plan,
            state,
            named,
            masks,
            rotary,
            bound,
        )
        self.call: Call | None = masks[0].call if type(masks[0]) is Mask else None
        self.cache, self.lease = cache_of(named), Lease(state)
        self.values: dict[str, Any] = {}  # Tensors, or buffers that hold them.
        self.entered: dict[str, hooks.Entered] = {}
        self.attention: Attention | None = None  # The latest that is watched.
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

    def _begin(self, index: int) -> Place:
        """Before the first layer, or after user code has given a layer's result."""
        hidden, rotary = self.values[HIDDEN], self.rotary
        self.like, self.shape, self.mode = hidden, tuple(hidden.shape[:2]), self._mode_now(hidden.device)
        angles = Input(hidden.dtype, 3, len(rotary.inv_freq), hidden.device) if rotary else Input.of(self.values[COS])  # type: ignore[arg-type]
        recording = self.call.recording if self.call else Recording.now()
        self.setting = Setting((Input.of(hidden), angles, angles), recording, *self.mode[:2], rotary, self.bound)
        return self.plan.start(index, self.setting)

    @staticmethod
    def _mode_now(device: torch.device) -> tuple[bool, torch.dtype | None, bool]:
        return torch.is_grad_enabled(), autocast_dtype(device), bool(active_mode()) or any(user_code.GLOBAL_HOOKS)

    def _attention(self, piece: Piece) -> Attention:
        named = self.named | {"attention_mask": self.masks[piece.index]}
        attention = Attention(piece.attention, named, self.state.options.invariant, piece.is_watched)
        self.attention = attention if piece.is_watched else None
        return attention

    def _batch_to_replay(self, run: Run) -> Batch | None:
        call = self.call
        if not (call and run.can_capture and not self.mode[0] and can_replay(self.shape[0] * self.shape[1])):
            return None
        if call.is_mask_read or not run.fits_cache(call.backbone, self.masks[0].kind if self.bound else None):
            return None
        batch = call.batch(self.cache, run.cache_indices, self.like)
        return batch if batch and batch.block_table.size < MOST_NUMBERS // 2 else None

    def _captured(self, run: Run, batch: Batch, size: int, values: dict[str, Tensor]) -> dict[str, Tensor]:
        assert self.call and self.lease.graphs
        tables, windows = batch.split(self.lease.graphs.numbers, size), self.call.backbone.windows

        def attend(piece: Piece) -> Attend:
            index: Any = piece.attention.layer_idx
            paged = batch.paged(tables, batch.length_in(size), index, windows[index])

            def watched(q: Tensor, k: Tensor, *rest: Any) -> Tensor:
                values[QUERIES], values[KEYS] = q.transpose(1, 2), k.transpose(1, 2)
                return paged(q, k, *rest)

            return watched

        run.compute(values, (1, size), attend)
        return {name: values[name] for name in run.writes}

    def _seen(self, index: int, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self.call
        q, k = (self._tensor(name).transpose(1, 2) for name in (QUERIES, KEYS))
        return q, k if self.cache is None else self.call.keys(index, k), sinks

    def _replay(self, run: Run, batch: Batch) -> None:
        assert self.call
        graphs, size, values = self.lease.on(batch.device), bucket(len(batch.table)), self.values
        graphs.load((batch.number, size), lambda: pinned(batch.numbers(size), batch.device))
        key = run.identity, size, batch.length_in(size), batch.stores, batch.cache is None, self.call.backbone.windows
        body = functools.partial(self._captured, run, batch, size)
        values.update(graphs.run(key, body, {name: values[name] for name in run.reads}, self.shape, size))
        if batch.cache:
            self.call.advance(run.cache_indices)
        if (piece := run.pieces[-1]).is_watched:
            attention, module = self._attention(piece), piece.attention
            seen = functools.partial(self._seen, attention.index, module.sinks)
            attention.saw(seen, values[QUERIES].whole.shape[2], self.like.dtype, float(module.scaling))  # type: ignore[arg-type]

    def _wait(self) -> None:
        """Only a replay leaves no trace, and so only that may run before it is known that the call is wanted."""
        if self.call and self.call.gate:
            self.call.pass_gate()

    def _execute(self, run: Run) -> None:
        given = self._tensor(HIDDEN) if run.records and self.setting.recording.layers else None
        if batch := self._batch_to_replay(run):
            self._replay(run, batch)
        elif run.pieces or run.rotary:
            self._wait()
            values, keep = {name: self._tensor(name) for name in run.reads}, self.call and self.call.keep
            prunes = run.stop.index == len(self.plan.layers) and run.pieces[-1].segment.fused("last_layer")
            prunes = prunes and not self.bound and run.pieces[-1].index not in self.setting.recording.layers
            run.compute(values, self.shape, self._attention, keep if prunes else None)  # type: ignore[arg-type]
            self.values.update({name: values[name] for name in run.writes if name in values})
            if self.call:
                self.call.is_kept = prunes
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
        return (layer.get_submodule if place.real else place.bound.owner.parts.get)(place.path) or layer  # type: ignore[operator]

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
        result = entered.after(entered.forward(*entered.args, **entered.kwargs))
        return self._left(self._exit_of(place), result, None)

    def _enter(self, place: Place) -> Place:
        entered = self._call_of(place, place.values)
        if place.real:
            return self._left(self._exit_of(place), entered.module(*entered.args, **entered.kwargs), None)
        args, kwargs, self.entered[place.path] = entered.args, dict(entered.kwargs), entered
        entered.before()
        others = dict(entered.kwargs)
        old, new = (
            (*x, named.pop("hidden_states")) if "hidden_states" in named else x
            for x, named in ((args, kwargs), (entered.args, others))
        )
        is_same = others.keys() == kwargs.keys() and all(others[name] is kwargs[name] for name in kwargs)
        if not (is_same and _are_like(new, old) and self._mode_now(self.like.device) == self.mode):
            return self._call_forward(place)
        self.values.update(zip((value.name for value in place.values), new, strict=False))
        return place

    def _leave(self, place: Place) -> Place:
        results = self._tensors(place.values)
        if not (entered := self.entered.pop(place.path, None)):
            if not (hooks.has_exit_hooks(module := self._module(place)) or module._forward_hooks):
                return self._left(place, results if len(results) > 1 else results[0], results, False)
            entered = self._call_of(place, place.arguments, False)
        if place.path != kinds.ATTENTION_PATH:
            return self._left(place, entered.after(results if len(results) > 1 else results[0]), results)
        attention, self.attention = self.attention, None
        weights = attention and attention.take_weights(self.setting.recording.attentions)
        result = entered.after((results[0], weights))[0], None
        del weights
        if attention:
            attention.settle()
        return self._left(place, result, results)

    def _left(self, place: Place, result: Any, traced: Sequence[Tensor] | None, is_whole: bool = True) -> Place:
        """Go on with a module's result. `traced` is what the graph gave for it."""
        if place.path == kinds.ATTENTION_PATH and is_whole:
            result = result[0]
        results = result if len(place.values) > 1 else (result,)
        self.values.update(zip((value.name for value in place.values), results, strict=True))
        fits = traced is not None and _are_like(results, traced) and self._mode_now(self.like.device) == self.mode
        if place.path:
            return place if fits else self._as_real(place)
        self._gave(place.index, result)
        return (
            self.plan.start(place.index + 1, self.setting) if fits and not place.real else self._resume(place.index + 1)
        )

    def _call_layer(self, index: int) -> None:
        hidden, kwargs = self._tensor(HIDDEN), self._kwargs(index)
        self._wait()
        self.lease.close()  # No value is left in a buffer, so the layer's own forward can have them.
        self.values[HIDDEN] = self._gave(index, self.plan.layers[index](hidden, **kwargs))

    def _resume(self, first: int) -> Place:
        """From the first of these layers whose arguments the graphs can take."""
        for index in range(first, len(self.plan.layers)):
            with contextlib.suppress(Fallback):
                hidden, *_ = inputs_of(self._kwargs(index) | {"hidden_states": self.values[HIDDEN]})
                if not self._mode_now(hidden.device)[2] and (not self.call or hidden.shape[:2] == self.call.shape):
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
        self._wait()
        if run.calls_layer:
            self._call_layer(place.index)
            return self._resume(place.index + 1)
        return self._leave(place) if place.leaves else self._enter(place)

    def __call__(self, hidden: Tensor) -> Tensor:
        self.values[HIDDEN] = hidden
        try:
            place = self._begin(0) if self.rotary or self.bound else self._resume(0)
            while place.index < len(self.plan.layers):
                place = self._step(place)
            result, call = self._tensor(HIDDEN), self.call
            self._wait()
            if call and call.keep is not None and not (call.is_kept or self.bound):
                result, call.is_kept = result.index_select(1, call.keep), True
            return result
        finally:
            if self.attention:
                self.attention.settle()
            self.lease.close()
