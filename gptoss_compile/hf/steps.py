"""The causal LM as the engine's `Model`: a step is a forward of it, on one row that holds all the new tokens."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..compile import kinds
from ..compile.guard import active_mode, autocast_dtype
from ..compile.modules import compiled_of
from ..compile.tracing import Input
from ..engine.batch import Batch
from ..engine.kv_cache import Layout
from ..engine.plan import BEFORE, Run, Setting
from ..log import Fallback, require, why_not
from ..passes.stock import CACHE_ARGUMENT, is_plain_attention
from ..runtime import memory
from ..runtime.precompile import Shape, precompile
from ..state import required_state
from . import user_code
from .backbone import Backbone, backbone_of
from .context import StepCall
from .cover import stands_aside
from .masks import masks_of
from .outside import Outside
from .recording import RECORDING_FLAGS, Recording, is_recording

CHUNK = 8192  # Tokens in a step. More would be little faster.
NOT_RECORDED = dict.fromkeys(RECORDING_FLAGS, False)


class Steps:
    def __init__(self, model: Any) -> None:
        self.model, self.state = model, required_state(model.model)
        self.invariant = self.state.options.invariant
        self.taps: tuple[int, ...] = ()  # The layers whose results are wanted.
        self.states: list[Tensor] = []  # Those results side by side, for each step.
        self.refuses_user_code = False

    @property
    def backbone(self) -> Backbone:
        return backbone_of(self.model.model, self.state)

    @property
    def outside(self) -> Outside:
        kept = self.state.kept
        if (known := kept.outside) and known.model is self.model and known.guard.holds():
            return known
        kept.outside = Outside(self.model, self.state)
        if known and not known.guard.is_over_same_weights(kept.outside.guard):
            kept.let_go_of_weights()
        return kept.outside

    @property
    def like(self) -> Tensor:
        """With the dtype, the device and the width of the hidden states."""
        return next(self.model.model.embed_tokens.parameters())

    @property
    def layout(self) -> Layout:
        return self.backbone.layout(self.like)

    def check_masks(self) -> None:
        """Raises `Fallback` unless the model can take our masks, and keep its keys in pages."""
        backbone, inner = self.backbone, self.model.model
        require(not stands_aside(), "the stock code was asked for")
        require(not (mode := active_mode()), mode)
        require(not is_recording(), "it was called from a forward that records its layers' outputs")
        require(not backbone.obstacle, backbone.obstacle)
        require(backbone.is_stack, "the layers and their types differ in number")
        require(backbone.is_causal, "the model is not causal")
        require(is_plain_attention(backbone.implementation or None), "another attention implementation was set")
        require(not (inner.training and inner.gradient_checkpointing), "gradient checkpointing turns the cache off")

    def check_start(self) -> None:
        """Raises `Fallback` if user code runs before the first layer."""
        require(not any(user_code.GLOBAL_HOOKS), "there are global module hooks")
        require(not (found := self.outside.before), found)

    def _runs(self, backbone: Backbone, hidden: Input) -> list[Run]:
        angles, runs = hidden._replace(width=backbone.kv_shape[1] // 2), list[Run]()
        recording = Recording(frozenset(self.taps), False, False)
        setting = Setting((hidden, angles, angles), recording, False, autocast_dtype(hidden.device), backbone.rotary)
        place = backbone.plan.start(0, setting)
        while place.index < len(backbone.layers):
            run = backbone.plan.run_from(place, setting)
            assert run
            path, place = f"model.layers.{run.stop.index}", run.stop
            require(not run.calls_layer, f"{path} runs as Python")
            require(place.edge == BEFORE, f"{f'{path}.{place.path}'.rstrip('.') if place.bound else ''} has a hook")
            runs.append(run)
        return runs

    def check_around_layers(self) -> None:
        self.check_masks()
        self.check_start()
        backbone, like = self.backbone, self.like
        require(backbone.rotary, "the rotary embedding has user code, or frequencies that change with the length")
        require(autocast_dtype(like.device) in (None, like.dtype), "autocast changes the model's dtype")
        require(not (found := self.outside.after), found)

    def survey(self) -> list[Run]:
        """Raises `Fallback` unless the whole forward is library code, which would not notice what is skipped."""
        self.check_around_layers()
        backbone, like = self.backbone, self.like
        runs = self._runs(backbone, Input.hidden(like))
        for run in runs:
            require(run.fits_cache(backbone), "the layers do not match the config")
            require(not any(piece.bound.drops_out for piece in run.pieces), "the model has dropout")
        return runs

    def version(self) -> Hashable:
        try:
            runs = self.survey()
        except Fallback:
            return None
        tensors = [x for guard in (self.outside.guard, *(run.guard for run in runs)) if guard for x in guard.tensors]
        edits = sum(x._version for x in tensors if not x.is_inference())
        return edits, self.like.data_ptr(), self.backbone.windows, *(run.identity for run in runs)

    def head_identity(self) -> Hashable:
        """It differs whenever a CUDA graph of `lm_head` would be stale."""
        head, like = self.model.lm_head, self.like
        with contextlib.suppress(Fallback):
            if compiled := compiled_of(head):
                return compiled.bind(kinds.HEAD, head, (Input.hidden(like),)).identity
        return object()

    def chunk(self, tokens: int, pool_bytes: int = 0) -> int:
        """How many of so many tokens to run at a time, beside a new pool. Short prompts do not ask what is free."""
        like = self.like
        if not like.is_cuda or tokens <= 1024:
            return CHUNK
        return min(memory.fitting_tokens(like.device, like.shape[-1], pool_bytes), CHUNK)

    def precompile(self, shapes: list[Shape]) -> None:
        precompile(self.backbone, self.like, shapes, True, self.model.lm_head)

    def unobserved(self) -> Outside | None:
        """None unless all the code around the layers is stock's, so that `behaviour` has checked what it does."""
        return None if why_not(self.check_around_layers) or not (outside := self.outside).is_stock else outside

    def __call__(
        self, batch: Batch, ids: Tensor, positions: Tensor, keep: Tensor | None, adapter: str | None
    ) -> Tensor:
        assert batch.cache
        backbone, layout = self.backbone, batch.cache.layout
        if backbone.windows != layout.windows:
            raise RuntimeError("the model's layers or their windows changed while it had sequences in its cache")
        call = StepCall(backbone, batch)
        call.keep, call.taps, call.refuses_user_code = keep, dict.fromkeys(self.taps), self.refuses_user_code
        masks = masks_of(call, layout.dtype, layout.device)
        named = {"position_ids": positions[None], CACHE_ARGUMENT: call.cache, "use_cache": True} | NOT_RECORDED
        if outside := self.unobserved():
            with self.state.log.call(), contextlib.closing(call):
                logits = backbone.runner(named, masks, backbone.rotary).logits(ids[None], outside)[0]
        else:
            logits = self.model(input_ids=ids[None], attention_mask=masks, **named, return_dict=True).logits[0]
        if self.taps:
            self.states.append(torch.cat([call.taps[index] for index in self.taps], -1)[0])  # type: ignore[misc]
        return logits if keep is None or call.is_kept else logits[keep]
