"""How one request chooses its tokens, in the model's process."""

import collections
import functools
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from transformers.cli.serving.utils import logger

from .backend import Sampling
from .harmony import END_OF_TEXT, RETURN


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has been given."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Vocabulary:
    """The tokens, as llguidance wants them. That takes a second to prepare, so requests share it."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size
        self.gives_up = tokenizer.convert_tokens_to_ids(END_OF_TEXT)  # No grammar allows it.

    @functools.cached_property
    def tokens(self) -> LLTokenizer:
        end = self.tokenizer.convert_tokens_to_ids(RETURN)
        return LLTokenizer(self.tokenizer.backend_tokenizer.to_str(), n_vocab=self.size, eos_token=end)


class Steering:
    """A request's bias, penalties and grammar, which depend on the tokens that it has so far."""

    def __init__(self, sampling: Sampling, vocabulary: Vocabulary) -> None:
        self.sampling, self.vocabulary = sampling, vocabulary
        self.matcher = LLMatcher(vocabulary.tokens, sampling.grammar, log_level=0) if sampling.grammar else None
        self.counts: collections.Counter[int] = collections.Counter()
        self.length = 0
        self.offsets: Tensor | None = None
        self.bitmask, self.banned = b"", torch.empty(0)

    def accept(self, token: int) -> None:
        self.length += 1
        self.counts[token] += 1
        if self.offsets is not None:
            first = self.counts[token] == 1
            self.offsets[token].sub_(self.sampling.frequency_penalty + self.sampling.presence_penalty * first)
        if self.matcher:
            self.matcher.consume_token(token)

    def apply(self, scores: Tensor) -> None:
        """In place, to the [V] scores of the next token."""
        sampling = self.sampling
        if self.offsets is None and (sampling.bias or sampling.frequency_penalty or sampling.presence_penalty):
            offsets = torch.zeros(len(scores))
            offsets[list(sampling.bias)] = torch.tensor(list(sampling.bias.values()), dtype=offsets.dtype)
            self.offsets = send(offsets, scores.device)
        if self.offsets is not None:
            scores += self.offsets
        if self.matcher is None:
            return
        bitmask = self.matcher.compute_bitmask()
        if self.matcher.is_error():  # Its mask would now end the answer as if it were whole.
            logger.warning(f"A grammar failed: {self.matcher.get_error()}")
            scores.fill_(-torch.inf)[self.vocabulary.gives_up].zero_()
            return
        if bitmask != self.bitmask:  # It stays the same through the reasoning, and through a string.
            packed = send(torch.frombuffer(bytearray(bitmask), dtype=torch.uint8), scores.device)
            bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=scores.device)
            self.bitmask, self.banned = bitmask, (bits & 1).flatten()[: len(scores)] == 0
        scores.masked_fill_(self.banned, -torch.inf)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """As a logits processor of `generate`, for one row."""
        if self.offsets is not None or self.bitmask:  # Otherwise the last token is the prompt's.
            self.accept(int(input_ids[0, -1]))
        self.apply(scores[0])
        return scores


def _truncate(scores: Tensor, rows: list[Sampling]) -> None:
    """Top-k and then top-p, in place. Tokens that tie with the last one kept are kept too."""
    size = scores.shape[1]
    counts = [min(row.top_k or size, size) for row in rows]
    ranked = (scores.topk(max(counts)) if max(counts) < size else scores.sort(descending=True)).values
    kth = ranked.gather(1, send(torch.tensor(counts)[:, None] - 1, scores.device))
    masses = ranked.masked_fill(ranked < kth, -torch.inf).softmax(1).cumsum_(1)
    top_p = torch.tensor([[row.top_p if row.top_p < 1 else torch.inf] for row in rows])
    last = (masses < send(top_p, scores.device)).sum(1, keepdim=True).clamp_(max=ranked.shape[1] - 1)
    scores.masked_fill_(scores < ranked.gather(1, last).maximum(kth), -torch.inf)


def draw(scores: Tensor, rows: list[Sampling], positions: list[int]) -> Tensor:
    """A token for each row of [B, V] scores, which are overwritten. No temperature may be 0."""
    scores /= send(torch.tensor([[row.temperature] for row in rows]), scores.device)
    if any(row.top_k or row.top_p < 1 for row in rows):
        _truncate(scores, rows)
    noise = torch.empty_like(scores).exponential_()
    for number, (row, position) in enumerate(zip(rows, positions, strict=True)):
        if row.seed is not None:  # Its numbers depend neither on the other rows nor on the steps that it sat out.
            generator = torch.Generator(scores.device).manual_seed(hash((row.seed, position)))
            noise[number].exponential_(generator=generator)
    return scores.softmax(1).div_(noise.clamp_(min=torch.finfo(noise.dtype).tiny)).argmax(1)
