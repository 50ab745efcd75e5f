"""Each statement runs on a packed parameter `w` and on a dense one, and must do the same to both."""

import copy
import io

import pytest
import torch
from torch import nn

from benchmarks import models
from gptoss_compile import optimize, restore
from gptoss_compile.ops import mxfp4
from gptoss_compile.ops.packed import Packed
from helpers import DEVICE, assert_same, assert_same_logits, pair, stock_model, tokens

pytestmark = pytest.mark.oldest
EXPERTS = 6
DENSE = 'experts="dense"'
MOVES_BYTES = [
    "w[3].zero_()",
    "w[3] = 0",
    "w[-1].fill_(0.0)",
    "w[2] = w[1]",
    "w[2].copy_(w[torch.tensor(1)])",
    "w[2:4] = w[0]",
    "w[:2] = w[4:]",
    "w[1::2] = 0",
    "w[[0, 2]] = 0",
    "w[[0, 1]] = w[[1, 0]]",
    "w[keep] = w[1:2].clone()",
    "w.index_fill_(0, keep, 0)",
    "w.index_copy_(0, keep, w[3:].clone())",
    "w.data[3] = 0",
    "w.data[3].data.zero_()",
    "w.detach()[3].zero_()",
    "w.narrow(0, 1, 2).zero_()",
    "w.unbind()[4].zero_()",
    "for expert in w: expert.zero_()",
    "w.zero_()",
    "saved = w[::2].contiguous(); w[::2] = 0; w[1::2] = saved",
    "nn.init.zeros_(w[3])",
    "torch._foreach_zero_([w[1], w[2:4]])",
    "torch._foreach_copy_([w[1], w[3]], [w[0], w[2]])",
    "w.data = torch.zeros_like(w)",
    "old = w.data; w.data = torch.zeros_like(w); w.data = old",
    "w.data = w.data[keep]",
    "w.data = w.data[keep].contiguous().clone()",
    "w = nn.Parameter(w[keep])",
    "w = nn.Parameter(w[mask, :, :])",
    "w = nn.Parameter(w[:4])",
    "w = nn.Parameter(w.index_select(0, keep))",
    "w = nn.Parameter(torch.cat([w[:2], w[3:]]))",
    "w = nn.Parameter(torch.stack([w[i] for i in (4, 0)]))",
]
EXPERT_BY_EXPERT = [
    "view = w[3]; view.data = torch.zeros_like(view)",
    "w[3] *= 0",
    "w[mask] = 0",
    "w[3].data *= 2",
    "w.data *= 0.5",
    "w.neg_()",
    "w.mul_(mask[:, None, None])",
    "w.masked_fill_(mask[:, None, None], 0)",
    "w[:, 5] = 0",
    "w[..., ::2] = 0",
    "w[keep, :, 5] = 0",
    "w[3][[0, 1]] = 0",
    "w[3, 4, 5] = 0",
    "w[3][w[3] < 0] = 0",
    "w.mT[2, 7].zero_()",
    "w.permute(2, 1, 0)[5].zero_()",
    "w[2].T[7:9].zero_()",
    "w.view(6, -1)[2].zero_()",
    "w.reshape(-1)[:100].zero_()",
    "w[1].view(torch.int16).zero_()",
    "saved = w[3].clone(); w[3] = 0; w[4] = saved",
    "view = w[3]; w[3] = 0; w[4] = view",
    "torch.mul(w[1], 2, out=w[0])",
    "nn.init.constant_(w, 0.25)",
    "w.copy_(torch.ones(w.shape))",
]
EXPANDS = ["w[w > 0] = 0", "w[:, :, keep] = 0", "w.view(-1)[7:-7] = 0", "w.data = w.flip(0)", "torch.neg(w, out=w)"]
INEXACT = [
    "w[3] += 0.01",
    "w[3, 4, 5] = 0.123",
    "w.data += 0.01",
    "w.data[3] -= 0.01",
    "w.mT[2].mul_(0.9)",
    "w.unbind()[4].T[1:].add_(0.01)",
    "w[1::2][1].add_(0.01)",
    "w.mul_(torch.tensor([0, 1, 1, 1, 1, 0.9]).to(w)[:, None, None])",
    "w[[0, 2]] = 0.3",
    "w.data = w.data * 0.9",
    "w.data = torch.empty(0).to(w)",
    "w.data = w.data[1:]; w[0] += 0.01",
    "next(iter(w)).normal_()",
    "nn.init.xavier_uniform_(w)",
    "nn.init.orthogonal_(w[0])",
    "torch.add(w, 0.01, out=w)",
    "torch._foreach_add_([w], 0.01)",
    "earlier = w[2]; w[3] += 0.01; earlier += 0.02; w[0] = earlier",
    "kept = w.detach(); w += 0.01; w[0] = reloaded(kept)[1]",
    "twin = w.clone(); twin[1] += 0.01; w.copy_(twin)",
    "total = torch.zeros_like(w); total += 0.3 * w; w.data = total",
    "w.grad = torch.ones_like(w); torch.optim.SGD([w], 0.01).step()",
    "w.grad = torch.ones_like(w); torch.optim.AdamW([w], foreach=True).step()",
    "w.grad = torch.ones_like(w); torch.optim.AdamW([w], fused=True).step()",
]
REFUSED = [
    "twin = nn.Parameter(w.data); w[3] += 0.01",
    "w.transpose_(1, 2)",
    "w.set_(torch.zeros_like(w))",
    "torch.empty(0).to(w).set_(w).zero_()",
    "w[3].as_strided((4,), (1,), 10**4).zero_()",
    "torch.compile(lambda: w[3].copy_(w[2]), backend='aot_eager')()",
    "w.split(2)[0].zero_()",
    "w[3].numpy()[:] = 0",
    "import numpy; numpy.asarray(w.data)[3] = 0",
    "torch.compile(lambda: w[3].add_(0.01), backend='aot_eager')()",
]
READS = [
    "w[3].float().sum(0)",
    "w[1:5:2].mT @ w[0]",
    "w[keep, 3]",
    "w[:0].sum()",
    "w[3].expand(2, -1, -1) + 0",
    "torch.stack([w[0], w[1]], 1)",
    "torch.cat([w[0], w[1]])",
    "w.to(torch.int8)",
    "w.clone().mul_(2**-6).to(torch.float8_e4m3fn).float() * 2**6",
    "w.clone().mul_(2**-13).to(torch.float8_e5m2).bfloat16().float() * 2**13",
    "w.clone().mul_(2**-20).half().float() * 2**20",
    "w.clone().mul_(2**20).half().float().nan_to_num(posinf=1, neginf=-1)",
    "w.new_ones(2)",
    "torch.tensor(w[3, :2].tolist())",
    "torch.tensor(float(f'{w[1, 2, 3]:.3f}'))",
    "copy.deepcopy(w[3]).add_(0.01)",
    "reloaded(w[3].T).add_(0.01)",
]


