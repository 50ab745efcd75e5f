"""transformers' own server, with our loader. The names it needs from that server's insides are used here."""

import math
from collections.abc import Sequence
from typing import Any

try:
    import typer
    from transformers.cli.serve import Serve
    from transformers.cli.serving.model_manager import ModelLoader, parse_model_id
except ImportError as error:
    raise ImportError("serve needs transformers 5.27 or newer: pip install -U 'transformers[serving]'") from error

from .. import from_pretrained
from ..weights import loading


def _let_requests_choose_sampling(model: Any) -> None:
    """Continuous batching ignores a request's setting, even temperature 0, unless the model has one of that name.

    The published models have none. These count as set, and change no probability in fp32.
    """
    config, nearly_one = model.generation_config, math.nextafter(1.0, 0.0)
    config.do_sample, config.top_k = True, config.top_k or model.config.vocab_size
    for name in ("temperature", "top_p"):
        if getattr(config, name) in (None, 1.0):
            setattr(config, name, nearly_one)


class _Loader(ModelLoader):
    """The server sends a copy to the process that runs the model."""

    batches: bool

    def _load_model(self, model_id: str, tqdm_class: type | None = None, progress_callback: Any = None) -> Any:
        source, revision, _ = parse_model_id(model_id)
        model = from_pretrained(source, revision=revision, dtype=self.dtype, device_map=self.device)
        if self.batches:
            _let_requests_choose_sampling(model)
        return model


class _Serve(Serve):
    """Stock's constructor reads the flags, makes a loader and calls one of these methods."""

    __doc__ = Serve.__doc__

    def _take_over_loading(self) -> None:
        """Errors are raised here, because those of the model's process would only be logged."""
        if self.loader.quantization:
            raise ValueError("serve takes no --quantization: the experts stay in MXFP4")
        source, revision, _ = parse_model_id(self.force_model)
        loading.read_config(source, revision=revision)
        self.loader.__class__, self.loader.batches = _Loader, self.generation_state._continuous_batching

    def run(self, *args: Any) -> None:
        self._take_over_loading()
        super().run(*args)

    def run_api_servers(self, count: int) -> None:
        self._take_over_loading()
        super().run_api_servers(count)


def serve(arguments: Sequence[str], default_model: str) -> None:
    """`arguments` are those of `transformers serve`."""
    application = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    application.command(context_settings={"default_map": {"force_model": default_model}})(_Serve)
    application(list(arguments), prog_name="gptoss-compile serve")
