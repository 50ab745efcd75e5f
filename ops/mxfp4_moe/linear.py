"""`gptoss::_mxfp4_linear`: one expert product on its own, so that LoRA's low-rank terms can be added to it."""

from typing import Any

import torch
from torch import Tensor

from ..mxfp4 import BLOCK
from ..target import has_kernels, without_autocast
from . import reference
from .reference import Projection


def _shape(x: Tensor, indices: Tensor, blocks: Tensor, scales: Tensor, transposed: bool) -> tuple[int, int]:
    return x.shape[0], blocks.shape[2] * BLOCK if transposed else blocks.shape[1]


@torch.library.custom_op("gptoss::_mxfp4_linear", mutates_args=())
def mxfp4_linear(x: Tensor, indices: Tensor, blocks: Tensor, scales: Tensor, transposed: bool) -> Tensor:
    """Rows x [R, K] times their experts' weights, or x [R, N] if `transposed`. indices is [R, 1], as in `mxfp4_moe`."""
    out = x.new_zeros(_shape(x, indices, blocks, scales, transposed))
    layer = Projection(blocks.contiguous(), scales, x.new_zeros(blocks.shape[:2]))
    if has_kernels(x) and x.numel():
        from . import training

        return training.product(x.contiguous(), indices.contiguous(), layer, transposed, out)
    with without_autocast(x):
        return reference.product(x, indices, layer, transposed, out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.transposed = inputs[4]


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return mxfp4_linear(d_out, *ctx.saved_tensors, not ctx.transposed), None, None, None, None


mxfp4_linear.register_fake(lambda x, *rest: x.new_empty(_shape(x, *rest)))
mxfp4_linear.register_autograd(_gradients, setup_context=_save)
