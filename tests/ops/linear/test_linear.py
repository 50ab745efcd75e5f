import pytest
import torch
from accuracy import assert_accurate, error

from gptoss_compile.ops.linear.reference import Dense, reference, rotate
from gptoss_compile.ops.norm.reference import reference as add_rms_norm

ops = torch.ops.gptoss
BF16, FP32 = torch.bfloat16, torch.float32
KINDS = ["plain", "lora", "int8"]
ROW_COUNTS = (1, 2, 8, 16, 17, 33, 64, 65, 300)  # Each tile is taken by one of them.


@pytest.fixture(autouse=True)
def few_path_in_the_interpreter_too(monkeypatch):
    pytest.importorskip("triton")
    from gptoss_compile.ops.linear import kernels

    monkeypatch.setattr(kernels, "_takes_few_path", lambda x: x.dtype == BF16)


def draw(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype)


def dense(device, dtype, n, k, kind="plain", biased=True):
    layer = Dense((draw(device, FP32, n, k) / k**0.5).to(dtype), draw(device, dtype, n) if biased else None)
    if kind == "int8":
        weight = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device)
        return layer._replace(weight=weight, scales=(1 + torch.rand(n, device=device)) / 100 / k**0.5)
    if kind == "lora":
        return layer._replace(down=draw(device, FP32, 8, k) / k**0.5, up=draw(device, FP32, n, 8) / 16, scaling=2.0)
    return layer


def wide(value):
    """In fp64, where it lies."""
    if isinstance(value, Dense):
        return Dense(*map(wide, value))
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def check_linear(x, layer, invariant=False):
    assert_accurate(ops._linear(x, *layer, 0.0, invariant), reference(x, layer), reference(wide(x), wide(layer)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 6, 20, 70])
@pytest.mark.quick_cases(11)
def test_linear(device, tokens, kind):
    check_linear(draw(device, BF16, 1, tokens, 1120), dense(device, BF16, 150, 1120, kind))


@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (3, BF16), (3, FP32), (3, torch.float16)])
def test_linear_without_a_bias(device, tokens, dtype):
    check_linear(draw(device, dtype, tokens, 1, 104), dense(device, dtype, 51, 104, biased=False))


@pytest.mark.parametrize("invariant", [False, True])
def test_linear_of_strided_tensors(device, invariant):
    layer = dense(device, BF16, 102, 104, "int8")
    check_linear(draw(device, BF16, 104, 3).T, Dense(*(part[::2] for part in layer[:3])), invariant)


def test_dropout_takes_only_the_adapters_input(device):
    x, layer = draw(device, FP32, 200, 8), dense(device, FP32, 8, 8)
    identity = torch.eye(8, device=device)
    added = ops._linear(x, *layer[:3], identity, identity, 1.0, 0.25, False) - reference(x, layer)
    kept = added.abs() > 1e-5
    assert 0.7 < kept.float().mean() < 0.8
    torch.testing.assert_close(added, x * kept / 0.75, atol=2e-5, rtol=1e-4)


def check_gradients(ours, exact, tensors):
    """Both are functions of nothing, which read `tensors` and return a sequence of results."""
    leaves = [t.requires_grad_() for t in tensors if torch.is_tensor(t) and t.is_floating_point()]
    found, expected = ours(), exact()
    d_out = [torch.randn_like(result) for result in found]
    gradients = torch.autograd.grad(found, leaves, d_out), torch.autograd.grad(expected, leaves, list(map(wide, d_out)))
    for result, exactly in zip((*found, *gradients[0]), (*expected, *gradients[1]), strict=True):
        assert error(result, exactly) < 1e-5


@pytest.mark.parametrize(("kind", "invariant"), [("plain", True), ("lora", False), ("lora", True), ("int8", False)])
def test_linear_gradients(device, kind, invariant):
    x, layer = draw(device, FP32, 2, 5, 104), dense(device, FP32, 51, 104, kind)
    check_gradients(
        lambda: [ops._linear(x, *layer, 0.0, invariant)],
        lambda: [reference(wide(x), wide(layer))],
        (x, *layer[:2], *layer[3:]),
    )


@pytest.mark.parametrize(("rows_of_angles", "half"), [(1, 32), (2, 6)])
def test_rope(device, rows_of_angles, half):
    q, k = draw(device, BF16, 2, 5, 6 * half), draw(device, BF16, 2, 5, 2 * half)
    angles = draw(device, BF16, 2, rows_of_angles, 5, half)
    for ours, x in zip(ops._rope(q, k, *angles), (q, k), strict=True):
        assert_accurate(ours, rotate(x, *angles), rotate(wide(x), *wide(angles)))


