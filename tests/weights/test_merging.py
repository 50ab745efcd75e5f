"""Merging an adapter into packed experts, beside stock's merge into dense ones."""

from types import SimpleNamespace

import peft
import psutil
import pytest
import torch

from gptoss_compile import from_pretrained, optimize
from gptoss_compile.ops import mxfp4
from gptoss_compile.ops.packed import Packed
from helpers import DEVICE, EXPERT_WEIGHTS, assert_same, pair, tokens, with_lora

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("ignore:gptoss_compile. a write")]


def adapted(weights=EXPERT_WEIGHTS, **options):
    return [with_lora(m, target_modules=["q_proj"], target_parameters=weights) for m in pair(options=options)]


def values(model):
    return {key: x + 0 for key, x in model.state_dict().items()}


def packed(model):
    return [isinstance(p, Packed) for name, p in model.named_parameters() if name.endswith("_proj")]


@pytest.mark.cpu_build
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(
    ("weights", "stay"),
    [(EXPERT_WEIGHTS, [0, 0, 0, 0]), (["1.mlp.experts.down_proj"], [1, 1, 1, 0]), ([], [1, 1, 1, 1])],
)
def test_only_the_merged_experts_are_expanded(weights, stay, safe, tmp_path):
    model, stock = (each.merge_and_unload(safe_merge=safe) for each in adapted(weights))
    torch.testing.assert_close(values(model), stock.state_dict(), atol=0, rtol=0)
    assert packed(model) == stay and hasattr(model.config, "quantization_config") == any(stay)
    assert_same(model(ids := tokens(2, 9)).logits, stock(ids).logits)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(values(from_pretrained(tmp_path, device_map=DEVICE)), values(stock), atol=0, rtol=0)


def test_merging_in_place_and_unmerging():
    both = adapted()
    for step in ("merge_adapter", "unmerge_adapter", "unload"):
        for each in both:
            getattr(each, step)()
        torch.testing.assert_close(*map(values, both), atol=0, rtol=0)


def test_another_of_pefts_methods_merges():
    settings = {"target_modules": ["k_proj"], "feedforward_modules": [], "init_ia3_weights": False}
    both = [torch.manual_seed(0) and peft.get_peft_model(each, peft.IA3Config(**settings)) for each in pair()]
    torch.testing.assert_close(*(values(each.merge_and_unload()) for each in both), atol=0, rtol=0)


def test_a_merge_that_cannot_fit_changes_nothing(monkeypatch):
    model = adapted()[0].cpu()
    before = values(model)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2.2e6))
    with pytest.raises(MemoryError, match=r'merging into the experts needs .*experts="mxfp4"'):
        model.merge_and_unload()
    torch.testing.assert_close(values(model), before, atol=0, rtol=0)
    with pytest.warns(UserWarning, match="rounded"):
        assert all(packed(optimize(model, experts="mxfp4").merge_and_unload()))


def test_under_mxfp4_each_layer_is_rounded_before_the_next_is_expanded(monkeypatch):
    model, stock = adapted(experts="mxfp4")
    dense, expand = [], mxfp4.dequantize
    monkeypatch.setattr(mxfp4, "dequantize", lambda *args: dense.append(packed(model).count(False)) or expand(*args))
    with pytest.warns(UserWarning, match="4 expert weights were rounded"):
        merged = model.merge_and_unload()
    assert max(dense) == 1 and all(packed(merged))
    with pytest.warns(UserWarning, match="4 expert weights were rounded"):
        at_once = optimize(stock.merge_and_unload(), experts="mxfp4")
    torch.testing.assert_close(values(merged), values(at_once), atol=0, rtol=0)
