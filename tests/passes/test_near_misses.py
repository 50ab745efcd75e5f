"""Code that nearly matches must run as written, and a miss must say where it differed."""

import copy
import functools
import logging
import re
import warnings

import pytest
import torch
from transformers.models.gpt_oss import modeling_gpt_oss

from gptoss_compile import NotFusedError, optimize, passes, report
from gptoss_compile.compile import backend, traces
from gptoss_compile.hf import user_code
from gptoss_compile.hf.cover import uncover
from gptoss_compile.ops import cpu
from gptoss_compile.passes import PASSES, pattern
from helpers import DEVICE, OPS, assert_same, assert_same_logits, padded, pair, reasons, seeded, tokens

ATTENTION, EXPERTS, NORM = OPS


def both(change, **settings):
    models = pair(num_hidden_layers=1, **settings)
    for model in models:
        change(model.model)
    return models


def misses_under_the_backend(stock, monkeypatch, caplog):
    """Only the backend traces user code. `optimize` runs it as Python."""
    monkeypatch.setattr(backend, "inductor", lambda module, *_: module.forward)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model, ids = optimize(copy.deepcopy(stock)), tokens(2, 9)
    uncover(model)
    torch.compiler.reset()
    with torch.no_grad():
        assert_same(torch.compile(model, backend="gptoss", fullgraph=True)(ids).logits, stock(ids).logits)
    return caplog.text


def llama_norm(norm, x):
    wide = x.to(torch.float32)
    return norm.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon)).to(x.dtype)


def norm_over_tokens(norm, x):
    wide = x.to(torch.float32)
    return (norm.weight * (wide * torch.rsqrt(wide.pow(2).mean(-2, keepdim=True) + norm.variance_epsilon))).to(x.dtype)


@pytest.mark.parametrize(
    ("forward", "reason"), [(llama_norm, "mul at test_near_misses.py"), (norm_over_tokens, "has -2")]
)
@pytest.mark.quick_cases(1)
def test_other_norms(forward, reason, monkeypatch, caplog):
    def change(backbone):
        for norm in (backbone.norm, backbone.layers[0].post_attention_layernorm):
            norm.forward = functools.partial(forward, norm)

    model, stock = both(change)
    assert_same_logits(model, stock, input_ids=tokens(2, 9))
    assert reasons(model, "norm") == {f"{name} has a wrapped forward" for name in ("it", "post_attention_layernorm")}
    assert reason in misses_under_the_backend(stock, monkeypatch, caplog)


def halves_gate(experts, gate_up):
    gate, up = gate_up[..., :64], gate_up[..., 64:]
    gate, up = gate.clamp(min=None, max=experts.limit), up.clamp(min=-experts.limit, max=experts.limit)
    return (up + 1) * (gate * torch.sigmoid(gate * experts.alpha))


def lopsided_gate(experts, gate_up):
    gate, up = gate_up[..., ::2], gate_up[..., 1::2]
    gate, up = gate.clamp(min=None, max=experts.limit), up.clamp(min=-1.0, max=experts.limit)
    return (up + 1) * (gate * torch.sigmoid(gate * experts.alpha))


@pytest.mark.parametrize("gate", [halves_gate, lopsided_gate])
@pytest.mark.quick_cases(1)
def test_other_activations(gate, monkeypatch, caplog):
    def change(backbone):
        experts = backbone.layers[0].mlp.experts
        experts._apply_gate = functools.partial(gate, experts)

    model, stock = both(change)
    assert_same_logits(model, stock, (ATTENTION, NORM), input_ids=tokens(2, 9))
    assert reasons(model, "experts") == {"it has its own _apply_gate"}
    assert re.search(
        "experts pass declined: .*test_near_misses.py", misses_under_the_backend(stock, monkeypatch, caplog)
    )


