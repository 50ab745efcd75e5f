"""The fields of a request. One that is not declared here, or whose value is not, is refused."""

import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from .harmony import Message
from .refusal import Refusal

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 100  # Of objects and arrays in a body. llguidance reads 128.
MAX_STOPS, MAX_STOP_LENGTH = 256, 1024
MAX_CHOICES = 4096  # `n` times the number of prompts.
MAX_TOP_LOGPROBS = 100
# These say how a request is billed, logged or cached, and not what its answer is.
IGNORED = {
    "client_metadata", "metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "user",
}  # fmt: skip
Schema = dict[str, Any]
NO_ARGUMENTS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]
Effort = Literal["low", "medium", "high"]
Count = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=1000)]
TopP = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]  # Clients write 0 or -1 for all.
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Length = Annotated[int, Field(ge=0)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _parse(data: bytes | str) -> dict[str, Any]:
    """What passes can be walked by recursion, and written out again as JSON in UTF-8."""
    too_deep = Refusal("body", f"its objects and arrays are nested past the limit of {MAX_DEPTH} levels")
    try:
        given = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else Refusal("body", f"it is not valid JSON: {error}") from error
    if not isinstance(given, dict):
        raise Refusal("body", "it should be a JSON object")
    level: list[Any] = [given]
    for _ in range(MAX_DEPTH):
        values = [value for nest in level for value in (nest.values() if isinstance(nest, dict) else nest)]
        if math.inf in values or -math.inf in values:
            raise Refusal("body", "it holds a number that is too large for a double")
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return given
    raise too_deep


def _full_name(namespace: str, name: str) -> str:
    """The model was trained with all of a developer's tools in one namespace, `functions`."""
    return name if namespace in ("", "functions") else f"{namespace}__{name}"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("the model takes only text")
    return "".join(texts)  # type: ignore[arg-type]


def _prompts(given: Any) -> list[str | list[int]]:
    def is_tokens(value: Any) -> bool:
        return isinstance(value, list) and all(type(token) is int for token in value)

    prompts = [given] if is_tokens(given) else _listed(given)
    if not all(isinstance(prompt, str) or is_tokens(prompt) for prompt in prompts):
        raise ValueError("it should be a string, a list of token ids, or a list of either")
    return prompts


Text = Annotated[str, BeforeValidator(_joined)]


class Part(BaseModel):
    """Null means the default, so a field of the type `None` is refused whenever it is set."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        return cls.flatten({k: v for k, v in given.items() if v is not None}) if isinstance(given, dict) else given

    @classmethod
    def flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given


class Echo(Part):
    """Clients send these back with whatever they have added to them."""

    model_config = ConfigDict(extra="ignore")


class Typed(Part):
    """Chat Completions nests the details under the name of the type, and Responses does not."""

    @classmethod
    def flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        nested = given.get(kind := str(given.get("type")))
        if not isinstance(nested, dict):
            return given
        return {k: v for k, v in (given | {kind: None} | nested).items() if v is not None}


class Named(Typed):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class InputFormat(Typed):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Tool(Typed):
    """A function takes JSON that follows `parameters`. A custom tool takes text in its `format`."""

    type: Literal["function", "custom"]
    name: Name
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False
    format: InputFormat = Field(default_factory=InputFormat)
    defer_loading: bool = False  # Every tool is shown from the start.
    output_schema: Schema | None = None  # Harmony has every tool return `any`.
    namespace: Literal[""] | Name = ""  # These two are copied from its `Namespace`.
    namespace_description: str = ""

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)

    def members(self) -> list["Tool"]:
        return [self]


class Namespace(Part):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: list[Tool]

    def members(self) -> list[Tool]:
        own = {"namespace": self.name, "namespace_description": self.description}
        return [tool.model_copy(update=own) for tool in self.tools]


class OfflineSearch(Echo):
    """Codex offers this by default: a search of only the pages that the server has cached. This server has none."""

    type: Literal["web_search"]

    def members(self) -> list[Tool]:
        return []


def _any_tool(given: Any) -> Part:
    kind = given.get("type") if isinstance(given, dict) else None
    if kind == "web_search" and given.get("external_web_access") is False:
        return OfflineSearch.model_validate(given)
    return (Namespace if kind == "namespace" else Tool).model_validate(given)


class Format(Typed):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str = ""
    definition: Schema = Field(default={"type": "object"}, alias="schema")
    strict: bool = True  # It is enforced either way.

    def section(self) -> str:
        """Of the developer message."""
        comment = "".join(f"// {line}\n" for line in self.description.splitlines())
        schema = json.dumps(self.definition, ensure_ascii=False, separators=(",", ":"))
        return f"# Response Formats\n\n## {self.name}\n\n{comment}{schema}"


class StreamOptions(Echo):
    include_usage: bool = False


class GenerationConfig(Part):
    """transformers' own extension. A field of the body itself wins over its twin here."""

    max_new_tokens: Count | None = None
    do_sample: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    eos_token_id: Annotated[list[int], BeforeValidator(_listed)] = []
    min_new_tokens: Length | None = None
    min_p: TopP | None = None
    repetition_penalty: RepetitionPenalty | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=1000)] | None = None

    @classmethod
    def flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        inert = ("transformers_version", "_from_model_config", "bos_token_id", "pad_token_id", "use_cache")
        return {name: value for name, value in given.items() if name not in inert}

    def extras(self) -> dict[str, float]:
        return self.model_dump(include={"typical_p", "no_repeat_ngram_size"}, exclude_none=True)


