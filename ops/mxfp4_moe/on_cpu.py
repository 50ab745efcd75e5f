"""The experts on the C++ kernel."""

import bisect

import torch
from torch import Tensor

from ..cpu import packed_linear
from .reference import Experts, swiglu

CHUNK = 1024  # Tokens. Each takes about 300 kB of scratch memory at gpt-oss's width.


def _chunk(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    gate_up, down, alpha, limit = experts
    chosen, order = indices.flatten().long().sort()
    listed = chosen.tolist()
    routed = slice(bisect.bisect_left(listed, 0), bisect.bisect_left(listed, len(down.bias)))
    chosen, order = chosen[routed], order[routed]
    token, terms = order // indices.shape[1], x.element_size() // 2
    hidden = swiglu(packed_linear(x.index_select(0, token), chosen, *gate_up, terms), alpha, limit)
    results = packed_linear(hidden, chosen, *down, terms)
    return results.new_zeros(x.shape).index_add_(0, token, results.mul_(weights.take(order)[:, None])).to(x.dtype)


def forward(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    if len(x) <= CHUNK:
        return _chunk(x, indices, weights, experts)
    chunks = zip(*(tensor.split(CHUNK) for tensor in (x, indices, weights)), strict=True)
    return torch.cat([_chunk(x, indices, weights, experts) for x, indices, weights in chunks])
