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

    def check_model(self, name: str | None, status: int) -> None:
        if name not in (None, self.model):
            raise Refusal("model", f"this server has {self.model!r}, not {name!r}", "model_not_found", status)

    def _prepare(self, kind: type[Body], data: bytes) -> tuple[Body, job.Job]:
        body = kind.read(data)
        self.check_model(body.model, 400)
        work = job.prepare(body, self.backend, self.template_defaults, self.store)
        request_logger.info("%d prompt tokens, up to %d more", len(work.generation.prompt), work.generation.max_tokens)
        request_logger.debug("Body: %s", data[:4000])
        return body, work

    async def respond(self, kind: type[Body], data: bytes) -> Response:
        body, work = await asyncio.get_running_loop().run_in_executor(self.thread, self._prepare, kind, data)
        answer = Answer(self.backend, work)
        await answer.begin()
        writer: responses.Writer | completions.Writer
        if isinstance(body, ResponsesBody):
            writer = responses.Writer(answer, body, self.model, self.store)
        else:
            writer = completions.Writer(answer, body, self.model)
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
    card = {"id": service.model, "object": "model", "created": 0, "owned_by": "gptoss-compile"}

    async def generate(kind: type[Body], request: Request) -> Response:
        return await service.respond(kind, await _read(request))

    for path, kind in ROUTES.items():
        app.add_route(path, functools.partial(generate, kind), ["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name, 404)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "unhealthy"}, 503) if service.backend.is_dead else JSONResponse({"status": "ok"})

    return app