class Body(Part):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: TopP | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_listed),
    ] = []
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: RepetitionPenalty | None = None
    min_tokens: Length | None = None
    ignore_eos: bool = False
    n: Count = 1
    cache_salt: str = ""
    store: bool = True  # Only /v1/responses stores anything.
    generation_config: Annotated[
        GenerationConfig, BeforeValidator(lambda value: _parse(value) if isinstance(value, str) else value)
    ] = Field(default_factory=GenerationConfig)

    @classmethod
    def flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name not in IGNORED}

    @classmethod
    def read(cls, data: bytes) -> Self:
        given = _parse(data)
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors()[0]
            unknown = error["type"] in ("extra_forbidden", "none_required")
            reason = "this is not supported" if unknown else error["msg"].removeprefix("Value error, ")
            code = "missing_required_parameter" if error["type"] == "missing" else "invalid_value"
            code = "unsupported_parameter" if unknown else code
            raise Refusal(".".join(map(str, error["loc"])), reason, code) from errors

    def limit(self) -> int | None:
        return self.max_tokens

    def top_count(self) -> int | None:
        """How many of the likeliest tokens come with each token's log-probability. None if it wants none."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    max_tokens: Length | None = None
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1
    echo: bool = False
    suffix: Literal[""] = ""

    def top_count(self) -> int | None:
        return self.logprobs


class ConversationBody(Body):
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}

    def all_tools(self) -> list[Tool]:
        raise NotImplementedError

    def choice(self) -> tuple[list[Tool], bool]:
        """The tools that may be called, and whether one has to be."""
        tools, seen = self.all_tools(), dict[str, Tool]()
        for tool in tools:
            if (first := seen.setdefault(tool.full_name, tool)).name != tool.name or first.type != tool.type:
                raise Refusal("tools", f"the model would know two of them as {tool.full_name}")
        if self.tool_choice in ("auto", "none"):
            return tools if self.tool_choice == "auto" else [], False
        if self.tool_choice != "required":
            try:
                named = Named.model_validate(self.tool_choice)
            except ValidationError as error:
                raise Refusal("tool_choice", "it should be 'auto', 'none', 'required' or one tool") from error
            tools = [tool for tool in tools if tool.name == named.name and named.namespace in ("", tool.namespace)]
        if not tools:
            raise Refusal("tool_choice", "it asks for a tool that is not among the tools")
        return tools, True


class ChatCall(Typed, Echo):
    type: Literal["function", "custom"]
    id: str = ""
    name: str
    text: Annotated[
        str,
        BeforeValidator(lambda value: json.dumps(value) if isinstance(value, dict) else value),
        Field(validation_alias=AliasChoices("arguments", "input")),
    ]

    @classmethod
    def flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        return super().flatten(given | {"type": given.get("type") or "function"})


class ChatMessage(Echo):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    tool_calls: list[ChatCall] = []
    tool_call_id: str = ""
    audio: None = None
    function_call: None = None

    def messages(self) -> list[Message]:
        if self.role == "tool":
            return [Message("result", self.content, call_id=self.tool_call_id)]
        if self.role != "assistant":
            return [Message("user" if self.role == "user" else "developer", self.content, self.name)]
        reasoning = Message("reasoning", self.reasoning or self.reasoning_content or self.thinking)
        calls = [Message("call", call.text, call.name, call.id, call.type == "function") for call in self.tool_calls]
        return [message for message in (reasoning, Message("answer", self.content, self.name)) if message.text] + calls


class ChatBody(ConversationBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    tools: list[Tool] = []
    max_completion_tokens: Count | None = None
    reasoning_effort: Effort | None = None
    response_format: Format = Field(default_factory=Format)
    logprobs: bool = False
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    prediction: Any = None  # It could only make the same answer come sooner.

    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs", "it needs logprobs to be true", "invalid_value")
        return self.top_logprobs if self.logprobs else None

    def all_tools(self) -> list[Tool]:
        return self.tools


class Item(Echo):
    type: Literal[
        "message", "input_text", "reasoning", "item_reference",
        "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output",
    ]  # fmt: skip
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    phase: Literal["commentary", "final_answer"] = "final_answer"
    content: Text = ""
    text: str = ""
    summary: Text = ""
    name: str = ""
    namespace: str = ""
    call_id: str = ""
    arguments: str = ""
    input: str = ""
    output: Text = ""

    @classmethod
    def flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Only a message and a reference may leave their type out."""
        if "content" in given or "role" in given:
            return {"type": "message"} | given
        return {"type": "item_reference"} | given if "id" in given else given

    def message(self) -> Message:
        kinds: dict[str, Any] = {
            "system": "developer",
            "assistant": "preamble" if self.phase == "commentary" else "answer",
        }
        tool, result = _full_name(self.namespace, self.name), Message("result", self.output, call_id=self.call_id)
        return {
            "message": Message(kinds.get(self.role, self.role), self.content),
            "input_text": Message("user", self.text),
            "reasoning": Message("reasoning", self.content or self.summary),
            "function_call": Message("call", self.arguments, tool, self.call_id),
            "custom_tool_call": Message("call", self.input, tool, self.call_id, is_json=False),
            "function_call_output": result,
            "custom_tool_call_output": result,
        }[self.type]


class Reasoning(Part):
    effort: Effort | None = None
    context: Literal["auto", "current_turn"] = "auto"
    summary: Any = None  # The whole reasoning comes back.
    generate_summary: Any = None


class TextSettings(Part):
    format: Format = Field(default_factory=Format)
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(ConversationBody):
    input: Annotated[
        list[Item], Field(fail_fast=True), BeforeValidator(lambda v: [{"content": v}] if isinstance(v, str) else v)
    ] = []
    previous_response_id: str | None = None
    tools: list[Annotated[Tool | Namespace | OfflineSearch, PlainValidator(_any_tool)]] = []
    instructions: str = ""
    max_output_tokens: Count | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextSettings = Field(default_factory=TextSettings)
    background: Literal[False] = False
    n: Literal[1] = 1
    # The reasoning comes back in the clear.
    include: list[Literal["reasoning.encrypted_content", "message.output_text.logprobs"]] = []
    truncation: Literal["auto", "disabled"] = "disabled"

    def limit(self) -> int | None:
        return self.max_output_tokens or self.max_tokens

    def top_count(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def all_tools(self) -> list[Tool]:
        return [member for tool in self.tools for member in tool.members()]
