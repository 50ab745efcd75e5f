import pytest
import torch
from accuracy import assert_accurate, error, widened
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from gptoss_compile.ops import cpu, host, moe, mxfp4
from gptoss_compile.ops.moe import backward, kernels, staging
from gptoss_compile.ops.moe.reference import Experts, Projection, reference
from gptoss_compile.ops.target import Target, target_of

op = torch.ops.gptoss.mxfp4_moe
FLOATS = (0, 2, 5, 8)  # The arguments that have gradients.
SCALINGS = (2.0, 0.5)


def inputs(device, tokens, dtype=torch.bfloat16, hidden=96, inner=160, experts=5, top_k=2):
    """About a tenth of the pre-activations pass the clamp."""

    def projection(n, k):
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8, device=device)
        scales = torch.randint(123, 126, (experts, n, k // 32), dtype=torch.uint8, device=device) - 2 * (k > 1000)
        return blocks, mxfp4.kernel_layout(scales), torch.randn(experts, n, device=device).to(dtype)

    best, indices = torch.randn(tokens, experts, device=device).topk(top_k)
    x, weights = torch.randn(tokens, hidden, device=device).to(dtype), best.softmax(-1).to(dtype)
    return [x, indices, weights, *projection(2 * inner, hidden), *projection(hidden, inner), 1.702, 7.0]


def stock(x, indices, weights, *rest, deltas=(0, 0)):
    count, hidden = rest[5].shape
    config = GptOssConfig(num_local_experts=count, hidden_size=hidden, intermediate_size=rest[2].shape[1] // 2)
    config._experts_implementation = "eager"
    with torch.device("meta"):
        module = GptOssExperts(config)
    module.alpha, module.limit = rest[6:]
    state = {
        "gate_up_proj": mxfp4.dequantize(*rest[:2], x.dtype) + deltas[0],
        "gate_up_proj_bias": rest[2],
        "down_proj": mxfp4.dequantize(*rest[3:5], x.dtype) + deltas[1],
        "down_proj_bias": rest[5],
    }
    return torch.func.functional_call(module, state, (x, indices.long(), weights))


def exact(x, indices, weights, *rest):
    return reference(x.double(), indices, weights, Experts(Projection(*rest[:3]), Projection(*rest[3:6]), *rest[6:]))


def check(args):
    assert_accurate(op(*args), stock(*args), exact(*args))


@pytest.fixture(params=["portable", "c++", "few", "many", pytest.param("streamed", marks=pytest.mark.gpu)])
def path(request, monkeypatch):
    """The device, with the op held to one of its paths."""
    if request.param == "portable":
        monkeypatch.setattr(cpu, "serves", lambda _: False)
    if request.param in ("portable", "c++"):
        return "cpu"
    if request.param == "streamed" and not target_of(torch.device("cuda")).hopper:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(kernels, "streamed_groups", lambda *_: 2 * (request.param == "streamed"))
    monkeypatch.setattr(kernels, "takes_few_path", lambda *_: request.param == "few")
    return request.getfixturevalue("kernel_device")


def test_reference_is_stock():
    args = widened(*inputs("cpu", 20))
    torch.testing.assert_close(exact(*args), stock(*args))
    assert error(exact(*args[:-1], 1e9), exact(*args)) > 0.1, "the clamp should matter in these tests"


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (1, 3), (2, 2), (9, 2)])
@pytest.mark.quick_cases(12)
def test_matches_stock(path, tokens, top_k):
    check(inputs(path, tokens, inner=64, top_k=top_k))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.quick_cases(5)
def test_dtypes(device, dtype, tokens):
    check(inputs(device, tokens, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "experts"),
    [
        *((n, 32) for n in (1, 2, 8, 16, 32, 33, 64, 128, 200, 512, 1500, 5000)),
        (1, 128),
        (64, 128),
        (200, 128),
        (1500, 128),
    ],
)
def test_real_width(tokens, experts):
    check(inputs("cuda", tokens, hidden=2880, inner=2880, experts=experts, top_k=4))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 16, 64, 128])
