"""The MXFP4 format as gpt-oss checkpoints store it.

A weight of N outputs and K inputs is `blocks` [..., N, K/32, 16] and `scales` [..., N, K/32], both uint8. A byte of a
block holds two E2M1 values, low nibble first. A scale byte s multiplies its block by 2^(s - 127).
"""

import torch
from torch import Tensor

from .target import has_kernels

BLOCK = 32
SCALE_BIAS = 127
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # That a packed weight may stand for.
DITHER = (49471, 37345)  # The steps along K and N of an evenly spread sequence (R2), in 65,536ths.
SIGN_BIT = 8
SIGN_BITS = 0x88  # Of a byte's two values.


def powers(scales: Tensor) -> Tensor:
    """2^(s - 127) in fp32, from bits: `exp2` is not exact on every device. Byte 0 is a subnormal."""
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)


def unpack(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight as [..., N, K]."""
    values = torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES)], dtype=torch.float32, device=blocks.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
    weight = torch.ops.aten.embedding.default(pairs, blocks.int()).flatten(-2)
    return weight.mul_(powers(scales)[..., None]).flatten(-2).to(dtype)


def in_blocks(weight: Tensor) -> Tensor:
    """[..., N, K] as fp32 [..., N, K/32, 32]."""
    return weight.float().contiguous().unflatten(-1, (-1, BLOCK))


def to_blocks(codes: Tensor, negative: Tensor) -> Tensor:
    """The bytes for values [..., 32], given as places in MAGNITUDES."""
    nibbles = codes.to(torch.uint8) | negative.to(torch.uint8) * SIGN_BIT
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def _encode(values: Tensor, scales: Tensor) -> Tensor:
    """Right for the blocks that these scales can express."""
    grid = torch.tensor(MAGNITUDES[:-1], device=values.device)
    codes = torch.bucketize(values.abs() / powers(scales)[..., None], grid, out_int32=True)
    return to_blocks(codes, values.signbit())


def finest_scales(values: Tensor) -> Tensor:
    """Those that put each block's largest value in [4, 8). They can express whatever a larger scale can."""
    exponents = values.abs().amax(-1).view(torch.int32) >> 23
    return (exponents - 2).clamp(min=0).to(torch.uint8)


def pack_exactly(weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """Blocks and scales that unpack to `weight` [..., N, K] exactly, or None if there are none."""
    if weight.shape[-1] % BLOCK:
        return None
    values = in_blocks(weight)
    scales = finest_scales(values)
    blocks = _encode(values, scales)
    return (blocks, scales) if torch.equal(unpack(blocks, scales, weight.dtype), weight) else None


def places(sizes: Tensor) -> Tensor:
    """Where each size lies in MAGNITUDES, as a fractional index. The steps there are 1/2, then 1, then 2."""
    return (sizes * 2).clamp_(max=sizes + 2).clamp_(max=(sizes / 2).add_(4)).clamp_(max=7)


def round_into(blocks: Tensor, scales: Tensor, values: Tensor) -> None:
    """Write the rounding of the contiguous stock parameter [E, K, N]. Values that MXFP4 holds stay as they are.

    Each position has a fixed threshold between the two neighbouring values, and the thresholds are spread evenly. So a
    small change shows in a small share of the weights, where the nearest value would hide it in all of them.
    A scale puts its block's largest value in [3.5, 7). A block that is not finite gets 255, which stands for NaN.
    """
    if has_kernels(values):
        from .packed import kernels

        kernels.round_into(blocks, scales, values)
        torch.autograd.graph.increment_version([blocks, scales])
        return
    k, n = (torch.arange(size, device=values.device) for size in values.shape[1:])
    thresholds = (in_blocks((k * DITHER[0] + n[:, None] * DITHER[1]) & 0xFFFF) + 0.5) / 0x10000
    for expert, own_blocks, own_scales in zip(values, blocks, scales, strict=True):
        rows = in_blocks(expert.T)
        largest = rows.abs().amax(-1)
        exponents = (largest.view(torch.int32) + (1 << 21)) >> 23
        own_scales.copy_((exponents - 2).clamp(min=0).where(largest.isfinite(), 255))
        place = places(rows.abs() / powers(own_scales)[..., None])
        own_blocks.copy_(to_blocks(place.byte() + (place.frac_() > thresholds), rows.signbit()))


def encoding(blocks: Tensor, scales: Tensor) -> Tensor:
    """What a block's values leave open, in five bytes: its scale, and the signs, which a sum loses for zeros."""
    signs = torch.zeros_like(blocks[..., :4])
    for shift in range(4):
        signs |= (blocks[..., shift::4] & SIGN_BITS) >> shift
    return torch.cat([scales[..., None], signs], -1)


def recode(blocks: Tensor, scales: Tensor, earlier: Tensor) -> None:
    """Give each block of the experts [E, ...] its `earlier` encoding, where that leaves its values as they are."""
    for own_blocks, own_scales, old in zip(blocks, scales, earlier, strict=True):
        old = old.to(blocks.device)
        old_scales, signs = old[..., 0], old[..., 1:]
        values = in_blocks(unpack(own_blocks, own_scales, torch.float32))
        signs = torch.stack([signs << shift for shift in range(4)], -1).flatten(-2) & SIGN_BITS
        old_blocks = _encode(values.abs(), old_scales) | signs
        same = (in_blocks(unpack(old_blocks, old_scales, torch.float32)) == values).all(-1)
        own_blocks.copy_(old_blocks.where(same[..., None], own_blocks))
        own_scales.copy_(old_scales.where(same, own_scales))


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
