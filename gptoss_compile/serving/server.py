"""The `serve` command. This process runs the engine, and its children speak HTTP.

On one interpreter, every op that the engine launches would have to win the GIL back from the event loop.
"""

import argparse
import asyncio
import bisect
import contextlib
import gc
import multiprocessing
import signal
import socket
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from transformers import ContinuousBatchingConfig

try:
    import llguidance  # noqa: F401
    import uvicorn
    from transformers.cli.serving.model_manager import parse_model_id
    from transformers.cli.serving.utils import logger, set_serve_log_level
except ImportError as error:
    raise ImportError(
        "serve needs transformers 5.27 or newer, and llguidance: pip install -U 'transformers[serving]' llguidance"
    ) from error

from transformers.utils.logging import log_levels

from ..engine.kv_cache import KVCache
from ..engine.loop import Engine
from ..hf.generate_batch import engine_for
from ..runtime import memory
from ..weights import loading
from . import app, checkpoint
from .models import Models
from .remote import RemoteBackend, Served
from .sampling import Grammars
from .store import Store
from .warm_up import warm_up
from .worker import Worker

FEWEST_REQUESTS, MOST_REQUESTS = 8, 512  # That run at a time.
SAMPLING_BYTES = 32  # For each request and token of the vocabulary, at the peak of a draw with top-p.


def _load_tokenizer(options: argparse.Namespace) -> Any:
    source, revision, _ = parse_model_id(options.model)
    return checkpoint.load_tokenizer(source, revision=revision)


@contextlib.contextmanager
def _frozen_objects() -> Iterator[None]:
    """A collection that walked all that is loaded would hold up every client."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


async def _answer(options: argparse.Namespace, pipe: Connection, sockets: list[socket.socket] | None) -> None:
    tokenizer, served = _load_tokenizer(options), pipe.recv()
    backend, name = RemoteBackend(pipe, tokenizer, served), options.served_model_name or options.model
    service = app.Service(backend, name, options.chat_template_kwargs, None if sockets else Store())
    logger.info("Warming up")
    await warm_up(service, served.on_cuda)

    async def stop_with_the_model() -> None:
        server.should_exit |= backend.is_dead

    settings: dict[str, Any] = {"callback_notify": stop_with_the_model, "timeout_notify": 0}
    application = app.build(service, options.enable_cors)
    server = uvicorn.Server(uvicorn.Config(application, options.host, options.port, **settings))
    with _frozen_objects():
        await server.serve(sockets)


def _http_process(options: argparse.Namespace, pipe: Connection, sockets: list[socket.socket] | None) -> None:
    set_serve_log_level(log_levels[options.log_level], options.enable_log_requests)
    with contextlib.suppress(KeyboardInterrupt, EOFError):  # The parent says why it has stopped.
        asyncio.run(_answer(options, pipe, sockets))


@contextlib.contextmanager
def _http_processes(options: argparse.Namespace) -> Iterator[tuple[list[Any], list[Connection]]]:
    """They start while the model loads, and listen once they have warmed it up."""
    spawn, processes, pipes, sockets = multiprocessing.get_context("spawn"), [], [], None
    with contextlib.ExitStack() as stack:
        if options.api_server_count > 1:
            sockets = [stack.enter_context(uvicorn.Config("", options.host, options.port).bind_socket())]
            sockets[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # asyncio sets it only on its own.
        for _ in range(options.api_server_count):
            ours, theirs = spawn.Pipe()
            with theirs:
                (process := spawn.Process(target=_http_process, args=(options, theirs, sockets))).start()
            stack.callback(process.join)
            stack.callback(process.terminate)
            processes.append(process)
            pipes.append(stack.enter_context(ours))
        yield processes, pipes


def _engine(models: Models, options: argparse.Namespace) -> Engine:
    """Sampling gets the tenth of the free memory that the cache leaves."""
    device, vocab_size, requests = models.base.like.device, models.base.model.config.vocab_size, MOST_REQUESTS
    if device.type == "cuda":
        requests = min(max(memory.unused(device) // 10 // (SAMPLING_BYTES * vocab_size), FEWEST_REQUESTS), requests)
    config = ContinuousBatchingConfig(
        page_size=options.cb_block_size,
        num_blocks=options.cb_num_blocks,
        max_batch_tokens=options.cb_max_batch_tokens,
        max_memory_percent=options.cb_max_memory_percent,
        max_requests_per_batch=requests,
    )
    engine = Engine(models, engine_for(models.base, config, keeps_prefixes=True).scheduler)
    models.precompile(engine.scheduler.most_tokens, engine.scheduler.most_sequences)
    return engine


def _context(wanted: int, cache: KVCache) -> int:
    fitting = bisect.bisect_right(range(1, wanted + 1), cache.most_pages, key=cache.needs)
    if fitting < wanted:
        logger.warning(f"The context is {fitting:,} tokens and not {wanted:,}, since the cache holds no more")
    return fitting


def _checked_adapters(options: argparse.Namespace) -> dict[str, str]:
    names = [options.served_model_name or options.model, *(name for name, _ in options.lora_modules)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"--lora-modules: two models would be named {repeated[0]}")
    return dict(options.lora_modules)


def _run(worker: Worker, processes: list[Any]) -> None:
    """After a signal, or when one HTTP process ends, the others finish the requests that they have."""
    signalled = threading.Event()

    def stop() -> None:
        for process in processes:
            process.terminate()

    def on_signal(number: int, _: object) -> None:
        signalled.set()
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait.
        stop()

    def watch() -> None:
        wait([process.sentinel for process in processes])
        stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    threading.Thread(target=watch, daemon=True).start()
    with _frozen_objects():
        worker.run()
    if not signalled.is_set():
        raise RuntimeError("the HTTP process stopped, as logged above")


def serve(options: argparse.Namespace) -> None:
    set_serve_log_level(log_levels[options.log_level], options.enable_log_requests)
    (source, revision, _), device = parse_model_id(options.model), options.device
    checkpoint.check_device(device := int(device) if device and device.isdecimal() else device)
    longest = loading.read_config(source, revision=revision).max_position_embeddings
    if (options.max_model_len or 0) > longest:
        raise ValueError(f"--max-model-len {options.max_model_len} is longer than the model's context of {longest}")
    tokenizer, adapters = _load_tokenizer(options), _checked_adapters(options)
    if device in (None, "auto") and torch.cuda.device_count() > 1:
        device = "sequential"  # The cache lies on one device, and "auto" would spread even a model that fits on one.
    with _http_processes(options) as (processes, pipes):
        arguments = {"revision": revision, "dtype": options.dtype, "dump_dir": options.dump_dir}
        model = checkpoint.load_model(source, device, options.invariant, **arguments)
        engine, vocab_size = _engine(Models(model, adapters), options), model.config.vocab_size
        context = _context(options.max_model_len or longest, engine.scheduler.cache)
        for pipe in pipes:
            pipe.send(Served(model.generation_config, vocab_size, context, [*adapters], model.device.type == "cuda"))
        if options.default_seed is not None:
            torch.manual_seed(options.default_seed)
        _run(Worker(engine, Grammars(tokenizer, vocab_size), pipes), processes)
