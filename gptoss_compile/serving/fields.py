"""The fields of a request. One that is not declared here, or whose value is not, is refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from .grammar import ANY_OBJECT
from .harmony import Message
from .refusal import Refusal

# These say how a request is billed, logged or cached, and not what its answer is.
IGNORED = {
    "metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier",
    "service_tier", "store", "user",
}  # fmt: skip
Effort = Literal["low", "medium", "high"]
Count = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=1000)]
TopP = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]  # Clients write 0 or -1 for all.
Penalty = Annotated[float, Field(ge=-2, le=2)]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("the model takes only text")
    return "".join(texts)  # type: ignore[arg-type]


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
    type: Literal["function"]
    name: str


class Tool(Named):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")]
    description: str = ""
    parameters: dict[str, Any] = Field(default={"type": "object", "properties": {}, "additionalProperties": False})
    strict: bool = False


class Format(Typed):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str = ""
    definition: dict[str, Any] = Field(default=ANY_OBJECT, alias="schema")
    strict: bool = True  # It is enforced either way.


class StreamOptions(Echo):
    include_usage: bool = False


class GenerationConfig(Part):
    """transformers' own extension. Stock ignores the second group under continuous batching."""

    max_new_tokens: Count | None = None
    do_sample: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    eos_token_id: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], BeforeValidator(_listed)] = []

    min_new_tokens: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None

    @classmethod
    def flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        inert = ("transformers_version", "_from_model_config", "bos_token_id", "pad_token_id", "use_cache")
        return {name: value for name, value in given.items() if name not in inert}

    def for_generate(self) -> dict[str, Any]:
        shared = {"max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "eos_token_id"}
        return self.model_dump(exclude=shared, exclude_none=True)


class Body(Part):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = []
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    n: Literal[1] = 1
    generation_config: Annotated[
        GenerationConfig, BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
    ] = GenerationConfig()

    @classmethod
    def flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name not in IGNORED}

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors()[0]
            unknown = error["type"] in ("extra_forbidden", "none_required")
            reason = "this is not supported" if unknown else error["msg"].removeprefix("Value error, ")
            raise Refusal(".".join(map(str, error["loc"])), reason) from errors

    def limit(self) -> int | None:
        return self.max_tokens


class CompletionBody(Body):
    prompt: str
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""


class ConversationBody(Body):
    tools: list[Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: Literal[0] = 0
    chat_template_kwargs: dict[str, Any] = {}

    def choice(self) -> tuple[list[Tool], bool]:
        """The tools that may be called, and whether one has to be."""
        if self.tool_choice in ("auto", "none"):
            return self.tools if self.tool_choice == "auto" else [], False
        try:
            name = None if self.tool_choice == "required" else Named.model_validate(self.tool_choice).name
        except ValidationError as error:
            raise Refusal("tool_choice", "it should be 'auto', 'none', 'required' or one function") from error
        if not (tools := [tool for tool in self.tools if name in (None, tool.name)]):
            raise Refusal("tool_choice", "it asks for a tool that is not among the tools")
        return tools, True


class Call(Echo):
    name: str
    arguments: Annotated[str, BeforeValidator(lambda value: json.dumps(value) if isinstance(value, dict) else value)]


class ChatCall(Echo):
    id: str = ""
    function: Call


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
        reasoning = Message("reasoning", self.reasoning_content or self.reasoning or self.thinking)
        calls = [Message("call", call.function.arguments, call.function.name, call.id) for call in self.tool_calls]
        return [message for message in (reasoning, Message("answer", self.content, self.name)) if message.text] + calls


class ChatBody(ConversationBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    reasoning_effort: Effort | None = None
    response_format: Format = Format()
    logprobs: Literal[False] = False
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    prediction: Any = None  # It could only make the same answer come sooner.

    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class Item(Echo):
    type: Literal["message", "input_text", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Text = ""
    text: str = ""
    summary: Text = ""
    name: str = ""
    call_id: str = ""
    arguments: str = ""
    output: Text = ""

    def message(self) -> Message:
        kinds: dict[str, Any] = {"system": "developer", "assistant": "answer"}
        return {
            "message": Message(kinds.get(self.role, self.role), self.content),
            "input_text": Message("user", self.text),
            "reasoning": Message("reasoning", self.content or self.summary),
            "function_call": Message("call", self.arguments, self.name, self.call_id),
            "function_call_output": Message("result", self.output, call_id=self.call_id),
        }[self.type]


class Reasoning(Part):
    effort: Effort | None = None
    context: Literal["auto", "current_turn"] = "auto"
    summary: Any = None  # The whole reasoning comes back.
    generate_summary: Any = None


class TextSettings(Part):
    format: Format = Format()
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(ConversationBody):
    input: Annotated[
        list[Item], BeforeValidator(lambda v: [{"content": v}] if isinstance(v, str) else v), Field(min_length=1)
    ]
    instructions: str = ""
    max_output_tokens: Count | None = None
    reasoning: Reasoning = Reasoning()
    text: TextSettings = TextSettings()
    background: Literal[False] = False
    include: list[Literal["reasoning.encrypted_content"]] = []  # The reasoning comes back in the clear.
    truncation: Literal["auto", "disabled"] = "disabled"  # A prompt that would need it is refused.

    def limit(self) -> int | None:
        return self.max_output_tokens or self.max_tokens
