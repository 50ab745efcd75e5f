"""/v1/chat/completions and /v1/completions."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from .answer import Answer
from .fields import Body, ChatBody, CompletionBody
from .handler import Handler, to_json
from .reader import Paragraphs, Piece

FIELDS = {"reasoning": "reasoning_content", "answer": "content"}


def _call(piece: Piece) -> dict[str, Any]:
    function, flaw = {"name": piece.tool, "arguments": piece.text}, piece.flaw()
    call = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
    return call | ({"error": flaw} if flaw else {})


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "prompt_tokens": len(answer.job.prompt),
        "completion_tokens": answer.token_count,
        "total_tokens": len(answer.job.prompt) + answer.token_count,
        "completion_tokens_details": {"reasoning_tokens": answer.reader.reasoning_tokens},
    }


class CompletionHandler(Handler):
    """The prompt is taken as it is, special tokens and all, and the answer is not read as harmony."""

    body_type: type[Body] = CompletionBody
    whole_name = chunk_name = "text_completion"

    def choice(self, message: dict[str, Any], key: str) -> dict[str, Any]:
        return {"text": message.get("content") or ""}

    async def whole(self, answer: Answer, body: Body, request_id: str) -> dict[str, Any]:
        pieces, paragraphs = [piece async for some in answer for piece in some], Paragraphs()
        texts = {name: "".join(paragraphs(p) for p in pieces if p.kind == kind) for kind, name in FIELDS.items()}
        calls = [_call(piece) for piece in pieces if piece.kind == "call"]
        message = {"role": "assistant", "content": None if calls else ""}
        message |= {name: value for name, value in (texts | {"tool_calls": calls}).items() if value}  # type: ignore[misc]
        choice = {"index": 0, **self.choice(message, "message"), "finish_reason": answer.finish_reason}
        head = {"id": request_id, "object": self.whole_name, "created": int(time.time()), "model": answer.model}
        return head | {"choices": [choice], "usage": _usage(answer)}

    async def stream(self, answer: Answer, body: Body, request_id: str) -> AsyncIterator[str]:
        head = {"id": request_id, "object": self.chunk_name, "created": int(time.time()), "model": answer.model}

        def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> str:
            choice = {"index": 0, **self.choice(delta, "delta"), "finish_reason": finish_reason}
            return f"data: {to_json(head | {'choices': [choice]})}\n\n"

        # There is a chunk for each token, so all but its text is written once.
        frames = {kind: chunk({name: "\0"}).rpartition(to_json("\0"))[::2] for kind, name in FIELDS.items()}
        unsent, paragraphs, calls = [chunk({"role": "assistant"})], Paragraphs(), 0
        try:
            async for pieces in answer:
                for piece in pieces:
                    if piece.kind == "call":
                        unsent.append(chunk({"tool_calls": [{"index": calls} | _call(piece)]}))
                        calls += 1
                    else:
                        unsent.append(to_json(paragraphs(piece)).join(frames[piece.kind]))
                yield "".join(unsent)
                unsent = []
        except (RuntimeError, ValueError) as error:
            yield f"data: {to_json({'error': {'message': str(error), 'type': 'server_error'}})}\n\n"
            return
        unsent.append(chunk({}, answer.finish_reason))
        if body.stream_options.include_usage:
            unsent.append(f"data: {to_json(head | {'choices': [], 'usage': _usage(answer)})}\n\n")
        yield "".join(unsent) + "data: [DONE]\n\n"


class ChatHandler(CompletionHandler):
    body_type = ChatBody
    whole_name, chunk_name = "chat.completion", "chat.completion.chunk"

    def choice(self, message: dict[str, Any], key: str) -> dict[str, Any]:
        return {key: message}
