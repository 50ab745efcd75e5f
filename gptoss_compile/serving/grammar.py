"""What an answer may look like, as a grammar for llguidance."""

import json
from typing import Any

from llguidance import LLMatcher

from . import harmony
from .harmony import CALL, CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START
from .refusal import Refusal

ANY_OBJECT = {"type": "object"}
# With free whitespace, a model that dislikes the schema writes nothing else until its tokens run out.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: dict[str, Any], field: str) -> str:
    text = json.dumps(schema | {"x-guidance": SPACING})
    if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text)):
        raise Refusal(field, f"the schema cannot be enforced: {error}")
    return f"%json {text}"


def build(tokenizer: Any, answer: str | None, calls: dict[str, str]) -> str:
    """Free reasoning, and then the answer or one call.

    `answer` is a `json_rule`, "" for any text, or None if there has to be a call. `calls` has each tool's `json_rule`.
    """
    if not harmony.has_channels(tokenizer):
        return f"start: {answer}"
    marks = tokenizer.convert_tokens_to_ids([START, END, MESSAGE, CHANNEL, CONSTRAIN, CALL])
    start, end, message, channel, constrain, call = (f"<[{token}]>" for token in marks)
    rules = {
        "TEXT": "/(?s:.*)/",
        "rest": f'{message} TEXT {end} {start} "assistant"',
        "thought": f'{channel} "analysis" rest',
        "preamble": f'{channel} "commentary" rest',
        "is_json": f'" "? {constrain} "json" | " json"',
        "answer": answer or "TEXT",
    }
    endings = [] if answer is None else [f'{channel} "final" is_json? {message} answer']
    for number, (name, arguments) in enumerate(calls.items()):
        recipient = json.dumps(f" to={FUNCTIONS}{name}")
        header = f'({recipient} {channel} "commentary" | {channel} ("commentary" | "analysis") {recipient})'
        rules[f"arguments{number}"] = arguments
        endings.append(f"preamble? {header} is_json? {message} arguments{number} {call}")
    rules["start"] = f"thought* ({' | '.join(endings)})"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())
