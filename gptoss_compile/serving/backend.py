"""All that the HTTP and harmony code knows of how tokens are made."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from transformers import GenerationConfig, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is all.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    grammar: str | None = None  # For llguidance, with `<|return|>` as its end token.
    bias: dict[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # As in transformers: it counts the prompt's tokens too.


@dataclass(frozen=True)
class Generation:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int  # It may be 0. With the prompt, it fits in the context.
    end_tokens: list[int]  # There are none under `ignore_eos`.
    extras: dict[str, float]  # The rest of the request's `generation_config`, under transformers' names.
    min_tokens: int = 0  # End tokens are banned until there are this many.
    top_logprobs: int | None = None  # Unless it is None, each token comes with its `Logprobs`.
    scores_prompt: bool = False  # The prompt's tokens do too.
    adapter: str | None = None
    cache_salt: str = ""  # A cached prefix serves only requests with the same salt and adapter.


class Logprobs(NamedTuple):
    """Of one position, from the model's own logits: before temperature, penalties, bias and grammar."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]  # The likeliest tokens, best first.


class Update(NamedTuple):
    tokens: list[int]  # All since the last update, the end token too. Only the last update may have none.
    is_last: bool
    logprobs: Sequence[Logprobs] = ()  # One for each of `tokens`.
    prompt_logprobs: Sequence[Logprobs] = ()  # In the first update, from the prompt's second token on.
    cached_tokens: int = 0  # In the first update: how many of the prompt's tokens were not computed again.


# What goes through the pipe between an HTTP process and the engine. Each stream has a number, and None cancels it.
Orders = list[tuple[int, Generation | None]]
News = dict[int, Update | Exception]


class GrammarError(Exception):
    """The grammar allows no next token, or is too complex to follow."""


class PromptError(Exception):
    """The prompt does not fit in the cache."""


class TokenStream(Protocol):
    async def read(self) -> Update:
        """Wait for news. Raises `GrammarError`, `PromptError`, or `RuntimeError` if the model failed."""

    def cancel(self) -> None:
        """Stop making tokens. It does nothing to a stream that is over."""


class Backend(Protocol):
    tokenizer: PreTrainedTokenizerBase
    generation_config: GenerationConfig  # The checkpoint's defaults.
    vocab_size: int
    context: int  # The most tokens in a prompt and its answer together.
    adapters: Sequence[str]  # The names that a request may give as `model`, beside the base model's.

    def submit(self, generation: Generation) -> TokenStream:
        """Called on the event loop."""

    @property
    def is_dead(self) -> bool: ...