def test_most_tokens_on_one_expert_at_real_width(tokens):
    args = inputs("cuda", tokens, hidden=2880, inner=2880, experts=32, top_k=4)
    args[1][1:, 0] = 31
    check(args)
    first = op(*args)
    assert all(torch.equal(op(*args), first) for _ in range(200)), "the kernel's warps race"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "experts"),
    [(23, 32, 1568, 3), (40, 4096, 1536, 33), (5, 7168, 2048, 9), (3, 9248, 32, 4), (128, 64, 96, 700)],
)
def test_other_sizes(tokens, hidden, inner, experts):
    check(inputs("cuda", tokens, hidden=hidden, inner=inner, experts=experts, top_k=3))


@pytest.mark.parametrize(
    ("capability", "tokens", "width", "experts", "groups"),
    [
        *((90, tokens, 2880, 32, groups) for tokens, groups in {1: 0, 2: 1, 8: 1, 9: 2, 17: 3, 128: 3, 129: 0}.items()),
        (90, 128, 2880, 8, 0),  # Most experts would be read three times.
        (90, 64, 4096, 32, 2),
        (90, 8, 7168, 32, 1),
        (90, 8, 8192, 32, 0),
        (90, 8, 2880, 4096, 0),
        (89, 8, 2880, 32, 0),
    ],
)
def test_which_calls_are_streamed(capability, tokens, width, experts, groups, monkeypatch):
    monkeypatch.setattr(kernels, "target_of", lambda _: Target(capability))
    x, _, _, *packed = inputs("meta", tokens, hidden=width, inner=width, experts=experts)
    assert kernels.streamed_groups(x, 4 * tokens, moe._grouped(*packed), 4 * tokens / experts) == groups


def test_every_route_on_one_expert(path):
    args = inputs(path, 10, inner=32)
    args[1] = torch.full_like(args[1], 3).int()
    check(args)


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.quick_cases(7)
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
@pytest.mark.quick_cases(7)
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
@pytest.mark.quick_cases(2)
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
    for place, name in ((2, "weights"), (5, "gate_up_bias"), (8, "down_bias")):
        with pytest.raises(TypeError, match=rf"{name} must be of a float dtype, not torch\.int8"):
            op(*args[:place], args[place].to(torch.int8), *args[place + 1 :])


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


def low_rank(args, rank=8):
    """fp32 factors for both projections, with the strides that views of peft's matrices have."""
    factors = []
    for count, n, blocks, _ in (args[3].shape, args[6].shape):
        left, right = torch.randn(count, rank, 32 * blocks), torch.randn(n, rank, count)
        factors += (left / (32 * blocks) ** 0.5).to(args[0].device).mT, (right / 8).to(args[0].device).permute(2, 1, 0)
    return factors


def layer(args, residual=None, factors=(None,) * 4, invariant=False):
    return torch.ops.gptoss._experts(*args, residual, list(factors), list(SCALINGS), invariant)


def merged(args, residual, factors):
    """As peft does it, with the factors' product added to the weights."""
    terms = zip(factors[::2], factors[1::2], SCALINGS, strict=True)
    deltas = [0 if left is None else (left @ right * scaling).to(args[0].dtype) for left, right, scaling in terms]
    return residual + stock(*args, deltas=deltas).view(residual.shape)


def check_layer(args, factors, invariant=False):
    residual, dtype = torch.randn_like(args[0])[None], torch.float32 if args[0].is_cuda else torch.float64
    wide = [a.to(dtype) if i in FLOATS else a for i, a in enumerate(args)]
    expected = merged(args, residual, factors), merged(wide, residual.to(dtype), factors)
    assert_accurate(layer(args, residual, factors, invariant), *expected)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.quick_cases(7)
