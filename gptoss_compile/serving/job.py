"""From the fields of a request to what the model is asked to do, and how its answer is to be read."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from . import grammar, harmony, prompt, typescript
from .backend import Backend, Generation, Sampling
from .fields import MAX_BODY_BYTES, MAX_CHOICES, Body, ChatBody, CompletionBody, ResponsesBody, Tool
from .harmony import Message
from .refusal import Refusal
from .store import Store

PLAIN_TOKENS = 1024  # Stock's limit. A model that reasons may fill its context instead.
GREEDY_BELOW = 1e-5  # Dividing the scores by less could overflow.
ANSWER_SHARE = 4  # Truncation leaves a quarter of the context to the answer, unless its limit is lower.
MAX_ECHOED = 1 << 22  # Tokens in one response, with the likeliest ones at each position.


@dataclass
class Job:
    generations: list[Generation]  # One for each choice: `n` for the first prompt, then `n` for the next.
    source: str  # The field that the prompt came from.
    stops: list[str]
    channels: bool = False  # Whether the answer is read as harmony.
    grammar_source: str = ""  # The fields that the grammar came from.
    tools: dict[str, Tool] = field(default_factory=dict)  # By the names that the model knows.
    one_call: bool = False
    bans_calls: bool = False
    history: list[Message] = field(default_factory=list)  # What a response that follows this one starts from.


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _check_ids(field: str, ids: Collection[int], backend: Backend) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < backend.vocab_size:
        raise Refusal(field, f"token ids must be from 0 to {backend.vocab_size - 1}", "invalid_value")


def _sampling(body: Body, backend: Backend, rules: str | None) -> Sampling:
    asked, own = body.generation_config, backend.generation_config
    _check_ids("logit_bias", body.logit_bias, backend)
    samples = _first(asked.do_sample, asked.temperature, own.do_sample, False)
    temperature = _first(body.temperature, _first(asked.temperature, own.temperature, 1.0) if samples else 0.0)
    return Sampling(
        temperature if temperature >= GREEDY_BELOW else 0.0,
        min(max(_first(body.top_k, asked.top_k, own.top_k, 0), 0), backend.vocab_size),
        _first(body.top_p, asked.top_p, own.top_p, 1.0),
        _first(body.min_p, asked.min_p, own.min_p, 0.0),
        body.seed,
        rules,
        body.logit_bias,
        body.frequency_penalty,
        body.presence_penalty,
        _first(body.repetition_penalty, asked.repetition_penalty, own.repetition_penalty, 1.0),
    )


def _generations(
    body: Body, backend: Backend, prompts: list[str | list[int]], source: str, rules: str | None, usual_limit: int
) -> list[Generation]:
    asked, own = body.generation_config, backend.generation_config
    if len(prompts) * body.n > MAX_CHOICES:
        raise Refusal("n", f"times the number of prompts, it is over the limit of {MAX_CHOICES}", "invalid_value")
    _check_ids("generation_config.eos_token_id", asked.eos_token_id, backend)
    ends = [] if body.ignore_eos else asked.eos_token_id or harmony.end_tokens(backend.tokenizer, own)
    min_tokens = _first(body.min_tokens, asked.min_new_tokens, 0)
    max_tokens = _first(body.limit(), asked.max_new_tokens, own.max_new_tokens, max(usual_limit, min_tokens))
    if body.min_tokens and min_tokens > max_tokens:
        raise Refusal("min_tokens", f"it is more than the limit of {max_tokens} tokens", "invalid_value")
    if min_tokens and len(set(ends)) == backend.vocab_size:
        raise Refusal("generation_config.eos_token_id", "with min_tokens, it leaves no token", "invalid_value")
    if rules:  # Each of these could ban every token that the grammar allows, or end the answer elsewhere.
        given = asked.extras() | {"eos_token_id": asked.eos_token_id}
        clashes = [f"generation_config.{name}" for name, value in given.items() if value]
        if clashes := clashes + ["min_tokens"] * bool(min_tokens) + ["ignore_eos"] * body.ignore_eos:
            raise Refusal(clashes[0], "this is not supported together with a schema or a tool_choice")
        ends = [*ends, backend.tokenizer.convert_tokens_to_ids(harmony.RETURN)]
    sampling, top_count, generations = _sampling(body, backend, rules), body.top_count(), []
    # Choices of one prompt differ from each other, and the first is what `n=1` would give.
    copies = [sampling if body.seed is None else replace(sampling, seed=(body.seed + i) % 2**64) for i in range(body.n)]
    shared: dict[str, Any] = {
        "top_logprobs": top_count,
        "scores_prompt": isinstance(body, CompletionBody) and body.echo and top_count is not None,
        "adapter": body.model if body.model in backend.adapters else None,
        "cache_salt": body.cache_salt,
    }
    for given_prompt in prompts:
        tokens = prompt.encode(
            backend.tokenizer, given_prompt, backend.context, source, body.cache_salt, max_tokens > 0
        )
        _check_ids(source, tokens, backend)
        limit = min(max_tokens, backend.context - len(tokens))
        least = min(min_tokens, limit)
        generations += [Generation(tokens, copy, limit, ends, asked.extras(), least, **shared) for copy in copies]
    return generations


def _complete(body: CompletionBody, backend: Backend) -> Job:
    """Its prompts are taken as they are, special tokens and all."""
    prompts = [harmony.verbatim(given) if isinstance(given, str) else given for given in body.prompt]
    generations = _generations(body, backend, prompts, "prompt", None, PLAIN_TOKENS)
    if body.echo and sum(len(each.prompt) for each in generations) * (1 + (body.logprobs or 0)) > MAX_ECHOED:
        raise Refusal("echo", f"with their logprobs, the prompts are over the limit of {MAX_ECHOED} tokens")
    return Job(generations, "prompt", body.stop)


def _recall(store: Store | None, key: str, field: str, code: str | None = None) -> list[Message]:
    if store is None:
        raise Refusal(field, "nothing is stored when --api-server-count is over 1", code)
    if (messages := store.get(key)) is None:
        raise Refusal(field, f"{key!r} is not stored: it never was, or it made room for newer ones", code)
    return messages


def _history(body: ResponsesBody, store: Store | None) -> list[Message]:
    messages: list[Message] = []
    if body.previous_response_id is not None:
        messages += _recall(store, body.previous_response_id, "previous_response_id", "previous_response_not_found")
    for number, item in enumerate(body.input):
        messages += (
            _recall(store, item.id, f"input.{number}.id")[-1:] if item.type == "item_reference" else [item.message()]
        )
    if not messages:
        raise Refusal("input", "it is missing or empty", "missing_required_parameter")
    if sum(len(message.text) for message in messages) > MAX_BODY_BYTES:
        raise Refusal("input", f"with what it refers to, it is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    return [message for message in messages if message.text or message.kind in ("user", "call", "result")]


def prepare(body: Body, backend: Backend, template_defaults: dict[str, Any], store: Store | None) -> Job:
    if isinstance(body, CompletionBody):
        return _complete(body, backend)
    if isinstance(body, ChatBody):
        source, effort_field, format_field = "messages", "reasoning_effort", "response_format"
        instructions, messages = [], [message for given in body.messages for message in given.messages()]
        effort, wanted = body.reasoning_effort, body.response_format
    else:
        assert isinstance(body, ResponsesBody)
        source, effort_field, format_field = "input", "reasoning.effort", "text.format"
        instructions = [Message("developer", body.instructions)] * bool(body.instructions)
        messages = _history(body, store)
        effort, wanted = body.reasoning.effort, body.text.format
    tokenizer, (allowed, must_call) = backend.tokenizer, body.choice()
    channels, shown = harmony.has_channels(tokenizer), body.all_tools() if allowed else []
    if (allowed or effort) and not channels:
        raise Refusal("tools" if allowed else effort_field, "this model has no channels to reason or call tools in")

    answer = grammar.json_rule(wanted.definition, format_field) if wanted.type != "text" else ""
    binds_calls = must_call or any(tool.strict or tool.type == "custom" for tool in allowed)
    rules = grammar.build(tokenizer, None if must_call else answer, allowed) if answer or binds_calls else None

    conversation = prompt.Conversation(
        instructions + messages,
        {tool.full_name for tool in shown},
        ([typescript.describe(shown)] if shown else []) + ([wanted.section()] if answer else []),
        template_defaults | body.chat_template_kwargs | ({"reasoning_effort": effort} if effort else {}),
        source,
    )
    if isinstance(body, ResponsesBody) and body.truncation == "auto":
        reserved = min(body.limit() or backend.context, backend.context // ANSWER_SHARE)
        conversation = prompt.truncate(tokenizer, conversation, backend.context - reserved, body.cache_salt)
    text, usual_limit = prompt.write(tokenizer, conversation), backend.context if channels else PLAIN_TOKENS
    has_built_ins = conversation.settings.get("builtin_tools") and body.tool_choice != "none"
    return Job(
        _generations(body, backend, [text], source, rules, usual_limit),
        source,
        body.stop,
        channels,
        grammar_source=" or ".join([format_field] * bool(answer) + ["tools"] * binds_calls),
        tools={tool.full_name: tool for tool in shown},
        one_call=not body.parallel_tool_calls,
        bans_calls=channels and not (allowed or has_built_ins or rules),
        history=conversation.messages[len(instructions) :],
    )
