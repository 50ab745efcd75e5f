"""transformers' continuous batching, sized for the card, with each request's own sampling.

Stock's per-request processors are captured in the CUDA graph, so every step sorts the vocabulary twice for every row,
and memory is set aside for 1,024 such rows. Here the graph only keeps the scores and takes the greedy token. The rows
that want anything else are drawn again after it, on the same stream, by code that can read their settings.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList
from transformers.generation.continuous_batching.utils import stream_context

from ..runtime import memory
from .sampling import Sampling, Steering, Vocabulary, draw, send

ROWS, TOKENS = (8, 512), (512, 8192)  # The fewest and the most in a batch.
ROW_BYTES = 10  # For each token of the vocabulary: a bf16 logit, its score, and the copy that is kept.
TOKEN_BYTES = 72  # For each unit of the hidden size, at a prefill's peak.
CPU_MEMORY = 2 << 30  # Larger batches gain nothing there.
DRAWS = 8  # A full batch is drawn in this many parts, so that a sort fits in the tenth of memory that stock leaves.
FEW_STREAMS, PAUSE = 32, 0.05  # A larger batch sends its tokens on only after this many seconds.


class Prompt(list[int]):
    """Stock's runner hands the manager little but a request's tokens, so they carry the rest."""

    sampling: Sampling


class Drawn:
    """A step's tokens, on their way to the host."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens = tokens.to("cpu", non_blocking=tokens.is_cuda, copy=True)
        self.arrived = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def __getitem__(self, row: int) -> int:
        if self.arrived:
            self.arrived.synchronize()
        return int(self.tokens[row])


@dataclass
class Request:
    sampling: Sampling
    prompt_length: int
    steering: Steering | None
    latest: tuple[Drawn, int] | None = None

    def __deepcopy__(self, _: Any) -> "Request":
        """The manager copies the settings of a request that it evicts, which later goes on where it was."""
        return self

    def steer(self, scores: Tensor, position: int) -> None:
        """The manager may not have the latest token yet, since it prepares a batch while the one before it runs.

        An eviction loses that token, and then the same position is drawn again.
        """
        assert self.steering
        if self.latest and self.steering.length < position:
            drawn, row = self.latest
            self.steering.accept(drawn[row])
        self.steering.apply(scores)


