"""The steps of `_linear_loss` on one chunk of logits [T, vocabulary], for any device."""

import torch
from torch import Tensor

from ..target import accumulator


def log_sum_exp(logits: Tensor) -> Tensor:
    return logits.to(accumulator(logits.dtype)).logsumexp(-1)


def logit_gradients(logits: Tensor, lse: Tensor, targets: Tensor, d_losses: Tensor) -> Tensor:
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return (((logits - lse[:, None]).exp() - is_target.to(lse.dtype)) * d_losses[:, None]).to(logits.dtype)
