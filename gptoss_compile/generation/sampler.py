"""Choosing tokens with stock's own processors, and as its `multinomial` would, but without waiting for the device."""

from typing import Any

import torch
from torch import Tensor
from transformers import generation as stock

from ..hf.user_code import runs_user_code
from ..runtime.replay import capturing

# These look at nothing but the scores of the candidates.
WARPERS = (stock.TemperatureLogitsWarper, stock.TopKLogitsWarper, stock.TopPLogitsWarper, stock.MinPLogitsWarper)
MINIMUM_LENGTHS = (stock.MinLengthLogitsProcessor, stock.MinNewTokensLengthLogitsProcessor)
TIES = 200  # Top-k keeps every token that ties with the k-th. The shortlist has room for this many.
UNUSABLE = -1  # In place of a token, where the scores held NaN or infinity.


def _shortlist(processors: list[Any]) -> tuple[int, int]:
    """From which processor on the best few tokens are enough, and how many."""
    for place, processor in enumerate(processors):
        if type(processor) is stock.TopKLogitsWarper:
            rest = processors[place:]
            if all(type(each) in WARPERS and getattr(each, "filter_value", -torch.inf) == -torch.inf for each in rest):
                keeps_order = place > 0 and type(processors[place - 1]) is stock.TemperatureLogitsWarper
                return place - keeps_order, processor.top_k + TIES
    return len(processors), 0


def _shortest(processor: Any) -> int:
    length = getattr(processor, "min_length", None)
    return processor.prompt_length_to_skip + processor.min_new_tokens if length is None else length


class Sampler:
    def __init__(self, processors: Any, config: Any) -> None:
        self.processors, self.samples = list(processors), bool(config.do_sample)
        self.calls_back = any(map(runs_user_code, processors))
        keeps_scores = config.return_dict_in_generate and config.output_scores
        shortens = self.samples and not (keeps_scores or self.calls_back)  # A user's scores may all tie.
        self.split, self.candidates = _shortlist(self.processors) if shortens else (len(processors), 0)
        # The largest logits are the same in any dtype, and in bf16 they are found sooner.
        only_bans = {*map(type, self.processors[: self.split])} <= {*MINIMUM_LENGTHS}
        picks_largest = only_bans and (self.candidates or not self.samples)
        self.dtype = None if picks_largest and not config.return_dict_in_generate else torch.float32
        self.banned: dict[int, Tensor] = {}

    def _process(self, processor: Any, sequences: Tensor, scores: Tensor) -> Tensor:
        """Stock's minimum lengths make several passes over the vocabulary, even once they have no effect."""
        if type(processor) not in MINIMUM_LENGTHS:
            return processor(sequences, scores)
        if sequences.shape[1] >= _shortest(processor):
            return scores
        if id(processor) not in self.banned:
            ends = processor.eos_token_id.flatten().to(scores.device)
            self.banned[id(processor)] = ends[(ends >= 0) & (ends < scores.shape[1])]
        return (scores.clone() if self.dtype else scores).index_fill_(1, self.banned[id(processor)], -torch.inf)

    def along(self, sequence: Tensor, draft: Tensor, logits: Tensor, ends: list[int]) -> tuple[Tensor, Tensor]:
        """The marked tokens and the scores, for the logits after one row and after each token of its draft.

        Other processors may keep state or refuse a text, so they see only what plain decoding would show them.
        """
        lengths = range(sequence.shape[1] + 1, sequence.shape[1] + len(logits))
        if all(
            type(p) in WARPERS or (type(p) in MINIMUM_LENGTHS and _shortest(p) not in lengths) for p in self.processors
        ):
            return self(sequence, logits)[1:]
        longer, each = torch.cat([sequence, draft.to(sequence)], 1), []
        for place, drafted in enumerate([*draft[0].tolist(), None]):
            each.append(self(longer[:, : sequence.shape[1] + place], logits[place : place + 1]))
            if drafted in ends or int(each[-1][1]) != drafted:
                break
        return torch.cat([found[1] for found in each]), torch.cat([found[2] for found in each])

    def _noise(self, scores: Tensor) -> Tensor:
        """`multinomial` takes the argmax of p / noise. Drawing the same noise gives stock's tokens for a seed."""
        with capturing:
            return scores.new_empty(scores.shape, dtype=torch.float32).exponential_()

    def __call__(self, sequences: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For logits [B, vocabulary]: the tokens [B, 1], the same with `UNUSABLE` marks, and the scores."""
        for processor in self.processors[: self.split]:
            scores = self._process(processor, sequences, scores)
        if not self.samples:
            tokens = scores.argmax(-1, keepdim=True)
            return tokens, tokens, scores
        noise, candidates = self._noise(scores), None
        if 0 < self.candidates < scores.shape[1]:
            scores, candidates = scores.topk(self.candidates, sorted=False)
            noise = noise.gather(1, candidates)
        scores = scores.float()
        for processor in self.processors[self.split :]:
            scores = processor(sequences, scores)
        odds, tokens = (scores.softmax(-1) / noise).max(-1, keepdim=True)
        tokens = tokens if candidates is None else candidates.gather(1, tokens)
        return tokens, tokens.masked_fill(odds.isnan(), UNUSABLE), scores
