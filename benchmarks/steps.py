"""A decode step of batch 1, kernel by kernel, beside the time that reading each one's weights would take."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import torch

from .harness import OURS, Run, wall_seconds

STEPS = 40
NAMES = {
    "qkv_kernel": "q, k, v, RoPE and cache write",
    "attention_decode_kernel": "attention",
    "attention_merge_kernel": "attention",
    "norm_logits_kernel": "norm and router",
    "top_k_kernel": "norm and router",
    "add_rms_norm_kernel": "norm",
}


def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source, target = torch.zeros(2, 1 << 30, dtype=torch.uint8, device=device)
    return 2 * source.nbytes * 4 / wall_seconds(lambda: [target.copy_(source) for _ in range(4)], device)


def _name(kernel: str, previous: str) -> str:
    if kernel == "linear_kernel":
        return "o_proj" if previous.startswith("attention") else "lm_head"
    if kernel == "moe_lone_kernel":
        return "experts, down" if previous == kernel else "experts, gate_up"
    return NAMES.get(kernel, "other kernels and gaps")


def bytes_read(model: Any, context: int) -> dict[str, float]:
    config, layer = model.config, model.model.layers[0]
    attention, experts, share = (
        layer.self_attn,
        layer.mlp.experts,
        config.num_experts_per_tok / config.num_local_experts,
    )
    each_layer = {
        NAMES["qkv_kernel"]: sum(getattr(attention, f"{name}_proj").weight.nbytes for name in "qkv"),
        "attention": 2 * attention.k_proj.out_features * (context + config.sliding_window),
        "o_proj": attention.o_proj.weight.nbytes,
        "norm and router": layer.mlp.router.weight.nbytes,
        "experts, gate_up": share * (experts.gate_up_proj.blocks.nbytes + experts.gate_up_proj.scales.nbytes),
        "experts, down": share * (experts.down_proj.blocks.nbytes + experts.down_proj.scales.nbytes),
    }
    return {name: size * config.num_hidden_layers for name, size in each_layer.items()} | {
        "lm_head": model.lm_head.weight.nbytes
    }


def profile(run: Run, model: Any, generate: Callable[[int], torch.Tensor]) -> None:
    """Kernels overlap, so each is charged the time from the end of the one before it to its own."""
    context = generate(3).shape[1]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        generate(STEPS + 3)
    kernels = sorted((e.time_range.end, e.name) for e in profiler.events() if e.device_type.name == "CUDA")
    charged = [(_name(name, previous), end - before) for (before, previous), (end, name) in itertools.pairwise(kernels)]
    ends = [place for place, (name, _) in enumerate(charged) if name == "lm_head"]
    times: dict[str, float] = collections.defaultdict(float)
    for name, microseconds in charged[ends[-STEPS - 1] + 1 : ends[-1] + 1]:
        times[name] += microseconds / STEPS
    rate, sizes = copy_rate(run.device), bytes_read(model, context)
    for name, microseconds in times.items():
        run.record(name, OURS, **{"µs": microseconds, "µs at the limit": sizes.get(name, 0) / rate * 1e6})
    run.record(
        "whole step",
        OURS,
        **{"µs": sum(times.values()), "µs at the limit": sum(sizes.values()) / rate * 1e6, "TB/s copied": rate / 1e12},
    )
