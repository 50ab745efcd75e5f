"""The ops under `torch.func`, forward-mode AD, `FlopCounterMode` and the tracers."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.utils.flop_counter import FlopCounterMode

from gptoss_compile.ops import mxfp4
from gptoss_compile.ops import vmap as batching
from gptoss_compile.ops.attention.mask import Mask
from gptoss_compile.ops.attention.reference import reference as attention_reference
from gptoss_compile.ops.moe.reference import swiglu
from gptoss_compile.ops.norm.reference import reference as norm_reference

pytestmark = pytest.mark.oldest
ops = torch.ops.gptoss


def attention(device, bias=None):
    """Each case is the op and its specification as functions of the differentiable arguments, and those arguments."""
    key_mask = torch.tensor([[True] * 5, [False] + [True] * 4], device=device)
    mask = Mask(True, 3, None, None, key_mask, bias)
    shapes = (2, 4, 3, 16), (2, 2, 5, 16), (2, 2, 5, 16), (4,)
    return (
        lambda *floats: ops.sink_attention(*floats, None, *mask),
        lambda *floats: attention_reference(*floats, None, mask),
        [torch.randn(shape, device=device) for shape in shapes],
    )


def biased_attention(device):
    return attention(device, torch.randn(1, 4, 3, 5, device=device))


def norm(device):
    return (
        lambda *floats: torch.cat(ops.add_rms_norm(*floats, 1e-5), -1),
        lambda *floats: torch.cat(norm_reference(*floats, 1e-5), -1),
        [torch.randn(shape, device=device) for shape in ((3, 16), (3, 16), (16,))],
    )


def packed(n, k, device):
    blocks = torch.randint(256, (3, n, k // 32, 16), dtype=torch.uint8, device=device)
    return blocks, torch.full(blocks.shape[:3], 123, dtype=torch.uint8, device=device)


def experts(device):
    indices = torch.tensor([[0, 2], [1, 0], [2, 0]], device=device)
    gate_up, down = packed(64, 64, device), packed(64, 32, device)
    first, second = (mxfp4.dequantize(*each, torch.float32)[indices] for each in (gate_up, down))

    def reference(x, weights, gate_up_bias, down_bias):
        hidden = swiglu(torch.einsum("th,tkhn->tkn", x, first) + gate_up_bias[indices], 1.702, 7.0)
        return ((torch.einsum("tki,tkih->tkh", hidden, second) + down_bias[indices]) * weights[..., None]).sum(1)

    return (
        lambda x, weights, *bias: ops.mxfp4_moe(x, indices, weights, *gate_up, bias[0], *down, bias[1], 1.702, 7.0),
        reference,
        [torch.randn(shape, device=device) for shape in ((3, 64), (3, 2), (3, 64), (3, 64))],
    )


def loss(device):
    targets = torch.tensor([1, -100, 6], device=device)
    return (
        lambda x, weight: ops._linear_loss(x, weight, targets, -100)[0],
        lambda x, weight: torch.nn.functional.cross_entropy(x @ weight.T, targets, reduction="none"),
        [torch.randn(shape, device=device) for shape in ((3, 16), (7, 16))],
    )


PUBLIC = [attention, norm, experts]
CASES = [*PUBLIC, biased_attention, loss]


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def scalar(function):
    return lambda *floats: function(*floats).sin().sum()


def samples(x):
    return torch.randn(x.shape[0], 3, *x.shape[1:], device=x.device)


@pytest.mark.parametrize("case", PUBLIC)
def test_gradients_for_each_sample(device, case):
    op, reference, (x, *others) = case(device)
    every, dims, batch = tuple(range(1 + len(others))), (1, *[None] * len(others)), samples(x)[:, :2]
    assert_same(*(vmap(grad(scalar(each), every), dims)(batch, *others) for each in (op, reference)))


@pytest.mark.parametrize("case", CASES)
def test_grad_vmap_and_jacrev_for_each_argument(case, monkeypatch):
    monkeypatch.setattr(batching, "MAX_FOLDED_SAMPLES", 2)
    op, reference, floats = case("cpu")
    for place, x in enumerate(floats):
        dims = tuple(1 if each is x else None for each in floats)
        batch = [samples(each) if each is x else each for each in floats]

        def transformed(function, place=place, dims=dims, batch=batch):
            batched = vmap(function, dims)
            return (
                batched(*batch),
                grad(scalar(function), place)(*floats),
                grad(scalar(batched), place)(*batch),
                jacrev(lambda *floats: function(*floats).flatten()[::29], place)(*floats),
            )

        assert_same(transformed(op), transformed(reference))


@pytest.mark.parametrize("case", PUBLIC)
def test_nested_vmap_under_plain_autograd(case):
    op, reference, (x, *others) = case("cpu")
    batch = torch.randn(2, 3, *x.shape, requires_grad=True)
    results = [vmap(vmap(lambda x, each=each: each(x, *others)))(batch) for each in (op, reference)]
    assert_same(*results)
    assert_same(*(torch.autograd.grad(result.sin().sum(), batch) for result in results))


def test_vmap_over_routes_and_masks():
    x, indices, weights = torch.randn(3, 32), torch.randint(3, (4, 3, 2)), torch.rand(3, 2)
    rest = *packed(64, 32, "cpu"), torch.randn(3, 64), *packed(32, 32, "cpu"), torch.randn(3, 32), 1.702, 7.0
    floats, key_masks = attention("cpu")[2], torch.rand(4, 2, 5) < 0.7
    for function, batch in (
        (lambda indices: ops.mxfp4_moe(x, indices, weights, *rest), indices),
        (lambda key_mask: ops.sink_attention(*floats, key_mask=key_mask), key_masks),
    ):
        assert_same(vmap(function)(batch), torch.stack([function(sample) for sample in batch]))


def projection(device):
    return lambda x, weight: ops._linear(x, weight, *[None] * 4, 1.0, 0.0, False), None, loss(device)[2]


def router(device):
    return lambda x, weight: ops._route(x, weight, torch.zeros(7), 2, False)[1], None, loss(device)[2]


@pytest.mark.parametrize("case", [*CASES, projection, router])
def test_forward_mode_raises(case):
    op, _, (x, *others) = case("cpu")

    def dual(function):
        with forward_ad.dual_level(), torch.no_grad():
            return function(forward_ad.make_dual(x, torch.ones_like(x)))

    for run in (dual, lambda f: jvp(f, (x,), (x,)), lambda f: jacfwd(f)(x), lambda f: jvp(vmap(f), *[(x[None],)] * 2)):
        with pytest.raises(NotImplementedError, match=r"no forward-mode derivative|does not run under torch\.func"):
            run(lambda x: op(x, *others))


@pytest.mark.parametrize("case", PUBLIC)
def test_forward_mode_passes_by_an_op_whose_arguments_have_no_tangent(case):
    op, reference, floats = case("cpu")
    one = torch.ones(())
    assert_same(jvp(lambda scale: scale * op(*floats), (one,), (one,))[1], reference(*floats))


@pytest.mark.parametrize("case", CASES)
def test_second_derivatives_raise(case):
    op, _, (x, *others) = case("cpu")
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad(scalar(grad(scalar(lambda x: op(x, *others)))))(x)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.hessian(scalar(op))(x, *others)


def flops(function, floats):
    """Of the forward, and of the backward to the first argument."""
    x, *others = floats
    with FlopCounterMode(display=False) as forward:
        result = function(x.requires_grad_(), *others)
    with FlopCounterMode(display=False) as backward:
        result.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


@pytest.mark.parametrize(("case", "backward_share"), [(attention, 5 / 2), (norm, 0), (experts, 5 / 3), (loss, 2)])
def test_flops_are_those_of_the_specification(case, backward_share):
    op, reference, floats = case("cpu")
    expected = flops(reference, floats)[0]
    assert flops(op, floats) == (expected, round(backward_share * expected))
    with torch.inference_mode(), FlopCounterMode(display=False) as counter:
        op(*floats)
    assert counter.get_total_flops() == expected


@pytest.mark.parametrize("case", PUBLIC)
def test_dynamo_and_export_keep_the_op(case):
    op, reference, floats = case("cpu")
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, *floats: op(*floats)})()
    for strict in (False, True):
        program = torch.export.export(module, tuple(floats), strict=strict)
        assert sum(str(node.target).startswith("gptoss.") for node in program.graph.nodes) == 1
        assert_same(program.run_decompositions().module()(*floats), reference(*floats))
    torch.compiler.reset()
    leaves = [x.requires_grad_() for x in floats]
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(*(torch.autograd.grad(scalar(each)(*leaves), leaves) for each in (compiled, reference)))


@pytest.mark.parametrize("case", PUBLIC)
def test_transforms_compile(case):
    op, reference, (x, *others) = case("cpu")
    torch.compiler.reset()
    ours, expected = (vmap(grad(scalar(lambda x, each=each: each(x, *others))), 1) for each in (op, reference))
    batch = samples(x)
    assert_same(torch.compile(ours, backend="aot_eager", fullgraph=True)(batch), expected(batch))
    assert_same(torch.func.functionalize(op)(x, *others), reference(x, *others))
