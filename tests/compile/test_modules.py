"""Which changes to a model compile something, and that each is noticed."""

import copy
import gc
import types
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers
from accuracy import assert_accurate
from transformers.models.gpt_oss import modeling_gpt_oss

from gptoss_compile import optimize, report
from gptoss_compile.compile import modules, traces
from gptoss_compile.diagnostics.accuracy import median_error
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import (
    EXPERT_WEIGHTS,
    assert_same,
    assert_same_logits,
    compiles,
    counting_ops,
    padded,
    pair,
    seeded,
    stock_model,
    tokens,
    with_lora,
)

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.oldest
def test_one_graph_serves_every_layer_and_route():
    model, _ = pair(num_hidden_layers=5)
    seeded(model, **padded(3, 9))
    first = report(model).compiles
    cache = model(tokens(1, 30)).past_key_values if "past_key_values" in model(tokens(1, 1)) else None
    model(tokens(1, 1), past_key_values=cache), seeded(model, **padded(4), num_beams=2)
    model.gradient_checkpointing_enable()
    with torch.enable_grad(), pytest.warns(UserWarning, match="frozen"):
        model.train()(ids := tokens(2, 7), labels=ids, output_router_logits=True).loss.backward()
    assert sorted(each.graph for each in first) == ["head", "layer", "norm"] and report(model).compiles == first


def test_a_layer_that_differs_gets_its_own_graph_and_the_report_says_why():
    both = pair(num_hidden_layers=4)
    for model in both:
        model.model.layers[2].mlp.experts.limit = 0.5
    assert_same_logits(*both, input_ids=tokens(2, 9))
    causes = [each.cause for each in report(both[0]).compiles if each.graph == "layer"]
    assert causes == ["first call", "layers.2.mlp.experts.limit is 0.5"]


@pytest.mark.oldest
@pytest.mark.usefixtures("retraced")
def test_a_call_that_compiles_frees_its_cache_without_the_garbage_collector(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    answer = pair()[0].generate(tokens(1, 5), max_new_tokens=2, return_dict_in_generate=True)
    cache = weakref.ref(answer[CACHE_ARGUMENT])
    del answer
    assert cache() is None


@pytest.mark.quick_cases(1)
def test_the_65th_adapter_compiles_nothing_and_the_old_ones_are_freed(route):
    settings = {"target_modules": ["q_proj", "o_proj"], "init_lora_weights": False, "r": 4}
    both, ids, weights = [with_lora(model, **settings) for model in pair()], tokens(2, 5), []
    for number in range(66):
        for model in both:
            torch.manual_seed(number)
            model.add_adapter(f"a{number}", peft.LoraConfig(lora_alpha=number + 1, **settings))
            model.set_adapter(f"a{number}")
            model.delete_adapter(f"a{number - 1}" if number else "default")
        weights.append(weakref.ref(next(p for name, p in both[0].named_parameters() if "lora_" in name)))
        assert_same([both[0](ids).logits for _ in range(2)], [both[1](ids).logits] * 2)
    gc.collect()
    assert compiles(both[0]) == 1, report(both[0]).compiles
    assert sum(weight() is not None for weight in weights) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "target_parameters": EXPERT_WEIGHTS},
        {"target_modules": ["k_proj", "lm_head"], "target_parameters": ["mlp.router.weight"]},
        {"target_modules": ["v_proj"], "lora_bias": True},
        {"target_modules": ["v_proj", "embed_tokens"], "use_dora": True},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.quick_cases(2)
def test_adapters_of_each_kind_and_their_current_weights(settings, route):
    both, inputs = [with_lora(model, **settings) for model in pair()], padded(4, 11)
    for _ in range(2):
        assert_same_logits(*both, **inputs)
        assert torch.equal(*(seeded(model, **inputs) for model in both))
        for model in both:
            for name, parameter in model.named_parameters():
                parameter.mul_(-0.5 if "lora_B" in name else 1)
    assert not report(both[0]).misses


def test_two_adapters_at_once_merged_and_disabled(route):
    both, inputs = [with_lora(model, target_modules=["q_proj", "o_proj"]) for model in pair()], padded(4, 11)
    for change in (
        lambda m: m.add_adapter("b", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)),
        lambda m: m.base_model.set_adapter(["default", "b"]),
        lambda m: m.merge_adapter(),
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: m.base_model.enable_adapter_layers(),
    ):
        for model in both:
            torch.manual_seed(0)
            change(model)
        assert_same_logits(*both, **inputs)


