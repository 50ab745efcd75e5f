"""`loss_only=True`: the stock forward, with the head and the loss as one graph that never holds all the logits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from ..compile import kinds
from ..compile.graphs import Input
from ..compile.units import Bound
from ..diagnostics.log import refuse_misses
from ..hf import user_code
from ..hf.overrides import is_inherited
from ..hf.views import view_of
from ..passes.fusion import Outcome
from ..state import required_state
from .cover import UNIT

IGNORED = -100


def _declined(model: Any, reason: str) -> None:
    state = required_state(model.model)
    state.log.ran["loss"] = outcomes = [Outcome("loss", "lm_head", "declined", reason)]
    if state.options.strict:
        refuse_misses(outcomes)


def _loss(model: Any, hidden: Tensor, labels: Tensor, vocabulary: int, **kwargs: Any) -> Tensor:
    head, targets, count = model.lm_head, kwargs.get("shift_labels"), kwargs.get("num_items_in_batch")
    if targets is None:
        targets = torch.nn.functional.pad(labels, (0, 1), value=IGNORED)[..., 1:]
    bound: Bound | str = "the labels are not one for each token"
    if targets.numel() == hidden.shape[:-1].numel() and kwargs.get("ignore_index", IGNORED) == IGNORED:
        inputs = [hidden.flatten(0, -2), targets.reshape(-1, 1).to(hidden.device)]
        inputs += [] if count is None else [torch.as_tensor(count).to(hidden.device).reshape(())]
        bound = vars(head)[UNIT].bind(kinds.LOSS, head, tuple(map(Input.of, inputs)))
    if isinstance(bound, Bound):
        vars(head)[UNIT].state.log.ran["loss"] = bound.outcomes
        return bound(*inputs)[0]
    _declined(model, bound)
    return ForCausalLMLoss(head(hidden), labels, vocabulary, **kwargs)


def forward(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    as_dict, head = kwargs.pop("return_dict", None), model.lm_head
    plain = is_inherited(model, stock) and user_code.is_library_function(type(model).forward)
    if plain and UNIT in vars(head) and not user_code.around(head) and model.loss_function is ForCausalLMLoss:
        view = view_of(model, _loss_function=functools.partial(_loss, model))
        view._modules["lm_head"] = torch.nn.Identity()
        stock = functools.partial(type(model).forward, view)
    else:
        _declined(model, "user code reads the logits")
    outputs = stock(*args, **kwargs, return_dict=True)
    outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})
    return outputs if (model.config.return_dict if as_dict is None else as_dict) else outputs.to_tuple()
