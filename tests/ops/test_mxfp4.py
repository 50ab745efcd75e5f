import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import to_dtype

from gptoss_compile.ops import mxfp4


def test_unpack_agrees_with_torchao_on_every_byte_and_scale():
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 16, 16).repeat(255, 1, 1)
    scales = torch.arange(255, dtype=torch.uint8)[:, None].repeat(1, 16)
    oracle = to_dtype(blocks.flatten(1), scales.view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2, 32, torch.float32)
    assert torch.equal(mxfp4.unpack(blocks, scales, torch.float32), oracle)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_pack_exactly_recovers_every_bit(dtype):
    blocks = torch.randint(256, (40, 3, 16), dtype=torch.uint8)
    blocks[0], blocks[1], blocks[2] = 0, blocks[1] & 0x99, blocks[2] & 0x33  # Blocks that use few of the values.
    weight = mxfp4.unpack(blocks, torch.randint(100, 150, (40, 3), dtype=torch.uint8), dtype)
    again = mxfp4.unpack(*mxfp4.pack_exactly(weight), dtype)
    assert torch.equal(again.view(torch.uint8), weight.view(torch.uint8))


@pytest.mark.parametrize("value", [5.0, 0.26, torch.nan, torch.inf])
def test_pack_exactly_refuses_other_values(value):
    weight = torch.ones(2, 32)
    weight[1, 7] = value
    assert mxfp4.pack_exactly(weight) is None
