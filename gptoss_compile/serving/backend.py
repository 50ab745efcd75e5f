"""All that the HTTP and harmony code knows of how tokens are made."""

from dataclasses import dataclass, field
from typing import Protocol

from transformers import GenerationConfig, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is all.
    top_p: float = 1.0
    seed: int | None = None
    grammar: str | None = None  # For llguidance, with `<|return|>` as its end token.
    bias: dict[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @property
    def steers(self) -> bool:
        return bool(self.grammar or self.bias or self.frequency_penalty or self.presence_penalty)


@dataclass(frozen=True)
class Generation:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    end_tokens: list[int]
    extras: dict[str, float]  # The rest of the request's `generation_config`, under transformers' names.


class GrammarError(Exception):
    """The grammar allows no next token, or is too complex to follow."""


class PromptError(Exception):
    """The prompt does not fit in the cache."""


class TokenStream(Protocol):
    async def read(self) -> tuple[list[int], bool]:
        """Wait for news. Returns every token since the last call, the end token too, and whether that was all."""

    def cancel(self) -> None:
        """Stop making tokens. It does nothing to a stream that is over."""


class Backend(Protocol):
    tokenizer: PreTrainedTokenizerBase
    generation_config: GenerationConfig  # The checkpoint's defaults.
    vocab_size: int
    context: int  # The most tokens in a prompt and its answer together.

    def submit(self, generation: Generation) -> TokenStream:
        """Called on the event loop."""

    @property
    def is_dead(self) -> bool: ...
