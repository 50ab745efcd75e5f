"""The words of harmony, gpt-oss's conversation format, that writing a prompt and reading an answer share."""

from typing import Any, Literal, NamedTuple

START, END, MESSAGE, CHANNEL, CONSTRAIN = "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>"
RETURN, CALL, END_OF_TEXT = "<|return|>", "<|call|>", "<|endoftext|>"
FUNCTIONS = "functions."  # Before the name of any tool that is not built into the model.
EFFORTS = ("low", "medium", "high")
ESCAPE = "\ufdd0"  # Unicode keeps this code point for a program's own use.


class Message(NamedTuple):
    kind: Literal["developer", "user", "reasoning", "preamble", "answer", "call", "result"]
    text: str
    name: str = ""  # The speaker's, or for a call the tool's.
    call_id: str = ""
    is_json: bool = True  # Of a call. A custom tool takes plain text.


def has_channels(tokenizer: Any) -> bool:
    return {START, END, MESSAGE, CHANNEL, CONSTRAIN, RETURN, CALL} <= tokenizer.get_added_vocab().keys()


def is_built_in(tool: str) -> bool:
    return tool == "python" or tool.startswith("browser.")


def end_tokens(tokenizer: Any, generation_config: Any) -> list[int]:
    """Some checkpoints lack `<|call|>` among theirs, and would go on to make up the tool's result."""
    given = generation_config.eos_token_id
    own = [given] if isinstance(given, int) else list(given or [])
    needed = tokenizer.convert_tokens_to_ids([RETURN, CALL]) if has_channels(tokenizer) else []
    return list(dict.fromkeys(own + needed))


def escape(value: Any) -> Any:
    """Afterwards no string in `value`, alone or joined to another, spells a special token."""
    if isinstance(value, dict):
        return {escape(key): escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return verbatim(value).replace("<", f"{ESCAPE}1") if isinstance(value, str) else value


def verbatim(text: str) -> str:
    """Escaped, but with any special tokens that it spells left as they are."""
    return text.replace(ESCAPE, f"{ESCAPE}0")


def unescape(text: str) -> str:
    return text.replace(f"{ESCAPE}1", "<").replace(f"{ESCAPE}0", ESCAPE)
