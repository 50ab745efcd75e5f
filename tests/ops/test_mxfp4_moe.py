import pytest
import torch
from accuracy import assert_accurate, error, widened
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from gptoss_compile.ops import cpu, mxfp4
from gptoss_compile.ops.mxfp4_moe import kernels
from gptoss_compile.ops.mxfp4_moe.reference import Experts, Projection, reference

op = torch.ops.gptoss.mxfp4_moe
FLOATS = (0, 2, 5, 8)  # The arguments that have gradients.


def inputs(device, tokens, dtype=torch.bfloat16, hidden=96, inner=160, experts=5, top_k=2):
    """About a tenth of the pre-activations pass the clamp."""

    def projection(n, k):
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8, device=device)
        scales = torch.randint(123, 126, (experts, n, k // 32), dtype=torch.uint8, device=device) - 2 * (k > 1000)
        return blocks, mxfp4.kernel_layout(scales), torch.randn(experts, n, device=device).to(dtype)

    best, indices = torch.randn(tokens, experts, device=device).topk(top_k)
    x, weights = torch.randn(tokens, hidden, device=device).to(dtype), best.softmax(-1).to(dtype)
    return [x, indices, weights, *projection(2 * inner, hidden), *projection(hidden, inner), 1.702, 7.0]


def stock(x, indices, weights, *rest):
    count, hidden = rest[5].shape
    config = GptOssConfig(num_local_experts=count, hidden_size=hidden, intermediate_size=rest[2].shape[1] // 2)
    config._experts_implementation = "eager"
    with torch.device("meta"):
        module = GptOssExperts(config)
    module.alpha, module.limit = rest[6:]
    state = {
        "gate_up_proj": mxfp4.dequantize(*rest[:2], x.dtype),
        "gate_up_proj_bias": rest[2],
        "down_proj": mxfp4.dequantize(*rest[3:5], x.dtype),
        "down_proj_bias": rest[5],
    }
    return torch.func.functional_call(module, state, (x, indices.long(), weights))


def exact(x, indices, weights, *rest):
    return reference(x.double(), indices, weights, Experts(Projection(*rest[:3]), Projection(*rest[3:6]), *rest[6:]))


def check(args):
    assert_accurate(op(*args), stock(*args), exact(*args))


@pytest.fixture(params=["portable", "c++", pytest.param("few", marks=pytest.mark.slow), "many"])
def path(request, monkeypatch):
    """The device, with the op held to one of its paths."""
    if request.param == "portable":
        monkeypatch.setattr(cpu, "serves", lambda _: False)
    if request.param in ("portable", "c++"):
        return "cpu"
    monkeypatch.setattr(kernels, "takes_few_path", lambda *_: request.param == "few")
    return request.getfixturevalue("kernel_device")


def test_reference_is_stock():
    args = widened(*inputs("cpu", 20))
    torch.testing.assert_close(exact(*args), stock(*args))
    assert error(exact(*args[:-1], 1e9), exact(*args)) > 0.1, "the clamp should matter in these tests"


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (1, 3), (2, 2), (11, 2)])
def test_matches_stock(path, tokens, top_k):
    check(inputs(path, tokens, inner=64, top_k=top_k))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [1, 300])
def test_dtypes(device, dtype, tokens):
    check(inputs(device, tokens, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [32, 128])
@pytest.mark.parametrize("tokens", [1, 2, 8, 33, 64, 200, 512, 1500, 5000])
def test_real_width(tokens, experts):
    check(inputs("cuda", tokens, hidden=2880, inner=2880, experts=experts, top_k=4))


def test_every_route_on_one_expert(path):
    args = inputs(path, 10, inner=32)
    args[1] = torch.full_like(args[1], 3).int()
    check(args)


@pytest.mark.parametrize("tokens", [1, 4])
def test_routes_out_of_range_add_nothing(path, tokens):
    args = inputs(path, tokens, inner=32, top_k=4)
    args[1][:, 1:] = torch.tensor([-1, 5, 2**32 + 1])
    kept = [args[0], args[1][:, :1], args[2][:, :1], *args[3:]]
    assert_accurate(op(*args), stock(*kept), exact(*kept))
    args[1][:, 0] = 7
    assert not op(*args).any()


def test_bias_counts_once_over_two_ranks(path):
    x, indices, weights, *packed, alpha, limit = inputs(path, 3, inner=32, experts=4)
    packed[3].zero_(), packed[5].fill_(1), weights.fill_(0.5)
    shares = [op(x, indices - at, weights, *(t[at : at + 2] for t in packed), alpha, limit) for at in (0, 2)]
    assert torch.equal(sum(shares), torch.ones_like(x))


@pytest.mark.parametrize("scale", [40, 115, 136, 160])
def test_scale_range(path, scale):
    args = inputs(path, 2, inner=32)
    args[7], args[8] = torch.full_like(args[7], scale), torch.zeros_like(args[8])
    assert error(op(*args).double() * 2.0 ** (127 - scale), exact(*args) * 2.0 ** (127 - scale)) < 0.01


def test_checkpoint_layout_and_strided_inputs(path):
    args = inputs(path, 3, inner=64)
    moved = [t.mT.contiguous().mT for t in args[:3]] + [t.contiguous() for t in args[3:9]]
    assert torch.equal(op(*moved, *args[9:]), op(*args))


def test_no_tokens(device):
    assert op(*inputs(device, 0)).shape == (0, 96)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 700])
