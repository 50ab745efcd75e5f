"""What changes after the first call gives stock's results, and the fast path comes back when it goes."""

import contextlib
import copy

import pytest
import torch
from torch.nn import functional as F
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from gptoss_compile import NotFusedError, optimize, report
from helpers import DEVICE, assert_same, assert_same_logits, padded, pair, seeded, stock_model, tokens, with_lora
from patches import PATCHES, changing, halved

pytestmark = pytest.mark.filterwarnings("ignore:gptoss_compile")


def answers(model, inputs):
    settings = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 3}
    return model(**inputs).logits, seeded(model, **inputs, **settings).logits


@pytest.mark.oldest
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_or_a_mode_after_the_first_call(name, replays, no_grad):
    (model, stock), inputs = pair(), padded(5, 11)
    before = [answers(model, inputs) for _ in range(2)][1]
    with PATCHES[name]():
        expected = answers(stock, inputs)
        assert_same(answers(model, inputs), expected)
        found = report(model)
        assert "because" in str([found.notes, found.loop]) or "since" in found.loop
        assert_same(answers(optimize(copy.deepcopy(stock)), inputs), expected)
    assert not torch.allclose(before[0], expected[0], atol=1e-3)
    replays.clear()
    assert_same(answers(model, inputs), before)
    assert not report(model).misses and report(model).loop == "the fast loop, replaying its steps"


@pytest.mark.parametrize("name", ["topk", "function mode"])
def test_strict_refuses_a_patch(name):
    model, ids = pair(options={"strict": True})[0], tokens(1, 5)
    model(ids)
    with PATCHES[name](), pytest.raises(NotFusedError, match=r"torch\.topk is patched|the mode Halving is active"):
        model(ids)


@pytest.mark.parametrize("owner", ["attention", "LoRA"])
def test_a_scaling_that_is_a_tensor_is_followed_and_gets_its_gradient(owner, route):
    ids, results = tokens(2, 9), []
    for model in pair():
        model = with_lora(model, target_modules=["v_proj"])
        model(ids)
        attention, scaling = model.base_model.model.model.layers[1].self_attn, torch.tensor(0.7, device=DEVICE)
        if owner == "LoRA":
            attention.v_proj.scaling["default"] = scaling.requires_grad_()
        else:
            scaling = attention.scaling = torch.nn.Parameter(scaling)
        model(ids, labels=ids).loss.backward()
        with torch.no_grad():
            results.append([scaling.grad, *(scaling.mul_(2) is None or model(ids).logits for _ in range(3))])
    assert_same(*results)


def test_a_shallow_copy_and_a_replica_run_themselves(route, no_grad):
    ids, results = tokens(2, 9), []
    for model in pair(num_hidden_layers=4):
        model(ids)
        short = copy.copy(model.model)
        short._modules = short._modules | {"layers": model.model.layers[:2]}
        replica = (layer := model.model.layers[0]).input_layernorm._replicate_for_data_parallel()
        replica.weight = layer.input_layernorm.weight * 3
        results.append([short(ids)[0], replica(model.model.embed_tokens(ids)), model(ids).logits])
    assert_same(*results)


def test_the_config_that_the_user_holds_stays_the_models(route):
    both = stock_model(), None
    both = both[0], copy.deepcopy(both[0])
    configs = [model.config for model in both]
    assert_same_logits(optimize(both[0]), both[1], input_ids=tokens(2, 20))
    for config in configs:
        config.sliding_window = 3
    assert_same_logits(*both, input_ids=tokens(2, 20))
    assert both[0].config is configs[0]


@pytest.mark.oldest
def test_packed_documents_are_kept_apart(route, no_grad):
    (model, stock), ids = pair(), tokens(1, 25)
    positions = torch.cat([torch.arange(14), torch.arange(11)])[None].to(DEVICE)
    expected = torch.cat([stock(part).logits for part in ids.split(14, 1)], 1)
    assert_same([model(ids, position_ids=positions, use_cache=False).logits for _ in range(3)], [expected] * 3)


def test_a_layer_whose_kv_heads_were_pruned(route, no_grad):
    both, inputs = pair(num_hidden_layers=3), padded(5, 11)
    for model in both:
        attention = model.model.layers[1].self_attn
        for projection in (attention.k_proj, attention.v_proj):
            projection.weight.data, projection.bias.data = projection.weight.data[:16], projection.bias.data[:16]
            projection.out_features = 16
        attention.num_key_value_groups = 6
    assert_same(*(answers(model, inputs) for model in both))
    assert not report(both[0]).misses


@pytest.mark.parametrize("name", ["multinomial", "argmax"])
def test_a_patched_choice_of_tokens(name):
    both, inputs = pair(), padded(5) | {"do_sample": name == "multinomial"}
    seeded(both[0], **inputs)
    with changing(torch, name, lambda stock, *args, **kwargs: stock(*args, **kwargs) * 0 + 7):
        assert torch.equal(*(seeded(model, **inputs) for model in both))
        assert report(both[0]).loop == f"stock's loop, because torch.{name} is patched"


def test_a_patched_loss_counts_under_loss_only():
    both, ids = pair(options={"loss_only": True}), tokens(2, 9)
    for patch in (contextlib.nullcontext(), changing(F, "cross_entropy", halved)):
        with patch:
            assert_same(*(model.train()(ids, labels=ids).loss for model in both))


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["a call", "the output"])
def test_a_step_skips_stocks_wrappers_only_while_nothing_in_them_is_patched(name, route, directly):
    def negated(stock, *args, **kwargs):
        outputs = stock(*args, **kwargs)
        if hasattr(outputs, "logits"):
            outputs.logits = -outputs.logits
        return outputs

    both, inputs = pair(), padded(5) | {"eos_token_id": None}
    where = (torch.nn.Module, "_call_impl") if name == "a call" else (gpt_oss, "MoeCausalLMOutputWithPast")
    before, steps = seeded(both[0], **inputs), directly.call_count
    with changing(*where, negated):
        ours, theirs = (seeded(model, **inputs) for model in both)
    assert torch.equal(ours, theirs) and not torch.equal(ours, before) and directly.call_count == steps > 0
    assert torch.equal(seeded(both[0], **inputs), before) and directly.call_count == 2 * steps
