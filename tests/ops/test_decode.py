import pytest
import torch
from accuracy import assert_accurate, widened
from torch.nn.functional import linear

from gptoss_compile.ops.decode import reference

ops = torch.ops.gptoss
CASES = pytest.mark.parametrize(
    ("batch", "length", "dtype"),
    [
        (1, 1, torch.bfloat16),
        (3, 1, torch.float32),
        (3, 2, torch.bfloat16),
        (2, 10, torch.bfloat16),
        (1, 70, torch.bfloat16),
    ],
)


@pytest.fixture(autouse=True)
def few_path_in_the_interpreter_too(device, monkeypatch):
    from gptoss_compile.ops.decode import kernels

    monkeypatch.setattr(kernels, "_takes_few_path", lambda x: x.dtype == torch.bfloat16)


def drawing(device, dtype):
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


@CASES
@pytest.mark.parametrize("has_bias", [True, False])
def test_linear(device, batch, length, dtype, has_bias):
    draw = drawing(device, dtype)
    args = draw(batch, length, 1120), draw(50, 1120), draw(50) if has_bias else None
    assert_accurate(ops._linear(*args), linear(*args), linear(*widened(*args)))


def qkv_inputs(device, batch, length, dtype, head, has_bias=True):
    draw, widths = drawing(device, dtype), [3 * head, head, head]
    slots = torch.stack([torch.randperm(80, device=device)[:length] for _ in range(batch)])
    keys, values = draw(2, 1, batch, 80, head).transpose(1, 2)
    weights, biases = [draw(n, 96) for n in widths], [draw(n) if has_bias else None for n in widths]
    return draw(batch, length, 96), weights, biases, *draw(2, batch, length, head // 2), keys, values, slots


@CASES
@pytest.mark.parametrize(("head", "has_bias"), [(64, True), (16, False), (12, True)])
def test_qkv_rope_store(device, batch, length, dtype, head, has_bias):
    x, weights, biases, cos, sin, keys, values, slots = qkv_inputs(device, batch, length, dtype, head, has_bias)

    def unfused(convert):
        caches = convert(keys.clone(), values.clone())
        projected = (linear(*convert(x, *layer)) for layer in zip(weights, biases, strict=True))
        return reference.rope_store(*projected, *convert(cos, sin), *caches, *convert(slots)), *caches

    stock, exact = unfused(lambda *tensors: tensors), unfused(widened)
    q = ops._qkv_rope_store(x, weights, biases, cos, sin, keys, values, slots)
    for results in zip((q, keys, values), stock, exact, strict=True):
        assert_accurate(*results)


@CASES
def test_norm_route(device, batch, length, dtype):
    draw = drawing(device, dtype)
    args = *draw(2, batch, length, 96), draw(96), 1e-5, draw(6, 96) / 10, draw(6), 3
    normed, total, weights, indices = ops._norm_route(*args)
    stock, exact = reference.norm_route(*args), reference.norm_route(*widened(*args))
    assert_accurate(normed, stock[0], exact[0])
    assert torch.equal(total, stock[1])
    logits = linear(exact[0].flatten(0, 1), *widened(*args[4:6]))
    torch.testing.assert_close(logits.gather(1, indices.cpu()), logits.topk(3).values, atol=0.03, rtol=0)
    torch.testing.assert_close(weights.cpu().double(), exact[2], atol=0.01, rtol=0)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_ties_and_nan_still_choose_distinct_experts(device, value):
    draw = drawing(device, torch.float32)
    indices = ops._norm_route(*draw(2, 1, 1, 96), draw(96), 1e-5, draw(6, 96) * value, draw(6) * 0, 3)[3]
    assert len(set(indices[0].tolist()) & set(range(6))) == 3


def test_opcheck(device):
    x, weights, biases, cos, sin, keys, values, slots = qkv_inputs(device, 2, 1, torch.float32, 16)
    keys, values, projected = keys.clone(), values.clone(), [linear(x, weight) for weight in weights]
    calls = {
        ops._linear: (x, weights[0], biases[0]),
        ops._store: (keys, slots, values[:, :, :1]),
        ops._rope_store: (*projected, cos, sin, keys, values, slots),
        ops._qkv_rope_store: (x, weights, biases, cos, sin, keys, values, slots),
        ops._norm_route: (x, x, x[0, 0], 1e-5, weights[1], biases[1], 2),
    }
    for op, args in calls.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
