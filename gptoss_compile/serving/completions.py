"""/v1/chat/completions and /v1/completions."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from .answer import Answer
from .backend import Logprobs
from .fields import Body, ChatBody, CompletionBody
from .logprobs import Columns, entries
from .reader import Paragraphs, Piece
from .refusal import Refusal, describe

FIELDS = {"reasoning": "reasoning", "answer": "content"}
to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _event(data: dict[str, Any]) -> str:
    return f"data: {to_json(data)}\n\n"


async def _merged(streams: list[AsyncIterator[str]]) -> AsyncIterator[str]:
    """The chunks of all, as they come. The first error ends them."""
    queue: asyncio.Queue[str | Exception | None] = asyncio.Queue(len(streams))

    async def pump(stream: AsyncIterator[str]) -> None:
        try:
            async for text in stream:
                await queue.put(text)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in tasks:
            while (text := await queue.get()) is not None:
                if isinstance(text, Exception):
                    raise text
                yield text
    finally:
        for task in tasks:
            task.cancel()


class Choice:
    def __init__(self, index: int, answer: Answer, body: Body, head: dict[str, Any]) -> None:
        self.index, self.answer, self.head, self.is_chat = index, answer, head, isinstance(body, ChatBody)
        self.tokenizer, self.scored = answer.backend.tokenizer, answer.generation.top_logprobs is not None
        self.echoes = isinstance(body, CompletionBody) and body.echo
        self.columns = Columns(self.tokenizer) if self.scored and not self.is_chat else None

    def _choice(
        self, key: str, message: dict[str, Any], finish_reason: str | None, positions: Sequence[Logprobs]
    ) -> dict[str, Any]:
        """An echoed prompt comes before whatever is written first."""
        choice = {"index": self.index, "finish_reason": finish_reason}
        if self.is_chat:
            scores = {"logprobs": {"content": entries(self.tokenizer, positions)}} if self.scored else {}
            return choice | {key: message} | scores
        prompt, self.echoes = self.answer.generation.prompt if self.echoes else [], False
        text = self.tokenizer.backend_tokenizer.decode(prompt, skip_special_tokens=False) + message.get("content", "")
        if not self.columns:
            return choice | {"text": text}
        before = self.columns(self.answer.first.prompt_logprobs, *prompt[:1]) if prompt else {}
        return choice | {
            "text": text,
            "logprobs": {k: before.get(k, []) + v for k, v in self.columns(positions).items()},
        }

    def _call(self, piece: Piece) -> dict[str, Any]:
        call = {"id": f"call_{uuid.uuid4().hex}"}
        if (tool := self.answer.job.tools.get(piece.tool)) and tool.type == "custom":
            return call | {"type": "custom", "custom": {"name": piece.tool, "input": piece.text}}
        function, flaw = {"name": piece.tool, "arguments": piece.text}, piece.flaw()
        return call | {"type": "function", "function": function} | ({"error": flaw} if flaw else {})

    async def whole(self) -> dict[str, Any]:
        await self.answer.begin()
        pieces, paragraphs = [piece async for some in self.answer for piece in some], Paragraphs()
        texts = {name: "".join(paragraphs(p) for p in pieces if p.kind == kind) for kind, name in FIELDS.items()}
        calls = [self._call(piece) for piece in pieces if piece.kind == "call"]
        message: dict[str, Any] = {"role": "assistant", "content": None if calls else ""}
        message |= {name: value for name, value in (texts | {"tool_calls": calls}).items() if value}
        positions = [position for piece in pieces for position in piece.logprobs]
        return self._choice("message", message, self.answer.finish_reason, positions)

    async def stream(self) -> AsyncIterator[str]:
        def chunk(delta: dict[str, Any], finish_reason: str | None = None, positions: Sequence[Logprobs] = ()) -> str:
            return _event(self.head | {"choices": [self._choice("delta", delta, finish_reason, positions)]})

        await self.answer.begin()
        unsent, paragraphs, calls = [chunk({"role": "assistant"})], Paragraphs(), 0
        # There is a chunk for each token, so all but its text is written once.
        frames = {kind: chunk({name: "\0"}).rpartition(to_json("\0"))[::2] for kind, name in FIELDS.items()}
        async for pieces in self.answer:
            for piece in pieces:
                if piece.kind == "call":
                    unsent.append(chunk({"tool_calls": [{"index": calls} | self._call(piece)]}))
                    calls += 1
                elif piece.logprobs:
                    unsent.append(chunk({"content": paragraphs(piece)}, None, piece.logprobs))
                else:
                    unsent.append(to_json(paragraphs(piece)).join(frames[piece.kind]))
            yield "".join(unsent)
            unsent = []
        yield "".join(unsent) + chunk({}, self.answer.finish_reason)


class Writer:
    def __init__(self, answers: list[Answer], body: Body, model: str) -> None:
        self.answers, self.body = answers, body
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if isinstance(body, ChatBody) else ("cmpl", "text_completion")
        self.head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
        self.choices = [Choice(index, answer, body, self.head) for index, answer in enumerate(answers)]

    def _usage(self) -> dict[str, Any]:
        firsts = self.answers[:: self.body.n]  # A prompt counts once.
        asked, made = sum(len(each.generation.prompt) for each in firsts), sum(len(a.tokens) for a in self.answers)
        return {
            "prompt_tokens": asked,
            "completion_tokens": made,
            "total_tokens": asked + made,
            "prompt_tokens_details": {"cached_tokens": sum(each.first.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(a.reader.reasoning_tokens for a in self.answers)},
        }

    async def whole(self) -> dict[str, Any]:
        tasks = [asyncio.create_task(choice.whole()) for choice in self.choices]
        try:
            return self.head | {"choices": await asyncio.gather(*tasks), "usage": self._usage()}
        finally:
            for task in tasks:
                task.cancel()

    async def stream(self) -> AsyncIterator[str]:
        streams = [choice.stream() for choice in self.choices]
        try:
            async for text in _merged(streams) if len(streams) > 1 else streams[0]:
                yield text
        except (Refusal, RuntimeError) as error:
            yield _event({"error": describe(error)})
            return
        usage = [_event(self.head | {"choices": [], "usage": self._usage()})] * self.body.stream_options.include_usage
        yield "".join(usage) + "data: [DONE]\n\n"
