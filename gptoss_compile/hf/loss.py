"""The causal LM's forward. Under `loss_only=True`, head and loss are one graph that never holds all logits."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from ..compile import kinds
from ..compile.guard import active_mode
from ..compile.modules import CompiledModule, compiled_of
from ..compile.traced import decided, graph_of
from ..compile.tracing import Input
from ..log import Fallback, refuse_misses, require
from ..passes.fusion import Outcome
from ..state import State, state_of
from . import own_loop, user_code
from .cover import stands_aside
from .parts import cover_end
from .patching import Method, is_inherited, replacement
from .views import Proxy

IGNORED = -100


def _declined(state: State, reason: Fallback) -> None:
    state.log.ran["loss"] = outcomes = [Outcome("loss", "lm_head", "declined", str(reason))]
    if state.options.strict:
        refuse_misses(outcomes)


def _inputs(hidden: Tensor, labels: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, ...] | None:
    """Of the graph, if the labels are one for each token."""
    targets, count = kwargs.get("shift_labels"), kwargs.get("num_items_in_batch")
    if targets is None:
        targets = torch.nn.functional.pad(labels, (0, 1), value=IGNORED)[..., 1:]
    if targets.numel() != hidden[..., 0].numel() or kwargs.get("ignore_index", IGNORED) != IGNORED:
        return None
    counts = () if count is None else (torch.as_tensor(count).to(hidden.device).reshape(()),)
    return hidden.flatten(0, -2), targets.reshape(-1, 1).to(hidden.device), *counts


def _loss(
    head: Any, compiled: CompiledModule | None, hidden: Tensor, labels: Tensor, vocabulary: int, **kwargs: Any
) -> Tensor:
    """Under someone else's trace, `compiled` is None."""
    inputs = _inputs(hidden, labels, kwargs)
    if compiled is None:
        if inputs is not None and (run := graph_of(head, kinds.LOSS, inputs)) is not None:
            return run(*inputs)[0]
        return ForCausalLMLoss(head(hidden), labels, vocabulary, **kwargs)
    try:
        if inputs is None:
            raise Fallback("the labels are not one for each token")
        bound = compiled.bind(kinds.LOSS, head, tuple(map(Input.of, inputs)))
    except Fallback as reason:
        _declined(compiled.state, reason)
        return ForCausalLMLoss(head(hidden), labels, vocabulary, **kwargs)
    compiled.state.log.ran["loss"] = bound.outcomes
    return bound(*inputs)[0]


def _hides_logits(model: Any, *_: object) -> bool:
    """Whether no user code in the class's forward would read them."""
    is_plain = user_code.is_library_callable(type(model).forward) and model.loss_function is ForCausalLMLoss
    return bool(is_plain and compiled_of(model.lm_head) and not user_code.around(model.lm_head))


def _without_head(model: Any, compiled: CompiledModule | None) -> Method:
    """Stock's forward, on a proxy whose loss function takes the hidden states."""
    loss = functools.partial(_loss, model.lm_head, compiled)
    return functools.partial(type(model).forward, Proxy(model, lm_head=lambda hidden: hidden, loss_function=loss))


def _wants_only_loss(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    state, labels = state_of(model.model), kwargs.get("labels", args[5] if len(args) > 5 else None)
    return state is not None and state.options.loss_only and model.training and labels is not None


def _without_logits(model: Any, stock: Method, *args: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
    outputs = stock(*args, **kwargs, return_dict=True)
    outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})
    return outputs if (model.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()


@replacement("model.forward")
def forward(model: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and _wants_only_loss(model, args, kwargs):
        if is_inherited(model, stock) and decided(model, _hides_logits, _hides_logits):
            stock = _without_head(model, None)
        return _without_logits(model, stock, *args, **kwargs)
    if stands_aside() or (state := state_of(model.model)) is None:
        return stock(*args, **kwargs)
    with state.log.call():
        cover_end(model.lm_head, state, "lm_head", torch.nn.Linear)
        if not _wants_only_loss(model, args, kwargs):
            return (is_inherited(model, stock) and own_loop.step(model, args, kwargs)) or stock(*args, **kwargs)
        try:
            require(not (mode := active_mode()), mode)
            require(is_inherited(model, stock) and _hides_logits(model), "user code reads the logits")
            stock = _without_head(model, compiled_of(model.lm_head))
        except Fallback as reason:
            _declined(state, reason)
        return _without_logits(model, stock, *args, **kwargs)
