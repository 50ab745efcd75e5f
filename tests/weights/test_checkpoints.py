import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from gptoss_compile import from_pretrained, optimize, report
from gptoss_compile.cli import SMALL_MODEL
from gptoss_compile.ops.packed import Packed
from helpers import DEVICE, assert_same_logits, small_stock, tokens

FIRST = "model.layers.0.mlp.experts.down_proj"


def saved(folder):
    return {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SMALL_MODEL, tmp_path / "model")


@pytest.mark.cpu_build
@pytest.mark.oldest
def test_load_run_save_sharded_and_load_again(tmp_path):
    model = from_pretrained(SMALL_MODEL, device_map=DEVICE, local_files_only=True)
    assert isinstance(model.get_parameter(FIRST), Packed) and model.dtype == torch.bfloat16
    model.generate(tokens(1, 3), max_new_tokens=2)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    torch.testing.assert_close(saved(tmp_path), saved(SMALL_MODEL), atol=0, rtol=0)
    configs = [json.loads(Path(folder, "config.json").read_text()) for folder in (tmp_path, SMALL_MODEL)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]
    again = from_pretrained(tmp_path, device_map=DEVICE).float()
    assert_same_logits(again, small_stock(tmp_path, torch.float32), input_ids=tokens(2, 40))


@pytest.mark.parametrize("experts", ["auto", "dense"])
def test_stock_dequantizes_then_we_save_and_stock_reloads(tmp_path, experts):
    optimize(small_stock(), experts=experts).save_pretrained(tmp_path)
    assert (f"{FIRST}_blocks" in saved(tmp_path)) == (experts == "auto")
    reloaded = small_stock(tmp_path) if experts == "auto" else AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(reloaded.state_dict(), small_stock().state_dict(), atol=0, rtol=0)
    assert isinstance(from_pretrained(tmp_path).get_parameter(FIRST), Packed)


def test_transformers_arguments_pass_through():
    model, info = from_pretrained(
        SMALL_MODEL, dtype=torch.float32, sliding_window=5, attn_implementation="flash_attention_3",
        experts="dense", output_loading_info=True,
    )  # fmt: skip
    weight = model.get_parameter(FIRST)
    assert (type(weight), weight.dtype, weight.requires_grad) == (torch.nn.Parameter, torch.float32, True)
    assert model.config.sliding_window == 5 and not info["missing_keys"]


def test_truncated_file(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(OSError, match="truncated or damaged"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (f"{FIRST}_scales", lambda x: x[:, :, 1:].clone(), r"down_proj_scales has the shape \(8, 192, 4\)"),
        ("model.norm.weight", lambda x: x[1:].clone(), r"norm.weight has the shape \(191,\)"),
        (f"{FIRST}_blocks", None, "lacks 1 of the model's weights, such as .*down_proj_blocks"),
    ],
)
def test_wrong_tensors(folder, key, change, message):
    state = {name: value.clone() for name, value in saved(folder).items()}
    if value := change and [change(state[key])]:
        state[key] = value[0]
    else:
        del state[key]
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def test_another_architecture(tmp_path):
    LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="its model type is 'llama'"):
        from_pretrained(tmp_path)


@pytest.mark.slow
def test_one_layer_offloaded():
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0 if DEVICE == "cuda" else "cpu"
    )
    places |= {f"model.layers.{layer}": "disk" if layer == 2 else places["lm_head"] for layer in range(4)}
    model, stock, ids = (
        from_pretrained(SMALL_MODEL, device_map=places, dtype=torch.float32),
        small_stock(dtype=torch.float32),
        tokens(2, 9),
    )
    assert_same_logits(model, stock, ["attention", "experts"], input_ids=ids)
    assert {miss.reason for miss in report(model).misses} == {"it has a wrapped forward"}
    assert torch.equal(*(m.generate(ids, max_new_tokens=4, do_sample=False) for m in (model, stock)))
    assert report(model).loop == "the fast loop, calling the model, since the model has a wrapped forward"
