"""The `serve` command: transformers' flags and model process, with our loader and routes."""

import asyncio
import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import torch

try:
    import llguidance  # noqa: F401
    import typer
    import uvicorn
    from transformers.cli.serve import Serve
    from transformers.cli.serving.model_manager import ModelManager, parse_model_id
    from transformers.cli.serving.utils import freeze_garbage_collector, logger, set_serve_log_level
except ImportError as error:
    raise ImportError(
        "serve needs transformers 5.27 or newer, and llguidance: pip install -U 'transformers[serving]' llguidance"
    ) from error

from ..weights import loading
from . import app, checkpoint
from .loader import Loader
from .process import ProcessBackend
from .store import Store
from .warm_up import warm_up

INVARIANT = Annotated[bool, typer.Option("--invariant", help="Give the same bits whatever else is in the batch.")]
MODEL_NAME = Annotated[str | None, typer.Option(help="The name that requests give as `model`. Default: MODEL.")]


class _Serve(Serve):
    """Stock's constructor reads the flags, makes a loader, and calls `run` or `run_api_servers`."""

    def __init__(self, invariant: bool, served_model_name: str | None, **flags: Any) -> None:
        if flags["quantization"]:
            raise ValueError("serve takes no --quantization: the experts stay in MXFP4")
        if flags["decision_config"]:
            raise ValueError("serve takes no --decision-config: it has no /v1/systemone")
        self.invariant, self.served_model_name = invariant, served_model_name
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
        """Stock's has no way to be given routes."""
        self._take_over_loading()
        set_serve_log_level(self.log_level, self.enable_log_requests)
        models = ModelManager(self.loader, self.generation_state, -1, self.force_model, engine_connection)
        backend, name = ProcessBackend(models.get_engine(None)), self.served_model_name or self.force_model
        service = app.Service(backend, name, self.chat_template_kwargs, None if engine_connection else Store())
        application = app.build(service, self.enable_cors)
        application.router.on_shutdown.append(models.shutdown)

        async def stop_with_the_model() -> None:
            server.should_exit |= models.is_dead

        logger.info("Warming up")
        asyncio.run(warm_up(service, torch.cuda.is_available() and self.loader.device != "cpu"))
        settings = {"log_level": "info", "callback_notify": stop_with_the_model, "timeout_notify": 5}
        server = uvicorn.Server(uvicorn.Config(application, self.host, self.port, **settings))  # type: ignore[arg-type]
        freeze_garbage_collector()
        server.run(sockets=socket and [socket])
        if models.is_dead:
            raise RuntimeError("the model's process died, as logged above")


def serve(arguments: Sequence[str], default_model: str) -> None:
    """`arguments` are those of `transformers serve`, `--invariant` and `--served-model-name`."""

    def command(**flags: Any) -> None:
        _Serve(**flags)

    parameters = list(inspect.signature(Serve).parameters.values())
    for name, default, annotation in (("invariant", False, INVARIANT), ("served_model_name", None, MODEL_NAME)):
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    vars(command)["__signature__"] = inspect.Signature(parameters)
    application = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    defaults = {"default_map": {"force_model": default_model}}
    application.command(help="Serve a gpt-oss model to OpenAI's clients.", context_settings=defaults)(command)
    application(list(arguments), prog_name="gptoss-compile serve")
