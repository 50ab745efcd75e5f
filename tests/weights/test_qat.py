"""`experts="qat"`, beside stock trained by hand with a straight-through gradient."""

import copy
import io

import pytest
import torch
import transformers
from safetensors.torch import load_file

from gptoss_compile import from_pretrained, optimize, report, restore
from gptoss_compile.cli import SMALL_MODEL, TEXT
from gptoss_compile.ops import mxfp4
from gptoss_compile.ops.moe import backward
from gptoss_compile.ops.packed import Packed, bytes_held, trainable
from gptoss_compile.weights.rounding import Quantizer
from helpers import DEVICE, assert_same, counting_ops, pair, small_stock, tokens, with_lora

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.5),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3, foreach=False),
    "foreach": lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3, foreach=True),
    "fused": lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3, fused=True),
}


def expert_weights(model):
    return [p for name, p in model.named_parameters() if name.endswith("_proj")]


def qat_pair(**options):
    return pair(options={"experts": "qat"} | options)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def loss_of(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def trained_pair():
    """Ours has values that MXFP4 does not hold, and stock has their rounding."""
    model, stock = qat_pair()
    for ours, theirs in zip(expert_weights(model), expert_weights(stock), strict=True):
        ours.data += torch.randn_like(ours) * theirs.std().item() / 4
        theirs.data = ours.rounded()
    return model, stock


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_kernel_rounds_as_the_portable_form_does(kernel_device, dtype, monkeypatch):
    values = (torch.randn(2, 64, 130) * torch.logspace(-6, 3, 130)).to(kernel_device, dtype)
    values[0, :32, 0], values[1, 5, 7] = 0, torch.nan
    weight = trainable(values)
    monkeypatch.setattr(mxfp4, "has_kernels", lambda _: False)
    expected = trainable(values)
    assert (weight.scales == 255).nonzero().tolist() == [[1, 7, 0]] and not weight.rounded()[1, 5, 7].isfinite()
    assert_identical((weight.blocks[0], weight.scales), (expected.blocks[0], expected.scales))


@pytest.mark.parametrize("share", [0.01, 0.1, 1])
def test_rounding_keeps_exact_values_and_shows_a_small_change(share):
    exact = Quantizer()(torch.randn(2, 512, 256, device=DEVICE)).dense()
    assert_identical(trainable(exact).rounded(), exact)
    change = share * torch.randn_like(exact).sign() / 8
    shown = trainable(exact + change).rounded() - exact
    assert 0.9 < (shown * change).sum() / change.square().sum() < 1.1


def test_the_op_gives_the_weights_gradients(device, monkeypatch):
    """Over two chunks, with an expert that nothing reaches and routes that lead nowhere."""
    monkeypatch.setattr(backward, "CHUNK", 40)
    ours, stock = (each.model.layers[0].mlp.experts.to(device) for each in qat_pair())
    x, shares = torch.randn(50, 96, device=device), torch.rand(50, 2, device=device)
    indices = torch.tensor([[0, 1], [0, 3], [4, 0], [5, 6], [0, -1]], device=device).repeat(10, 1)
    routed, weights = (indices >= 0) & (indices < 6), [ours.gate_up_proj, ours.down_proj]
    packed = [
        part for w, b in zip(weights, [*ours.parameters()][1::2], strict=True) for part in (w.blocks, w.scales, b)
    ]
    factors = [None] * 4 + [torch.ops.gptoss._gradient_like(weight) for weight in weights]
    out = torch.ops.gptoss._experts(x, indices, shares, *packed, 1.702, 7.0, None, factors, [0.0, 0.0], False)
    expected = torch.autograd.grad(
        stock(x, indices * routed, shares * routed), [stock.gate_up_proj, stock.down_proj], x
    )
    assert_same(torch.autograd.grad(out, weights, x), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_is_stocks_on_the_rounded_weights(name, route):
    model, stock = (each.train() for each in qat_pair(strict=True))
    unrounded = [p.detach().clone() for p in stock.parameters()]
    optimizers = OPTIMIZERS[name](model.parameters()), OPTIMIZERS[name](unrounded)
    before = [weight.blocks.clone() for weight in expert_weights(model)]
    if name == "fused":
        model.gradient_checkpointing_enable()
    for ids in [tokens(2, 9)] * 3:
        for each in (model, stock):
            each.zero_grad()
            loss_of(each, ids).backward()
        assert_same(*([p.grad for p in each.parameters()] for each in (model, stock)))
        for values, p in zip(unrounded, model.parameters(), strict=True):
            values.grad = p.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        assert_identical([p + 0 for p in model.parameters()], unrounded)
        for p, values in zip(stock.parameters(), unrounded, strict=True):
            p.data = trainable(values).rounded() if values.dim() == 3 else values.clone()
    with counting_ops() as counts:
        loss_of(model, ids).backward()
    assert counts["_mxfp4_moe_backward"] == 2 and not counts["_dequantize"]
    assert not any(map(torch.equal, before, (weight.blocks for weight in expert_weights(model))))
    assert torch.equal(*(each.eval().generate(ids, max_new_tokens=5) for each in (model, stock)))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.quick_cases(1)
def test_stocks_code_sees_the_rounding_too(implementation):
    (model, stock), ids = trained_pair(), tokens(2, 9)
    optimize(model, experts="qat", disable=["experts"]).set_experts_implementation(implementation)
    for each in (model, stock):
        loss_of(each, ids).backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (model, stock)))