@pytest.mark.parametrize("angles_train", [False, True])
def test_rope_gradients(device, angles_train):
    q, k, cos, sin = (draw(device, FP32, 2, 5, width) for width in (48, 16, 8, 8))
    check_gradients(
        lambda: ops._rope(q, k, cos, sin),
        lambda: [rotate(wide(x), cos, sin) for x in (q, k)],
        (q, k, cos, sin) if angles_train else (q, k),
    )


def qkv_inputs(device, shape, kinds, dtype=BF16, sizes=(96, 3, 1, 16), biased=True):
    hidden, heads, kv_heads, head = sizes
    counts = heads, kv_heads, kv_heads
    layers = [dense(device, dtype, n * head, hidden, kind, biased) for n, kind in zip(counts, kinds, strict=True)]
    x, gain = 3 * draw(device, dtype, *shape, hidden), draw(device, dtype, hidden)
    return x, gain, *draw(device, dtype, 2, *shape, head // 2), *layers


def qkv(x, gain, cos, sin, *layers, invariant=False):
    return ops._qkv_rope(x, gain, 1e-5, cos, sin, *map(list, zip(*layers, strict=True)), 0.0, invariant)


def unfused(x, gain, cos, sin, *layers):
    q, k, v = (reference(x if gain is None else add_rms_norm(x, None, gain, 1e-5)[0], layer) for layer in layers)
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def check_qkv(args):
    for results in zip(qkv(*args), unfused(*args), unfused(*map(wide, args)), strict=True):
        assert_accurate(*results)


@pytest.mark.parametrize("kinds", [["plain"] * 3, ["lora", "plain", "lora"], ["int8"] * 3], ids=KINDS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (2, 10), (1, 70)], ids=str)
@pytest.mark.quick_cases(9)
def test_qkv_rope(device, shape, kinds):
    check_qkv(qkv_inputs(device, shape, kinds, sizes=(96, 2, 1, 64)))


@pytest.mark.parametrize(("shape", "head"), [((1, 1), 16), ((3, 1), 16), ((3, 1), 12)], ids=str)
def test_qkv_rope_without_gain_or_biases(device, shape, head):
    x, _, cos, sin, *layers = qkv_inputs(device, shape, ["plain", "lora", "plain"], FP32, (96, 3, 1, head), False)
    check_qkv((x, None, cos[:1], sin[:1], *layers))


def test_qkv_rope_gradients(device):
    args = qkv_inputs(device, (2, 3), ["lora", "plain", "lora"], FP32)
    trained = *args[:2], *(tensor for layer in args[4:] for tensor in layer)
    check_gradients(lambda: qkv(*args), lambda: unfused(*map(wide, args)), trained)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 5, 16, 27, 64, 600])
def test_real_width(tokens, kind):
    check_linear(draw("cuda", BF16, tokens, 4096), dense("cuda", BF16, 2880, 4096, kind))
    check_qkv(qkv_inputs("cuda", (tokens, 1), [kind] * 3, sizes=(2880, 64, 8, 64)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 27])
def test_real_head(tokens):
    check_linear(draw("cuda", BF16, tokens, 2880), dense("cuda", BF16, 201088, 2880, biased=False))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k", "kind"), [*((2880, 4096, kind) for kind in KINDS), (512, 2880, "int8"), (201088, 2880, "plain")]
)
def test_invariant_linear(n, k, kind):
    x, layer = draw("cuda", BF16, 600, k), dense("cuda", BF16, n, k, kind)
    expected = ops._linear(x, *layer, 0.0, True)
    assert_accurate(expected[-9:], reference(x[-9:], layer), reference(wide(x[-9:]), wide(layer)))
    assert [n for n in ROW_COUNTS if not torch.equal(ops._linear(x[-n:], *layer, 0.0, True), expected[-n:])] == []


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_invariant_qkv_rope(kind):
    x, gain, cos, sin, *layers = qkv_inputs("cuda", (600, 1), [kind] * 3, sizes=(2880, 64, 8, 64))

    def last(rows):
        return torch.cat(qkv(x[-rows:], gain, cos[-rows:], sin[-rows:], *layers, invariant=True), -1)

    expected = last(600)
    assert [n for n in ROW_COUNTS if not torch.equal(last(n), expected[-n:])] == []


def test_opcheck():
    x, gain, cos, sin, *layers = qkv_inputs("cpu", (2, 1), ["lora", "plain", "plain"], FP32)
    calls = {
        ops._linear: (x, *layers[0], 0.0, False),
        ops._rope: (x, x[..., :16], cos, sin),
        ops._qkv_rope: (x, gain, 1e-5, cos, sin, *map(list, zip(*layers, strict=True)), 0.0, False),
    }
    for op, args in calls.items():
        results = torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}
