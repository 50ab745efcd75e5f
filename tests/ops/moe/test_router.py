import pytest
import torch
from accuracy import assert_accurate, error, widened
from torch.nn.functional import linear

from gptoss_compile.ops.norm.reference import reference

ops = torch.ops.gptoss


def inputs(device, tokens, dtype=torch.bfloat16, width=96, experts=6):
    def draw(*shape):
        return torch.randn(shape, device=device).to(dtype)

    return *draw(2, 1, tokens, width), draw(width), 1e-5, draw(experts, width) / width**0.5, draw(experts)


def stock(x, residual, weight, eps, router, bias):
    normed, total = reference(x, residual, weight, eps)
    return normed, total, linear(normed.flatten(0, 1), router, bias)


def check_choice(weights, indices, logits, tolerance):
    """A near tie may go either way."""
    best = logits.topk(indices.shape[1]).values
    torch.testing.assert_close(logits.gather(1, indices.cpu()), best, atol=3 * tolerance, rtol=0)
    torch.testing.assert_close(weights.cpu().double(), best.softmax(-1), atol=tolerance, rtol=0)


def check(args, top_k, invariant):
    normed, total, logits, weights, indices = ops._norm_route(*args, top_k, invariant)
    rounded, exact = stock(*args), stock(*widened(*args))
    assert_accurate(normed, rounded[0], exact[0])
    assert torch.equal(total, rounded[1])
    assert_accurate(logits, rounded[2], exact[2])
    check_choice(weights, indices, exact[2], 1e-5 if normed.dtype == torch.float32 else 0.01)


@pytest.mark.parametrize(
    ("tokens", "dtype", "invariant"),
    [(1, torch.float32, False), (6, torch.bfloat16, False), (6, torch.bfloat16, True), (70, torch.bfloat16, False)],
)
def test_norm_route(device, tokens, dtype, invariant):
    check(inputs(device, tokens, dtype), 3, invariant)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(1, 128), (8, 32), (100, 32)])
def test_real_width(tokens, experts):
    check(inputs("cuda", tokens, width=2880, experts=experts), 4, False)


@pytest.mark.parametrize("invariant", [False, True])
def test_route(device, invariant):
    x, _, _, _, *router = inputs(device, 9)
    logits, weights, indices = ops._route(x[0], *router, 3, invariant)
    assert_accurate(logits, linear(x[0], *router), linear(*widened(x[0], *router)))
    check_choice(weights, indices, *widened(logits), 0.004)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_ties_and_nan_still_choose_distinct_experts(device, value):
    *norm, router, bias = inputs(device, 1, torch.float32)
    indices = ops._norm_route(*norm, router * value, bias * 0, 3, False)[4]
    assert len(set(indices[0].tolist()) & set(range(6))) == 3


@pytest.mark.parametrize("invariant", [False, True])
def test_gradients(device, invariant):
    args = [a.clone().requires_grad_() if torch.is_tensor(a) else a for a in inputs(device, 7, torch.float32)]
    ours, exact = ops._norm_route(*args, 3, invariant)[:4], stock(*widened(*args))
    exact += (exact[2].topk(3).values.softmax(-1),)
    leaves, d_out = [a for a in args if torch.is_tensor(a)], [torch.randn_like(result) for result in ours]
    gradients = torch.autograd.grad(ours, leaves, d_out), torch.autograd.grad(exact, leaves, widened(*d_out))
    assert max(map(error, *gradients)) < 1e-5


@pytest.mark.gpu
def test_invariant():
    x, residual, *rest = inputs("cuda", 600, width=2880, experts=32)

    def last(rows):
        results = ops._norm_route(x[:, -rows:], residual[:, -rows:], *rest, 4, True)
        results += ops._route(results[0][0], *rest[2:], 4, True)
        return torch.cat([result.view(rows, -1).float() for result in results], 1)

    expected = last(600)
    assert [n for n in (1, 2, 8, 16, 17, 64, 65, 300) if not torch.equal(last(n), expected[-n:])] == []


def test_opcheck():
    args = inputs("cpu", 2, torch.float32)
    for op, given in ((ops._norm_route, args), (ops._route, (args[0][0], *args[4:]))):
        results = torch.library.opcheck(op, (*given, 2, False), test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}
