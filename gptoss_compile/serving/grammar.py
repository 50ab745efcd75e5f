"""What an answer may look like, as a grammar for llguidance."""

import functools
import json
from collections.abc import Iterator

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from transformers import PreTrainedTokenizerBase

from . import harmony
from .fields import NO_ARGUMENTS, Schema, Tool
from .harmony import CALL, CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START
from .refusal import Refusal

# With free whitespace, a model that dislikes the schema writes nothing else until its tokens run out.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance would tokenize any text that the grammar forces, and text that spells a special token would become one.
OPTIONS = '%llguidance {"no_forcing": true}'
NUMERIC_KEYWORDS = {"const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
ANY_ARGUMENTS = f"%json {json.dumps({'type': 'object', 'x-guidance': SPACING})}"


def _enforced_numbers(value: object, is_enforced: bool = False) -> Iterator[float]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _enforced_numbers(item, is_enforced or key in NUMERIC_KEYWORDS)
    elif isinstance(value, list):
        for item in value:
            yield from _enforced_numbers(item, is_enforced)
    elif is_enforced and isinstance(value, int | float):
        yield value


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _is_exact(number: float) -> bool:
    """llguidance holds each number as a double, and misreads the last digit of some long fractions."""
    if abs(number) >= 1 << 53 or isinstance(number, int):
        return abs(number) < 1 << 53
    matcher = LLMatcher(_byte_tokenizer(), LLMatcher.grammar_from_json_schema({"const": number}))
    return float(matcher.compute_ff_bytes()) == number


def json_rule(schema: Schema, field: str) -> str:
    for number in _enforced_numbers(schema):
        if not _is_exact(number):
            raise Refusal(field, f"the schema cannot be enforced: {number} has too many digits to be held exactly")
    text = json.dumps(schema | {"x-guidance": SPACING})
    if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text)):
        raise Refusal(field, f"the schema cannot be enforced: {error}")
    return f"%json {text}"


def _input_rule(tool: Tool) -> str:
    if tool.type == "function":
        return json_rule(tool.parameters or NO_ARGUMENTS, "tools") if tool.strict else ANY_ARGUMENTS
    if tool.format.type == "text":
        return "TEXT"
    given = tool.format.definition
    lark = given if tool.format.syntax == "lark" else f"start: /{regex_to_lark(given, '')}/"
    if error := LLMatcher.validate_grammar(f"start: %lark {{\n{lark}\n}}"):
        raise Refusal("tools", f"the grammar of {tool.name} cannot be enforced: {error}")
    return f"%lark {{\n{lark}\n}}"


def build(tokenizer: PreTrainedTokenizerBase, answer: str | None, tools: list[Tool]) -> str:
    """Free reasoning, and then the answer or a call to one of the tools.

    `answer` is a `json_rule`, "" for any text, or None if there has to be a call.
    """
    if not harmony.has_channels(tokenizer):
        return f"{OPTIONS}\nstart: {answer}"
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
    for number, tool in enumerate(tools):
        recipient = json.dumps(f" to={FUNCTIONS}{tool.full_name}")
        header = f'({recipient} {channel} "commentary" | {channel} ("commentary" | "analysis") {recipient})'
        rules[f"arguments{number}"] = _input_rule(tool)
        content_type = "is_json?" if tool.type == "function" else '" code"?'
        endings.append(f"preamble? {header} {content_type} {message} arguments{number} {call}")
    rules["start"] = f"thought* ({' | '.join(endings)})"
    return "\n".join([OPTIONS, *(f"{name}: {rule}" for name, rule in rules.items())])
