"""The two fast loops: tokens chosen on the device, or by stock's processors and criteria on the host."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ..diagnostics.log import Log
from ..passes.stock import CACHE_ARGUMENT
from . import sampler
from .decoder import Decoder, Engine
from .request import Request
from .step import Step


def _chosen_tokens(decoder: Decoder, step: Step, logits: Tensor, count: int, banned: int) -> Iterator[Tensor]:
    """Up to `count` columns of tokens, on the CPU. The first `banned` cannot be end tokens.

    On CUDA, each step is queued before the host waits for the one before it, so the device never idles. If that one
    ends the answer, the extra step has only overwritten a ring slot that has left the window.
    """
    assert decoder.sampler is not None
    waiting: tuple[Tensor, torch.cuda.Event] | None = None
    for number in range(count):
        if number == banned:
            decoder.sampler.lift_ban()
        if number == 0:
            decoder.sampler(logits, decoder.tokens)
        else:
            decoder.advance(step)
        if not decoder.tokens.is_cuda:
            yield decoder.tokens.to("cpu", copy=True)
            continue
        copy = decoder.tokens.to("cpu", non_blocking=True)
        previous, waiting = waiting, (copy, torch.cuda.current_stream(logits.device).record_event())
        if previous:
            yield _arrived(*previous)
    if waiting:
        yield _arrived(*waiting)


def _arrived(tokens: Tensor, copied: torch.cuda.Event) -> Tensor:
    copied.synchronize()
    return tokens.clone()  # Out of pinned memory, which is slow to allocate.


def _on_device(columns: Iterator[Tensor], request: Request, ends: tuple[int, ...], streamer: Any) -> Tensor:
    chosen, ended = [], set()
    for column in columns:
        chosen.append(column)
        if streamer is not None:
            streamer.put(column[:, 0])
        ended |= {row for row, (token,) in enumerate(column.tolist()) if token in ends}
        if len(ended) == len(column):
            break
    return torch.cat([request.given, torch.cat(chosen, 1).to(request.given.device)], 1)


def _on_host(
    decoder: Decoder,
    step: Step,
    logits: Tensor,
    sequences: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> dict[str, Any]:
    """Processors and criteria get the same arguments as from stock's loop."""
    kept = {
        name: () if config.return_dict_in_generate and getattr(config, f"output_{name}") else None
        for name in ("scores", "logits")
    }
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    ended = sequences.new_zeros(len(sequences), dtype=torch.bool)
    while True:
        logits = logits.to(sequences.device, torch.float32, copy=True)
        scores = processors(sequences, logits)
        latest = {"scores": scores, "logits": logits}
        kept = {name: None if earlier is None else (*earlier, latest[name]) for name, earlier in kept.items()}  # type: ignore[misc]
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        if pads:
            tokens = torch.where(ended, config._pad_token_tensor.to(tokens.device), tokens)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        if streamer is not None:
            streamer.put(tokens.cpu())
        ended = ended | criteria(sequences, kept["scores"]).bool()
        if ended.all():
            return {"sequences": sequences, **kept}
        decoder.tokens.copy_(tokens[:, None])
        logits = decoder.advance(step)


def run(
    engine: Engine, step: Step, request: Request, processors: Any, criteria: Any, config: Any, streamer: Any, log: Log
) -> Any:
    given = request.given.shape[1]
    lengths = [criterion.max_length for criterion in criteria if hasattr(criterion, "max_length")]
    count = max(min(lengths, default=config.max_length) - given, 1)
    log.loop = "the fast loop, " + ("replaying a CUDA graph" if step.capturable else "without a CUDA graph")
    try:
        plan = sampler.read(processors, criteria, config, given)
    except sampler.NeedsHost as reason:
        plan, log.loop = None, f"{log.loop}, with a host sync for each token because {reason}"
    with engine.decoder(step, request, count) as decoder:
        logits = decoder.start(step, request, plan)
        if plan is None:
            result = _on_host(decoder, step, logits, request.given, processors, criteria, config, streamer)
        else:
            columns = _chosen_tokens(decoder, step, logits, count, max(plan.shortest - given, 0))
            result = {"sequences": _on_device(columns, request, plan.settings.ends, streamer)}
            assert decoder.sampler is not None
            decoder.sampler.check()
        if request.cache is not None:
            fed = result["sequences"].shape[1] - given - 1  # The last token has not been through the model.
            decoder.pools.append_to(request.cache, request.padding, request.width + fed)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return result["sequences"]
    return GenerateDecoderOnlyOutput(**result, **{CACHE_ARGUMENT: request.cache})