@pytest.mark.oldest
def test_an_adapter_adds_to_the_rounding_by_every_route():
    both = [with_lora(m, target_modules=[], target_parameters=["mlp.experts.down_proj"]) for m in trained_pair()]
    expected = both[1](ids := tokens(2, 9)).logits
    assert_same(both[0](ids).logits, expected)
    optimize(both[0], experts="qat", disable=["experts"]).set_experts_implementation("eager")
    assert_same(both[0](ids).logits, expected)
    assert {site.status for site in report(both[0]).sites if site.pass_name == "experts"} == {"skipped"}


@pytest.mark.oldest
def test_frozen_weights_cost_only_their_packed_bytes():
    model, _ = qat_pair()
    *frozen, trained = expert_weights(model.requires_grad_(False))
    packed = [bytes_held(weight) for weight in expert_weights(model)]
    optimizer = torch.optim.AdamW([trained.requires_grad_()])
    loss_of(model.train(), tokens(2, 9)).backward()
    optimizer.step()
    assert [bytes_held(weight) for weight in expert_weights(model)] == [*packed[:3], packed[3] + trained.nbytes]
    assert report(model).bytes_saved == sum(weight.nbytes for weight in frozen) - sum(packed)
    assert all(weight.grad is None for weight in frozen) and not report(model).misses


def test_copies_keep_the_unrounded_values():
    (model, stock), ids = trained_pair(), tokens(2, 9)
    torch.save(model.state_dict(), file := io.BytesIO())
    (loaded := qat_pair()[0]).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for each in (loaded, copy.deepcopy(model), copy.deepcopy(model).double().float()):
        assert_identical(*([w.unrounded for w in expert_weights(m)] for m in (each, model)))
        assert_same(each(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("end", [optimize, restore, lambda model: optimize(model, experts="dense")])
def test_ending_it_keeps_the_weights_that_the_forward_used(end):
    model, stock = trained_pair()
    assert_identical([p + 0 for p in end(model).parameters()], [*stock.parameters()])


@pytest.mark.parametrize("shard", ["1GB", "300KB"])
@pytest.mark.quick_cases(1)
def test_a_trainer_resumes_whole_and_stock_loads_what_it_saves(shard, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    rows = [{"input_ids": ids, "labels": ids} for ids in [tokenizer(TEXT).input_ids[:24]] * 4]
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 3e-3, "per_device_train_batch_size": 1}

    def trained(folder, checkpoint=None):
        model = from_pretrained(SMALL_MODEL, experts="qat", dtype=torch.float32, device_map=DEVICE)
        model.requires_grad_(False).model.layers[2].mlp.experts.requires_grad_()
        save = model.save_pretrained
        model.save_pretrained = lambda *args, **kwargs: save(*args, **kwargs | {"max_shard_size": shard})
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), train_dataset=rows)
        trainer.train(checkpoint)
        return trainer

    first = trained(tmp_path / "first")
    resumed, reloaded = (
        trained(tmp_path / "second", str(tmp_path / "first/checkpoint-2")).model,
        from_pretrained(tmp_path / "first/checkpoint-4", experts="qat", dtype=torch.float32, device_map=DEVICE),
    )
    for each in (resumed, reloaded):
        assert_identical(*([p * 1 for p in m.parameters()] for m in (each, first.model)))
    assert sum(weight.unrounded is not None for weight in expert_weights(resumed)) == 2

    first.save_model(tmp_path / "final")
    saved = {key for file in (tmp_path / "final").glob("*.safetensors") for key in load_file(file)}
    assert saved == load_file(f"{SMALL_MODEL}/model.safetensors").keys()
    for folder in ("final", "first/checkpoint-4"):
        stock = small_stock(tmp_path / folder, torch.float32)
        assert_identical(expert_weights(stock), [weight.rounded() for weight in expert_weights(first.model)])
    assert all(isinstance(weight, Packed) for weight in expert_weights(from_pretrained(tmp_path / "final")))
