"""Each way of saving writes a model, or a part of one, and reads it into another."""

import copy
import ctypes
import errno
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch as safetensors
import torch
import torch.distributed.checkpoint as distributed
from accelerate import Accelerator, load_checkpoint_in_model
from accelerate.state import AcceleratorState
from huggingface_hub import load_torch_model, save_torch_model
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils
from transformers.quantizers.quantizers_utils import should_convert_module

from benchmarks import models
from gptoss_compile import from_pretrained, optimize, restore
from gptoss_compile.ops.packed import Packed
from helpers import DEVICE, small_stock

pytestmark = pytest.mark.oldest
CONFIGS = ("alone.json", "config.json")


def packed_model():
    return optimize(models.build("tiny", DEVICE, num_hidden_layers=2))


def dense(model):
    return optimize(model, experts="dense")


def values(module):
    return {key: x.dense() if isinstance(x, Packed) else x.clone() for key, x in module.state_dict().items()}


def assert_holds(module, expected):
    torch.testing.assert_close(values(module), expected, atol=0, rtol=0)
    assert all(isinstance(p, Packed) for name, p in module.named_parameters() if name.endswith("_proj"))


@pytest.fixture
def accelerator():
    yield Accelerator()
    AcceleratorState._reset_state(True)


def by_torch(source, target, path):
    torch.save(source.state_dict(), path)
    target.load_state_dict(torch.load(path))


def by_torch_mapped_and_assigned(source, target, path):
    torch.save(source.state_dict(), path)
    target.load_state_dict(torch.load(path, map_location="cpu", mmap=True), assign=True)
    target.to(DEVICE)


def by_named_parameters(source, target, path):
    torch.save(dict(source.named_parameters()), path)
    target.load_state_dict(torch.load(path))


def by_pickle(source, target, path):
    target.load_state_dict(pickle.loads(pickle.dumps(source.state_dict())))


def by_safetensors_file(source, target, path):
    safetensors.save_file(source.state_dict(), path)
    target.load_state_dict(safetensors.load_file(path))


def by_safetensors_bytes(source, target, path):
    target.load_state_dict(safetensors.load(safetensors.save(source.state_dict())))


def by_safetensors_model(source, target, path):
    safetensors.save_model(source, path)
    safetensors.load_model(target, path)


def by_the_hub_library(source, target, path):
    path.mkdir()
    save_torch_model(source, path)
    load_torch_model(target, path)


def by_distributed_checkpoint(source, target, path):
    distributed.save(source.state_dict(), checkpoint_id=path)
    distributed.load(target.state_dict(), checkpoint_id=path)


PARTS = {"model": lambda model: model, "experts": lambda model: model.model.layers[1].mlp.experts}


@pytest.mark.cpu_build
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("way", [way for name, way in dict(globals()).items() if name.startswith("by_")])
def test_round_trip(way, part, tmp_path):
    source, target = (PARTS[part](packed_model()) for _ in range(2))
    expected = values(source)
    way(source, target, tmp_path / "saved")
    assert_holds(target, expected)
    assert_holds(source, expected)


def test_a_state_dict_has_stock_keys_stays_small_and_loads_into_stock(tmp_path):
    model, stock = packed_model(), models.expanded(models.build("tiny", DEVICE, num_hidden_layers=2))
    by_torch(model, stock, tmp_path / "saved")
    torch.testing.assert_close(stock.state_dict(), values(model), atol=0, rtol=0)
    assert sum(isinstance(x, Packed) for x in torch.load(tmp_path / "saved").values()) == 4


def test_a_new_process_opens_a_state_dict_of_the_first_release():
    path = Path(__file__).parents[1] / "compatibility/format-1/state_dict.pt"
    program = "import sys, gptoss_compile, torch; print(*{type(x).__name__ for x in torch.load(sys.argv[1]).values()})"
    printed = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True).stdout
    assert set(printed.split()) == {"Packed", "Tensor"}


def reloaded(module, path):
    torch.save(module, path)
    return torch.load(path, weights_only=False)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("copied", [lambda module, _: copy.deepcopy(module), reloaded], ids=["deepcopy", "pickle"])
def test_a_copy_is_packed_and_its_own(copied, part, tmp_path):
    source = PARTS[part](packed_model())
    twin, expected = copied(source, tmp_path / "saved"), values(source)
    assert_holds(twin, expected)
    for weight in twin.float().parameters():
        weight.data[0].zero_()
        assert weight.dtype == torch.float32 and not weight[0].any()
    assert_holds(source, expected)


@pytest.mark.parametrize("safe", [True, False])
def test_accelerate_saves_and_loads_its_state_with_lora(accelerator, safe, tmp_path):
    adapters = LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    model = get_peft_model(packed_model(), adapters)
    model, _ = accelerator.prepare(model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]))
    expected = values(model)
    accelerator.save_state(tmp_path, safe_serialization=safe)
    for weight in model.parameters():
        weight.data.zero_()
    accelerator.load_state(tmp_path)
    assert_holds(model, expected)


def test_accelerate_saves_a_model(accelerator, tmp_path):
    source, target = packed_model(), models.expanded(packed_model())
    accelerator.save_model(source, tmp_path, max_shard_size="200KB")
    load_checkpoint_in_model(target, str(tmp_path))
    torch.testing.assert_close(target.to(DEVICE).state_dict(), values(source), atol=0, rtol=0)


def test_the_backbone_alone(tmp_path):
    backbone = packed_model().model
    backbone.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path, device_map=DEVICE)
    assert type(again) is type(backbone)
    assert_holds(again, values(backbone))


@pytest.mark.skipif(DEVICE != "cpu", reason="from a card, safetensors saves a copy")
def test_safetensors_says_what_to_call_for_bare_parameters(tmp_path):
    with pytest.raises(ctypes.ArgumentError, match="save_pretrained"):
        safetensors.save_file(dict(packed_model().named_parameters()), tmp_path / "saved")