class Sampler(ContinuousBatchingLogitsProcessorList):
    def __init__(self, processors: Any, scores: Tensor) -> None:
        super().__init__(processors)
        self.scores, self.do_processing = scores, True
        self.supported_keys["request"] = Request
        self.states: list[Any] = []

    def prepare_tensor_args(self, requests_in_batch: list[Any], arg_storage: Tensor) -> Tensor:
        self.states = [future.state for future in requests_in_batch if future.has_new_token]
        return super().prepare_tensor_args(requests_in_batch, arg_storage)

    def __call__(self, input_ids: Tensor, scores: Tensor, logits_processor_args: Tensor) -> Tensor:
        """This part is in the graph."""
        scores = super().__call__(input_ids, scores, logits_processor_args)
        self.scores[: len(scores)] = scores
        return scores

    def redraw(self, tokens: Tensor) -> None:
        """`tokens` starts with the greedy token of each row."""
        requests: list[Request] = [state.logit_processor_kwargs["request"] for state in self.states]
        positions = [state.position_offset - r.prompt_length for state, r in zip(self.states, requests, strict=True)]
        steered = [row for row, request in enumerate(requests) if request.steering]
        for row in steered:
            requests[row].steer(self.scores[row], positions[row])
            if not requests[row].sampling.temperature:
                tokens[row] = self.scores[row].argmax()
        groups: dict[tuple[bool, bool], list[int]] = {}  # Only a row with top-p and no top-k pays for a whole sort.
        for row, request in enumerate(requests):
            if request.sampling.temperature:
                groups.setdefault((request.sampling.top_k > 0, request.sampling.top_p < 1), []).append(row)
        size = max(len(self.scores) // DRAWS, ROWS[0])
        for rows in (group[start : start + size] for group in groups.values() for start in range(0, len(group), size)):
            index, settings = send(torch.tensor(rows), tokens.device), [requests[row].sampling for row in rows]
            chosen = draw(self.scores.index_select(0, index), settings, [positions[row] for row in rows])
            tokens.index_copy_(0, index, chosen.to(tokens.dtype))
        if steered:
            drawn = Drawn(tokens[: len(requests)])
            for row in steered:
                requests[row].latest = drawn, row


class Pacer:
    """Chooses the steps after which requests send their tokens on.

    A sending costs the same for one token as for several, and the scheduler's thread waits for it. A request's first
    token goes at once, and stock sends the rest when it ends.
    """

    def __init__(self) -> None:
        self.sent = 0.0

    def __call__(self, states: list[Any], now: float) -> None:
        if is_due := len(states) <= FEW_STREAMS or now - self.sent >= PAUSE:
            self.sent = now
        for state in states:
            state.streaming = is_due or not state.generated_tokens


def sizes(config: Any, free: int) -> tuple[int, int]:
    """The most requests and tokens in a batch. They get a quarter of the free bytes, and the cache most of the rest."""

    def fitting(count: float, least: int, most: int) -> int:
        return 1 << (int(min(max(count, least), most)).bit_length() - 1)

    rows, tokens = 0.1 * free / ROW_BYTES / config.vocab_size, 0.15 * free / TOKEN_BYTES / config.hidden_size
    return fitting(rows, *ROWS), fitting(tokens, *TOKENS)


def make_manager(
    vocabulary: Vocabulary, model: Any, stock: Callable[..., Any], continuous_batching_config: Any, **arguments: Any
) -> Any:
    """Behind `init_continuous_batching`."""
    config, greedy = copy.copy(continuous_batching_config), copy.deepcopy(model.generation_config)
    rows, tokens = sizes(model.config, memory.freed(model.device) if model.device.type == "cuda" else CPU_MEMORY)
    config.max_requests_per_batch, config.max_batch_tokens = rows, config.max_batch_tokens or tokens
    if config.use_cuda_graph is None and model.device.type == "cuda":
        # Batches with prompts come in hundreds of sizes, and each capture would hold up every client.
        config.use_cuda_graph = (False, True)
    greedy.do_sample = False
    manager = stock(generation_config=greedy, continuous_batching_config=config, **arguments)
    scores = torch.empty(rows, model.config.vocab_size, device=model.device)
    manager.logit_processor = Sampler(manager.logit_processor.logits_processor, scores)

    stock_add, stock_start = manager.add_request, manager.start

    def add_request(prompt: Prompt, max_new_tokens: int, **settings: Any) -> Any:
        # Stock fails a request that fills the cache, counting a token that is still in flight. This one is cut off.
        room = max(manager.batch_processor.cache.max_single_request_tokens - len(prompt) - 1, 1)
        steering = Steering(prompt.sampling, vocabulary) if prompt.sampling.steers else None
        request = Request(prompt.sampling, len(prompt), steering)
        return stock_add(prompt, max_new_tokens=min(max_new_tokens, room), request=request, **settings)

    def start() -> None:
        buffers = manager.batch_processor.inputs_and_outputs  # The warm-up has made them.
        vars(manager.batch_processor).pop("prepare_next_batch", None)  # It looks for edits, and nobody here makes any.
        stock_retrieve, pace = buffers.retrieve_device_outputs, Pacer()

        def retrieve() -> None:
            with stream_context(buffers.compute_stream):
                manager.logit_processor.redraw(buffers.output_ids[0])
            stock_retrieve()
            pace(manager.logit_processor.states, time.monotonic())

        buffers.retrieve_device_outputs = retrieve
        stock_start()

    manager.add_request, manager.start = add_request, start
    return manager
