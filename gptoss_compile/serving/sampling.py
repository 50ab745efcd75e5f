"""A request's own way to choose tokens, in the engine's terms."""

import functools
from collections import Counter
from typing import Any

import torch
import transformers
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from ..engine import sampler
from ..engine.requests import Processor
from ..hf.generate_batch import for_one_request
from ..ops.attention.table import NEVER
from .backend import Generation, GrammarError, Sampling
from .harmony import RETURN

KEPT_GRAMMARS = 16


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has been given."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Grammars:
    """Compiling one can take as long as many steps, so this is not for the engine's thread."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        end = tokenizer.convert_tokens_to_ids(RETURN)
        tokens = functools.cache(lambda: LLTokenizer(tokenizer.backend_tokenizer.to_str(), vocab_size, end))
        self.compiled = functools.lru_cache(KEPT_GRAMMARS)(lambda grammar: LLMatcher(tokens(), grammar, log_level=0))

    def matcher(self, grammar: str) -> LLMatcher:
        return self.compiled(grammar).deep_copy()


@functools.cache
def _banned_by_byte(device: torch.device) -> Tensor:
    """[256, 8]: the tokens that each byte of llguidance's mask rules out."""
    return (torch.arange(256)[:, None] >> torch.arange(8) & 1 == 0).to(device)


class GrammarMask:
    def __init__(self, matcher: LLMatcher, prompt_length: int) -> None:
        self.matcher, self.read = matcher, prompt_length
        self.bitmask, self.banned = b"", torch.empty(0)

    def __call__(self, tokens: list[int], scores: Tensor) -> Tensor:
        self.matcher.consume_tokens(tokens[self.read :])
        bitmask, self.read = self.matcher.compute_bitmask(), len(tokens)
        if self.matcher.is_error():  # Its mask would now end the answer as if it were whole.
            raise GrammarError(self.matcher.get_error())
        if bitmask != self.bitmask:  # It stays the same through the reasoning, and through a string.
            packed = _upload(torch.frombuffer(bytearray(bitmask), dtype=torch.uint8), scores.device)
            self.bitmask, self.banned = bitmask, _banned_by_byte(scores.device)[packed.int()].view(-1)[: len(scores)]
        return scores.masked_fill_(self.banned, -torch.inf)


class Offsets:
    """`logit_bias`, and OpenAI's two penalties, which count only the answer's tokens."""

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self.sampling, self.read, self.counts = sampling, prompt_length, Counter[int]()
        self.offsets: Tensor | None = None

    def __call__(self, tokens: list[int], scores: Tensor) -> Tensor:
        sampling = self.sampling
        if self.offsets is None:
            offsets = torch.zeros(len(scores))
            offsets[list(sampling.bias)] = torch.tensor(list(sampling.bias.values()), dtype=offsets.dtype)
            self.offsets = _upload(offsets, scores.device)
        for token in tokens[self.read :]:
            self.counts[token] += 1
            if penalty := sampling.frequency_penalty + sampling.presence_penalty * (self.counts[token] == 1):
                self.offsets[token].sub_(penalty)
        self.read = len(tokens)
        return scores.add_(self.offsets)


class RepetitionPenalty:
    """As transformers' own, which would need all the tokens on the device at each step."""

    def __init__(self, penalty: float) -> None:
        self.penalty, self.read = penalty, 0
        self.seen: Tensor | None = None

    def __call__(self, tokens: list[int], scores: Tensor) -> Tensor:
        if self.seen is None:
            self.seen = torch.zeros_like(scores, dtype=torch.bool)
        self.seen.index_fill_(0, _upload(torch.tensor(tokens[self.read :]), scores.device), True)
        self.read = len(tokens)
        return torch.where(scores < 0, scores * self.penalty, scores / self.penalty).where(self.seen, scores)


class MinLength:
    def __init__(self, length: int, ends: list[int]) -> None:
        self.length, self.ends = length, torch.tensor(ends)

    def __call__(self, tokens: list[int], scores: Tensor) -> Tensor:
        if len(tokens) >= self.length:
            return scores
        if self.ends.device != scores.device:
            self.ends = _upload(self.ends, scores.device)
        return scores.index_fill_(0, self.ends, -torch.inf)


def for_engine(generation: Generation, grammars: Grammars) -> tuple[list[Processor], sampler.Sampling]:
    """The processors are in the order of transformers' `generate`."""
    asked, extras, length = generation.sampling, generation.extras, len(generation.prompt)
    processors: list[Processor] = []
    if asked.repetition_penalty != 1:
        processors.append(RepetitionPenalty(asked.repetition_penalty))
    if size := extras.get("no_repeat_ngram_size"):
        processors.append(for_one_request(transformers.NoRepeatNGramLogitsProcessor(size)))
    if generation.min_tokens and generation.end_tokens:
        processors.append(MinLength(length + generation.min_tokens, generation.end_tokens))
    if asked.bias or asked.frequency_penalty or asked.presence_penalty:
        processors.append(Offsets(asked, length))
    if asked.grammar:
        processors.append(GrammarMask(grammars.matcher(asked.grammar), length))
    if not asked.temperature:
        return processors, sampler.GREEDY
    if extras.get("typical_p", 1) == 1:
        return processors, sampler.Sampling(asked.temperature, asked.top_k or NEVER, asked.top_p, asked.min_p)
    warpers = [transformers.TemperatureLogitsWarper(float(asked.temperature))]  # `typical_p` comes after all of these.
    warpers += [transformers.TopKLogitsWarper(asked.top_k or NEVER), transformers.TopPLogitsWarper(asked.top_p)]
    warpers += [transformers.MinPLogitsWarper(asked.min_p), transformers.TypicalLogitsWarper(extras["typical_p"])]
    return [*processors, for_one_request(transformers.LogitsProcessorList(warpers))], sampler.Sampling()