def weight():
    return nn.Parameter(models.packed(EXPERTS, 40, 64, 1.0, torch.float32, DEVICE), requires_grad=False)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def run(statement, w):
    keep = torch.tensor([5, 0, 2], device=DEVICE)
    names = globals() | {"w": w, "keep": keep, "mask": torch.arange(EXPERTS, device=DEVICE) % 3 > 0, "copy": copy}
    exec(statement, names)
    return names["w"]


@pytest.fixture
def expansions(monkeypatch):
    """How many experts each expansion held."""
    counts, stock = [], mxfp4.dequantize
    monkeypatch.setattr(mxfp4, "dequantize", lambda blocks, *rest: counts.append(len(blocks)) or stock(blocks, *rest))
    return counts


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("statement", MOVES_BYTES + EXPERT_BY_EXPERT + EXPANDS)
def test_a_write_lands_and_stays_packed(statement, mode, expansions):
    w = weight()
    expected, addresses = nn.Parameter(w.dense(), requires_grad=False), (w.blocks.data_ptr(), w.scales.data_ptr())
    expansions.clear()
    with mode():
        w, expected = run(statement, w), run(statement, expected)
    assert max(expansions, default=0) <= (0 if statement in MOVES_BYTES else EXPERTS if statement in EXPANDS else 1)
    assert type(w) is Packed and w.shape == expected.shape and torch.equal(w.dense(), expected)
    assert (
        "w.data =" in statement or "Parameter" in statement or (w.blocks.data_ptr(), w.scales.data_ptr()) == addresses
    )


