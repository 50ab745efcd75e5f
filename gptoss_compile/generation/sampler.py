"""Choosing the next token on the device, with no host sync, as stock's processors and `multinomial` would."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import generation as stock

# These look at nothing but the scores of the candidates.
WARPERS = (stock.TemperatureLogitsWarper, stock.TopKLogitsWarper, stock.TopPLogitsWarper, stock.MinPLogitsWarper)
TIES = 200  # Top-k keeps every token that ties with the k-th. The shortlist has room for this many.


class NeedsHost(Exception):
    """The message names what has to run on the host after each token."""


@dataclass(frozen=True)
class Settings:
    """What is compiled into a CUDA graph."""

    samples: bool
    penalty: float | None
    warpers: tuple[tuple[type, tuple[tuple[str, Any], ...]], ...]
    banned: tuple[int, ...]  # Until the minimum length.
    ends: tuple[int, ...]
    pad: int


def _ids(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.flatten().tolist())


@dataclass(frozen=True)
class Plan:
    settings: Settings
    shortest: int  # The length from which no token is banned.
    unpenalized: Tensor | int  # For each row, how many of its first tokens the penalty ignores.


def read(processors: Any, criteria: Any, config: Any, prompt_length: int) -> Plan:
    """Raises `NeedsHost`."""
    if config.return_dict_in_generate and (config.output_scores or config.output_logits):
        raise NeedsHost("scores or logits are wanted")
    banned: set[tuple[int, ...]] = set()
    penalty, warpers, shortest, ends, unpenalized = None, [], 0, (), None
    for processor in processors:
        kind = type(processor)
        if kind in WARPERS and getattr(processor, "filter_value", -torch.inf) == -torch.inf:
            warpers.append((kind, tuple(vars(processor).items())))
        elif kind is stock.RepetitionPenaltyLogitsProcessor and not (warpers or penalty):
            penalty, unpenalized = processor.penalty, processor.prompt_ignore_length
        elif kind is stock.MinLengthLogitsProcessor and not warpers:
            banned, shortest = banned | {_ids(processor.eos_token_id)}, max(shortest, processor.min_length)
        elif kind is stock.MinNewTokensLengthLogitsProcessor and not warpers:
            length = processor.prompt_length_to_skip + processor.min_new_tokens
            banned, shortest = banned | {_ids(processor.eos_token_id)}, max(shortest, length)
        else:
            raise NeedsHost(f"{kind.__name__} is among the processors")
    if unpenalized is not None and torch.as_tensor(unpenalized).max() > prompt_length:
        raise NeedsHost("the repetition penalty ignores more than the prompt")
    if len(banned) > 1:
        raise NeedsHost("the minimum lengths ban different tokens")
    for criterion in criteria:
        if type(criterion) is stock.EosTokenCriteria:
            ends += _ids(criterion.eos_token_id)  # type: ignore[assignment]
        elif type(criterion) is not stock.MaxLengthCriteria:
            raise NeedsHost(f"{type(criterion).__name__} is among the stopping criteria")
    pad = int(config._pad_token_tensor) if ends else 0
    settings = Settings(bool(config.do_sample), penalty, tuple(warpers), next(iter(banned), ()), ends, pad)
    return Plan(settings, shortest, 0 if unpenalized is None else unpenalized)


class Sampler:
    def __init__(self, settings: Settings, batch: int, like: Tensor) -> None:
        """`like` is a row of logits."""
        self.settings, self.warpers = settings, []
        for kind, attributes in settings.warpers:
            self.warpers.append(kind.__new__(kind))  # type: ignore[call-overload]
            vars(self.warpers[-1]).update(attributes)
        vocabulary = torch.arange(len(like), device=like.device)
        self.is_end, self.is_banned = (
            torch.isin(vocabulary, vocabulary.new_tensor(ids)) for ids in (settings.ends, settings.banned)
        )
        self.ban = torch.zeros_like(like)
        self.ended = like.new_zeros(batch, 1, dtype=torch.bool)
        self.best_odds = like.new_zeros(batch, 1, dtype=torch.float32)  # Summed over the steps, to notice a NaN.
        self.seen = like.new_zeros(batch, len(like) if settings.penalty else 0, dtype=torch.bool)

    def start(self, prompts: Tensor, unpenalized: Tensor | int) -> None:
        self.ended.zero_()
        self.best_odds.zero_()
        self.ban.masked_fill_(self.is_banned, -torch.inf)
        if self.settings.penalty:
            skipped = torch.as_tensor(unpenalized).cpu().expand(len(prompts))
            row, column = torch.where(torch.arange(prompts.shape[1]) >= skipped[:, None])
            self.seen.zero_()[row, prompts.cpu()[row, column]] = True

    def lift_ban(self) -> None:
        self.ban.zero_()

    def check(self) -> None:
        """Stock's `multinomial` refuses such scores at once. Here that would cost a host sync for each token."""
        if self.settings.samples and self.best_odds.isnan().any():
            raise RuntimeError("cannot sample: the model's scores held NaN or infinity")

    def _shortlist(self) -> int | None:
        """How many of the best tokens are enough, if top-k comes before anything that normalises."""
        for warper in self.warpers:
            if not isinstance(warper, stock.TemperatureLogitsWarper):
                return warper.top_k + TIES if isinstance(warper, stock.TopKLogitsWarper) else None
        return None

    def _choose(self, scores: Tensor) -> Tensor:
        if not self.settings.samples:  # No warper changes which token is best.
            return scores.argmax(-1, keepdim=True)
        # `multinomial` takes the argmax of p / noise. Drawing the same noise gives stock's tokens for a seed.
        noise, candidates = torch.empty_like(scores, dtype=torch.float32).exponential_(), None
        if (count := self._shortlist()) and count < scores.shape[1]:
            scores, candidates = scores.topk(count, sorted=False)
            noise = noise.gather(1, candidates)
        scores = scores.float()
        for warper in self.warpers:
            scores = warper(None, scores)
        odds, best = (scores.softmax(-1) / noise).max(-1, keepdim=True)
        self.best_odds += odds
        return best if candidates is None else candidates.gather(1, best)

    def __call__(self, scores: Tensor, tokens: Tensor) -> None:
        """Write the choice for logits [B, vocabulary] to `tokens` [B, 1]. A row that has ended gets padding."""
        settings = self.settings
        if settings.penalty:
            scores = scores.float()
            penalized = torch.where(scores < 0, scores * settings.penalty, scores / settings.penalty)
            scores = torch.where(self.seen, penalized, scores)
        tokens.copy_(self._choose(scores + self.ban if settings.banned else scores))
        if settings.ends and len(tokens) > 1:
            self.ended |= self.is_end[tokens.masked_fill_(self.ended, settings.pad)]
        if settings.penalty:
            self.seen.scatter_(1, tokens, True)
