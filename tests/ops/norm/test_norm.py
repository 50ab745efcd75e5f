import pytest
import torch
from accuracy import assert_accurate, widened
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm

from gptoss_compile.ops.norm.reference import reference

op = torch.ops.gptoss.add_rms_norm
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def inputs(shape, dtype, device):
    return *torch.randn(2, *shape, device=device).to(dtype), torch.randn(shape[-1], device=device).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_reference_is_stock(dtype):
    x, residual, weight = inputs((3, 96), dtype, "cpu")
    norm = GptOssRMSNorm(96, eps=1e-5)
    norm.weight.data = weight
    assert torch.equal(reference(x, residual, weight, 1e-5)[0], norm(x + residual))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 3, 96), (5, 2880), (7,), (2, 20001), (0, 96)])
def test_matches_reference(device, dtype, shape):
    args = inputs(shape, dtype, device)
    normed, total = op(*args, 1e-5)
    assert torch.equal(total, args[0] + args[1])
    assert_accurate(normed, reference(*args, 1e-5)[0], reference(*widened(*args), 1e-5)[0])


def test_fp16_squares_do_not_overflow(device):
    x = torch.full((2, 96), 300.0, dtype=torch.float16, device=device)
    assert torch.equal(op(x, x, torch.ones_like(x[0]), 1e-5)[0], torch.ones_like(x))


def test_fp32_weight_with_bf16_activations(device):
    x, residual, _ = inputs((9, 192), torch.bfloat16, device)
    weight = torch.randn(192, device=device)
    torch.testing.assert_close(op(x, residual, weight, 1e-5), reference(x, residual, weight, 1e-5), rtol=2**-7, atol=0)


def test_aliased_inputs_and_views_are_left_alone(device):
    base, weight = torch.randn(96, 200, device=device), torch.randn(192, device=device)[::2]
    before = base.clone()
    for x, residual in [(base[:, :96], base[:, :96]), (base[:, 3:99].T, base[:, 1:193:2])]:
        torch.testing.assert_close(op(x, residual, weight, 1e-5), reference(x, residual, weight, 1e-5))
    assert torch.equal(base, before)


@pytest.mark.gpu
def test_rows_2_to_the_31_apart():
    x = torch.empty(2**31 + 96, dtype=torch.bfloat16, device="cuda").as_strided((2, 96), (2**31, 1)).normal_()
    weight = torch.randn_like(x[0])
    assert torch.equal(op(x, x, weight, 1e-5)[0], op(x.contiguous(), x.contiguous(), weight, 1e-5)[0])


@pytest.mark.parametrize("width", [96, 2880])
def test_opcheck(device, width):
    x, residual = torch.randn(width, 3, device=device).T, torch.randn(3, width + 5, device=device)[:, 5:]
    args = [t.requires_grad_() for t in (x, residual, torch.randn(width, device=device))]
    assert set(torch.library.opcheck(op, (*args, 1e-5), atol=1e-4, rtol=1e-4).values()) == {"SUCCESS"}


def test_gradcheck():
    args = [t.clone().requires_grad_() for t in inputs((2, 3, 8), torch.float64, "cpu")]
    assert torch.autograd.gradcheck(op, (*args, 1e-5))


def test_bad_arguments_are_named():
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match=r"weight must have shape \(8,\)"):
        op(x, x, torch.ones(7), 1e-5)
    with pytest.raises(TypeError, match="share a float dtype"):
        op(x, x.half(), torch.ones(8), 1e-5)
    with pytest.raises(TypeError, match=r"weight must be of a float dtype, not torch\.int8"):
        op(x, x, torch.ones(8, dtype=torch.int8), 1e-5)


@pytest.mark.parametrize("shape", [(2, 3, 96), (2, 20001)])
def test_rms_norm(device, shape):
    x, _, weight = inputs(shape, torch.bfloat16, device)
    exact = reference(*widened(x, None, weight), 1e-5)[0]
    assert_accurate(torch.ops.gptoss._rms_norm(x, weight, 1e-5), reference(x, None, weight, 1e-5)[0], exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("added", [False, True])
def test_gradients(device, dtype, added):
    def ours(x, residual, weight, eps):
        return op(x, residual, weight, eps) if added else (torch.ops.gptoss._rms_norm(x, weight, eps),)

    def stock(x, residual, weight, eps):
        return reference(x, residual if added else None, weight, eps)[: 1 + added]

    def gradients(function, x, residual, weight, *d_out):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(function(x, residual, weight, 1e-5), (x, weight), d_out[: 1 + added])

    args = *inputs((5, 2880), dtype, device), *inputs((5, 2880), dtype, device)[:2]
    for results in zip(gradients(ours, *args), gradients(stock, *args), gradients(stock, *widened(*args)), strict=True):
        assert_accurate(*results)


@pytest.mark.gpu
def test_a_rows_bits_do_not_depend_on_the_other_rows():
    x, residual, weight = inputs((600, 2880), torch.bfloat16, "cuda")

    def last(rows):
        normed = torch.ops.gptoss._rms_norm(x[-rows:], weight, 1e-5)
        return torch.cat([normed, *op(x[-rows:], residual[-rows:], weight, 1e-5)], 1)

    assert [n for n in (1, 8, 65) if not torch.equal(last(n), last(600)[-n:])] == []
