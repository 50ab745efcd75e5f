import functools

import pytest
import torch
from accuracy import assert_accurate, error

from benchmarks.models import packed
from gptoss_compile.ops import cpu, mxfp4, target
from gptoss_compile.ops.sink_attention import portable
from gptoss_compile.ops.sink_attention.mask import Mask
from gptoss_compile.ops.sink_attention.reference import reference


def rebuild(monkeypatch, source):
    monkeypatch.setattr(cpu, "SOURCE", source)
    monkeypatch.setattr(cpu, "_library", functools.cache(cpu._library.__wrapped__))


@pytest.fixture(params=["native", "NO_AVX512", "NO_AVX"])
def build(request, monkeypatch):
    """Also the forms that processors with narrower vectors run."""
    if request.param != "native":
        rebuild(monkeypatch, f"#define {request.param}\n{cpu.SOURCE}")


@pytest.mark.parametrize(("n", "k"), [(130, 96), (64, 2880), (2, 32), (3, 128)])
@pytest.mark.parametrize(("terms", "allowed"), [(1, 5e-5), (2, 1e-6)])
def test_packed_product(build, n, k, terms, allowed):
    weight, bias = packed(5, n, k, 1, torch.float64, "cpu"), torch.randn(5, n)
    chosen = torch.tensor([0, 1, 1, 3, 3, 3, *[4] * 9])
    x = torch.randn(len(chosen), k) * torch.randn(k).exp()
    exact = (x.double()[:, None] @ weight.dense()[chosen])[:, 0] + bias[chosen]
    for scales in (weight.scales, weight.scales.contiguous()):
        assert error(cpu.packed_linear(x, chosen, weight.blocks, scales, bias, terms), exact) < allowed


def test_extreme_inputs_stay_in_their_rows(build):
    weight, x = packed(1, 4, 64, 1, torch.float32, "cpu"), torch.ones(6, 64)
    x[0, 40], x[1, 3], x[2], x[3], x[4], x[5] = torch.nan, torch.inf, 0, 1e30, 1e-25, 2 - 2**-20
    out = cpu.packed_linear(x, torch.zeros(6).long(), weight.blocks, weight.scales, torch.zeros(1, 4), 2)
    assert not out[:2].isfinite().any()
    torch.testing.assert_close(
        out[2:], x[2:] @ mxfp4.unpack(weight.blocks, weight.scales, x.dtype)[0].T, atol=0, rtol=1e-5
    )


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_dense_product(build, rows):
    args = [torch.randn(shape).bfloat16() for shape in ((rows, 1, 96), (131, 96), (131,))]
    assert cpu.serves_dense(*args)
    stock, exact = (torch.nn.functional.linear(*given) for given in (args, [a.double() for a in args]))
    assert_accurate(torch.ops.gptoss._linear(*args), stock, exact)


def test_dense_product_rounds_as_torch_does(build):
    """Each output is one product, which is exact in fp32. The inputs are strided."""
    x, weight = torch.randn(32, 3).bfloat16().T, torch.randn(3000, 1).bfloat16() * torch.eye(1, 32).bfloat16()
    weight[:2, 0] = torch.tensor([torch.nan, torch.inf])
    torch.testing.assert_close(cpu.linear(x, weight, None), x[:, :1] * weight[:, 0], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("heads", "queries", "keys", "size"), [(16, 1, 300, 64), (2, 4, 70, 32), (10, 3, 9, 96)])
def test_attention(build, monkeypatch, heads, queries, keys, size):
    q, sinks = torch.randn(3, heads, queries, size).bfloat16(), torch.randn(heads).bfloat16() * 3
    k, v = torch.randn(2, 3, keys, 2, size).bfloat16().transpose(2, 3)
    sinks[:2] = torch.tensor([80, -1e4])
    start, end = torch.randint(1, 5, (3, queries)).int(), torch.randint(5, keys + 9, (3, queries)).int()
    start[0, 0] = keys + 5  # It sees nothing.
    masks = Mask(False, None, start, end), Mask(True, 4)
    expected = [reference(q.double(), k.double(), v.double(), sinks.double(), None, mask) for mask in masks]
    k[:, :, 0] = v[:, :, 0] = torch.nan  # No query sees it.
    monkeypatch.setattr(portable, "forward", None)
    for mask, exact in zip(masks, expected, strict=True):
        ours = torch.ops.gptoss.sink_attention(q, k, v, sinks, None, *mask)
        torch.testing.assert_close(ours.double(), exact, atol=1e-5, rtol=2**-8)


def test_a_failed_build_is_told_once(monkeypatch):
    rebuild(monkeypatch, "#error this compiler is too old")
    with pytest.warns(UserWarning, match="the CPU runs far more slowly") as caught:
        assert not cpu.serves(torch.ones(1))
        assert target.implementation(torch.device("cpu"), torch.bfloat16) == "portable PyTorch on cpu"
    assert len(caught) == 1
