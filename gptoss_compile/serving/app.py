"""The routes: from the bytes of a request to its response or its error."""

import asyncio
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from transformers.cli.serving.utils import CancelOnDisconnect, EventStream, RequestIdMiddleware, request_logger

from . import completions, job, responses
from .answer import Answer
from .backend import Backend
from .fields import MAX_BODY_BYTES, Body, ChatBody, CompletionBody, ResponsesBody
from .refusal import Refusal, describe
from .store import Store

MAX_WAITING = 16384  # Choices that are waiting or running.
ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}


class Service:
    """`store` is None where requests are spread over several processes, which could not share one."""

    def __init__(self, backend: Backend, model: str, template_defaults: dict[str, Any], store: Store | None) -> None:
        self.backend, self.model, self.template_defaults, self.store = backend, model, template_defaults, store
        self.thread = ThreadPoolExecutor(1, "tokenizer")  # A long prompt must not hold up the streams.
        self.models, self.waiting = [model, *backend.adapters], 0

    def check_model(self, name: str | None, status: int) -> None:
        if name is not None and name not in self.models:
            served = " and ".join(map(repr, self.models))
            raise Refusal("model", f"this server has {served}, not {name!r}", "model_not_found", status)

    def _admit(self, count: int) -> None:
        """They count until the task that handles this request ends."""
        if self.waiting + count > MAX_WAITING:
            raise Refusal("body", f"the queue is at its limit of {MAX_WAITING} choices", "rate_limit_exceeded", 429)
        self.waiting += count
        handling = asyncio.current_task()
        assert handling
        handling.add_done_callback(lambda _: setattr(self, "waiting", self.waiting - count))

    def _prepare(self, kind: type[Body], data: bytes) -> tuple[Body, job.Job]:
        body = kind.read(data)
        self.check_model(body.model, 400)
        work = job.prepare(body, self.backend, self.template_defaults, self.store)
        first = work.generations[0]
        request_logger.info("%d prompt tokens, up to %d more", len(first.prompt), first.max_tokens)
        request_logger.debug("Body: %s", data[:4000])
        return body, work

    async def respond(self, kind: type[Body], data: bytes) -> Response:
        self._admit(1)
        body, work = await asyncio.get_running_loop().run_in_executor(self.thread, self._prepare, kind, data)
        self._admit(len(work.generations) - 1)
        answers = [Answer(self.backend, work, generation) for generation in work.generations]
        await answers[0].begin()
        writer: responses.Writer | completions.Writer
        if isinstance(body, ResponsesBody):
            writer = responses.Writer(answers[0], body, body.model or self.model, self.store)
        else:
            writer = completions.Writer(answers, body, body.model or self.model)
        if body.stream:
            return EventStream(writer.stream(), media_type="text/event-stream")
        return JSONResponse(await writer.whole())


async def _read(request: Request) -> bytes:
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        data += chunk
        if max(declared, len(data)) > MAX_BODY_BYTES:
            raise Refusal("body", f"it is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)
    return bytes(data)


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(f"{request.method} {request.url.path}", error.detail, status=error.status_code)
    status = error.status if isinstance(error, Refusal) else 503 if request.app.state.backend.is_dead else 500
    return Response(json.dumps({"error": describe(error)}), status, media_type="application/json")


def build(service: Service, enable_cors: bool) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys([Refusal, HTTPException, Exception], _report))
    app.state.backend = service.backend
    if enable_cors:
        app.add_middleware(
            CORSMiddleware, allow_origins=["*"], allow_credentials=True, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(RequestIdMiddleware)
    app.add_middleware(CancelOnDisconnect)
    cards = {
        name: {"id": name, "object": "model", "created": 0, "owned_by": "gptoss-compile"} for name in service.models
    }

    async def generate(kind: type[Body], request: Request) -> Response:
        return await service.respond(kind, await _read(request))

    for path, kind in ROUTES.items():
        app.add_route(path, functools.partial(generate, kind), ["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [*cards.values()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name, 404)
        return JSONResponse(cards[name])

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "unhealthy"}, 503) if service.backend.is_dead else JSONResponse({"status": "ok"})

    return app
