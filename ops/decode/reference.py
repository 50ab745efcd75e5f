"""The specifications of the generation step's ops, which are also their portable implementations."""

import torch
from torch import Tensor

from ..add_rms_norm.reference import reference as add_rms_norm


def store(cache: Tensor, slots: Tensor, states: Tensor) -> None:
    cache.scatter_(2, slots[:, None, :, None].expand(states.shape), states)


def rope_store(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    q, k, v = (x.unflatten(-1, (-1, keys.shape[-1])) for x in (q, k, v))
    cos, sin = cos[:, :, None], sin[:, :, None]

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    store(keys, slots, rotate(k).transpose(1, 2))
    store(values, slots, v.transpose(1, 2))
    return rotate(q).flatten(2)


def top_k_softmax(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best, indices = logits.topk(top_k)
    return best.softmax(-1), indices


def norm_route(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, router: Tensor, bias: Tensor, top_k: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    normed, total = add_rms_norm(x, residual, weight, eps)
    return normed, total, *top_k_softmax(torch.nn.functional.linear(normed.flatten(0, -2), router, bias), top_k)
