"""An argmax in two steps: many programs for each row, and then one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, wait_for_previous
from . import Draw

BLOCK = 4096


@triton.jit
def _ranked(scores: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An int64 whose order is that of argmax: by score with NaN above all, and then the lower id."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    order = tl.where(scores != scores, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    return (order.to(tl.int64) << 32) | (0x7FFFFFFF - token)


@triton.jit
def choose_kernel(
    Logits: tl.tensor,
    Noise: tl.tensor,
    Top: tl.tensor,
    Temperature: tl.tensor,
    Floor: tl.tensor,
    FirstTie: tl.tensor,
    Best: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(OVERLAP)
    scores = tl.load(Logits + row * VOCABULARY + token, token < VOCABULARY, float("-inf")).to(tl.float32)
    if Noise is not None:
        floor = tl.load(Floor + row)
        takes_part = (scores > floor) | ((scores == floor) & (token >= tl.load(FirstTie + row)))
        noise = tl.load(Noise + row * VOCABULARY + token, takes_part & (token < VOCABULARY), 1.0)
        odds = tl.exp((scores - tl.load(Top + row)) / tl.load(Temperature + row)) / noise
        scores = tl.where(takes_part, odds, 0.0)
    ranks = _ranked(tl.where(token < VOCABULARY, scores, float("-inf")), token)
    tl.store(Best + row * tl.num_programs(1) + tl.program_id(1), tl.max(ranks))


@triton.jit
def choose_last_kernel(Best: tl.tensor, Out: tl.tensor, PARTS: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    row, part = tl.program_id(0), tl.arange(0, triton.next_power_of_2(PARTS))
    wait_for_previous(OVERLAP)
    best = tl.max(tl.load(Best + row * PARTS + tl.minimum(part, PARTS - 1)))
    tl.store(Out + row, 0x7FFFFFFF - (best & 0x7FFFFFFF))


def choose(logits: Tensor, draw: Draw | None) -> Tensor:
    (rows, vocabulary), parts = logits.shape, triton.cdiv(logits.shape[1], BLOCK)
    best, out = logits.new_empty(rows, parts, dtype=torch.int64), logits.new_empty(rows, dtype=torch.int64)
    settings = [x.contiguous() for x in draw] if draw else [None] * len(Draw._fields)
    launch(choose_kernel, (rows, parts), logits.contiguous(), *settings, best, vocabulary, BLOCK, num_warps=8)
    launch(choose_last_kernel, (rows,), best, out, parts, num_warps=1)
    return out