@pytest.mark.filterwarnings("ignore:gptoss_compile")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("statement", INEXACT)
def test_a_write_that_mxfp4_cannot_hold_expands_the_parameter(statement, mode):
    w = weight()
    expected = nn.Parameter(w.dense(), requires_grad=False)
    for each in (w, expected):
        torch.manual_seed(0)
        with mode():
            assert run(statement, each) is each
    assert isinstance(w, nn.Parameter) and not isinstance(w, Packed) and torch.equal(w, expected)


def test_an_expanded_parameter_warns_and_takes_back_a_packed_copy():
    w = weight()
    before = w.data.clone()
    with pytest.warns(UserWarning, match="expanded a layer's experts"):
        w.data += 0.01
    w.data = before
    assert type(w) is Packed and isinstance(w, nn.Parameter) and torch.equal(w.blocks, before.blocks)


def test_unpacking_takes_no_function_that_a_user_may_patch(monkeypatch):
    w = weight()
    expected = w.dense()
    monkeypatch.setattr(torch.nn.functional, "embedding", None)
    assert torch.equal(w.dense(), expected)


@pytest.mark.parametrize("statement", REFUSED)
def test_what_needs_dense_memory_raises_and_changes_nothing(statement):
    w = weight()
    before = w.dense()
    with pytest.raises(Exception, match=DENSE):
        run(statement, w)
    assert torch.equal(w.dense(), before)


@pytest.mark.parametrize("expression", READS)
def test_reading(expression):
    w = weight()
    assert_same(run(f"w = {expression}", w), run(f"w = {expression}", w.dense()))


def test_a_write_leaves_the_bytes_of_other_blocks():
    w = weight()
    w.blocks[:, :20] &= 0xBB  # Small values, which other scales could express too.
    blocks, scales = w.blocks.clone(), w.scales.clone()
    w[:, 32:] += 0
    w[:, :, 0] *= 2
    assert torch.equal(w.blocks[:, 1:], blocks[:, 1:]) and torch.equal(w.scales[:, 1:], scales[:, 1:])


@pytest.mark.parametrize("source", [lambda: weight()[3].T, lambda: reloaded(weight())])
def test_a_dense_tensor_that_is_given_packed_data_says_so(source):
    dense = nn.Parameter(torch.ones(1, device=DEVICE))
    dense.data = source()
    with pytest.raises(RuntimeError, match=r"\.dense\(\)|Could not run"):
        dense * 2


@pytest.mark.parametrize("view", [lambda w: w[3], lambda w: w[1:3], lambda w: w.mT])
def test_views_pass_into_and_out_of_compiled_code(view):
    w = weight()
    assert_same(torch.compile(lambda x: x * 3, backend="aot_eager")(view(w)), view(w.dense()) * 3)
    assert_same(torch.compile(view, backend="aot_eager")(w), view(w.dense()))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_stock_code_reads_and_differentiates_them(implementation):
    model = models.build("tiny", DEVICE, torch.float32, num_hidden_layers=1).requires_grad_()
    stock, ids = models.expanded(copy.deepcopy(model)).requires_grad_(), tokens(2, 5)
    for each in (model, stock):
        each.set_experts_implementation(implementation)
        each(ids, labels=ids).loss.backward()
    assert_same(*({name: p.grad for name, p in each.named_parameters()} for each in (model, stock)))


