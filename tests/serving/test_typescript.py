"""The schemas that OpenAI's renderer shows as `any`. test_serving.py compares the others with what it writes."""

import pytest
from serving.servers import HAS_SERVER, needs_server

from gptoss_compile.serving.refusal import Refusal

if HAS_SERVER:
    from gptoss_compile.serving.fields import Tool
    from gptoss_compile.serving.typescript import Renderer

pytestmark = needs_server

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def shown(schema, definitions):
    tool = Tool(type="function", name="f", parameters=record(a=schema) | {"$defs": definitions})
    return " ".join(Renderer().declare(tool).split())


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (ref("Point"), "a: { x: number, },"),
        (ref("Unit") | {"description": "Of heat.", "default": "C"}, '// Of heat. a: "C" | "F", // default: C'),
        (ref("a~1b%20c"), "a: string,"),
        ({"$ref": "#/$defs/Unit/enum/7"}, "a: any,"),
        ({"anyOf": [ref("Point"), {"type": "null"}], "default": None}, "a: { x: number, } | null, // default: null"),
        ({"anyOf": [{"const": 1, "description": "One."}, {"const": "b"}]}, 'a: 1 /* One. */ | "b",'),
        ({"type": "array", "items": {"anyOf": [TEXT, ref("Point")]}}, "a: (string | { x: number, })[],"),
        ({"allOf": [ref("Point"), record(y=TEXT)]}, "a: { x: number, y: string, },"),
        (record(x=TEXT) | {"oneOf": [record(y=TEXT), {}]}, "a: | { x: string, y: string, } | { x: string, } ,"),
        ({"type": "integer", "enum": [1, 2], "default": 2}, "a: 1 | 2, // default: 2"),
        ({"type": ["string", "null"], "enum": ["b", None], "default": None}, 'a: "b" | null, // default: null'),
        (record(x=TEXT) | {"type": ["object", "null"]}, "a: { x: string, } | null,"),
        ({"type": "array", "prefixItems": [TEXT, NUMBER]}, "a: [string, number],"),
        ({"type": "object", "additionalProperties": ref("Unit")}, 'a: { [key: string]: "C" | "F", },'),
    ],
)
def test_every_field_and_choice_is_shown(schema, expected):
    definitions = {"Point": record(x=NUMBER), "Unit": {"enum": ["C", "F"]}, "a/b c": TEXT}
    assert shown(schema, definitions) == f"type f = (_: {{ {expected} }}) => any;"


def test_a_recursive_type_gets_a_name():
    node = "{ name: string, children: f_Node[], }"
    definitions = {"Node": record(name=TEXT, children={"type": "array", "items": ref("Node")})}
    assert shown(ref("Node"), definitions) == f"type f = (_: {{ a: {node}, }}) => any; type f_Node = {node};"


def test_types_that_all_hold_each_other_stay_short():
    names = [f"T{number}" for number in range(12)]
    text = shown(ref("T0"), {name: record(**{other: ref(other) for other in names}) for name in names})
    assert all(f"type f_{name} = " in text for name in names) and len(text) < 10_000


@pytest.mark.parametrize(("fields", "count", "limit"), [("ab", 40, "2097152 characters"), ("a", 2000, "100 levels")])
def test_references_expand_only_so_far(fields, count, limit):
    definitions = {str(number): record(**dict.fromkeys(fields, ref(number + 1))) for number in range(count)}
    with pytest.raises(Refusal, match=f"the limit of {limit}"):
        shown(ref(0), definitions)
