"""A decode step, kernel by kernel, beside the time that reading each one's weights would take."""

import collections
import itertools
import re
from typing import Any

import torch

from gptoss_compile import optimize

from . import timed
from .harness import OURS, Run, require_cuda, wall_seconds

STEPS = 16
ONCE_A_LAYER = "paged_attention_kernel"
NAMES = {
    "qkv_kernel": "q, k, v and RoPE",
    ONCE_A_LAYER: "attention",
    "attention_merge_kernel": "attention",
    "norm_logits_kernel": "norm and router",
    "top_k_kernel": "norm and router",
    "add_rms_norm_kernel": "norm",
    "moe_sort_kernel": "experts, sorting",
    "moe_sum_kernel": "experts, sum",
}
EXPERT_PRODUCTS = ("moe_single_kernel", "moe_streamed_kernel", "moe_few_kernel", "moe_many_kernel")
Kernel = tuple[float, str]  # When it ended, and its name.


def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source, target = torch.zeros(2, 1 << 30, dtype=torch.uint8, device=device)
    return 2 * source.nbytes * 4 / wall_seconds(lambda: [target.copy_(source) for _ in range(4)], device)


def _name(kernel: str, previous: str) -> str:
    """A Triton kernel that is not listed keeps its own name."""
    if kernel == "linear_kernel" or re.search("gemm|gemv|nvjet", kernel):
        return {"attention": "o_proj", "norm": "lm_head"}.get(NAMES.get(previous, ""), "other products")
    if kernel in EXPERT_PRODUCTS:
        return "experts, down" if previous == kernel else "experts, gate_up"
    return NAMES.get(kernel, kernel if re.fullmatch(r"\w+_kernel", kernel) else "other kernels and gaps")


def bytes_read(model: Any, context: int, batch: int = 1, hit: float | None = None) -> dict[str, float]:
    config, layer = model.config, model.model.layers[0]
    attention, experts, share = (
        layer.self_attn,
        layer.mlp.experts,
        (hit or config.num_experts_per_tok) / config.num_local_experts,
    )
    each_layer = {
        NAMES["qkv_kernel"]: sum(getattr(attention, f"{name}_proj").weight.nbytes for name in "qkv"),
        "attention": 2 * batch * attention.k_proj.out_features * (context + config.sliding_window),
        "o_proj": attention.o_proj.weight.nbytes,
        "norm and router": layer.mlp.router.weight.nbytes,
        "experts, gate_up": share * (experts.gate_up_proj.blocks.nbytes + experts.gate_up_proj.scales.nbytes),
        "experts, down": share * (experts.down_proj.blocks.nbytes + experts.down_proj.scales.nbytes),
    }
    return {name: size * config.num_hidden_layers for name, size in each_layer.items()} | {
        "lm_head": model.lm_head.weight.nbytes
    }


def by_step(kernels: list[Kernel], layers: int, steps: int) -> list[collections.Counter[str]]:
    """For the last steps. Kernels overlap, so each is charged the time from the end of the one before to its own."""
    pairs = list(itertools.pairwise(sorted(kernels)))
    edges = [place for place, (_, (_, name)) in enumerate(pairs) if name == ONCE_A_LAYER][-steps * layers - 1 :: layers]
    charged: list[Any] = [collections.Counter() for _ in range(steps)]
    for times, (start, stop) in zip(charged, itertools.pairwise(edges), strict=True):
        for (before, previous), (end, name) in pairs[start:stop]:
            times[_name(name, previous)] += end - before
    return charged


def _profile(run: Run, model: Any, batch: int, rate: float) -> None:
    ids = timed.prompts(model, batch, timed.NEW_TOKENS)
    timed.generate(model, ids, 4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        answers = timed.generate(model, ids, STEPS + 3)
    kernels = [(e.time_range.end, e.name) for e in profiler.events() if e.device_type.name == "CUDA"]
    steps = by_step(kernels, len(model.model.layers), STEPS)
    hit = timed.experts_hit(model, answers, ids.shape[1])
    limits = {name: size / rate * 1e6 for name, size in bytes_read(model, ids.shape[1], batch, hit).items()}
    for name in steps[-1]:
        figures = {"µs": [step[name] for step in steps], "µs at the limit": limits.get(name, 0)}
        hits = {"experts hit": hit} if name.startswith("experts") else {}
        run.record(f"batch {batch}, {name}", OURS, **figures, **hits)
    figures = {"µs": [step.total() for step in steps], "µs at the limit": sum(limits.values()), "experts hit": hit}
    run.record(f"batch {batch}, whole step", OURS, **figures)


def measure(run: Run) -> None:
    require_cuda(run.device)
    model, rate = optimize(timed.built(run)), copy_rate(run.device)
    run.record("a copy on the card", OURS, **{"TB/s": rate / 1e12})
    for batch in (1, 8, 16, 64):
        if run.wants(case := f"batch {batch}, whole step", OURS):
            with run.attempt(case, OURS):
                _profile(run, model, batch, rate)