@pytest.mark.oldest
def test_switching_back_and_forth_as_trainers_do_binds_nothing_again(route):
    both, inputs = [with_lora(model, target_modules=["q_proj"]) for model in pair()], padded(4, 11)
    for model in both:
        torch.manual_seed(0)
        model.add_adapter("ref", peft.LoraConfig(r=8, target_modules=["q_proj"], init_lora_weights=False))
    changes = (
        lambda m: m.set_adapter("ref"),
        lambda m: m.set_adapter("default"),
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: m.base_model.enable_adapter_layers(),
    )
    with mock.patch.object(modules, "canonical_copy", side_effect=modules.canonical_copy) as bound:
        for _ in range(3):
            bound.reset_mock()
            for change in changes:
                for model in both:
                    change(model.train().eval())
                assert_same_logits(*both, **inputs)
    assert not bound.called


def test_an_earlier_state_keeps_nothing_of_the_users_alive():
    model, ids = pair()[0], tokens(1, 5)
    mlp, kept = model.model.layers[0].mlp, []
    for wrap in (lambda x: [x], lambda x: x, lambda x: types.SimpleNamespace(x=x)):
        mlp.stash = wrap(torch.zeros(1, device=ids.device))
        kept.append(weakref.ref(mlp.stash[0] if isinstance(mlp.stash, list) else getattr(mlp.stash, "x", mlp.stash)))
        model(ids)
    del mlp.stash
    model(ids)
    gc.collect()
    assert [each() for each in kept] == [None] * 3


def test_a_class_that_is_patched_after_the_first_call(monkeypatch, route):
    both, ids, forward = pair(), tokens(2, 9), modeling_gpt_oss.GptOssMLP.forward
    assert_same_logits(*both, input_ids=ids)
    monkeypatch.setattr(modeling_gpt_oss.GptOssMLP, "forward", lambda self, x: forward(self, x * 2))
    assert_same_logits(*both, input_ids=ids)
    assert torch.equal(*(seeded(model, input_ids=ids) for model in both))


def test_old_graphs_make_room_for_new_ones(monkeypatch):
    monkeypatch.setattr(traces, "_traces", type(traces._traces)())
    monkeypatch.setattr(traces, "MAX_TRACES", 2)
    model, stock = pair(num_hidden_layers=1)
    for eps in (0.1, 0.2, 0.3, 0.1):
        model.model.norm.variance_epsilon = stock.model.norm.variance_epsilon = eps
        assert_same_logits(model, stock, input_ids=tokens(2, 9))
    assert len(traces._traces) == 2 and not report(model).misses


def test_without_dynamo_the_model_runs_as_stock_and_says_so(monkeypatch):
    monkeypatch.setattr(traces, "_traces", type(traces._traces)())
    (model, stock), ids = pair(), tokens(2, 9)
    with torch.compiler.set_stance("force_eager"), pytest.warns(UserWarning, match="Dynamo is turned off") as caught:
        assert_same(model(ids).logits, stock(ids).logits)
    assert sum("gptoss_compile" in str(warning.message) for warning in caught) == 1 and report(model).misses
    assert_same_logits(model, stock, input_ids=ids)


def test_int8_weights_reach_our_kernels_and_meet_the_accuracy_rule(route):
    quantization = pytest.importorskip("torchao.quantization")
    stock = stock_model(torch.bfloat16)
    model, exact, ids = optimize(copy.deepcopy(stock)), copy.deepcopy(stock).float(), tokens(4, 15)
    model(ids)
    for each in (model, stock):
        quantization.quantize_(each, quantization.Int8WeightOnlyConfig())
    for name, weight in stock.named_parameters():
        if hasattr(weight, "qdata"):
            exact.get_parameter(name).copy_(weight.qdata * weight.scale.float())
    for _ in range(2):
        assert_accurate(model(ids).logits, stock(ids).logits, exact(ids).logits, median_error)
    with counting_ops() as counts:
        seeded(model, input_ids=ids, max_new_tokens=2)
    assert (counts["_qkv_rope"], counts["_linear"]) == (4, 6) and report(model).loop.startswith("the fast loop")


@pytest.mark.parametrize("part", ["embed_tokens", "router", "q_proj"])
@pytest.mark.quick_cases(1)
def test_int8_elsewhere_and_under_lora(part, route):
    quantization = pytest.importorskip("torchao.quantization")
    both, ids = pair(), tokens(2, 9)
    for model in both:
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda _, name: name.endswith(part))
    both = [with_lora(model, target_modules=["q_proj"]) for model in both]
    assert torch.equal(*(seeded(model, input_ids=ids, max_new_tokens=4) for model in both))
    assert {miss.pass_name for miss in report(both[0]).misses} <= {"router"}
    assert report(both[0]).loop.startswith("the fast loop")
    assert "since" not in report(both[0]).loop


def test_packed_experts_beside_another_quantizer_say_how_to_save(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    stock_model().save_pretrained(tmp_path / "dense")
    settings = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())
    model = optimize(transformers.GptOssForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=settings))
    with pytest.raises(ValueError, match='experts="dense"'):
        model.save_pretrained(tmp_path / "int8")
    optimize(model, experts="dense").save_pretrained(tmp_path / "int8")
    assert "torchao" in (tmp_path / "int8/config.json").read_text()
