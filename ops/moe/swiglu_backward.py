"""The kernel for SwiGLU's derivative."""

import triton
import triton.language as tl

from ..launch import wait_for_previous
from .unpack import LOG2E, swiglu


@triton.jit
def moe_swiglu_backward_kernel(
    Before: tl.tensor,
    DHidden: tl.tensor,
    DOut: tl.tensor,
    DownBias: tl.tensor,
    Indices: tl.tensor,
    Weights: tl.tensor,
    DWeights: tl.tensor,
    Hidden: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a route, as `reference.swiglu_backward`. It overwrites Before with its gradient."""
    route, span = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_previous(OVERLAP)
    expert, share = tl.load(Indices + route), tl.load(Weights + route).to(tl.float32)
    routed = (expert >= 0) & (expert < EXPERTS)
    d_share = tl.zeros((BLOCK,), tl.float32)
    for done in range(0, INNER, BLOCK):
        column = 2 * done + tl.arange(0, 2 * BLOCK)
        before = tl.load(Before + route * 2 * INNER + column, column < tl.where(routed, 2 * INNER, 0), 0.0)
        raw_gate, raw_up = before.to(tl.float32).reshape(BLOCK, 2).split()
        d_hidden = tl.load(DHidden + route * INNER + done + span, done + span < tl.where(routed, INNER, 0), 0.0)
        gate, up = tl.minimum(raw_gate, limit), tl.clamp(raw_up, -limit, limit)
        opening = d_hidden.to(tl.float32) / (1 + tl.exp2(gate * (-alpha * LOG2E)))
        closing = 1 / (1 + tl.exp2(gate * (alpha * LOG2E)))
        if Hidden is not None:
            hidden = swiglu(gate, up, alpha, limit) * share
            tl.store(Hidden + route * INNER + done + span, hidden, done + span < INNER)
        d_share += opening * gate * (up + 1)
        d_gate = tl.where(gate == raw_gate, opening * (up + 1) * (1 + alpha * gate * closing), 0.0)
        d_before = tl.join(d_gate, tl.where(up == raw_up, opening * gate, 0.0)).reshape(2 * BLOCK) * share
        tl.store(Before + route * 2 * INNER + column, d_before, column < 2 * INNER)
    for done in range(0, HIDDEN, BLOCK):
        inside = done + span < tl.where(routed, HIDDEN, 0)
        d_out = tl.load(DOut + route // TOP_K * HIDDEN + done + span, inside, 0.0).to(tl.float32)
        d_share += d_out * tl.load(DownBias + expert * HIDDEN + done + span, inside, 0.0).to(tl.float32)
    tl.store(DWeights + route, tl.sum(d_share))
