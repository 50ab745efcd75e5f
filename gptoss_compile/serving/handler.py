"""What the routes that generate share: from a request to its `Answer`."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse
from transformers.cli.serving.utils import BaseHandler, EventStream

from . import job
from .answer import Answer
from .fields import Body

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Handler(BaseHandler):
    """Stock's handlers ignore fields, rewrite a call's arguments, and cannot say that a response was cut off."""

    body_type: type[Body]

    async def handle_request(self, given: dict[str, Any], request_id: str) -> Any:
        body = self.body_type.read(given)
        engine = self.model_manager.get_engine(body.model)
        work = await self.run_in_thread(job.prepare, body, engine, self.chat_template_kwargs)
        self._log_request(request_id, engine, {"input_ids": work.prompt}, work.settings, body.stream, given)
        answer = Answer(engine, work)
        await answer.begin()
        if body.stream:
            return EventStream(self.stream(answer, body, request_id), media_type="text/event-stream")
        return JSONResponse(await self.whole(answer, body, request_id))

    def stream(self, answer: Answer, body: Any, request_id: str) -> AsyncIterator[str]:
        raise NotImplementedError

    async def whole(self, answer: Answer, body: Any, request_id: str) -> dict[str, Any]:
        raise NotImplementedError
