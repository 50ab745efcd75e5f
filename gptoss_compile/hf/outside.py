"""Whether user code runs outside the layers: before the first, or after the last."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GptOssForCausalLM

from ..compile.guard import Guard
from ..compile.reads import Reads, StockCode
from ..log import require, why_not
from ..state import State
from . import user_code
from .attention import are_plain
from .parts import cover_end
from .recording import RECORDING_FLAGS
from .sharing import EMBEDDING


@functools.cache
def _calls_of(classes: frozenset[type]) -> StockCode:
    return StockCode(*((kind, name) for kind in classes for name in ("forward", "__call__")))


class Outside:
    """It is true for as long as its `guard` holds. `before` and `after` say what is there, or are ""."""

    def __init__(self, model: Any, state: State) -> None:
        self.model, self.inner = model, (inner := model.model)
        cover_end(model.lm_head, state, "lm_head", nn.Linear)
        modules = [model, inner, *(x for end in (inner.embed_tokens, inner.norm, model.lm_head) for x in end.modules())]
        self.before, self.after = why_not(self._check_before), why_not(self._check_after)
        calls = _calls_of(frozenset(map(type, modules)))
        self.is_stock = not why_not(calls.check)  # Nothing that their code looks up is patched either.
        flags = [getattr(each.config, flag) for each in (model, inner) for flag in RECORDING_FLAGS]
        self.returns_only_logits = model.config.return_dict and not any(flags)  # And the cache, unless a call asks.
        reads: list[Reads] = [code.reads for code in (calls, EMBEDDING) if code.reads]
        self.guard = Guard(modules, modules, reads)
        embedding = inner.embed_tokens
        self.table = embedding.weight if type(embedding) is nn.Embedding and are_plain(embedding.weight) else None

    def looks_up(self, ids: Tensor) -> bool:
        """Whether a graph can embed them."""
        return self.table is not None and (ids.dtype, ids.device) == (torch.int64, self.table.device)

    def _check_before(self) -> None:
        model, inner = self.model, self.inner
        EMBEDDING.check()
        require(type(model).forward is GptOssForCausalLM.forward, "the forward is not stock's")
        for name, module in (("the model", model), ("model", inner), ("model.embed_tokens", inner.embed_tokens)):
            require(not (found := user_code.around(module)), f"{name} {found}")
        require(not (found := user_code.inside(inner.embed_tokens)), f"in model.embed_tokens, {found}")
        require(inner.embed_tokens.max_norm is None, "the embedding rescales its own weights")

    def _check_after(self) -> None:
        for name, module in (("model.norm", self.inner.norm), ("lm_head", self.model.lm_head)):
            require(not (found := user_code.around(module)), f"{name} {found}")
            require(not (found := user_code.inside(module)), f"in {name}, {found}")
