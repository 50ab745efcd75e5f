import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
import transformers

from gptoss_compile import NotFusedError, optimize, report, restore
from gptoss_compile.ops.packed import Packed
from helpers import OPS, assert_same, assert_same_logits, counting_ops, pair, reasons, stock_model, tokens

ATTENTION, EXPERTS, NORM = OPS


def experts(model):
    return model.model.layers[-1].mlp.experts


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_optimize_and_restore(implementation):
    model = stock_model()
    model.set_experts_implementation(implementation)
    stock, before, signature = copy.deepcopy(model), attributes(model), inspect.signature(model.model.forward)
    assert optimize(model) is model and type(model) is type(stock)
    assert isinstance(experts(model).down_proj, Packed) and inspect.signature(model.model.forward) == signature
    assert_same_logits(model, stock, input_ids=tokens(2, 9))
    assert restore(model) is model and attributes(model) == before
    assert model.config._experts_implementation == implementation and experts(model).down_proj.requires_grad
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert_same_logits(model, stock, (), input_ids=tokens(2, 9))


def test_calling_again_applies_the_new_options():
    model, stock = pair(num_hidden_layers=1)
    assert_same_logits(optimize(model, disable=["norm"]), stock, (ATTENTION, EXPERTS), input_ids=tokens(2, 9))
    assert reasons(model, "norm") == {"the pass is disabled"}
    assert_same_logits(optimize(model, experts="dense", strict=True), stock, (ATTENTION, NORM), input_ids=tokens(2, 9))


def test_inexact_experts_stay_dense_unless_rounding_is_asked_for():
    model = stock_model()
    experts(model).down_proj.data.normal_(std=0.02)
    stock, before = copy.deepcopy(model), attributes(model)
    with pytest.raises(NotFusedError, match="not exact MXFP4"):
        optimize(model, strict=True)
    assert attributes(model) == before
    assert_same_logits(optimize(model), stock, input_ids=tokens(2, 9))  # The other layer is packed.
    assert not isinstance(experts(model).gate_up_proj, Packed)
    assert "not exact MXFP4" in report(model).misses[0].reason
    with pytest.warns(UserWarning, match=r"1 expert weights were rounded to MXFP4, with a relative error of 1[012]\."):
        optimize(model, experts="mxfp4")
    rounded, source = experts(model).down_proj.dense(), experts(stock).down_proj
    assert 0.1 < (rounded - source).norm() / source.norm() < 0.13


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts": "int4"}, "experts must be one of"),
        ({"disable": ["atention"]}, "no pass 'atention'. The passes are attention"),
        ({"strict": "yes"}, "strict must be True or False"),
        ({"fast": True}, "unexpected keyword argument 'fast'"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, message):
    model = stock_model()
    before = attributes(model)
    with pytest.raises((ValueError, TypeError), match=message):
        optimize(model, **options)
    assert attributes(model) == before and not isinstance(experts(model).down_proj, Packed)


def test_other_objects_are_named():
    with pytest.raises(TypeError, match="Linear holds none"):
        optimize(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="from_pretrained"):
        optimize("openai/gpt-oss-20b")
    with pytest.raises(ValueError, match="not optimized"):
        report(stock_model())


def test_fp16_warns_once_and_names_bf16():
    with pytest.warns(UserWarning, match="bf16") as caught:
        model, _ = pair(torch.float16, num_hidden_layers=1)
        assert model(tokens(1, 5)).logits.isfinite().all()
    assert sum("fp16" in str(warning.message) for warning in caught) == 1


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_runs_its_own_weights(duplicate):
    (model, stock), ids = pair(num_hidden_layers=1), tokens(2, 9)
    model.generate(ids, max_new_tokens=3)
    twin = duplicate(model)
    experts(model).down_proj.blocks.zero_(), model.model.norm.weight.data.zero_()
    assert_same_logits(twin, stock, input_ids=ids)
    assert torch.equal(twin.generate(ids, max_new_tokens=5), stock.generate(ids, max_new_tokens=5))


def test_load_state_dict_and_to():
    (model, _), other, ids = pair(num_hidden_layers=1), stock_model(num_hidden_layers=1), tokens(2, 9)
    model(ids)
    model.load_state_dict(other.state_dict())
    assert_same_logits(model, other, input_ids=ids)
    other.load_state_dict(model.state_dict())
    model, other = model.to("cpu", torch.bfloat16).float(), other.to("cpu", torch.bfloat16).float()
    assert_same_logits(model, other, input_ids=ids.cpu())


def test_other_models_are_untouched():
    model = stock_model()
    model.set_experts_implementation("eager")
    other, limit = transformers.GptOssForCausalLM(model.config).to(model.device), torch._dynamo.config.recompile_limit
    optimize(model)(tokens(1, 4))
    with counting_ops() as counts:
        other.generate(tokens(1, 4), max_new_tokens=2)
    assert not counts and other.config._experts_implementation == "eager"
    assert torch._dynamo.config.recompile_limit == limit


def test_a_deleted_model_is_freed():
    model, _ = pair(num_hidden_layers=1)
    model(tokens(2, 9)), model.generate(tokens(2, 9), max_new_tokens=3)
    weight = weakref.ref(experts(model).down_proj.blocks)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.oldest
def test_an_optimized_model_may_be_compiled_again():
    model, stock = pair(num_hidden_layers=1)
    assert_same_logits(torch.compile(model, backend="eager"), stock, input_ids=tokens(2, 9))
    assert [each.graph for each in report(model).compiles] == ["layer", "norm", "head"]


def test_the_ops_survive_export():
    class Layer(torch.nn.Module):
        def forward(self, x, sinks, indices, *packed):
            mixed = torch.ops.gptoss.sink_attention(x[None, None], x[None, None], x[None, None], sinks, window=3)[0, 0]
            normed, _ = torch.ops.gptoss.add_rms_norm(mixed, x, x[0], 1e-5)
            return torch.ops.gptoss.mxfp4_moe(normed, indices, x[:, :2], *packed, 1.702, 7.0)

    e = experts(pair()[0].requires_grad_(False))
    packed = (
        e.gate_up_proj.blocks,
        e.gate_up_proj.scales,
        e.gate_up_proj_bias,
        e.down_proj.blocks,
        e.down_proj.scales,
        e.down_proj_bias,
    )
    args = torch.randn(5, 96).to(e.down_proj_bias), e.down_proj_bias[0, :1].clone(), tokens(5, 2) % 6, *packed
    torch.export.save(torch.export.export(Layer(), args), file := io.BytesIO())
    with counting_ops() as counts:
        result = torch.export.load(io.BytesIO(file.getvalue())).module()(*args)
    assert_same(result, Layer()(*args))
    assert all(counts[name] for name in OPS)
