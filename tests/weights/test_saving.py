"""Each way of saving writes a model, or a part of one, and reads it into another."""

import copy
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

from benchmarks import models
from gptoss_compile import from_pretrained, optimize
from gptoss_compile.ops.packed import Packed
from helpers import DEVICE

pytestmark = pytest.mark.oldest


def packed_model():
    return optimize(models.build("tiny", DEVICE, num_hidden_layers=2))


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
    with pytest.raises(RuntimeError, match="save_pretrained"):
        safetensors.save_file(dict(packed_model().named_parameters()), tmp_path / "saved")


def test_pruned_experts_are_saved_packed(tmp_path):
    model = packed_model()
    for layer in model.model.layers:
        for weight in layer.mlp.parameters():
            weight.data = weight.data[1:6]
    model.config.num_local_experts = 5
    model.save_pretrained(tmp_path)
    assert_holds(from_pretrained(tmp_path, device_map=DEVICE), values(model))


def test_a_state_dict_that_mxfp4_cannot_hold_is_refused():
    experts = PARTS["experts"](packed_model())
    expected = values(experts)
    with pytest.raises(RuntimeError, match='experts="dense"'):
        experts.load_state_dict(expected | {"down_proj": expected["down_proj"] * 0.9})
    assert_holds(experts, expected)
