"""From the fields of a request to what the model's process is asked to do."""

from dataclasses import dataclass
from typing import Any

from . import grammar, harmony, prompt
from .fields import Body, ChatBody, CompletionBody, ResponsesBody
from .harmony import END_OF_TEXT, Message
from .refusal import Refusal
from .sampling import Sampling

PLAIN_TOKENS = 1024  # Stock's limit. A model that reasons may fill its context instead.
GREEDY_BELOW = 1e-5  # Dividing the scores by less could overflow.


@dataclass
class Job:
    prompt: list[int]
    sampling: Sampling
    settings: dict[str, Any]  # For `generate`.
    channels: bool  # Whether the answer is read as harmony.
    source: str  # The field that the prompt came from.
    stops: list[str]
    one_call: bool


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _conversation(body: ChatBody | ResponsesBody, tokenizer: Any, defaults: dict[str, Any]) -> tuple[Any, str | None]:
    """And the grammar of its answer."""
    if isinstance(body, ChatBody):
        source, effort_field, format_field = "messages", "reasoning_effort", "response_format"
        messages = [message for given in body.messages for message in given.messages()]
        effort, wanted = body.reasoning_effort, body.response_format
    else:
        source, effort_field, format_field = "input", "reasoning.effort", "text.format"
        messages = [Message("developer", body.instructions), *(item.message() for item in body.input)]
        messages = [message for message in messages if message.text or message.kind in ("user", "call", "result")]
        effort, wanted = body.reasoning.effort, body.text.format
    tools, must_call = body.choice()
    if (tools or effort) and not harmony.has_channels(tokenizer):
        raise Refusal("tools" if tools else effort_field, "this model has no channels to reason or call tools in")
    conversation = prompt.Conversation(
        messages,
        [tool.model_dump(include={"name", "description", "parameters"}) for tool in body.tools if tools],
        wanted.model_dump(by_alias=True) if wanted.type != "text" else None,
        defaults | body.chat_template_kwargs | ({"reasoning_effort": effort} if effort else {}),
        source,
    )
    answer = grammar.json_rule(wanted.definition, format_field) if wanted.type != "text" else ""
    bans_calls = body.tools and not tools and harmony.has_channels(tokenizer)
    if not (answer or must_call or bans_calls or any(tool.strict for tool in tools)):
        return conversation, None
    calls = {t.name: grammar.json_rule(t.parameters if t.strict else grammar.ANY_OBJECT, "tools") for t in tools}
    return conversation, grammar.build(tokenizer, None if must_call else answer, calls)


def _sampling(body: Body, engine: Any, rules: str | None) -> Sampling:
    asked, own = body.generation_config, engine.generation_config
    if not all(0 <= token < engine.model_config.vocab_size for token in body.logit_bias):
        raise Refusal("logit_bias", f"token ids must be from 0 to {engine.model_config.vocab_size - 1}")
    samples = _first(asked.do_sample, asked.temperature, own.do_sample, False)
    temperature = _first(body.temperature, _first(asked.temperature, own.temperature, 1.0) if samples else 0.0)
    return Sampling(
        temperature if temperature >= GREEDY_BELOW else 0.0,
        max(_first(body.top_k, asked.top_k, own.top_k, 0), 0),
        _first(body.top_p, asked.top_p, own.top_p, 1.0),
        body.seed,
        rules,
        body.logit_bias,
        body.frequency_penalty,
        body.presence_penalty,
    )


def prepare(body: Body, engine: Any, template_defaults: dict[str, Any]) -> Job:
    tokenizer, context = engine.processor, engine.generation_state.context_length(engine.model_config)
    if isinstance(body, ChatBody | ResponsesBody):
        conversation, rules = _conversation(body, tokenizer, template_defaults)
        text, source = prompt.write(tokenizer, conversation), conversation.source
        channels, one_call = harmony.has_channels(tokenizer), not body.parallel_tool_calls
    else:
        assert isinstance(body, CompletionBody)
        text, source, rules, channels, one_call = harmony.verbatim(body.prompt), "prompt", None, False, False
    tokens = prompt.encode(tokenizer, text, context, source)
    asked, own = body.generation_config, engine.generation_config
    settings = asked.for_generate()
    if settings and (engine.use_cb or rules):
        reason = "under continuous batching" if engine.use_cb else "together with a schema or a tool_choice"
        raise Refusal(f"generation_config.{next(iter(settings))}", f"this is not supported {reason}")
    if asked.eos_token_id and rules:
        raise Refusal("generation_config.eos_token_id", "this is not supported together with a schema or a tool_choice")
    ends = asked.eos_token_id or harmony.end_tokens(tokenizer, own)
    if rules:
        ends = [*ends, *tokenizer.convert_tokens_to_ids([harmony.RETURN, END_OF_TEXT])]
    limit = _first(body.limit(), asked.max_new_tokens, own.max_new_tokens, context if channels else PLAIN_TOKENS)
    settings |= {"max_new_tokens": min(limit, context - len(tokens)), "eos_token_id": list(dict.fromkeys(ends))}
    return Job(tokens, _sampling(body, engine, rules), settings, channels, source, body.stop, one_call)
