"""/v1/chat/completions and /v1/completions."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from .answer import Answer
from .fields import Body, ChatBody
from .reader import Paragraphs, Piece
from .refusal import Refusal, describe

FIELDS = {"reasoning": "reasoning", "answer": "content"}
to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Writer:
    def __init__(self, answer: Answer, body: Body, model: str) -> None:
        self.answer, self.body, self.is_chat = answer, body, isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if self.is_chat else ("cmpl", "text_completion")
        self.head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def _choice(self, key: str, message: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        said = {key: message} if self.is_chat else {"text": message.get("content") or ""}
        return self.head | {"choices": [{"index": 0, **said, "finish_reason": finish_reason}]}

    def _call(self, piece: Piece) -> dict[str, Any]:
        call = {"id": f"call_{uuid.uuid4().hex}"}
        if (tool := self.answer.job.tools.get(piece.tool)) and tool.type == "custom":
            return call | {"type": "custom", "custom": {"name": piece.tool, "input": piece.text}}
        function, flaw = {"name": piece.tool, "arguments": piece.text}, piece.flaw()
        return call | {"type": "function", "function": function} | ({"error": flaw} if flaw else {})

    def _usage(self) -> dict[str, Any]:
        asked, made = len(self.answer.job.generation.prompt), len(self.answer.tokens)
        counts = {"prompt_tokens": asked, "completion_tokens": made, "total_tokens": asked + made}
        return counts | {"completion_tokens_details": {"reasoning_tokens": self.answer.reader.reasoning_tokens}}

    async def whole(self) -> dict[str, Any]:
        pieces, paragraphs = [piece async for some in self.answer for piece in some], Paragraphs()
        texts = {name: "".join(paragraphs(p) for p in pieces if p.kind == kind) for kind, name in FIELDS.items()}
        calls = [self._call(piece) for piece in pieces if piece.kind == "call"]
        message: dict[str, Any] = {"role": "assistant", "content": None if calls else ""}
        message |= {name: value for name, value in (texts | {"tool_calls": calls}).items() if value}
        return self._choice("message", message, self.answer.finish_reason) | {"usage": self._usage()}

    async def stream(self) -> AsyncIterator[str]:
        def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> str:
            return f"data: {to_json(self._choice('delta', delta, finish_reason))}\n\n"

        # There is a chunk for each token, so all but its text is written once.
        frames = {kind: chunk({name: "\0"}).rpartition(to_json("\0"))[::2] for kind, name in FIELDS.items()}
        unsent, paragraphs, calls = [chunk({"role": "assistant"})], Paragraphs(), 0
        try:
            async for pieces in self.answer:
                for piece in pieces:
                    if piece.kind == "call":
                        unsent.append(chunk({"tool_calls": [{"index": calls} | self._call(piece)]}))
                        calls += 1
                    else:
                        unsent.append(to_json(paragraphs(piece)).join(frames[piece.kind]))
                yield "".join(unsent)
                unsent = []
        except (Refusal, RuntimeError) as error:
            yield f"data: {to_json({'error': describe(error)})}\n\n"
            return
        unsent.append(chunk({}, self.answer.finish_reason))
        if self.body.stream_options.include_usage:
            unsent.append(f"data: {to_json(self.head | {'choices': [], 'usage': self._usage()})}\n\n")
        yield "".join(unsent) + "data: [DONE]\n\n"
