"""transformers' own server, with our loader and handlers."""

import asyncio
import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import torch

try:
    import llguidance  # noqa: F401
    import typer
    import uvicorn
    from fastapi.responses import JSONResponse
    from transformers.cli.serve import Serve
    from transformers.cli.serving.model_manager import ModelManager, parse_model_id
    from transformers.cli.serving.server import build_server
    from transformers.cli.serving.systemone import SystemOneHandler
    from transformers.cli.serving.transcription import TranscriptionHandler
    from transformers.cli.serving.utils import freeze_garbage_collector, logger, set_serve_log_level
except ImportError as error:
    raise ImportError(
        "serve needs transformers 5.27 or newer, and llguidance: pip install -U 'transformers[serving]' llguidance"
    ) from error

from ..weights import loading
from . import checkpoint
from .completions import ChatHandler, CompletionHandler
from .loader import Loader
from .refusal import Refusal
from .responses import ResponsesHandler
from .warm_up import warm_up

INVARIANT = Annotated[bool, typer.Option("--invariant", help="Give the same bits whatever else is in the batch.")]


async def _report(_: Any, error: Exception) -> JSONResponse:
    """In the form that OpenAI's clients read."""
    kind, status = ("invalid_request_error", 400) if isinstance(error, ValueError) else ("server_error", 500)
    field = error.field if isinstance(error, Refusal) else None
    return JSONResponse({"error": {"message": str(error), "type": kind, "param": field, "code": None}}, status)


class _Serve(Serve):
    """Stock's constructor reads the flags, makes a loader, and calls `run` or `run_api_servers`."""

    def __init__(self, invariant: bool, **flags: Any) -> None:
        if flags["quantization"]:
            raise ValueError("serve takes no --quantization: the experts stay in MXFP4")
        self.invariant = invariant
        super().__init__(**flags)

    def _take_over_loading(self) -> None:
        self.loader.__class__, self.loader.invariant = Loader, self.invariant
        source, revision, _ = parse_model_id(self.force_model)
        checkpoint.check_device(self.loader.device)
        loading.read_config(source, revision=revision)

    def run_api_servers(self, count: int) -> None:
        self._take_over_loading()
        super().run_api_servers(count)

    def run(self, socket: Any = None, engine_connection: Any = None) -> None:
        """Stock's has no way to be given handlers."""
        self._take_over_loading()
        set_serve_log_level(self.log_level, self.enable_log_requests)
        models = ModelManager(self.loader, self.generation_state, -1, self.force_model, engine_connection)
        shared = models, self.generation_state, self.chat_template_kwargs
        chat, completions = ChatHandler(*shared), CompletionHandler(*shared)
        others = (
            ResponsesHandler(*shared),
            TranscriptionHandler(models),
            SystemOneHandler(*shared, self.decision_config),
        )
        application = build_server(models, chat, completions, *others, enable_cors=self.enable_cors)
        for kind in (ValueError, RuntimeError):
            application.add_exception_handler(kind, _report)

        async def stop_with_the_model() -> None:
            server.should_exit |= models.is_dead

        logger.info("Warming up")
        asyncio.run(warm_up(chat, completions, torch.cuda.is_available() and self.loader.device != "cpu"))
        settings = {"log_level": "info", "callback_notify": stop_with_the_model, "timeout_notify": 5}
        server = uvicorn.Server(uvicorn.Config(application, self.host, self.port, **settings))  # type: ignore[arg-type]
        freeze_garbage_collector()
        server.run(sockets=socket and [socket])
        if models.is_dead:
            raise RuntimeError("the model's process died, as logged above")


def serve(arguments: Sequence[str], default_model: str) -> None:
    """`arguments` are those of `transformers serve`, and `--invariant`."""

    def command(**flags: Any) -> None:
        _Serve(**flags)

    ours = inspect.Parameter("invariant", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=INVARIANT)
    vars(command)["__signature__"] = inspect.Signature([*inspect.signature(Serve).parameters.values(), ours])
    application = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    defaults = {"default_map": {"force_model": default_model}}
    application.command(help="Serve a gpt-oss model to OpenAI's clients.", context_settings=defaults)(command)
    application(list(arguments), prog_name="gptoss-compile serve")
