"""The limits that keep llguidance from overflowing its stack, hanging, or miscounting."""

import pytest
from serving.servers import HAS_SERVER, SMALL_HARMONY, needs_server
from transformers import AutoTokenizer

from gptoss_compile.serving.refusal import Refusal

if HAS_SERVER:
    from gptoss_compile.serving import grammar
    from gptoss_compile.serving.fields import Tool

pytestmark = needs_server


def chain(length, arrays):
    """Each definition is the next one, inside this many arrays."""
    definitions = {str(length): {"type": "null"}}
    for number in range(length):
        definition = {"$ref": f"#/$defs/{number + 1}"}
        for _ in range(arrays):
            definition = {"type": "array", "items": definition}
        definitions[str(number)] = definition
    return {"$ref": "#/$defs/0", "$defs": definitions}


@pytest.mark.parametrize("arrays", [0, 2, 62])
def test_a_chain_of_references_has_a_limit(arrays):
    longest = grammar.MAX_REFERENCE_LEVELS // (arrays + 2)
    assert grammar.json_rule(chain(longest, arrays), "tools").startswith("%json")
    for length in (longest + 1, longest * 8):
        with pytest.raises(Refusal, match=r"tools: .* the limit of 1024 levels"):
            grammar.json_rule(chain(length, arrays), "tools")


def test_an_object_has_a_limit_and_a_repeated_reference_counts_once():
    def record(size):
        fields = {str(number): {"$ref": "#/$defs/0"} for number in range(size)}
        return {"properties": fields, "required": list(fields), "$defs": {"0": {"type": "null"}}}

    assert grammar.json_rule(record(1024), "tools").startswith("%json")
    with pytest.raises(Refusal, match="the limit of 1024 properties"):
        grammar.json_rule(record(1025), "tools")


@pytest.mark.parametrize("steps", [[2**24], [99991000], [10**9], [1e-9], [65536, 65521], [10**400]])
def test_a_step_has_a_limit(steps):
    with pytest.raises(Refusal, match=r"multipleOf .* the limit of 5 digits"):
        grammar.json_rule({"allOf": [{"multipleOf": step} for step in steps]}, "tools")


def test_usual_steps_are_accepted_together():
    fields = {str(step): {"type": "number", "multipleOf": step} for step in (1e-8, 0.01, 0.25, 5, 60, 86400)}
    assert grammar.json_rule({"properties": fields}, "tools").startswith("%json")


def test_a_chain_of_rules_has_a_limit():
    def build(length):
        rules = ["start: r0", *(f'r{number}: "a" r{number + 1}' for number in range(length)), f'r{length}: "a"']
        tool = Tool(type="custom", name="f", format={"type": "grammar", "definition": "\n".join(rules)})
        return grammar.build(AutoTokenizer.from_pretrained(SMALL_HARMONY), None, [tool])

    assert 'r1022: "a"' in build(1022)
    with pytest.raises(Refusal, match="the limit of 1024 colons"):
        build(8000)
