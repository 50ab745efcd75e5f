"""Bringing experts that lie in host memory to the card for one call.

The expert kernels could read them where they lie, but in pieces too short for the bus, and once for each tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..host import is_on_host
from ..launch import launch, wait_for_previous
from .reference import Experts, Projection

PROGRAMS, BLOCK = 64, 4096  # For each route: they keep 1 MiB on its way.


@triton.jit(do_not_specialize=["routes"])
def moe_gather_kernel(
    Indices: tl.tensor,
    Slots: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    words: tl.tuple,
    routes: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first route to an expert copies it to the slot of its own number. There are fewer routes than experts."""
    route, other = tl.program_id(1), tl.arange(0, triton.next_power_of_2(EXPERTS))
    wait_for_previous(OVERLAP)
    expert = tl.load(Indices + route).to(tl.int64)
    slot = tl.min(tl.where(tl.load(Indices + other, other < routes, -1) == expert, other, routes))
    slot = tl.where((expert >= 0) & (expert < EXPERTS), slot, -1)
    tl.store(Slots + route, slot)
    if slot == route:
        for part in tl.static_range(len(sources)):
            Source, Target = sources[part] + expert * words[part], targets[part] + route.to(tl.int64) * words[part]
            for done in range(tl.program_id(0) * BLOCK, words[part], tl.num_programs(0) * BLOCK):
                at = done + tl.arange(0, BLOCK)
                tl.store(Target + at, tl.load(Source + at, at < words[part]), at < words[part])


def _replaced(experts: Experts, parts: list[Tensor]) -> Experts:
    return experts._replace(gate_up=Projection(*parts[:3]), down=Projection(*parts[3:]))


def _words(part: Tensor) -> Tensor:
    """Each expert's memory as a row of int32."""
    return part.as_strided((len(part), part.stride(0)), (part.stride(0), 1)).view(torch.int32)


def all_on_card(experts: Experts) -> Experts:
    return _replaced(experts, [part.clone() if is_on_host(part) else part for part in experts.gate_up + experts.down])


def on_card(experts: Experts, indices: Tensor) -> tuple[Experts, Tensor]:
    """The experts that `indices` name, and their indices there."""
    if not (is_on_host(experts.gate_up.blocks) or is_on_host(experts.down.blocks)):
        return experts, indices
    parts, routes, count = experts.gate_up + experts.down, indices.numel(), len(experts.down.bias)
    if routes >= count:
        return all_on_card(experts), indices
    staged, slots = [p.new_empty_strided((routes, *p.shape[1:]), p.stride()) for p in parts], torch.empty_like(indices)
    sources, targets = tuple(map(_words, parts)), tuple(map(_words, staged))
    launch(
        moe_gather_kernel, (PROGRAMS, routes), indices, slots, sources, targets, tuple(s.shape[1] for s in sources),
        routes, count, BLOCK,
    )  # fmt: skip
    return _replaced(experts, staged), slots