def test_the_fused_op_sees_ablated_and_pruned_experts():
    (model, stock), ids, keep = pair(num_hidden_layers=1), tokens(2, 9), [5, 0, 2, 3]
    assert_same_logits(model, stock, input_ids=ids)
    for each in (model, stock):
        experts = each.model.layers[0].mlp.experts
        experts.down_proj.data[3].zero_()
        experts.gate_up_proj.data[2] = experts.gate_up_proj.data[1]
    assert_same_logits(model, stock, input_ids=ids)
    for each in (model, stock):
        mlp = each.model.layers[0].mlp
        mlp.experts.num_experts = mlp.router.num_experts = len(keep)
        for parameter in mlp.parameters():
            parameter.data = parameter.data[keep]
    assert_same_logits(model, stock, input_ids=ids)
    assert_same_logits(optimize(model, strict=True), stock, input_ids=ids)


@pytest.mark.filterwarnings("ignore:gptoss_compile")
def test_the_model_follows_a_write_that_expands_one_layer():
    (model, stock), ids = pair(), tokens(2, 9)
    assert_same_logits(model, stock, input_ids=ids)
    for each in (model, stock):
        each.state_dict()["model.layers.1.mlp.experts.down_proj"][2] += 0.01
    assert_same_logits(model, stock, input_ids=ids)
    assert [type(layer.mlp.experts.down_proj) is Packed for layer in model.model.layers] == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double().float(),
        lambda model: model.to(DEVICE, torch.float32),
        lambda model: optimize(model, experts="dense"),
        lambda model: optimize(restore(model)),
    ],
    ids=["cast", "nothing", "dense", "restored and packed"],
)
def test_a_parameter_that_the_user_holds_stays_the_models(change):
    model, ids = stock_model(num_hidden_layers=1), tokens(2, 9)
    stock, held = copy.deepcopy(model), [*model.parameters()]
    loss = optimize(model)(ids, labels=ids).loss  # Its graph, Dynamo and this view all hold on to the weight.
    view = (experts := model.model.layers[0].mlp.experts).down_proj[1]
    change(model)
    assert all(a is b for a, b in zip(held, model.parameters(), strict=True)) and loss and view.any()
    next(p for p in held if p is experts.down_proj).data[2] = stock.model.layers[0].mlp.experts.down_proj.data[2] = 0
    assert_same(model(ids).logits, stock(ids).logits)


def test_an_optimizer_made_before_the_experts_were_expanded_trains_them():
    (model, stock), ids, hooked = pair(num_hidden_layers=1), tokens(2, 9), []
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, stock)]
    weight = optimize(model, experts="dense").model.layers[0].mlp.experts.down_proj
    weight.register_hook(hooked.append)
    optimize(optimize(model), experts="dense")
    for each, optimizer in zip((model, stock), optimizers, strict=True):
        each(ids, labels=ids).loss.backward()
        optimizer.step()
    assert_same(model.state_dict(), stock.state_dict())
    assert type(weight) is nn.Parameter and len(hooked) == 1


def test_a_model_on_the_meta_device_comes_back_packed():
    model, stock = pair(num_hidden_layers=1)
    model.to("meta").to_empty(device=DEVICE).load_state_dict(stock.state_dict())
    weight, expected = (each.model.layers[0].mlp.experts.down_proj for each in (model, stock))
    assert type(weight) is Packed and torch.equal(weight.dense(), expected)


@pytest.mark.filterwarnings("ignore:gptoss_compile")
def test_one_layer_trains_dense_while_the_other_stays_packed():
    both, ids = pair(), tokens(2, 9)
    for model in both:
        experts = model.requires_grad_(False).model.layers[1].mlp.experts.requires_grad_()
        optimizer = torch.optim.AdamW(experts.parameters(), 0.01, eps=1e-3)
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
    assert_same(*([p * 1 for p in model.parameters()] for model in both))
    assert [type(layer.mlp.experts.down_proj) is Packed for layer in both[0].model.layers] == [True, False]
