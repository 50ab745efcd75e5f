"""Stock's logits processors before our sampler, which takes the place of the warpers at the end of their list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers import generation as stock

from ...engine.sampler import Sampling, noise_for, sample
from ..user_code import runs_user_code

WARPERS = {
    stock.TemperatureLogitsWarper: "temperature",
    stock.TopKLogitsWarper: "top_k",
    stock.TopPLogitsWarper: "top_p",
    stock.MinPLogitsWarper: "min_p",
}
MINIMUM_LENGTHS = (stock.MinLengthLogitsProcessor, stock.MinNewTokensLengthLogitsProcessor)


def split_warpers(processors: Sequence[Any]) -> tuple[list[Any], Sampling | None]:
    """The processors that must run, and the settings that stand for those after them."""
    rest, settings = [*processors], {}
    for kind, name in reversed(WARPERS.items()):
        if rest and type(last := rest[-1]) is kind and not runs_user_code(last):
            if getattr(last, "filter_value", -torch.inf) != -torch.inf or getattr(last, "min_tokens_to_keep", 1) != 1:
                break
            settings[name] = getattr(rest.pop(), name)
    return rest, Sampling(**settings) if settings else None


def _shortest(processor: Any) -> int:
    length = getattr(processor, "min_length", None)
    return processor.prompt_length_to_skip + processor.min_new_tokens if length is None else length


class Processors:
    def __init__(self, processors: Sequence[Any], config: GenerationConfig, device: torch.device) -> None:
        self.samples, self.calls_back = bool(config.do_sample), any(map(runs_user_code, processors))
        self.are_seen = bool(config.return_dict_in_generate and (config.output_scores or config.output_logits))
        # Of tokens that tie, top-p keeps those that stock's sort puts last. Only on CUDA is that sort stable.
        is_exact = device.type == "cuda" or not any(type(x) is stock.TopPLogitsWarper for x in processors)
        splits = self.samples and is_exact and not self.are_seen
        self.first, sampling = split_warpers(processors) if splits else ([*processors], None)
        self.sampling = sampling or Sampling()
        self.only_ban = not (self.are_seen or self.calls_back) and {*map(type, self.first)} <= {*MINIMUM_LENGTHS}
        if self.only_ban:  # Stock makes two that do the same.
            self.first = [*{(id(x.eos_token_id), _shortest(x)): x for x in self.first}.values()]
        self.banned: dict[int, Tensor] = {}

    def _process(self, processor: Any, sequences: Tensor, scores: Tensor) -> Tensor:
        """Stock's minimum lengths make several passes over the vocabulary, even once they have no effect."""
        if type(processor) not in MINIMUM_LENGTHS or self.calls_back:
            return processor(sequences, scores)
        if sequences.shape[1] >= _shortest(processor):
            return scores
        if id(processor) not in self.banned:
            ends = processor.eos_token_id.flatten().to(scores.device)
            self.banned[id(processor)] = ends[(ends >= 0) & (ends < scores.shape[1])]
        return (scores if self.only_ban else scores.clone()).index_fill_(1, self.banned[id(processor)], -torch.inf)

    def __call__(
        self, sequences: Tensor, logits: Tensor, live: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For logits of the `live` rows, or of all: each row's token, the same marked, the scores and the logits."""
        rows = len(logits if live is None else sequences)
        if not self.only_ban:  # Bans and the sampler give the same in any dtype, and in bf16 they are quicker.
            logits = logits.float()
            if live is not None:
                logits, live = logits.new_zeros(rows, logits.shape[1]).index_copy_(0, live, logits), None
        scores = logits
        for processor in self.first:
            scores = self._process(processor, sequences, scores)
        noise = noise_for(rows, scores) if self.samples else None  # For all, so that a seed gives stock's tokens.
        noise = noise if noise is None or live is None else noise[live]
        tokens, marked, _ = sample(scores, (self.sampling,) * len(scores), noise)
        if live is not None:
            tokens, marked = (x.new_zeros(rows).index_copy_(0, live, x) for x in (tokens, marked))
        return tokens, marked, scores, logits

    def along(
        self, sequence: Tensor, draft: list[int], logits: Tensor, ends: list[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The marked tokens, the scores and the logits, after one row and after each token of its draft.

        Other processors may keep state or refuse a text, so they see only what plain decoding would show them.
        """
        lengths = range(sequence.shape[1] + 1, sequence.shape[1] + len(logits))
        is_stateless = (
            type(x) in WARPERS or (type(x) in MINIMUM_LENGTHS and _shortest(x) not in lengths) for x in self.first
        )
        if all(is_stateless) and not self.calls_back:
            return self(sequence, logits)[1:]
        longer, each = torch.cat([sequence, sequence.new_tensor([draft])], 1), []
        for place, drafted in enumerate([*draft, None]):
            each.append(self(longer[:, : sequence.shape[1] + place], logits[place : place + 1]))
            if drafted in ends or int(each[-1][1]) != drafted:
                break
        marked, scores, logits = map(torch.cat, [*zip(*each, strict=True)][1:])
        return marked, scores, logits
