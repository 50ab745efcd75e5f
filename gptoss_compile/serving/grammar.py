"""What an answer may look like, as a grammar for llguidance."""

import functools
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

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
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # Each with its outward sign.
NUMERIC_KEYWORDS = {"const", "enum", "multipleOf", *BOUNDS}
ANY_ARGUMENTS = f"%json {json.dumps({'type': 'object', 'x-guidance': SPACING})}"
# llguidance follows references and rules by recursion. A chain twice as long as these limits allow can overflow an
# 8 MiB stack, which ends the process.
MAX_REFERENCE_LEVELS = 1024
MAX_GRAMMAR_MARKS = 1024
MAX_PROPERTIES = 1024  # The time to compile an object grows with the square of its optional properties.
# llguidance searches the remainders of a `multipleOf` one by one, and holds them in 32 bits, where they wrap around.
MAX_STEP_DIGITS, MAX_STEP_EXPONENT = 5, 8  # A power of ten needs no search, so only its exponent counts.
MAX_ERROR_CHARACTERS = 1000  # llguidance quotes the grammar.


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _is_exact(number: float) -> bool:
    """llguidance holds each number as a double, and misreads the last digit of some long fractions."""
    if abs(number) >= 1 << 53 or isinstance(number, int):
        return abs(number) < 1 << 53
    matcher = LLMatcher(_byte_tokenizer(), LLMatcher.grammar_from_json_schema({"const": number}))
    return float(matcher.compute_ff_bytes()) == number


def _exact(value: Any, field: str, keyword: str = "") -> Any:
    """The schema, if llguidance will keep to its numbers. `keyword` is the one that makes `value` a constraint.

    A far bound, such as the range of an int64, is moved inwards to a number that llguidance can hold.
    """
    if isinstance(value, dict):
        is_data = keyword in ("const", "enum")
        return {
            k: _exact(v, field, keyword if is_data else k if k in NUMERIC_KEYWORDS else "") for k, v in value.items()
        }
    if isinstance(value, list):
        return [_exact(item, field, keyword) for item in value]
    if not keyword or not isinstance(value, int | float) or _is_exact(value):
        return value
    if value * (sign := BOUNDS.get(keyword, 0)) >= 1 << 53:
        return sign * int(math.nextafter(min(abs(value), 1 << 63), 0))
    raise Refusal(field, f"the schema cannot be enforced: {value} has too many digits to be held exactly")


def _objects(value: Any, depth: int = 0, scope: str = "") -> Iterator[tuple[Schema, int, str]]:
    """Each JSON object in a schema, with its depth and the `$id`s around it, which decide what a `$ref` refers to."""
    if isinstance(value, dict):
        scope += value["$id"] if isinstance(value.get("$id"), str) else ""
        yield value, depth, scope
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item, depth + 1, scope)


def _check_step(step: Decimal, field: str) -> None:
    _, digits, exponent = step.normalize().as_tuple()
    length = len(digits) + max(int(exponent), 0)
    if abs(int(exponent)) > MAX_STEP_EXPONENT or (length > MAX_STEP_DIGITS and digits != (1,)):
        limit = f"{MAX_STEP_DIGITS} digits and {MAX_STEP_EXPONENT} decimals"
        raise Refusal(field, f"the schema cannot be enforced: a multipleOf of {step} is past the limit of {limit}")


def _check_limits(schema: Schema, field: str) -> None:
    deepest: dict[tuple[str, str], int] = {}
    numerator, denominator = 1, 0  # Of the steps' least common multiple, which llguidance uses where they meet.
    for part, depth, scope in _objects(schema):
        if isinstance(fields := part.get("properties"), dict) and len(fields) > MAX_PROPERTIES:
            raise Refusal(field, f"an object of the schema has more than the limit of {MAX_PROPERTIES} properties")
        if isinstance(reference := part.get("$ref"), str):
            deepest[scope, reference] = max(deepest.get((scope, reference), 0), depth)
        if type(given := part.get("multipleOf")) in (int, float) and given:
            _check_step(step := abs(Decimal(str(given))), field)
            above, below = step.as_integer_ratio()
            numerator, denominator = math.lcm(numerator, above), math.gcd(denominator, below)
            _check_step(Decimal(numerator) / denominator, field)
    if sum(deepest.values()) > MAX_REFERENCE_LEVELS:  # No chain of references is deeper, since none is followed twice.
        reason = f"the depths of the schema's references add up to more than the limit of {MAX_REFERENCE_LEVELS} levels"
        raise Refusal(field, reason)


def json_rule(schema: Schema, field: str) -> str:
    _check_limits(schema, field)
    text = json.dumps(_exact(schema, field) | {"x-guidance": SPACING})
    if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text)):
        raise Refusal(field, f"the schema cannot be enforced: {error[:MAX_ERROR_CHARACTERS]}")
    return f"%json {text}"


def _input_rule(tool: Tool) -> str:
    if tool.type == "function":
        return json_rule(tool.parameters or NO_ARGUMENTS, "tools") if tool.strict else ANY_ARGUMENTS
    if tool.format.type == "text":
        return "TEXT"
    given = tool.format.definition
    lark = given if tool.format.syntax == "lark" else f"start: /{regex_to_lark(given, '')}/"
    if tool.format.syntax == "lark" and sum(map(lark.count, ":([")) > MAX_GRAMMAR_MARKS:  # Its rules and groups.
        error = f"it has more than the limit of {MAX_GRAMMAR_MARKS} colons and opening brackets"
    else:
        error = LLMatcher.validate_grammar(f"start: %lark {{\n{lark}\n}}")
    if error:
        raise Refusal("tools", f"the grammar of {tool.name} cannot be enforced: {error[:MAX_ERROR_CHARACTERS]}")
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
