from types import SimpleNamespace

import pytest
import torch
from accuracy import assert_accurate, error, widened
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from gptoss_compile.ops.attention.mask import Mask
from gptoss_compile.ops.attention.reference import reference

op = torch.ops.gptoss.sink_attention


def inputs(device, queries, keys, dtype=torch.float32, head=16, heads=4, kv_heads=2, batch=2):
    q = torch.randn(batch, queries, heads, head, device=device).to(dtype).transpose(1, 2)
    k, v = torch.randn(2, batch, kv_heads, keys, head, device=device).to(dtype)
    return q, k, v, (2 * torch.randn(heads, device=device)).to(dtype)


def make_mask(kind, q, k):
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    position = torch.arange(keys - queries, keys, device=q.device).expand(batch, -1)
    key, row = torch.arange(keys, device=q.device), torch.arange(batch, device=q.device)[:, None]
    masks = {
        "causal": lambda: Mask(),
        "window": lambda: Mask(window=37),
        "non-causal": lambda: Mask(causal=False),
        "padded": lambda: Mask(key_mask=key >= 41 * row),
        "holes": lambda: Mask(key_mask=torch.rand(batch, keys, device=q.device) > 0.02),
        "packed": lambda: Mask(False, key_start=position // 101 * 101, key_end=(position + 1).int()),
        "any ranges": lambda: Mask(False, None, *torch.randint(-9, keys + 9, (2, batch, queries), device=q.device)),
        "bias": lambda: Mask(False, bias=torch.randn(1, heads, queries, keys, device=q.device).to(q.dtype)),
    }
    return masks[kind]()


def check(args, mask, scale=None):
    exact = reference(*widened(*args), scale, Mask(*widened(*mask)))
    assert_accurate(op(*args, scale, *mask), reference(*args, scale, mask), exact)


MASKS = ["causal", "window", "non-causal", "padded", "holes", "packed", "any ranges", "bias"]


@pytest.mark.parametrize("kind", MASKS)
def test_reference_is_stock(kind):
    q, k, v, sinks = widened(*inputs("cpu", 50, 120))
    mask = make_mask(kind, q, k)
    bias = torch.zeros(()).double() if mask.bias is None else mask.bias
    dense = torch.where(mask.visible(*mask.ranges(q, k), 0, 120), bias, torch.finfo(torch.float64).min)
    module = SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False)
    stock = eager_attention_forward(module, q, k, v, dense, 0.3)[0].transpose(1, 2)
    torch.testing.assert_close(reference(q, k, v, sinks, 0.3, mask), stock)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (21, 300), (1, 300), (3, 70), (40, 9)])
@pytest.mark.quick_cases(27)
def test_masks(device, kind, queries, keys):
    args = inputs(device, queries, keys, torch.bfloat16 if device == "cuda" else torch.float32)
    check(args, make_mask(kind, *args[:2]))


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize(
    ("dtype", "head", "heads", "kv_heads"),
    [
        (torch.bfloat16, 64, 16, 2),
        (torch.bfloat16, 24, 3, 1),
        (torch.float16, 128, 2, 2),
        (torch.float32, 128, 6, 1),
        (torch.float32, 8, 32, 1),
    ],
)
def test_shapes_and_dtypes(device, queries, dtype, head, heads, kv_heads):
    check(inputs(device, queries, 270, dtype, head, heads, kv_heads, batch=1), Mask())


@pytest.mark.parametrize("scale", [0.0, -0.3, 2.0])
def test_any_scale(device, scale):
    check(inputs(device, 80, 80), Mask(), scale)


@pytest.mark.parametrize("queries", [1, 20])
def test_extreme_sinks(device, queries):
    q, k, v, sinks = inputs(device, queries, 20)
    assert op(q, k, v, torch.full_like(sinks, 30)).abs().max() < 1e-9
    plain = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    for low in (-1e4, -torch.inf):
        torch.testing.assert_close(op(q, k, v, torch.full_like(sinks, low), causal=False), plain, atol=1e-5, rtol=1e-4)


def test_sink_counts_as_one_key(device):
    q, k, v, sinks = inputs(device, 20, 20)
    seen = torch.arange(1, 21, device=device)[:, None]
    torch.testing.assert_close(op(0 * q, k, torch.ones_like(v), 0 * sinks), (seen / (seen + 1)).expand(q.shape))


@pytest.mark.parametrize("queries", [1, 16])
def test_window_edge(device, queries):
    q, k, v, sinks = inputs(device, queries, 16)

    def last_with_changed(key):
        return op(q, k, v.index_fill(2, torch.tensor(key, device=device), 9), sinks, window=8)[:, :, -1]

    last = op(q, k, v, sinks, window=8)[:, :, -1]
    assert torch.equal(last_with_changed(7), last)
    assert (last_with_changed(8) != last).all()


