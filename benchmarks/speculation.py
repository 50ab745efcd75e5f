"""Prompt lookup at batch 1, on a model that counts, with prompts that decide how many drafts are right.

The work for each token is unchanged. How often drafts are right with the real weights is not measured here.
"""

from typing import Any

import torch
from torch import Tensor

from . import timed
from .harness import OURS, Figures, Run

DRAFTS = 7
WRONG, FIRST = 4, 10  # A token that the model never reaches, and the one that it counts on from.
PLAIN, ALL_RIGHT, ALL_WRONG = "no drafts", "every draft right", "every draft wrong"


def counting(model: Any) -> Any:
    """Each token's embedding, which outweighs what the layers add, becomes the head's row for the next."""
    embedding = model.model.embed_tokens.weight.detach()
    model.lm_head.weight.detach().copy_(embedding.roll(1, 0)).div_(embedding.shape[1] ** 0.5)
    return model


def prompt(count: int, gain: int, device: torch.device) -> Tensor:
    """One in which a lookup finds `gain` - 1 right tokens and then a wrong one, throughout an answer of `count`."""
    runs = ([*range(last - 1, last + gain), WRONG] for last in range(FIRST, FIRST + count, gain))
    return torch.tensor([[*(token for run in runs for token in run), FIRST - 1, FIRST]], device=device)


def _decode(model: Any, count: int, gain: int, drafts: int | None, hits: bool = False) -> Figures:
    ids, settings = prompt(count, gain, model.device), {"prompt_lookup_num_tokens": drafts, "min_new_tokens": None}
    answer = timed.generate(model, ids, count, **settings)  # It also warms up each length of draft.
    if answer[0, ids.shape[1] :].tolist() != list(range(FIRST + 1, FIRST + 1 + count)):
        raise ArithmeticError("the answer does not count")
    figures = timed.decode(model, ids, count, **settings)
    del figures["s first call"]
    return figures | ({"experts hit": timed.experts_hit(model, answer, ids.shape[1], DRAFTS + 1)} if hits else {})


def measure(run: Run) -> None:
    model = counting(timed.built(run))
    for contender in timed.contenders(run, model, strict=True):
        count = timed.new_tokens(run, contender) if contender == OURS else 1 + 3 * (DRAFTS + 1)
        run.measure(ALL_RIGHT, contender, _decode, model, count, count, DRAFTS, hits=contender == OURS)
        if contender == OURS:
            for gain in (4, 3, 2):
                run.measure(f"{gain} tokens for each check", OURS, _decode, model, count, gain, DRAFTS)
            run.measure(ALL_WRONG, OURS, _decode, model, count, 1, DRAFTS)
            run.measure(PLAIN, OURS, _decode, model, count, 1, None)
            run.ratio(f"{ALL_WRONG}, over {PLAIN}", "tok/s", (ALL_WRONG, OURS), (PLAIN, OURS))
