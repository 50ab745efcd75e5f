"""/v1/responses. Each harmony message is an item of the output."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

from .answer import Answer
from .fields import ResponsesBody
from .handler import Handler, to_json
from .reader import Piece

Event = tuple[str, dict[str, Any]]
PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


def _part(item: dict[str, Any], text: str) -> dict[str, Any]:
    return {"type": PARTS[item["type"]], "text": text} | ({"annotations": []} if item["type"] == "message" else {})


class Response:
    """Its methods change it, and yield the events that tell a client so."""

    def __init__(self, answer: Answer, body: ResponsesBody, request_id: str) -> None:
        self.answer = answer
        self.output: list[dict[str, Any]] = []
        self.fields: dict[str, Any] = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": answer.model,
            "status": "in_progress",
            "output": self.output,
            "tools": [tool.model_dump() for tool in body.tools],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
        }
        self.number: int | None = None  # Of the message whose item is open.
        self.texts: list[str] = []
        self.place: dict[str, Any] = {}  # What each event about that item's text holds.

    def add(self, piece: Piece) -> Iterator[Event]:
        if piece.number != self.number:
            yield from self._close("completed")
            yield from self._call(piece) if piece.kind == "call" else self._open(piece)
        if piece.kind != "call":
            self.texts.append(piece.text)
            yield f"response.{PARTS[self.output[-1]['type']]}.delta", self.place | {"delta": piece.text}

    def _item(self, stage: str) -> Event:
        return f"response.output_item.{stage}", {"output_index": len(self.output) - 1, "item": self.output[-1]}

    def _call(self, piece: Piece) -> Iterator[Event]:
        name, flaw = uuid.uuid4().hex, piece.flaw()
        item = {"id": f"fc_{name}", "type": "function_call", "call_id": f"call_{name}", "name": piece.tool}
        place = {"item_id": item["id"], "output_index": len(self.output)}
        self.output.append(item | {"arguments": "", "status": "in_progress"})
        yield self._item("added")
        yield "response.function_call_arguments.delta", place | {"delta": piece.text}
        yield "response.function_call_arguments.done", place | {"arguments": piece.text, "name": piece.tool}
        state = {"status": "incomplete", "error": flaw} if flaw else {"status": "completed"}
        self.output[-1] = item | {"arguments": piece.text} | state
        yield self._item("done")

    def _open(self, piece: Piece) -> Iterator[Event]:
        item: dict[str, Any] = {"id": f"rs_{uuid.uuid4().hex}", "type": "reasoning", "summary": []}
        self.number, self.texts, self.place = piece.number, [], {}
        if piece.kind == "answer":
            item, self.place = (
                {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"},
                {"logprobs": []},
            )
        self.place |= {"item_id": item["id"], "output_index": len(self.output), "content_index": 0}
        self.output.append(item | {"content": [], "status": "in_progress"})
        yield self._item("added")
        yield "response.content_part.added", self.place | {"part": _part(item, "")}

    def _close(self, status: str) -> Iterator[Event]:
        if self.number is None:
            return
        item, text, self.number = self.output[-1], "".join(self.texts), None
        item |= {"content": [_part(item, text)], "status": status}
        yield f"response.{PARTS[item['type']]}.done", self.place | {"text": text}
        yield "response.content_part.done", self.place | {"part": _part(item, text)}
        yield self._item("done")

    def finish(self) -> Iterator[Event]:
        answer, cut_off = self.answer, self.answer.finish_reason == "length"
        self.fields["status"] = status = "incomplete" if cut_off else "completed"
        self.fields["incomplete_details"] = {"reason": "max_output_tokens"} if cut_off else None
        self.fields["usage"] = {
            "input_tokens": len(answer.job.prompt),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.token_count,
            "output_tokens_details": {"reasoning_tokens": answer.reader.reasoning_tokens},
            "total_tokens": len(answer.job.prompt) + answer.token_count,
        }
        yield from self._close(status)
        yield f"response.{status}", {"response": self.fields}

    def fail(self, message: str) -> Iterator[Event]:
        self.fields |= {"status": "failed", "error": {"code": "server_error", "message": message}}
        yield "error", {"message": message}
        yield "response.failed", {"response": self.fields}


class ResponsesHandler(Handler):
    body_type = ResponsesBody

    async def whole(self, answer: Answer, body: ResponsesBody, request_id: str) -> dict[str, Any]:
        response = Response(answer, body, request_id)
        pieces = [piece async for some in answer for piece in some]
        *_, (_, last) = itertools.chain(*map(response.add, pieces), response.finish())
        return last["response"]

    async def stream(self, answer: Answer, body: ResponsesBody, request_id: str) -> AsyncIterator[str]:
        response, numbers = Response(answer, body, request_id), itertools.count()

        def written(*groups: Any) -> str:
            return "".join(
                f"event: {kind}\ndata: {to_json({'type': kind, 'sequence_number': next(numbers)} | fields)}\n\n"
                for kind, fields in itertools.chain(*groups)
            )

        yield written((f"response.{stage}", {"response": response.fields}) for stage in ("created", "in_progress"))
        try:
            async for pieces in answer:
                yield written(*map(response.add, pieces))
        except (RuntimeError, ValueError) as error:
            yield written(response.fail(str(error)))
        else:
            yield written(response.finish())
