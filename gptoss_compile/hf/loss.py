"""The causal LM's forward. Under `loss_only=True`, head and loss are one graph that never holds all logits."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from ..compile import kinds
from ..compile.guard import active_mode
from ..compile.modules import CompiledModule, compiled_of
from ..compile.tracing import Input
from ..log import Fallback, refuse_misses, require
from ..passes.fusion import Outcome
from ..state import State, state_of
from . import user_code
from .cover import stands_aside
from .parts import cover_end
from .patching import Method, is_inherited, replacement
from .views import view_of

IGNORED = -100


def _declined(state: State, reason: Fallback) -> None:
    state.log.ran["loss"] = outcomes = [Outcome("loss", "lm_head", "declined", str(reason))]
    if state.options.strict:
        refuse_misses(outcomes)


def _loss(
    head: Any, compiled: CompiledModule, hidden: Tensor, labels: Tensor, vocabulary: int, **kwargs: Any
) -> Tensor:
    targets, count = kwargs.get("shift_labels"), kwargs.get("num_items_in_batch")
    if targets is None:
        targets = torch.nn.functional.pad(labels, (0, 1), value=IGNORED)[..., 1:]
    try:
        is_plain = targets.numel() == hidden.shape[:-1].numel() and kwargs.get("ignore_index", IGNORED) == IGNORED
        require(is_plain, "the labels are not one for each token")
        inputs = [hidden.flatten(0, -2), targets.reshape(-1, 1).to(hidden.device)]
        inputs += [] if count is None else [torch.as_tensor(count).to(hidden.device).reshape(())]
        bound = compiled.bind(kinds.LOSS, head, tuple(map(Input.of, inputs)))
    except Fallback as reason:
        _declined(compiled.state, reason)
        return ForCausalLMLoss(head(hidden), labels, vocabulary, **kwargs)
    compiled.state.log.ran["loss"] = bound.outcomes
    return bound(*inputs)[0]


def _without_head(model: Any, stock: Method) -> Method:
    """Stock's forward, on a view whose loss function takes the hidden states. Raises `Fallback`."""
    head, compiled = model.lm_head, compiled_of(model.lm_head)
    require(not (mode := active_mode()), mode)
    is_plain = is_inherited(model, stock) and user_code.is_library_callable(type(model).forward)
    if not (is_plain and compiled and not user_code.around(head) and model.loss_function is ForCausalLMLoss):
        raise Fallback("user code reads the logits")
    view = view_of(model, _loss_function=functools.partial(_loss, head, compiled))
    view._modules["lm_head"] = torch.nn.Identity()
    return functools.partial(type(model).forward, view)


@replacement("model.forward")
def forward(model: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if stands_aside() or (state := state_of(model.model)) is None:
        return stock(*args, **kwargs)
    with state.log.call():
        cover_end(model.lm_head, state, "lm_head", torch.nn.Linear)
        if (
            not (state.options.loss_only and model.training)
            or kwargs.get("labels", args[5] if len(args) > 5 else None) is None
        ):
            return stock(*args, **kwargs)
        try:
            stock = _without_head(model, stock)
        except Fallback as reason:
            _declined(state, reason)
        as_dict = kwargs.pop("return_dict", None)
        outputs = stock(*args, **kwargs, return_dict=True)
        outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})
        return outputs if (model.config.return_dict if as_dict is None else as_dict) else outputs.to_tuple()
