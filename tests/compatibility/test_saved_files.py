"""What each release wrote still opens whole. A `format-N` folder was written by that release's own code."""

import copy
import functools
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import gptoss_compile

HERE = Path(__file__).parent
FORMATS = ["format-1", "format-2"]
TOKENS = {name: json.loads((HERE / name / "tokens.json").read_text()) for name in FORMATS}
PROMPT = torch.tensor([TOKENS["format-1"]["prompt"]])
# A pickle holds transformers' own objects too, so each version opens its own.
VERSION = "transformers-5.17" if transformers.__version__.startswith("5.17.") else "transformers-5.27"
PICKLED_WITH_PEFT = {"format-1": f"model-{VERSION}.pt", "format-2": f"{VERSION}/adapted.pt"}
BASE = TOKENS["format-2"]["base"]
pytestmark = pytest.mark.oldest
assert_same = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def answer(model):
    return model.generate(input_ids=PROMPT, max_new_tokens=16, min_new_tokens=16, do_sample=False)[0].tolist()


def unpickled(name):
    return torch.load(HERE / "format-2" / VERSION / f"{name}.pt", weights_only=False)


def is_packed(layer):
    return hasattr(layer.mlp.experts.down_proj, "blocks")


@pytest.fixture
def stock():
    dense = transformers.Mxfp4Config(dequantize=True)
    model = transformers.GptOssForCausalLM.from_pretrained(HERE / "format-2/checkpoint", quantization_config=dense)
    return model.float()


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_an_adapter_and_a_state_dict(name):
    saved, tokens = HERE / name, TOKENS[name]
    model = gptoss_compile.from_pretrained(saved / "checkpoint")
    assert answer(model) == tokens["base"]
    for weight in model.parameters():
        weight.data.zero_()
    model.load_state_dict(torch.load(saved / "state_dict.pt"))
    assert answer(model) == tokens["base"]
    assert answer(peft.PeftModel.from_pretrained(model, saved / "adapter", torch_device="cpu")) == tokens["adapted"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_pickled_model_keeps_its_adapter_and_its_options(name):
    """They are `loss_only=True, disable=["qkv"]`."""
    model, expected = torch.load(HERE / name / PICKLED_WITH_PEFT[name], weights_only=False), TOKENS[name]["adapted"]
    assert answer(model) == expected
    found = gptoss_compile.report(model)
    assert found.loop.startswith("the fast loop") and not found.misses
    assert {site.status for site in found.sites if site.pass_name == "qkv"} == {"skipped"}
    assert model.train()(input_ids=PROMPT, labels=PROMPT).logits is None
    assert answer(copy.deepcopy(model.eval())) == expected
    assert answer(gptoss_compile.restore(model)) == expected


def test_a_model_pickled_after_hooks_had_run_inside_its_layers():
    """Its attention, MLP, router, experts and norms have forwards of ours too."""
    model, calls = unpickled("adapted"), []
    layers = model.get_base_model().model.layers
    for part in (layers[0].self_attn, layers[1].mlp.router):
        part.register_forward_hook(lambda *_: calls.append(1))
    assert answer(model) == TOKENS["format-2"]["adapted"] and len(calls) == 2 * 16
    assert {site.status for site in gptoss_compile.report(model).sites if site.pass_name == "experts"} == {"fused"}


def test_a_pickled_model_whose_experts_were_wrapped_before_optimize(stock, tmp_path):
    """They were trainable until `optimize` packed them."""
    model = unpickled("wrapped")
    assert answer(model) == BASE and all(map(is_packed, model.model.layers))
    assert {site.status for site in gptoss_compile.report(model).sites if site.pass_name == "experts"} == {"fused"}
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (
        HERE / "format-2/checkpoint/model.safetensors"
    ).read_bytes()
    assert_same(model.double()(PROMPT).logits, stock(PROMPT).logits.double())

    experts = gptoss_compile.restore(model.float()).model.layers[0].mlp.experts
    assert experts.config is model.config and experts.forward.args == (experts,) and experts.down_proj.requires_grad
    assert answer(model) == BASE


def test_a_pickled_dense_model_packs_to_the_bytes_that_it_came_from():
    model = unpickled("dense")
    assert answer(model) == BASE and not any(map(is_packed, model.model.layers))
    saved, packed = torch.load(HERE / "format-2/state_dict.pt"), gptoss_compile.optimize(model).state_dict()
    for key in (key for key in saved if key.endswith(("gate_up_proj", "down_proj"))):
        assert torch.equal(packed[key].blocks, saved[key].blocks) and torch.equal(packed[key].scales, saved[key].scales)


def test_a_pickled_backbone_is_still_invariant(stock, no_grad):
    backbone = unpickled("backbone")
    states = backbone(PROMPT).last_hidden_state
    assert_same(states, stock.model(PROMPT).last_hidden_state)
    assert torch.equal(backbone(PROMPT[:, :1]).last_hidden_state, states[:, :1])
    assert not gptoss_compile.report(backbone).misses


def test_a_pickled_layer_runs_in_a_stock_model(stock, no_grad):
    expected = stock(PROMPT).logits
    stock.model.layers[1] = unpickled("layer")
    assert is_packed(stock.model.layers[1])
    assert_same(stock(PROMPT).logits, expected)
    assert answer(gptoss_compile.optimize(stock)) == BASE


def test_a_pickled_cache_goes_on_where_generate_stopped():
    model, start = gptoss_compile.from_pretrained(HERE / "format-2/checkpoint"), torch.tensor([BASE[:-8]])
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    assert model.generate(start, past_key_values=unpickled("cache"), **settings)[0].tolist() == BASE


def test_a_pickled_report_and_verification():
    found, checked = unpickled("findings")
    assert isinstance(found, gptoss_compile.Report) and found.as_dict()["sites"] and "fused" in str(found)
    assert isinstance(checked, gptoss_compile.Verification) and checked and checked.checks