def test_residual_and_low_rank_terms(path, tokens):
    args = inputs(path, tokens, inner=64)
    check_layer(args, low_rank(args))


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("kept", [(), (0, 1), (2, 3)], ids=["neither", "gate_up", "down"])
def test_low_rank_terms_for_many_routes(device, kept, invariant):
    args = inputs(device, 40, inner=64)
    check_layer(args, [factor if i in kept else None for i, factor in enumerate(low_rank(args))], invariant)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 32, 200])
def test_low_rank_terms_at_real_width(tokens):
    args = inputs("cuda", tokens, hidden=2880, inner=2880, experts=32, top_k=4)
    check_layer(args, low_rank(args))


@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.quick_cases(2)
def test_gradients_of_the_residual_and_the_factors(device, tokens, monkeypatch):
    monkeypatch.setattr(backward, "CHUNK", 35)
    args = inputs(device, tokens, torch.float32)
    residual, factors = torch.randn_like(args[0])[None], low_rank(args)
    leaves = [t.requires_grad_() for t in (*(args[i] for i in FLOATS), residual, *factors)]
    d_out = torch.randn_like(residual)
    ours = torch.autograd.grad(layer(args, residual, factors), leaves, d_out)
    wide = merged(widened(*args), *widened(residual), widened(*factors))
    assert max(map(error, ours, torch.autograd.grad(wide, leaves, *widened(d_out)))) < 1e-4


def test_an_unread_sum_is_not_computed_but_has_its_gradient(monkeypatch):
    args = inputs("cpu", 4, torch.float32)
    x, d_out = args[0].requires_grad_(), torch.randn_like(args[0])
    expected, plain = torch.autograd.grad(layer(args, x), x, d_out)[0], layer(args)
    with moe.sum_unread():
        assert torch.equal(layer(args), plain)
        monkeypatch.setattr(moe, "_forward", lambda *_: pytest.fail("the sum was computed"))
        out = layer(args, x)
    assert torch.equal(torch.autograd.grad(out, x, d_out)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("adapted", [False, True])
def test_invariant(adapted):
    args = inputs("cuda", 2048, hidden=2880, inner=2880, experts=32, top_k=4)
    factors = low_rank(args) if adapted else [None] * 4

    def last(rows):
        return layer([t[-rows:] for t in args[:3]] + args[3:], args[0][-rows:], factors, invariant=True)

    expected = last(2048)
    assert [n for n in (1, 2, 8, 64, 128, 512) if not torch.equal(last(n), expected[-n:])] == []


@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_staged_experts_give_the_same_bits(kernel_device, tokens, monkeypatch):
    args = inputs(kernel_device, tokens, inner=64)
    args[1][-1] = torch.tensor([args[1][0, 0], 7])  # An expert that two routes share, and one that is not here.
    expected, factors = op(*args), low_rank(args)
    adapted = layer(args, None, factors)
    if kernel_device == "cuda":
        args[3:9] = (host.on_host(part, args[0].device) for part in args[3:9])
    else:
        monkeypatch.setattr(staging, "is_on_host", lambda _: True)
        monkeypatch.setattr(staging, "PROGRAMS", 2)
    assert torch.equal(op(*args), expected)
    assert torch.equal(layer(args, None, factors), adapted)


@pytest.mark.gpu
def test_experts_on_the_host_at_real_width_in_a_graph_and_with_gradients():
    args = inputs("cuda", 1, hidden=2880, inner=2880, experts=32, top_k=4)
    moved = [host.on_host(a, a.device) if i in (3, 4, 6, 7) else a for i, a in enumerate(args)]
    assert torch.equal(op(*moved), op(*args))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(*moved)
    args[1].copy_((args[1] + 1) % 32)
    graph.replay()
    assert torch.equal(out, op(*args))
    assert all(map(torch.equal, gradients(op, moved, out), gradients(op, args, out)))