def test_no_host_sync(tokens):
    args = inputs("cuda", tokens, experts=32)
    expected, graph = op(*args), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(*args)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_routes_past_2_to_the_31_elements():
    args = inputs("cuda", 2**31 // (4 * 2880) + 999, hidden=2880, inner=32, top_k=4)
    last = [t[-500:] for t in args[:3]] + args[3:]
    assert_accurate(op(*args)[-500:], stock(*last), exact(*last))


def gradients(function, args, d_out):
    args = [a.detach().requires_grad_() if i in FLOATS else a for i, a in enumerate(args)]
    return torch.autograd.grad(function(*args), [args[i] for i in FLOATS], d_out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients(device, dtype):
    args = inputs(device, 90, dtype)
    d_out = torch.randn_like(args[0])
    wide = gradients(stock, widened(*args), *widened(d_out))
    for results in zip(gradients(op, args, d_out), gradients(stock, args, d_out), wide, strict=True):
        assert_accurate(*results)


def test_gradcheck():
    args = widened(*inputs("cpu", 3, hidden=32, inner=32, experts=3))
    assert torch.autograd.gradcheck(op, [a.requires_grad_() if i in FLOATS else a for i, a in enumerate(args)])


@pytest.mark.parametrize("hidden", [96, 2880])
def test_opcheck(hidden):
    args = inputs("cuda" if torch.cuda.is_available() else "cpu", 6, torch.float32, hidden, 32)
    args[:3] = args[0].T.contiguous().T[::2], args[1][::2], args[2][::2]
    args = [a.requires_grad_() if i in FLOATS else a for i, a in enumerate(args)]
    assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


def test_bad_arguments_are_named():
    args = inputs("cpu", 2)
    with pytest.raises(ValueError, match=r"down_scales must have shape \(5, 96, 5\)"):
        op(*args[:7], args[7][..., :4], *args[8:])
    with pytest.raises(TypeError, match="indices int32 or int64"):
        op(args[0], args[2], *args[2:])


def test_gradients_skip_routes_out_of_range(device):
    args = inputs(device, 9, torch.float32, inner=32)
    args[1][::2, 1] = 5
    d_out = torch.randn_like(args[0])
    for ours, wide in zip(gradients(op, args, d_out), gradients(op, widened(*args), *widened(d_out)), strict=True):
        assert error(ours, wide) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [300, 9000])
def test_gradients_at_real_width(tokens):
    args = inputs("cuda", tokens, hidden=2880, inner=2880, experts=32, top_k=4)
    d_out, wide = torch.randn_like(args[0]), [a.float() if i in FLOATS else a for i, a in enumerate(args)]
    found = gradients(op, args, d_out), gradients(stock, args, d_out), gradients(stock, wide, d_out.float())
    for results in zip(*found, strict=True):
        assert_accurate(*results)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.slow
def test_one_product_on_its_own(device, transposed):
    _, _, _, blocks, scales, *_ = inputs(device, 1)
    dense = mxfp4.dequantize(blocks, scales, torch.float32)
    dense = dense.mT if transposed else dense
    x, indices = torch.randn(7, dense.shape[1], device=device), torch.tensor([[0, 4, 4, 9, 1, 0, 2]], device=device).T
    expected = (x[:, None] @ dense[indices[:, 0] % 5])[:, 0] * (indices < 5)
    args = x.requires_grad_(), indices, blocks, scales, transposed
    assert error(torch.ops.gptoss._mxfp4_linear(*args), expected) < 1e-5
    assert set(torch.library.opcheck(torch.ops.gptoss._mxfp4_linear, args).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(torch.ops.gptoss._mxfp4_linear, widened(*args), fast_mode=True)
