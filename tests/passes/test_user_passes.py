"""A user's own pass gets all that ours do. docs/passes.md has the example, which test_docs.py runs."""

import copy

import pytest
import torch

from gptoss_compile import NotFusedError, optimize, report, rewrite
from gptoss_compile.passes import Pattern, PatternPass, norm
from gptoss_compile.testing import snapshot
from helpers import assert_same, assert_same_logits, pair, reasons, stock_model, tokens

pytestmark = pytest.mark.oldest


def own_pass(scale):
    def fused(x, weight, eps):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps) * scale

    class Mine(PatternPass):
        name, parameter, anchor = "mine", r"input_layernorm\.weight$", "weight"
        patterns = (Pattern(norm.alone_example, norm.alone_code, fused),)

    return Mine()


MINE = own_pass(1)


def fused_by(name, outcomes):
    return [each.module for each in outcomes if (each.pass_name, each.status) == (name, "fused")]


def test_it_runs_first_and_is_reported_dumped_and_exported(tmp_path, no_grad):
    (model, stock), ids = pair(options={"passes": [MINE], "dump_dir": tmp_path, "strict": True}), tokens(2, 9)
    assert_same_logits(model, stock, input_ids=ids)
    assert fused_by("mine", report(model).sites) == ["layers.0.input_layernorm", "layers.1.input_layernorm"]
    assert not report(model).misses and "rms_norm" in next(tmp_path.glob("*-layer/1-mine.diff")).read_text()
    assert snapshot(model, after="mine").startswith("v0 = rms_norm(") and "gptoss" not in snapshot(model, after="mine")
    assert "rms_norm" not in snapshot(model, after="stock")
    assert str(torch.export.export(model, (ids,), {"use_cache": False}).graph).count("aten.rms_norm") == 2
    assert_same_logits(copy.deepcopy(model), stock, input_ids=ids)


def test_its_off_switch():
    model = pair(options={"passes": [MINE], "disable": ["mine"]})[0]
    assert snapshot(model).startswith("v0 = gptoss._rms_norm(") and reasons(model, "mine") == {"the pass is disabled"}


def test_a_wrong_one_is_not_admitted():
    model, stock = pair(options={"passes": [wrong := own_pass(1.01)]})
    with pytest.warns(UserWarning, match="the mine pass is off, because .* computes something other"):
        assert_same_logits(model, stock, input_ids=tokens(2, 9))
    with pytest.raises(NotFusedError, match="the mine pass did not fuse"):
        optimize(model, passes=[wrong], strict=True)(tokens(2, 9))


def test_rewrite_in_a_backend(no_grad):
    model, ids, outcomes = stock_model(num_hidden_layers=1), tokens(2, 9), []
    model.set_experts_implementation("batched_mm")

    def backend(module, inputs):
        outcomes.extend(rewrite(module, inputs, passes=[MINE], disable=["attention"]))
        return module.forward

    torch.compiler.reset()
    assert_same(torch.compile(model, backend=backend, fullgraph=True)(ids).logits, model(ids).logits)
    assert [len(fused_by(name, outcomes)) for name in ("mine", "norm", "attention")] == [1, 2, 0]


def test_bad_arguments():
    model = pair()[0]
    with pytest.raises(TypeError, match="passes takes instances"):
        optimize(model, passes=[type(MINE)])
    with pytest.raises(ValueError, match="a name of its own"):
        optimize(model, passes=[MINE, MINE])
    with pytest.raises(IndexError, match="no layer 99"):
        snapshot(model, layer=99)
    with pytest.raises(ValueError, match="after must be one of stock, attention"):
        snapshot(model, after="mine")