def test_pruned_experts_are_saved_packed(tmp_path):
    model = packed_model()
    for layer in model.model.layers:
        for weight in layer.mlp.parameters():
            weight.data = weight.data[1:6]
    model.config.num_local_experts = 5
    model.save_pretrained(tmp_path)
    assert_holds(from_pretrained(tmp_path, device_map=DEVICE), values(model))


def test_a_state_dict_that_mxfp4_cannot_hold_expands_only_its_weight():
    experts = PARTS["experts"](packed_model())
    expected = values(experts) | {"down_proj": experts.down_proj * 0.9}
    with pytest.warns(UserWarning, match="expanded"):
        experts.load_state_dict(expected)
    torch.testing.assert_close(values(experts), expected, atol=0, rtol=0)
    assert isinstance(experts.gate_up_proj, Packed)


def test_an_address_is_the_same_for_whoever_asks():
    weight = packed_model().state_dict()["model.layers.0.mlp.experts.down_proj"].cpu()
    answers = {eval("weight.data_ptr()", {"__name__": name, "weight": weight}) for name in ("safetensors", "user")}
    assert len(answers) == 1


def assert_loads(folder, model):
    """In stock and here."""
    expected = {key: x.float() for key, x in values(model).items()}
    is_packed = "mxfp4" in (folder / "config.json").read_text()
    for again in (
        (small_stock if is_packed else AutoModelForCausalLM.from_pretrained)(folder),
        from_pretrained(folder),
    ):
        torch.testing.assert_close(
            {k: x.to(DEVICE).float() for k, x in values(again).items()}, expected, atol=0, rtol=0
        )


@pytest.mark.cpu_build
def test_the_config_tells_the_truth_wherever_it_is_written(tmp_path):
    model = packed_model()
    for change, packed in ((optimize, True), (restore, False), (optimize, True), (dense, False)):
        change(model).config.to_json_file(tmp_path / "alone.json")
        model.save_pretrained(tmp_path)
        model.config.save_pretrained(tmp_path)
        assert all(("mxfp4" in file.read_text()) == packed for file in map(tmp_path.joinpath, CONFIGS))
        if change is not restore:
            assert_loads(tmp_path, model)


@pytest.mark.filterwarnings("ignore:gptoss_compile")
@pytest.mark.parametrize("names", [["down_proj"], ["down_proj", "gate_up_proj"]])
def test_layers_that_differ_save_and_load_whole(names, tmp_path):
    model = packed_model()
    for name in names:
        getattr(PARTS["experts"](model), name).data += 0.01
    model.save_pretrained(tmp_path)
    assert_loads(tmp_path, model)
    skipped = AutoConfig.from_pretrained(tmp_path).quantization_config["modules_to_not_convert"]
    assert [should_convert_module(f"model.layers.{n}.mlp.experts", skipped) for n in (0, 1, 10)] == [True, False, True]
    again = from_pretrained(tmp_path)
    assert [isinstance(p, Packed) for name, p in again.named_parameters() if name.endswith("_proj")] == [1, 1, 0, 0]


@pytest.mark.filterwarnings("ignore:gptoss_compile")
def test_the_config_follows_a_write_and_a_cast():
    model = packed_model()
    before = (weight := PARTS["experts"](model).down_proj).data.clone()
    weight.data += 0.01
    assert model.config.to_dict()["quantization_config"]["modules_to_not_convert"][-1] == "model.layers.1.mlp"
    weight.data = before
    assert model.config.to_dict()["quantization_config"]["modules_to_not_convert"][-1] == "lm_head"
    assert "mxfp4" not in model.to(torch.float8_e4m3fn).config.to_json_string()


@pytest.mark.parametrize("size", ["100KB", "1GB"])
def test_a_save_that_fails_leaves_the_old_checkpoint_whole(size, tmp_path, monkeypatch):
    packed_model().save_pretrained(tmp_path, max_shard_size="200KB")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def filling_the_disk(tensors, file, **_):
        Path(file).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(modeling_utils, "safe_save_file", filling_the_disk)
    with pytest.raises(OSError, match="No space"):
        dense(packed_model()).save_pretrained(tmp_path, max_shard_size=size)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("sizes", [("1GB", "200KB"), ("200KB", "1GB"), ("100KB", "200KB")])
def test_a_save_leaves_no_stale_weights(sizes, tmp_path):
    folder, others = tmp_path / "used", {"tokenizer.json", "adapter_model.safetensors", "model.other.safetensors"}
    packed_model().save_pretrained(folder, max_shard_size=sizes[0])
    for name in (*others, "pytorch_model.bin"):
        (folder / name).touch()
    model = packed_model()
    for each in (folder, tmp_path / "new"):
        model.save_pretrained(each, max_shard_size=sizes[1])
    assert set(os.listdir(folder)) == set(os.listdir(tmp_path / "new")) | others
    assert_loads(folder, model)


def test_a_model_is_saved_onto_the_files_that_it_maps(tmp_path):
    packed_model().save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device_map=DEVICE)
    model.model.layers[0].mlp.experts.down_proj.data[1] = 0
    model.save_pretrained(tmp_path)
    assert_loads(tmp_path, model)


@pytest.mark.parametrize("size", ["1GB", "10KB"])
def test_a_trainer_can_load_what_save_pretrained_wrote(size, tmp_path):
    source, target = packed_model(), packed_model()
    source.save_pretrained(tmp_path, max_shard_size=size)
    for file in tmp_path.glob("*.safetensors"):
        assert not target.load_state_dict(safetensors.load_file(file), strict=size == "1GB").unexpected_keys
    assert_holds(target, values(source))
