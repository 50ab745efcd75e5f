"""The model, in the process that the server runs it in."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers.cli.serving.model_manager import ModelLoader, parse_model_id

from . import batching, checkpoint
from .sampling import Sampling, Steering, Vocabulary


def _generate(
    vocabulary: Vocabulary, stock: Callable[..., Any], sampling: Sampling | None = None, **arguments: Any
) -> Any:
    """Stock's runner passes a request's settings on to `generate`, and `sampling` travels among them."""
    if sampling is None:
        return stock(**arguments)
    if sampling.seed is not None:
        torch.manual_seed(sampling.seed)
    if sampling.temperature:
        arguments |= {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    if sampling.steers:
        arguments["logits_processor"] = [Steering(sampling, vocabulary)]
    return stock(**arguments | {"do_sample": sampling.temperature > 0})


class Loader(ModelLoader):
    """The server sends a copy to that process."""

    invariant = False

    def load_processor(self, model_id: str) -> Any:
        source, revision, _ = parse_model_id(model_id)
        return checkpoint.load_tokenizer(source, revision=revision)

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        try:
            model, tokenizer = super().load_model_and_processor(model_id, on_progress)
        except checkpoint.USER_ERRORS:
            # The command prints the error, and this process ends. Stock would log a traceback first.
            logging.getLogger(ModelLoader.__module__).disabled = True
            raise
        vocabulary = Vocabulary(tokenizer, model.config.vocab_size)
        model.generate = functools.partial(_generate, vocabulary, model.generate)
        model.init_continuous_batching = functools.partial(
            batching.make_manager, vocabulary, model, model.init_continuous_batching
        )
        return model, tokenizer

    def _load_model(self, model_id: str, tqdm_class: type | None = None, progress_callback: Any = None) -> Any:
        source, revision, _ = parse_model_id(model_id)
        return checkpoint.load_model(source, self.device, self.invariant, revision=revision, dtype=self.dtype)