def test_numbers_are_read_from_the_graph():
    def change(backbone, limit):
        layer = backbone.layers[0]
        layer.mlp.experts.limit, layer.mlp.experts.alpha = limit, 1.1
        layer.self_attn.scaling, backbone.norm.variance_epsilon = 0.7, 0.5

    pairs = [both(functools.partial(change, limit=limit)) for limit in (7.0, 2.0)]
    for model, stock in pairs:
        assert_same_logits(model, stock, input_ids=tokens(2, 9))


def test_attention_weights_stay_right():
    model, stock = pair()
    inputs = {"input_ids": tokens(2, 12), "output_attentions": True}
    assert_same(model(**inputs).attentions, stock(**inputs).attentions)
    assert not reasons(model, "attention")


def test_dropout_in_training():
    model, stock = pair(num_hidden_layers=1, attention_dropout=0.5)
    assert_same_logits(model, stock, input_ids=tokens(2, 9))
    model.train()(tokens(2, 9))
    assert reasons(model, "attention") == {"attention dropout is on"}
    with pytest.raises(NotFusedError, match=r"layers\.0\.self_attn would run as stock, because attention dropout"):
        optimize(model, strict=True)(tokens(2, 9))


def test_a_callers_own_mask_may_be_anything():
    mask = torch.randn(2, 1, 11, 11, device=DEVICE).masked_fill(torch.rand(11, 11, device=DEVICE) < 0.4, -1e30)
    assert_same_logits(*pair(), input_ids=tokens(2, 11), attention_mask=mask)


def test_a_transformers_with_other_maths(monkeypatch, retraced):
    stock_attention = modeling_gpt_oss.eager_attention_forward

    def sharper(module, query, *args, **kwargs):
        return stock_attention(module, query * 2, *args, **kwargs)

    monkeypatch.setattr(modeling_gpt_oss, "eager_attention_forward", sharper)
    assert_same_logits(*pair(), (EXPERTS, NORM), input_ids=tokens(2, 9))
    monkeypatch.setattr(user_code, "_is_library_file", lambda path: True)
    monkeypatch.setattr(traces, "_traces", type(traces._traces)())
    with pytest.warns(UserWarning, match="attention pass is off, because the installed transformers computes"):
        assert_same_logits(*pair(), (EXPERTS, NORM), input_ids=tokens(2, 9))


def test_checking_the_patterns_builds_no_cpu_kernel(monkeypatch, retraced):
    """A model on a GPU would wait for it."""
    monkeypatch.setattr(cpu, "is_built", lambda: pytest.fail("the C++ kernel was asked for"))
    for rewriter in PASSES:
        for each in getattr(rewriter, "patterns", ()):
            assert isinstance(pattern.traced(each, torch.device(DEVICE), torch.bfloat16), pattern.Traced)


def test_a_transformers_that_lacks_what_we_trace(monkeypatch, retraced):
    model, stock = pair()
    monkeypatch.setattr(passes.stock, "function", lambda name: getattr(modeling_gpt_oss, name.replace("RMS", "Lost")))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        assert_same_logits(model, stock, (ATTENTION, EXPERTS), input_ids=tokens(2, 9))
    assert sum("norm pass is off" in str(warning.message) for warning in caught) == 1
    assert "GptOssLostNorm" in report(model).misses[0].reason


@pytest.mark.parametrize("rewriter", passes.LAYER_PASSES, ids=lambda rewriter: rewriter.name)
@pytest.mark.quick_cases(2)
def test_a_pass_that_raises_is_undone(rewriter, monkeypatch):
    def broken(scope, run=rewriter.run):
        if run(scope):
            raise AttributeError("a fault of ours")
        return []

    monkeypatch.setattr(traces, "_traces", type(traces._traces)())
    monkeypatch.setattr(rewriter, "run", broken)
    both, inputs = pair(), padded(5, 9)
    with pytest.warns(
        UserWarning, match=f"{rewriter.name} pass is off, because it raised AttributeError: a fault"
    ) as caught:
        assert torch.equal(*(seeded(model, **inputs) for model in both))
    assert sum("gptoss_compile" in str(warning.message) for warning in caught) == 1
    assert "it raised AttributeError: a fault of ours" in str(report(both[0]))
