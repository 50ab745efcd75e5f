import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks import models
from gptoss_compile import from_pretrained, optimize
from gptoss_compile.cli import SMALL_MODEL
from gptoss_compile.ops import mxfp4
from gptoss_compile.ops.packed import Packed
from gptoss_compile.weights.rounding import Quantizer
from helpers import DEVICE, small_stock, stock_model

pytestmark = pytest.mark.oldest
TEXT = "The zorble frobnicates every quux before the wibble is flushed to Tuesday."


def adapters(*names):
    return LoraConfig(r=8, target_modules=[], target_parameters=[f"mlp.experts.{name}" for name in names])


def tuned(size):
    """A weight that MXFP4 holds, and a change of this relative size."""
    base = models.packed(2, 256, 512, 1.0, torch.float32, DEVICE).dense()
    return base, torch.randn_like(base) * base.std() * size


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """An adapter's folder, its text, and the loss on that before and after. Stock trains it, which compiles nothing."""
    torch.manual_seed(0)
    ids = AutoTokenizer.from_pretrained(SMALL_MODEL)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    model = get_peft_model(small_stock(dtype=torch.float32), adapters("down_proj", "gate_up_proj"))
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4), []
    for _ in range(50):
        (loss := model(ids, labels=ids).loss).backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder, ids, losses[0], model(ids, labels=ids).loss.item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.quick_cases(1)
def test_a_merged_fine_tune_survives(taught, tmp_path, dtype):
    folder, ids, before, after = taught
    model = PeftModel.from_pretrained(from_pretrained(SMALL_MODEL, dtype=dtype, device_map=DEVICE), folder)
    merged = optimize(model, experts="dense").merge_and_unload()
    with pytest.warns(UserWarning, match=r"rounded to MXFP4.* (9\d|10\d)% of their change is kept"):
        optimize(merged, experts="mxfp4").save_pretrained(tmp_path)
    loss = small_stock(tmp_path, torch.float32)(ids, labels=ids).loss.item()
    assert before - after > 1 and before - loss > 0.9 * (before - after)


@pytest.mark.parametrize("size", [0.003, 0.03, 0.1, 0.2, 0.3, 1])
def test_a_change_of_any_size_is_kept(size):
    base, change = tuned(size)
    kept = ((Quantizer()(base + change).dense() - base) * change).sum() / change.square().sum()
    assert 0.93 < kept < 1.07


def test_the_largest_values_of_a_block_can_grow():
    base, _ = tuned(0)
    assert (Quantizer()(base * 1.02).dense().abs().sum() / base.abs().sum()).item() == pytest.approx(1.02, abs=1e-3)


def test_the_bytes_are_the_same_each_time_and_the_random_state_is_untouched():
    dense, results = sum(tuned(0.01)), []
    state = torch.cuda.get_rng_state if DEVICE == "cuda" else torch.get_rng_state
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = state()
        results.append(Quantizer()(dense))
        assert torch.equal(state(), before)
    assert torch.equal(results[0].blocks, results[1].blocks) and torch.equal(results[0].scales, results[1].scales)


def test_what_did_not_change_keeps_its_bytes(tmp_path):
    model = get_peft_model(from_pretrained(SMALL_MODEL, device_map=DEVICE), adapters("down_proj"))
    merged = optimize(model, experts="dense").merge_and_unload()
    changed = merged.model.layers[1].mlp.experts.down_proj.data[2, :, :50]
    changed += torch.randn_like(changed) * changed.std() / 50
    with pytest.warns(UserWarning, match="1 expert weights were rounded"):
        optimize(merged, experts="mxfp4").save_pretrained(tmp_path)
    ours, published = (load_file(f"{folder}/model.safetensors") for folder in (tmp_path, SMALL_MODEL))
    key = "model.layers.1.mlp.experts.down_proj"
    assert not torch.equal(ours[f"{key}_blocks"], published[f"{key}_blocks"])
    for part in (f"{key}_blocks", f"{key}_scales"):
        ours[part][2, :50] = published[part][2, :50]
    torch.testing.assert_close(ours, published, atol=0, rtol=0)


FAR = {
    "normal": lambda x: x,
    "bf16": lambda x: x.bfloat16(),
    "uniform": torch.rand_like,
    "heavy tails": lambda x: x**3,
    "outliers": lambda x: x * (1 + 50 * (torch.rand_like(x) < 0.02)),
    "sparse": lambda x: x * (torch.rand_like(x) < 0.3),
    "half exact": lambda x: torch.cat([x[..., :128], x[..., 128:].sign()], -1),
}


@pytest.mark.parametrize("kind", FAR)
def test_a_weight_far_from_mxfp4_is_no_worse_than_by_torchao(kind):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    dense = FAR[kind](torch.randn(2, 512, 256, device=DEVICE))
    rows = dense.mT.float().contiguous()
    scales, data = mx.to_mx(rows, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode.EVEN)
    theirs = mxfp4.unpack(
        data.view(torch.uint8).view(2, 256, 16, 16), scales.view(torch.uint8).view(2, 256, 16), rows.dtype
    )
    quantizer = Quantizer()
    error = (quantizer(dense).dense().float() - dense).norm()
    assert error <= (theirs - rows).norm() * 1.0001
    assert f"relative error of {error / rows.norm():.2%}" in quantizer.summary() and "bias" not in quantizer.summary()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_leaves_the_model_as_it_was(value):
    model = stock_model(num_hidden_layers=2)
    model.model.layers[1].mlp.experts.down_proj.data[3, 2, 1] = value
    with pytest.raises(ValueError, match="NaN, infinity"):
        optimize(model, experts="mxfp4")
    assert not any(isinstance(p, Packed) for p in model.parameters())