@pytest.mark.parametrize("queries", [1, 30])
def test_unread_cache_slots_may_hold_nan(device, queries):
    q, k, v, sinks = inputs(device, queries, 400)
    end = torch.arange(301 - queries, 301, device=device).expand(2, -1)
    masking = {"causal": False, "key_start": end - 100, "key_end": end}
    clean = op(q, k, v, sinks, **masking)
    for x in (k, v):
        x[:, :, : 201 - queries] = x[:, :, 300:] = torch.nan
    assert torch.equal(op(q, k, v, sinks, **masking), clean)


@pytest.mark.parametrize("sink", [2.0, 80.0])
def test_wholly_masked_row_is_zero(device, sink):
    q, k, v, sinks = inputs(device, 131, 131, torch.bfloat16)
    end = torch.full((2, 131), 131, device=device)
    end[:, 77] = 0
    out = op(q, k, v, torch.full_like(sinks, sink), window=3, key_end=end)
    assert out.isfinite().all()
    assert not out[:, :, 77].any()


def test_empty_inputs(device):
    assert op(*inputs(device, 0, 5)).shape == (2, 4, 0, 16)
    assert not op(*inputs(device, 3, 0)).any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["causal", "window", "padded", "packed"])
@pytest.mark.parametrize(("queries", "keys"), [(2049, 2049), (700, 5000), (1, 33000)])
def test_long_inputs(kind, queries, keys):
    args = inputs("cuda", queries, keys, torch.bfloat16, 64, 16, 2)
    mask = make_mask(kind, *args[:2])
    exact = reference(*(x.double() for x in args), None, mask)
    assert_accurate(op(*args, None, *mask), reference(*args, None, mask), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 200])
def test_batches_2_to_the_31_apart(queries):
    q, k, v, sinks = inputs("cuda", queries, 300, torch.bfloat16, 64)
    far = k.new_empty(2**31 + k[0].numel()).as_strided(k.shape, (2**31, *k.stride()[1:])).copy_(k)
    assert error(op(q, far, v, sinks), op(q, k, v, sinks)) == 0


def gradients(function, args, d_out):
    args = [x.detach().requires_grad_() for x in args]
    return torch.autograd.grad(function(*args), args, d_out)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.quick_cases(7)
def test_gradients(device, kind):
    args = inputs(device, 70, 110, torch.bfloat16 if device == "cuda" else torch.float32)
    mask, d_out = make_mask(kind, *args[:2]), torch.randn_like(args[0])
    ours = gradients(lambda *a: op(*a, None, *mask), args, d_out)
    stock = gradients(lambda *a: reference(*a, None, mask), args, d_out)
    exact = gradients(lambda *a: reference(*a, None, Mask(*widened(*mask))), widened(*args), *widened(d_out))
    for *results, margin in zip(ours, stock, exact, (1.25, 1.25, 1.25, 2), strict=True):
        assert_accurate(*results, margin=margin)


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_sinks_gradient_over_many_rows_in_bf16(on):
    args, mask = inputs(on, 1024, 1024, torch.bfloat16, batch=4), Mask(window=32)
    d_out = torch.randn_like(args[0])
    ours = gradients(lambda *a: op(*a, None, *mask), args, d_out)
    stock = gradients(lambda *a: reference(*a, None, mask), args, d_out)
    exact = gradients(lambda *a: reference(*a, None, mask), widened(*args), *widened(d_out))
    assert_accurate(ours[3], stock[3], exact[3], margin=2)


def test_gradcheck():
    args = [x.requires_grad_() for x in widened(*inputs("cpu", 5, 7, head=3, batch=1))]
    assert torch.autograd.gradcheck(lambda *a: op(*a, window=4), args)


@pytest.mark.parametrize("queries", [1, 9])
def test_opcheck(device, queries):
    q, k, v, sinks = inputs(device, queries, 12)
    args = [x.requires_grad_() for x in (q, k[:, :, 2:], v[:, :, 2:].mT.contiguous().mT, sinks)]
    masking = {"window": 4, "key_mask": torch.rand(2, 10, device=device) > 0.2}
    assert set(torch.library.opcheck(op, tuple(args), masking).values()) == {"SUCCESS"}


def test_bad_arguments_are_named():
    q, k, v, sinks = inputs("cpu", 3, 5)
    with pytest.raises(ValueError, match=r"sinks must have shape \(4,\)"):
        op(q, k, v, sinks[:2])
    with pytest.raises(ValueError, match="3 query heads cannot share 2"):
        op(q[:, :3], k, v, sinks[:3])
    with pytest.raises(ValueError, match="needs causal=True"):
        op(q, k, v, sinks, causal=False, window=2)
    with pytest.raises(TypeError, match="key_mask must be bool"):
        op(q, k, v, sinks, key_mask=torch.ones(2, 5))
    with pytest.raises(ValueError, match="no gradient for bias"):
        op(q, k, v, sinks, bias=torch.zeros(1, 1, 3, 5, requires_grad=True))
    with pytest.raises(TypeError, match=r"sinks must be of a float dtype, not torch\.int8"):
        op(q, k, v, sinks.to(torch.int8))
