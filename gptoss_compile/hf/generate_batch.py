"""transformers' batching manager, on our engine. Stock's `generate_batch` and its context manager drive this one."""

import asyncio
import collections
import contextlib
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ..engine.kv_cache import KVCache
from ..engine.loop import Engine
from ..engine.requests import Processor, Request, Requests
from ..engine.sampler import GREEDY, Sampling
from ..engine.scheduler import Scheduler
from ..log import Fallback, NotFusedError, logger, require
from ..ops.attention.table import NEVER, PAGE_SIZE
from ..runtime import memory
from ..state import state_of
from .generate.processors import split_warpers
from .patching import Method, replacement
from .steps import Steps

MOST_REQUESTS = 1024  # In a step.


def engine_for(steps: Steps, config: ContinuousBatchingConfig, keeps_prefixes: bool = False) -> Engine:
    """`num_blocks` counts stock's blocks, which hold all the layers."""
    layout, tokens = steps.layout, config.max_batch_tokens or steps.chunk(NEVER)
    if config.num_blocks:
        size = getattr(config, "page_size", None) or config.block_size
        pages = -(-config.num_blocks * size * len(layout.windows) // (layout.planes * PAGE_SIZE))
    else:
        pages = (
            memory.for_cache(layout.device, tokens, steps.like.shape[-1], config.max_memory_percent)
            // layout.page_bytes
        )
    most = min(config.max_requests_per_batch or MOST_REQUESTS, tokens)
    return Engine(
        steps, Scheduler(KVCache(layout, max(pages, 1)), tokens, most, keeps_prefixes), config.allow_block_sharing
    )


def for_one_request(processor: Callable[[Tensor, Tensor], Tensor]) -> Processor:
    return lambda tokens, scores: processor(torch.tensor([tokens], device=scores.device), scores[None])[0]


class Manager:
    """It has the public methods of transformers' `ContinuousBatchingManager`."""

    def __init__(self, model: Any, generation_config: GenerationConfig, config: ContinuousBatchingConfig) -> None:
        self.model, self.generation_config, self.continuous_batching_config = model, generation_config, config
        self.steps, self.num_return_sequences = Steps(model), generation_config.num_return_sequences or 1
        processors = [*model._get_logits_processor(generation_config)]
        for each in [x for x in processors if getattr(x, "supports_continuous_batching", None) is False]:
            if config.drop_unsupported_processors and not split_warpers([each])[1]:
                logger.warning(f"{type(each).__name__} is dropped, as `drop_unsupported_processors` asks")
                processors.remove(each)
        others, sampling = split_warpers(processors)
        self.processors = [*map(for_one_request, others)]
        self.sampling = (sampling or Sampling()) if generation_config.do_sample else GREEDY
        self.warmed_up, self.numbers = False, itertools.count()
        self.requests: dict[str, Request] = {}
        self.early: list[Request] = []  # Those that came before `start`.
        self.loop: Requests | None = None
        self.thread: threading.Thread | None = None
        self.results: collections.deque[GenerationOutput] = collections.deque()
        self.handlers: dict[str, Callable[[GenerationOutput], object]] = {}
        self.news = threading.Condition()

    @torch.no_grad()
    def warmup(self) -> None:
        self.steps.precompile([(1, 8**power) for power in range(5)])
        self.warmed_up = True

    def _serve(self, loop: Requests, stream: torch.cuda.Stream | None) -> None:
        try:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext(), self.steps.state.log.call():
                loop.serve()
        finally:
            with self.news:
                self.loop = None
                self.news.notify_all()

    def start(self) -> None:
        """It runs on the caller's stream, and so after any edit of the weights that was made there."""
        if self.is_running():
            return
        device, seed = self.steps.like.device, self.continuous_batching_config.seed
        if seed is not None:
            torch.manual_seed(seed)
        self.loop = Requests(engine_for(self.steps, self.continuous_batching_config))
        self.loop.submit(self.early)
        stream, self.early = torch.cuda.current_stream(device) if device.type == "cuda" else None, []
        self.thread = threading.Thread(target=self._serve, args=(self.loop, stream), daemon=True)
        self.thread.start()

    def is_running(self) -> bool:
        return self.loop is not None

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        if loop := self.loop:
            if loop.gate.locked() and self.pauser is threading.current_thread():
                raise RuntimeError("cannot stop the manager from inside a pause")
            loop.close(hard_stop)
        if block:
            self.join(timeout=timeout)
        if keep_for_next_session:
            self.steps.state.kept.manager = self

    def join(self, stop_trigger_time: float | None = None, timeout: float | None = None) -> None:
        if self.thread:
            self.thread.join(timeout)

    def destroy(self) -> None:
        self.stop(hard_stop=True)

    pauser: threading.Thread | None = None

    @contextlib.contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """Requests whose memory is released are computed again afterwards."""
        if not (loop := self.loop):
            raise RuntimeError("cannot pause a manager that is not running")
        with loop.paused():
            self.pauser = threading.current_thread()
            try:
                yield loop.scheduler.release() if release_memory else None
            finally:
                self.pauser = None

    def _deliver(self, output: GenerationOutput) -> None:
        with self.news:
            handler = self.handlers.get(output.request_id)
            if output.is_finished():
                self.handlers.pop(output.request_id, None)
                self.requests.pop(output.request_id, None)
            if handler:
                handler(output)
            else:
                self.results.append(output)
                self.news.notify_all()

    def _listener(self, name: str, prompt: list[int], streams: bool, is_timed: bool) -> Callable[[Request], None]:
        created, times = time.perf_counter(), list[float]()

        def listen(request: Request) -> None:
            if request.is_cancelled:
                self.requests.pop(name, None)
                return
            if not request.error:
                times.append(time.perf_counter())
            if request.is_finished:
                self.steps.state.log.shared_tokens += request.shared or 0
            elif not streams:
                return
            status = RequestStatus.FINISHED if request.is_finished else RequestStatus.DECODING
            status, error = (RequestStatus.FAILED, str(request.error)) if request.error else (status, None)
            lifespan = times[0] if times else created, time.perf_counter() if request.is_finished else -1
            logprobs, timestamps = [x.logprob for x in request.scores.values()], [*times] if is_timed else None
            tokens = request.tokens[len(prompt) :]
            self._deliver(
                GenerationOutput(name, prompt, tokens, logprobs, error, status, created, lifespan, timestamps)
            )

        return listen

    def _sampling(self, given: dict[str, Any]) -> Sampling:
        for name, value in given.items():
            if name not in Sampling._fields:
                raise ValueError(f"a request takes {', '.join(Sampling._fields)}, and not {name}")
            is_number = isinstance(value, int) or (isinstance(value, float) and name != "top_k")
            if not (is_number and 0 <= value <= (1 if name.endswith("_p") else NEVER)):
                raise ValueError(f"{name} cannot be {value!r}")
        sampling = self.sampling._replace(**given) if self.sampling.temperature else GREEDY
        return sampling._replace(top_k=sampling.top_k or NEVER)

    def _requests(
        self, ids: list[int], name: str, new: int | None, streams: bool, is_timed: bool, ends: Any, sampling: Sampling
    ) -> dict[str, Request]:
        config, prompt, vocabulary = self.generation_config, [*map(operator.index, ids)], self.model.config.vocab_size
        new = config.max_new_tokens if new is None else new
        if not prompt or min(prompt) < 0 or max(prompt) >= vocabulary:
            raise ValueError(f"a prompt needs at least one token, and ids from 0 to {vocabulary - 1}")
        ends = next((x for x in (ends, config.eos_token_id, self.model.config.eos_token_id) if x is not None), ())
        settings = {
            "limit": NEVER if new is None else len(prompt) + max(new, 1),
            "ends": {ends} if isinstance(ends, int) else set(ends),
            "top_logprobs": 0 if self.continuous_batching_config.return_logprobs else None,
            "sampling": sampling,
            "processors": self.processors,
            "scores_are_raw": False,
        }
        names = [name, *(f"{name}__child#{number}" for number in range(self.num_return_sequences - 1))]
        return {x: Request([*prompt], listener=self._listener(x, prompt, streams, is_timed), **settings) for x in names}  # type: ignore[arg-type]

    def _submit(self, requests: dict[str, Request]) -> None:
        with self.news:
            if self.loop and self.loop.is_closing:
                raise RuntimeError("the manager is stopping, and takes no more requests")
            self.requests |= requests
            (self.loop.submit if self.loop else self.early.extend)([*requests.values()])

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **sampling: Any,
    ) -> str:
        name = f"req_{next(self.numbers)}" if request_id is None else request_id
        settings = max_new_tokens, streaming, record_timestamps, eos_token_id, self._sampling(sampling)
        self._submit(self._requests(input_ids, name, *settings))
        return name

    def add_requests(
        self,
        inputs: list[list[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **sampling: Any,
    ) -> list[str]:
        names, requests = [f"req_{next(self.numbers)}" for _ in inputs], dict[str, Request]()
        settings = max_new_tokens, streaming, record_timestamps, None, self._sampling(sampling)
        for ids, name in zip(inputs, names, strict=True):
            try:
                requests |= self._requests(ids, name, *settings)
            except (TypeError, ValueError) as error:  # `generate_batch` would swallow this, and lose the others.
                for child in [name, *(f"{name}__child#{number}" for number in range(self.num_return_sequences - 1))]:
                    self._deliver(GenerationOutput(child, ids, error=str(error), status=RequestStatus.FAILED))
        self._submit(requests)
        return names

    def cancel_request(self, request_id: str) -> None:
        for name, request in [*self.requests.items()]:
            if name.partition("__child#")[0] == request_id or name == request_id:
                request.is_cancelled = True
        with self.news:
            self.news.notify_all()

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> GenerationOutput | None:
        def found() -> GenerationOutput | None:
            return next((x for x in self.results if request_id in (None, x.request_id)), None)

        with self.news:
            self.news.wait_for(lambda: found() or not self.is_running(), timeout)
            if result := found():
                del self.results[next(place for place, x in enumerate(self.results) if x is result)]
            return result

    def __iter__(self) -> Iterator[GenerationOutput]:
        return iter(self.get_result, None)

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        while True:
            is_due = self.is_running() and request_id in self.requests
            if result := self.get_result(request_id, 0.1 if is_due else 0):
                yield result
            if result.is_finished() if result else not is_due:
                return

    def register_result_handler(self, request_id: str, callback: Callable[[GenerationOutput], object]) -> None:
        loop = asyncio.get_running_loop()
        with self.news:
            self.handlers[request_id] = lambda output: loop.call_soon_threadsafe(callback, output)
            while result := self.get_result(request_id, 0):
                self._deliver(result)


def check_pageable(steps: Steps) -> None:
    """Raises `Fallback` unless one pool of pages can serve all the layers."""
    steps.check_masks()
    model, shape = steps.model, steps.backbone.kv_shape
    require(getattr(model, "_device_mesh", None) is None, "the model is spread over several processes")
    require(not steps.like.is_meta, "the embedding is offloaded")
    for index, layer in enumerate(steps.backbone.layers):
        attention = getattr(layer, "self_attn", None)
        require(getattr(attention, "layer_idx", None) == index, "the layers do not match the config")
        require(attention.k_proj.out_features == shape[0] * shape[1], "the layers do not match the config")  # type: ignore[union-attr]
        require(attention.sinks.device == steps.like.device, "the model is spread over several devices")  # type: ignore[union-attr]


@replacement("model.init_continuous_batching")
def start(
    model: Any,
    stock: Method,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if state := state_of(model.model):
        try:
            check_pageable(Steps(model.eval()))
        except Fallback as reason:
            if state.options.invariant:
                raise NotFusedError(f"invariant=True cannot be kept in continuous batching: {reason}") from None
            state.log.loop = f"transformers' own continuous batching, because {reason}"
            state.log.warn_once(state.log.loop)
        else:
            state.log.loop = "continuous batching, in the fast loop"
            if (kept := state.kept.manager) and kept.model is model:
                return kept
            generation_config = generation_config or model.generation_config
            config = continuous_batching_config or getattr(generation_config, "continuous_batching_config", None)
            return Manager(model, generation_config, config or ContinuousBatchingConfig())
    return stock(generation_config, continuous_batching_config, *args, **kwargs)


@replacement("model.destroy_cached_continuous_batching_manager")
def stop(model: Any, stock: Method) -> None:
    if (state := state_of(model.model)) and state.kept.manager:
        state.kept.manager.destroy()
        state.kept.manager = None
    stock()
