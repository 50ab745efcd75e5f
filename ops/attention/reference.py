"""The specification of `sink_attention`. It builds every score, so it is for small inputs."""

import torch
from torch import Tensor

from .mask import Mask


def reference(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float | None, mask: Mask) -> Tensor:
    visible = mask.visible(*mask.ranges(q, k), 0, k.shape[2])
    unread = ~visible.any(2)[..., None]  # Such a slot may hold anything, NaN included.
    k, v = (x.masked_fill(unread, 0).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask.bias is not None:
        scores = scores + mask.bias
    scores = scores.masked_fill(~visible, -torch.inf)
    sink_column = sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
    return torch.cat([scores, sink_column], -1).softmax(-1)[..., :-1].to(v.dtype) @ v
