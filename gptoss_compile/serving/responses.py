"""/v1/responses. Each harmony message is an item of the output."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

from .answer import Answer
from .completions import to_json
from .fields import Item, ResponsesBody
from .logprobs import entries
from .reader import Piece
from .refusal import Refusal, describe
from .store import Store

Event = tuple[str, dict[str, Any]]
PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
REPEATED = {"tool_choice", "parallel_tool_calls", "previous_response_id", "truncation", "max_output_tokens"}


def _part(item: dict[str, Any], text: str, logprobs: list[Any]) -> dict[str, Any]:
    more = {"annotations": [], "logprobs": logprobs} if item["type"] == "message" else {}
    return {"type": PARTS[item["type"]], "text": text} | more


class Writer:
    """The methods that build the response yield the events that tell a client of each change."""

    def __init__(self, answer: Answer, body: ResponsesBody, model: str, store: Store | None) -> None:
        self.answer, self.store = answer, store if body.store else None
        self.output: list[dict[str, Any]] = []
        self.fields: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self.output,
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools if tool.members()],
            "store": self.store is not None,
        }
        self.fields |= body.model_dump(include=REPEATED)
        self.number: int | None = None  # Of the message whose item is open.
        self.texts: list[str] = []
        self.logprobs: list[Any] = []
        self.place: dict[str, Any] = {}  # What each event about that item's text holds.

    def add(self, piece: Piece) -> Iterator[Event]:
        if piece.number != self.number:
            yield from self._close("completed")
            yield from self._call(piece) if piece.kind == "call" else self._open(piece)
        if piece.kind != "call":
            self.texts.append(piece.text)
            delta: dict[str, Any] = {"delta": piece.text}
            if piece.kind == "answer":
                delta["logprobs"] = entries(self.answer.backend.tokenizer, piece.logprobs)
                self.logprobs += delta["logprobs"]
            yield f"response.{PARTS[self.output[-1]['type']]}.delta", self.place | delta

    def _item(self, stage: str) -> Event:
        return f"response.output_item.{stage}", {"output_index": len(self.output) - 1, "item": self.output[-1]}

    def _call(self, piece: Piece) -> Iterator[Event]:
        key, tool = uuid.uuid4().hex, self.answer.job.tools.get(piece.tool)
        if tool and tool.type == "custom":
            prefix, kind, field, flaw = "ctc", "custom_tool_call", "input", None
        else:
            prefix, kind, field, flaw = "fc", "function_call", "arguments", piece.flaw()
        item = {"id": f"{prefix}_{key}", "type": kind, "call_id": f"call_{key}", "name": piece.tool}
        if tool and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        place = {"item_id": item["id"], "output_index": len(self.output)}
        self.output.append(item | {field: "", "status": "in_progress"})
        yield self._item("added")
        yield f"response.{kind}_{field}.delta", place | {"delta": piece.text}
        yield f"response.{kind}_{field}.done", place | {field: piece.text, "name": item["name"]}
        state = {"status": "incomplete", "error": flaw} if flaw else {"status": "completed"}
        self.output[-1] = item | {field: piece.text} | state
        yield self._item("done")

    def _open(self, piece: Piece) -> Iterator[Event]:
        item: dict[str, Any] = {"id": f"rs_{uuid.uuid4().hex}", "type": "reasoning", "summary": []}
        self.number, self.texts, self.logprobs = piece.number, [], []
        if piece.kind == "answer":
            phase = "commentary" if piece.is_preamble else "final_answer"
            item = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "phase": phase}
        self.place = {"item_id": item["id"], "output_index": len(self.output), "content_index": 0}
        self.output.append(item | {"content": [], "status": "in_progress"})
        yield self._item("added")
        yield "response.content_part.added", self.place | {"part": _part(item, "", [])}

    def _close(self, status: str) -> Iterator[Event]:
        if self.number is None:
            return
        item, text, self.number = self.output[-1], "".join(self.texts), None
        item |= {"content": [part := _part(item, text, self.logprobs)], "status": status}
        yield (
            f"response.{PARTS[item['type']]}.done",
            self.place | {k: part[k] for k in ("text", "logprobs") if k in part},
        )
        yield "response.content_part.done", self.place | {"part": part}
        yield self._item("done")

    def finish(self) -> Iterator[Event]:
        answer, cut_off = self.answer, self.answer.finish_reason == "length"
        self.fields["status"] = status = "incomplete" if cut_off else "completed"
        self.fields["incomplete_details"] = {"reason": "max_output_tokens"} if cut_off else None
        self.fields["usage"] = {
            "input_tokens": len(answer.generation.prompt),
            "input_tokens_details": {"cached_tokens": answer.first.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(answer.tokens),
            "output_tokens_details": {"reasoning_tokens": answer.reader.reasoning_tokens},
            "total_tokens": len(answer.generation.prompt) + len(answer.tokens),
        }
        yield from self._close(status)
        if self.store:
            said = {item["id"]: Item.model_validate(item).message() for item in self.output}
            for key, message in said.items():
                self.store.put(key, [message])
            self.store.put(self.fields["id"], [*answer.job.history, *said.values()])
        yield f"response.{status}", {"response": self.fields}

    def fail(self, error: Exception) -> Iterator[Event]:
        code = "invalid_prompt" if isinstance(error, Refusal) else "server_error"
        self.fields |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield "error", describe(error) | {"type": "error"}
        yield "response.failed", {"response": self.fields}

    async def whole(self) -> dict[str, Any]:
        pieces = [piece async for some in self.answer for piece in some]
        *_, (_, last) = itertools.chain(*map(self.add, pieces), self.finish())
        return last["response"]

    async def stream(self) -> AsyncIterator[str]:
        numbers = itertools.count()

        def written(*groups: Any) -> str:
            return "".join(
                f"event: {kind}\ndata: {to_json({'type': kind, 'sequence_number': next(numbers)} | fields)}\n\n"
                for kind, fields in itertools.chain(*groups)
            )

        yield written((f"response.{stage}", {"response": self.fields}) for stage in ("created", "in_progress"))
        try:
            async for pieces in self.answer:
                yield written(*map(self.add, pieces))
        except (Refusal, RuntimeError) as error:
            yield written(self.fail(error))
        else:
            yield written(self.finish())
