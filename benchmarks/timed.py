"""What the suites share: the contenders, and the figures of decoding, prefill and accuracy."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from gptoss_compile import optimize, report, restore, verify
from gptoss_compile.state import parts_of, state_of

from . import models
from .harness import GIB, OURS, REPEATS, STOCK, Figures, Run, peak_memory, require_memory, timings

PROMPT, PREFILL = 64, 8192
NEW_TOKENS, STOCK_NEW_TOKENS = 256, 12  # At stock's speed, a longer answer only takes longer.
SWITCH = "_optimize_model_for_decode"
STOCK_SETUP = "bf16, eager attention, grouped_mm experts in prefill and in decode"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def built(run: Run, shape: str = "20b", **settings: Any) -> Any:
    """A tiny model in a quick run. It is not yet optimized."""
    require_memory(0 if run.quick else {"20b": 15, "120b": 63}[shape] * GIB, run.device)
    return models.build("tiny" if run.quick else shape, run.device, **settings)


def as_stock(model: Any) -> Any:
    """transformers 5.17 would decode with batched_mm, which copies an expert for each route to it."""
    models.expanded(restore(model)).set_experts_implementation("grouped_mm")
    setattr(model, SWITCH, contextlib.nullcontext)
    return model


def contenders(run: Run, model: Any, **options: Any) -> Iterator[str]:
    """Their names, while `model` is ours and then stock."""
    optimize(model, **options)
    yield OURS
    require_memory(0 if run.quick else 28 * GIB, run.device)
    as_stock(model)
    run.record("configuration", STOCK, STOCK_SETUP)
    yield STOCK


@contextlib.contextmanager
def adapted(model: Any, **settings: Any) -> Iterator[Any]:
    """With rank-8 LoRA on attention, and wherever else the settings put it."""
    import peft

    torch.manual_seed(0)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=ATTENTION, **settings))
    try:
        yield wrapped
    finally:
        wrapped.unload().eval().gradient_checkpointing_disable()


def new_tokens(run: Run, contender: str) -> int:
    return STOCK_NEW_TOKENS if run.quick or contender.startswith(STOCK) else NEW_TOKENS


def prompts(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(4, model.config.vocab_size, (batch, length), device=model.device)


def generate(model: Any, ids: Tensor, count: int, **settings: Any) -> Any:
    defaults = {"do_sample": False, "attention_mask": torch.ones_like(ids), "min_new_tokens": count}
    return model.generate(input_ids=ids, max_new_tokens=count, **defaults | settings)


def own_loop(model: Any, ids: Tensor, count: int) -> Tensor:
    """A caller's greedy loop for one row. It reads each token on the host, as a check for the end would."""
    cache, tokens, new = DynamicCache(config=model.config), ids[0].tolist(), ids
    for _ in range(count):
        new = model(new, past_key_values=cache).logits[:, -1:].argmax(-1)
        tokens.append(new.item())
    return ids.new_tensor([tokens])


def experts_hit(model: Any, answers: Tensor, start: int, together: int = 1) -> float:
    """The mean for a layer in a step that takes `together` tokens of each row, over the columns from `start`."""
    logits = torch.stack(model.model(answers, use_cache=False, output_router_logits=True).router_logits)
    chosen = logits.view(len(logits), *answers.shape, -1)[:, :, start:].topk(model.config.num_experts_per_tok).indices
    steps = chosen.unfold(2, together, together).transpose(1, 2).flatten(2)
    return float((steps.sort().values.diff() != 0).sum(-1).float().mean()) + 1


def decode(
    model: Any, ids: Tensor, count: int, answer: Callable[..., Any] = generate, hits: bool = False, **settings: Any
) -> Figures:
    """The time of `count` new tokens, less that of the first."""
    call, answers = functools.partial(answer, model, ids, **settings), []
    (first_call,) = timings(lambda: call(4), ids.device, 1)
    first_token = statistics.median(timings(lambda: call(1), ids.device))
    times = timings(lambda: answers.append(call(count)), ids.device)
    if min(times) <= first_token:  # Noise hides a tiny model's steps. The whole call is then the safe figure.
        first_token = 0
    figures = {"tok/s": [len(ids) * (count - 1) / (t - first_token) for t in times], "s first call": first_call}
    note = {"note": report(model).loop} if answer is not own_loop and state_of(parts_of(model)[1]) else {}
    return figures | note | ({"experts hit": experts_hit(model, answers[0], ids.shape[1])} if hits else {})


def prefill(model: Any, lengths: list[int]) -> Figures:
    """Left-padded rows of these lengths. Beyond one chunk, the median alone leaves out the first call's compiling."""
    ids = prompts(model, len(lengths), max(lengths))
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).to(ids)
    call = functools.partial(generate, model, ids, 1, attention_mask=mask)
    if sum(lengths) <= PREFILL:
        call()
    with peak_memory(ids.device) as peak:
        times = timings(call, ids.device)
    return {"tok/s": [sum(lengths) / seconds for seconds in times]} | peak


def latency(call: Callable[[], Any], device: torch.device, repeats: int = 3 * REPEATS) -> Figures:
    timings(call, device, 2)  # The second captures a CUDA graph.
    return {"ms": [1e3 * seconds for seconds in timings(call, device, repeats)]}


def accuracy(model: Any) -> Figures:
    if not (checked := verify(model, prompts(model, 2, 300))):
        raise ArithmeticError(checked)
    return {"% off fp32": 100 * checked.checks[-1].error, "% allowed": 100 * checked.checks[-1].allowed}
