"""Tools as the model is shown them: TypeScript types, laid out as OpenAI's harmony renderer lays them out.

That renderer writes `any` or a bare type for references, `anyOf`, `allOf`, `const`, tuples, maps, and choices that are
not strings. Here they are spelled out. A schema need not be valid: a keyword of the wrong type is passed over.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

from .fields import MAX_DEPTH, Schema, Tool
from .refusal import Refusal

MAX_EXPANDED_CHARACTERS = 2 << 20  # A few references that each use the next one twice would expand for ever.
PLAIN_TYPES = {"integer": "number", "number": "number", "string": "string", "boolean": "boolean", "null": "null"}
Path = tuple[str, ...]  # A step for each schema around this one: the reference that led to it, or "".
T = TypeVar("T")


def _get(schema: Schema, keyword: str, kind: type[T]) -> T:
    return value if isinstance(value := schema.get(keyword), kind) else kind()


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _default(schema: Schema) -> str:
    if "default" not in schema:
        return ""
    is_choice = isinstance(schema["default"], str) and schema.get("enum")
    return f"default: {schema['default'] if is_choice else _literal(schema['default'])}"


def _merged(base: Schema, schema: Schema) -> Schema:
    """What both say. Where they differ, `schema` wins."""
    fields = _get(base, "properties", dict) | _get(schema, "properties", dict)
    required = _get(base, "required", list) + _get(schema, "required", list)
    return base | schema | ({"properties": fields} if fields else {}) | {"required": required}


class Renderer:
    """For the tools of one request, which share the limit on expansion."""

    def __init__(self) -> None:
        self.expanded = 0
        self.root: Schema = {}  # The parameters of the tool at hand.
        self.name = ""
        self.recursive: dict[str, str] = {}  # Its references that contain themselves, each with its type's name.

    def declare(self, tool: Tool) -> str:
        lines = [f"// {line}" for line in tool.description.splitlines()]
        self.root, self.name, self.recursive = tool.parameters or {}, tool.full_name, {}
        if tool.type == "custom":
            lines.append("// The input is plain text, not JSON.")
            if tool.format.type == "grammar":
                lines.append(f"// It follows this {tool.format.syntax} grammar:")
                lines += [f"// {line}" for line in tool.format.definition.splitlines()]
            argument = "_: string"
        else:
            argument = f"_: {self.render(*self.resolve(self.root, ('#',)), '')}" if self.root else ""
        lines.append(f"type {self.name} = ({argument}) => any;")
        declared = 0
        while declared < len(self.recursive):  # Declaring one may find another.
            reference, name = list(self.recursive.items())[declared]
            lines.append(f"type {name} = {self.render(*self.resolve(self.target(reference), (reference,)), '')};")
            declared += 1
        return "\n".join(lines)

    def target(self, reference: str) -> object:
        """Only the tool's own schema is searched. Nothing is fetched."""
        (document, *steps), found = unquote(reference).split("/"), self.root
        try:
            for step in steps:
                key: Any = int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
                found = found[key]
        except (LookupError, TypeError, ValueError):
            return {}
        self.spend(found)
        return found if document == "#" else {}

    def spend(self, repeated: object) -> None:
        self.expanded += len(_literal(repeated))
        if self.expanded > MAX_EXPANDED_CHARACTERS:
            raise Refusal("tools", f"their schemas expand past the limit of {MAX_EXPANDED_CHARACTERS} characters")

    def resolve(self, schema: object, path: Path) -> tuple[Schema, Path]:
        """With its reference and its `allOf` merged in. A reference is left only if it is recursive."""
        if len(path) > MAX_DEPTH:
            raise Refusal("tools", f"their references are nested past the limit of {MAX_DEPTH} levels")
        if not isinstance(schema, dict):
            return {}, path
        reference, parts = _get(schema, "$ref", str), [(part, "") for part in _get(schema, "allOf", list)]
        own, inside = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}, (*path, "")
        if reference and (reference in path or reference in self.recursive):
            name = re.sub(r"\W+", "_", reference.rpartition("/")[2].strip("#")) or "arguments"
            self.recursive.setdefault(reference, f"{self.name}_{name}")
            own["$ref"] = reference
        elif reference:
            parts.insert(0, (self.target(reference), reference))
        base: Schema = {}
        for part, step in parts:
            resolved, steps = self.resolve(part, (*path, step))
            base, inside = _merged(base, resolved), max(inside, steps, key=len)
        return _merged(base, own), inside

    def render(self, schema: Schema, path: Path, indent: str) -> str:
        text = " | ".join(dict.fromkeys(self.alternatives(schema, path, indent)))
        return f"{text} | null" if schema.get("nullable") is True and "null" not in text else text

    def alternatives(self, schema: Schema, path: Path, indent: str) -> Iterator[str]:
        if "$ref" in schema:
            yield self.recursive[schema["$ref"]]
        elif choices := [schema["const"]] if "const" in schema else _get(schema, "enum", list):
            yield from map(_literal, choices)
        elif _get(schema, "oneOf", list):
            yield "".join(f"\n{line}" for line in self.variants(schema, path, indent))
        elif _get(schema, "anyOf", list):
            for variant, inside in self.branches(schema, "anyOf", path):
                note = "" if "properties" in variant else _get(variant, "description", str)
                yield self.render(variant, inside, indent) + (f" /* {note} */" if note else "")
        else:
            implied = "object" if "properties" in schema else "array" if "items" in schema else "any"
            for kind in dict.fromkeys(map(str, _get(schema, "type", list) or [schema.get("type", implied)])):
                if kind == "object":
                    yield self.record(schema, path, indent)
                else:
                    yield self.array(schema, path, indent) if kind == "array" else PLAIN_TYPES.get(kind, "any")

    def branches(self, schema: Schema, keyword: str, path: Path) -> Iterator[tuple[Schema, Path]]:
        """Each has the fields that lie beside the keyword too."""
        shared: Schema = {key: schema[key] for key in ("type", "properties", "required", "items") if key in schema}
        for given in schema[keyword]:
            self.spend(shared)
            variant, inside = self.resolve(given, path)
            yield _merged(shared, variant), inside

    def variants(self, schema: Schema, path: Path, indent: str) -> Iterator[str]:
        for variant, inside in self.branches(schema, "oneOf", path):
            description = _get(variant, "description", str)
            note = " ".join(filter(None, [description * (description != schema.get("description")), _default(variant)]))
            yield f"{indent} | {self.render(variant, inside, indent + '   ')}" + (f" // {note}" if note else "")

    def array(self, schema: Schema, path: Path, indent: str) -> str:
        if members := _get(schema, "prefixItems", list) or _get(schema, "items", list):
            return f"[{', '.join(self.render(*self.resolve(member, path), indent) for member in members)}]"
        if "items" not in schema:
            return "Array<any>"
        item, inside = self.resolve(schema["items"], path)
        text = self.render(item, inside, indent)
        return f"({text})[]" if "anyOf" in item else f"{text}[]"

    def record(self, schema: Schema, path: Path, indent: str) -> str:
        lines = [f"{indent}// {schema['description']}"] if _get(schema, "description", str) else []
        lines.append("{")
        required = {name for name in schema["required"] if isinstance(name, str)}
        for name, given in _get(schema, "properties", dict).items():
            label = name if name in required else f"{name}?"
            lines += [indent + line for line in self.field(label, *self.resolve(given, path), indent)]
        for rest in [_get(schema, "additionalProperties", dict), *_get(schema, "patternProperties", dict).values()]:
            if rest:
                lines += [indent + line for line in self.field("[key: string]", *self.resolve(rest, path), indent)]
        return "\n".join([*lines, f"{indent}}}"])

    def field(self, label: str, schema: Schema, path: Path, indent: str) -> Iterator[str]:
        if title := _get(schema, "title", str):
            yield from (f"// {title}", "//")
        if description := _get(schema, "description", str):
            yield f"// {description}"
        if examples := _get(schema, "examples", list):
            yield from ["// Examples:", *(f"// - {_literal(example)}" for example in examples)]
        default = _default(schema)
        if _get(schema, "oneOf", list):
            yield from [f"// {default}"] * bool(default)
            yield from ("\n".join([f"{label}:", *self.variants(schema, path, indent)]), ",")
        else:
            yield f"{label}: {self.render(schema, path, indent + '    ')}," + (f" // {default}" if default else "")


def describe(tools: list[Tool]) -> str:
    """The section of the developer message."""
    renderer, blocks, namespace = Renderer(), [], ""
    for tool in tools:
        about = tool.namespace_description.splitlines() if tool.namespace != namespace else []
        blocks += ["\n".join(f"// {line}" for line in about), renderer.declare(tool)]
        namespace = tool.namespace
    return "\n\n".join(
        ["# Tools", "## functions", "namespace functions {", *filter(None, blocks), "} // namespace functions"]
    )
