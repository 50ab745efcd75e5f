"""The one sampler. It chooses as stock's warpers and `multinomial` would, without waiting for the device."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.attention.table import NEVER
from ..ops.sampling import Draw, choose
from ..runtime.cuda_graphs import capturing

UNUSABLE = -1  # In place of a token, where the scores held NaN or infinity.
NOT_FINITE = "cannot sample: the model's scores held NaN or infinity"


class Sampling(NamedTuple):
    """They apply in this order. At a temperature of 0, the first of the largest logits is chosen."""

    temperature: float = 1.0
    top_k: int = NEVER
    top_p: float = 1.0
    min_p: float = 0.0


GREEDY = Sampling(0.0)


class _Columns(NamedTuple):
    """The settings of all rows, each [B, 1], or None if it changes nothing."""

    temperature: Tensor
    is_greedy: Tensor | None
    last: Tensor | None  # The place of the k-th largest.
    top_p: Tensor | None
    min_gap: Tensor | None  # How far under the largest logit `min_p` reaches.
    zeros: Tensor
    shortlist: int


@functools.lru_cache(64)
def _columns(settings: tuple[Sampling, ...], vocabulary: int, device: torch.device) -> _Columns:
    def column(values: Sequence[float], is_needed: bool = True) -> Tensor | None:
        return torch.tensor(values, device="cpu")[:, None].to(device, non_blocking=True) if is_needed else None

    drawn = [each if each.temperature else Sampling(top_k=1) for each in settings]
    temperature, _, top_p, min_p = (list(map(float, values)) for values in zip(*drawn, strict=True))
    top_k = [min(each.top_k, vocabulary) for each in drawn]
    shortlist = max((k for k, p in zip(top_k, top_p, strict=True) if k < vocabulary or p < 1), default=0)
    gaps = [scale * math.log(p) if p else -math.inf for scale, p in zip(temperature, min_p, strict=True)]
    with torch.inference_mode(False):
        return _Columns(
            column(temperature),  # type: ignore[arg-type]
            column([not each.temperature for each in settings], not all(each.temperature for each in settings)),
            column([k - 1 for k in top_k], min(top_k) < shortlist or max(top_k) > shortlist > 0),
            column([p if p < 1 else math.inf for p in top_p], min(top_p) < 1),
            column(gaps, any(min_p)),
            column([0] * len(settings)),  # type: ignore[arg-type]
            shortlist,
        )


def _nucleus(logits: Tensor, best: Tensor, floor: Tensor, columns: _Columns) -> tuple[Tensor, Tensor]:
    """Top-p's floor and first tie. Stock's sort is stable, so of the tokens that tie there it drops the lowest ids."""
    assert columns.top_p is not None
    mass = ((best - best[:, :1]) / columns.temperature).exp()
    at_floor = ((floor - best[:, :1]) / columns.temperature).exp() * (logits == floor).sum(1, keepdim=True)
    wanted = ((mass * (best > floor)).sum(1, keepdim=True) + at_floor) * columns.top_p
    last = ((mass.cumsum(1) - mass < wanted) & (best >= floor)).sum(1, keepdim=True).clamp_(min=1) - 1
    edge = best.gather(1, last)
    kept = ((wanted - (mass * (best > edge)).sum(1, keepdim=True)) / mass.gather(1, last)).ceil_().clamp_(1, NEVER // 2)
    ties = (logits == edge).cumsum(1, dtype=torch.int32)
    first_tie = torch.searchsorted(ties, ties[:, -1:] - kept.nan_to_num_(1).int() + 1)
    is_whole = columns.top_p.isinf()
    return floor.where(is_whole, edge), first_tie.masked_fill_(is_whole, 0)


def _draw(logits: Tensor, noise: Tensor, columns: _Columns) -> Draw:
    first_tie = columns.zeros
    if columns.shortlist:
        best = logits.topk(columns.shortlist).values.float()
        top, floor = best[:, :1], best[:, -1:]
        if columns.last is not None:
            floor = best.gather(1, columns.last.clamp(max=columns.shortlist - 1))
            floor = floor.masked_fill_(columns.last >= columns.shortlist, -math.inf)
        if columns.top_p is not None:
            floor, first_tie = _nucleus(logits, best, floor, columns)
    else:
        top = logits.amax(1, keepdim=True).float()
        floor = torch.full_like(top, -math.inf)
    if columns.min_gap is not None:
        lowest = top + columns.min_gap
        floor, first_tie = floor.maximum(lowest), first_tie * (floor >= lowest)
    return Draw(noise, top, columns.temperature, floor, first_tie)


def noise_for(rows: int, like: Tensor) -> Tensor:
    """What `multinomial` draws, so a seed gives stock's tokens."""
    with capturing:
        return like.new_empty(rows, like.shape[1], dtype=torch.float32).exponential_()


class Choice(NamedTuple):
    tokens: Tensor  # [B]
    marked: Tensor  # The same, with `UNUSABLE`.
    draw: Draw | None


def sample(logits: Tensor, settings: tuple[Sampling, ...], noise: Tensor | None) -> Choice:
    """For logits [B, vocabulary], and a setting for each row. If all are greedy, there is no `noise`."""
    if noise is None:
        return Choice(tokens := choose(logits), tokens, None)
    columns = _columns(settings, logits.shape[1], logits.device)
    tokens = choose(logits, draw := _draw(logits, noise, columns))
    if columns.is_greedy is not None:
        tokens = choose(logits).where(columns.is_greedy[:, 0], tokens)
    return Choice(tokens, tokens.where(draw.top[:, 0].abs() < math.inf, UNUSABLE), draw)


def log_probabilities(scores: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    """Those of these tokens [n], those of the `top` likeliest [n, top], and their ids."""
    every = scores.log_softmax(1, dtype=torch.float32)
    return [every.gather(1, tokens[:, None])[:, 0], *every.topk(top)]
