"""Log-probabilities, in the two forms that OpenAI's APIs give them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .backend import Logprobs

BYTES = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}  # As a byte-level vocabulary has them.


@functools.cache
def _spelling(tokenizer: PreTrainedTokenizerBase, token: int) -> tuple[str, bytes]:
    """A token that holds part of a character is named by its bytes. The model's last few ids have no token at all."""
    data = b"".join(BYTES.get(letter) or letter.encode() for letter in tokenizer.convert_ids_to_tokens(token) or "")
    try:
        return data.decode() or f"token_id:{token}", data
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def entries(tokenizer: PreTrainedTokenizerBase, positions: Sequence[Logprobs]) -> list[dict[str, Any]]:
    """For Chat Completions and Responses."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, data = _spelling(tokenizer, token)
        return {"token": name, "bytes": list(data), "logprob": logprob}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]} for token, logprob, top in positions
    ]


class Columns:
    """For one choice of /v1/completions. Offsets are into its `text`, which has only the prompt's special tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.spell, self.offset = functools.partial(_spelling, tokenizer), 0
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}

    def __call__(self, positions: Sequence[Logprobs], first: int | None = None) -> dict[str, list[Any]]:
        """If they are a prompt's, `first` is the token before them, which has no probability."""
        unscored, hidden = ([], self.special) if first is None else ([first], set())
        tokens, nothing = unscored + [each.token for each in positions], [None] * len(unscored)
        # A character is counted at its first byte, the only one that does not start with the bits 10.
        lengths = (sum(byte >> 6 != 2 for byte in self.spell(token)[1]) * (token not in hidden) for token in tokens)
        *offsets, self.offset = itertools.accumulate(lengths, initial=self.offset)
        top = [{self.spell(token)[0]: logprob for token, logprob in [*each.top, each[:2]]} for each in positions]
        return {
            "tokens": [self.spell(token)[0] for token in tokens],
            "token_logprobs": [*nothing, *(each.logprob for each in positions)],
            "top_logprobs": [*nothing, *top],
            "text_offset": offsets,
        }
