"""The MXFP4 format as gpt-oss checkpoints store it.

A weight of N outputs and K inputs is `blocks` [..., N, K/32, 16] and `scales` [..., N, K/32], both uint8. A byte of a
block holds two E2M1 values, low nibble first. A scale byte s multiplies its block by 2^(s - 127).
"""

import torch
from torch import Tensor

BLOCK = 32
SCALE_BIAS = 127
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SIGN_BIT = 8


def powers(scales: Tensor) -> Tensor:
    """2^(s - 127) in fp32, from bits: `exp2` is not exact on every device. Byte 0 is a subnormal."""
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)


def unpack(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight as [..., N, K]."""
    values = torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES)], device=blocks.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
    weight = torch.nn.functional.embedding(blocks.int(), pairs).flatten(-2)
    return weight.mul_(powers(scales)[..., None]).flatten(-2).to(dtype)


def pack_exactly(weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """Blocks and scales that unpack to `weight` [..., N, K] exactly, or None if there are none."""
    if weight.shape[-1] % BLOCK:
        return None
    grouped = weight.float().unflatten(-1, (-1, BLOCK))
    # The scale that puts a block's largest value in [4, 8) can express whatever a larger scale can.
    exponents = grouped.abs().amax(-1).view(torch.int32) >> 23
    scales = (exponents - 2).clamp(min=0).to(torch.uint8)
    magnitudes = (grouped.abs() / powers(scales)[..., None]).contiguous()
    codes = torch.bucketize(magnitudes, torch.tensor(MAGNITUDES[:-1], device=weight.device), out_int32=True)
    codes = (codes + SIGN_BIT * grouped.signbit()).to(torch.uint8)
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
    return (blocks, scales) if torch.equal(unpack(blocks, scales, weight.dtype), weight) else None


def kernel_layout(scales: Tensor) -> Tensor:
    """The same scales with N innermost in memory, which the kernels read fastest. They accept any strides."""
    return scales.mT.contiguous().mT


def dense_shape(blocks: Tensor) -> tuple[int, int, int]:
    """The shape [E, K, N] of the stock parameter that `blocks` stands for."""
    return blocks.shape[0], blocks.shape[2] * BLOCK, blocks.shape[1]


@torch.library.custom_op("gptoss::_dequantize", mutates_args=())
def dequantize(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The stock parameter [E, K, N], for code that reads packed experts without the fused op."""
    dense = blocks.new_empty(dense_shape(blocks), dtype=dtype)
    for expert, out in enumerate(dense):
        out.copy_(unpack(blocks[expert], scales[expert], dtype).T)
    return dense


@dequantize.register_fake
def _(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return blocks.new_empty(dense_shape(blocks), dtype=dtype)
