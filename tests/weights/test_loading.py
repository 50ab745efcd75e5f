"""Which class is loaded, where it goes, and what becomes of stock's Hub kernels."""

import functools
import json
import shutil
import weakref
from types import MethodType

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    GptOssForCausalLM,
    GptOssForSequenceClassification,
    GptOssForTokenClassification,
    PreTrainedModel,
    core_model_loading,
)
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts, GptOssRMSNorm

from gptoss_compile import from_pretrained, optimize
from gptoss_compile.cli import SMALL_MODEL, main
from gptoss_compile.ops.packed import Packed
from gptoss_compile.weights import loading, placing, revisions
from helpers import DEVICE, EXPERT_WEIGHTS, assert_same, assert_same_logits, small_stock, stock_model, tokens, with_lora

pytestmark = pytest.mark.oldest
FIRST = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        (lambda: {"num_labels": 3}, GptOssForSequenceClassification),
        (lambda: {"id2label": dict(enumerate("abc"))}, GptOssForSequenceClassification),
        (lambda: {"config": AutoConfig.from_pretrained(SMALL_MODEL, num_labels=3)}, GptOssForSequenceClassification),
        (lambda: {"num_labels": 3, "architectures": ["GptOssForTokenClassification"]}, GptOssForTokenClassification),
    ],
)
def test_labels_give_a_classifier_that_saves_and_loads(arguments, kind, tmp_path):
    model = from_pretrained(SMALL_MODEL, **arguments())
    assert len(model.score.weight) == 3 and model.score.weight.requires_grad and 0.01 < model.score.weight.std() < 0.03
    model.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path)
    for each in (model, again):
        assert type(each) is kind and isinstance(each.get_parameter(FIRST), Packed)
        assert torch.equal(each.get_parameter(FIRST).dense(), small_stock().get_parameter(FIRST).cpu())
    assert torch.equal(again.score.weight, model.score.weight)


def test_a_classifier_that_stock_saved(tmp_path):
    stock, ids = stock_model(kind=GptOssForSequenceClassification, num_labels=3, num_hidden_layers=1), tokens(2, 9)
    stock.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device_map=DEVICE)
    assert isinstance(model.get_parameter(FIRST), Packed)
    with torch.no_grad():
        assert_same(model(ids).logits, stock(ids).logits)
    with pytest.raises(ValueError, match=r"score\.weight has the shape \(3, "):
        from_pretrained(tmp_path, num_labels=5)
    assert len(from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True).score.weight) == 5


def test_explain_takes_a_config_without_mxfp4(tmp_path, capsys):
    stock_model(num_hidden_layers=1).config.save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path)]) == 0
    assert "attention" in capsys.readouterr().out


def test_bad_sources_and_settings_are_named():
    with pytest.raises(FileNotFoundError, match=r"there is no folder \./nope"):
        from_pretrained("./nope")
    with pytest.raises(ValueError, match=r"num_experts_per_tok is 9, but .* has 8 experts"):
        from_pretrained(SMALL_MODEL, num_experts_per_tok=9)


@pytest.fixture
def maps(monkeypatch):
    """Gives the map that "auto" chooses for devices with so many MB. They are made up, so it is not followed."""
    noted, stock = [], GptOssForCausalLM.from_pretrained

    def noting(*args, device_map=None, **kwargs):
        noted.append(device_map)
        return stock(*args, **kwargs)

    def chosen(source, free, **arguments):
        monkeypatch.setattr(placing, "get_max_memory", lambda _: {name: size * 1e6 for name, size in free.items()})
        from_pretrained(source, device_map="auto", **arguments)
        return noted.pop()

    monkeypatch.setattr(GptOssForCausalLM, "from_pretrained", noting)
    monkeypatch.setattr(placing, "WORKING", 1e6)
    monkeypatch.setattr(placing, "_allowed", lambda card: 1e12)
    return chosen


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The small model, with a config that has the published one's fields, and expanded to bf16."""
    published = shutil.copytree(SMALL_MODEL, tmp_path_factory.mktemp("published"), dirs_exist_ok=True)
    config = json.loads((published / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config = {name: value for name, value in config.items() if "dtype" not in name}
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "transformers_version": "4.55.0.dev0"}
    config |= {"experts_per_token": config["num_experts_per_tok"], "initial_context_length": 4096, "swiglu_limit": 7.0}
    (published / "config.json").write_text(json.dumps(config))
    small_stock().save_pretrained(bf16 := tmp_path_factory.mktemp("bf16"), save_original_format=False)
    return {"small": SMALL_MODEL, "published": published, "bf16": bf16}


@pytest.mark.parametrize("source", ["small", "published", "bf16"])
@pytest.mark.parametrize(
    ("free", "arguments", "expected"),
    [
        ((5.5, 6), {}, {"": 0}),
        ((1, 6), {}, {"": 1}),
        ((4, 4), {}, "auto"),
        ((6, 6), {"experts": "dense"}, "auto"),
        ((6, 60), {"experts": "dense", "dtype": "float32"}, {"": 1}),
    ],
)
def test_auto_takes_one_card_if_one_has_room(maps, sources, source, free, arguments, expected):
    """The small model takes 4.4 MB packed."""
    assert maps(sources[source], dict(enumerate(free)), **arguments) == expected


def test_auto_takes_the_cpu_on_apple_silicon(maps):
    assert maps(SMALL_MODEL, {"mps": 100}) == "cpu"


@pytest.mark.cpu_build
@pytest.mark.parametrize("source", ["published", "bf16"])
def test_no_two_expert_weights_are_dense_at_once(sources, source, monkeypatch):
    most, stock = [], core_model_loading.set_param_for_module

    def counting(model, *args):
        stock(model, *args)
        weights = [p for name, p in model.named_parameters() if name.endswith("_proj") and not p.is_meta]
        most.append(sum(not isinstance(p, Packed) for p in weights))

    expected = small_stock().state_dict()
    monkeypatch.setattr(core_model_loading, "set_param_for_module", counting)
    model = from_pretrained(sources[source], device_map=DEVICE)
    assert max(most) == 0 and [*model.state_dict()] == [*expected]
    torch.testing.assert_close({key: x + 0 for key, x in model.state_dict().items()}, expected, atol=0, rtol=0)


def test_a_dense_checkpoint_is_rounded_as_it_loads_only_on_request(maps, tmp_path):
    stock = small_stock()
    stock.get_parameter(FIRST).data += 0.001
    stock.save_pretrained(tmp_path, save_original_format=False)
    assert maps(tmp_path, {0: 5.5, 1: 60}) == {"": 1}
    with pytest.warns(UserWarning, match="1 expert weights were rounded"):
        assert maps(tmp_path, {0: 5.5, 1: 60}, experts="mxfp4") == {"": 0}


@pytest.mark.parametrize("source", ["published", "bf16"])
def test_a_subfolder_and_the_config_of_any_model(sources, source, tmp_path):
    expected = small_stock().get_parameter(FIRST).cpu()
    shutil.copytree(sources[source], tmp_path / "inner")
    configs = [None, small_stock().config, from_pretrained(SMALL_MODEL).config, AutoConfig.from_pretrained(SMALL_MODEL)]
    for config in configs:
        assert torch.equal(from_pretrained(tmp_path, subfolder="inner", config=config).get_parameter(FIRST), expected)
    assert from_pretrained(SMALL_MODEL, config=str(tmp_path / "inner/config.json")).config.num_hidden_layers == 4


@pytest.mark.cpu_build
@pytest.mark.parametrize("beside_weights", [False, True])
def test_the_folder_that_lora_training_saves(beside_weights, tmp_path):
    trained = with_lora(small_stock(dtype=torch.float32), target_modules=["q_proj"], target_parameters=EXPERT_WEIGHTS)
    trained.save_pretrained(tmp_path)
    if beside_weights:
        shutil.copytree(SMALL_MODEL, tmp_path, dirs_exist_ok=True)
    model = from_pretrained(tmp_path, dtype=torch.float32, device_map=DEVICE)
    assert_same_logits(model, trained.eval(), input_ids=tokens(2, 9))
    model.save_pretrained(tmp_path / "again")
    saved = [load_file(folder / "adapter_model.safetensors") for folder in (tmp_path / "again", tmp_path)]
    torch.testing.assert_close(*saved, atol=0, rtol=0)


def test_the_memory_footprint_is_the_bytes_held():
    model, held = from_pretrained(SMALL_MODEL), load_file(f"{SMALL_MODEL}/model.safetensors")
    assert model.get_memory_footprint(return_buffers=False) == sum(x.nbytes for x in held.values())
    assert model.get_memory_footprint() - model.model.get_memory_footprint() == model.lm_head.weight.nbytes
    assert optimize(model, experts="dense").get_memory_footprint(False) == small_stock().get_memory_footprint(False)


@pytest.mark.filterwarnings("ignore:Attempting to save")
@pytest.mark.parametrize("source", ["published", "bf16"])
def test_a_layer_that_accelerate_offloads_is_saved(sources, source, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    places |= {f"model.layers.{layer}": "disk" if layer == 2 else "cpu" for layer in range(4)}
    from_pretrained(sources[source], device_map=places, offload_folder=tmp_path / "disk").save_pretrained(tmp_path)
    torch.testing.assert_close(small_stock(tmp_path).state_dict(), small_stock().state_dict(), atol=0, rtol=0)


def test_auto_on_this_machine():
    assert {p.device.type for p in from_pretrained(SMALL_MODEL, device_map="auto").parameters()} == {DEVICE}
    assert from_pretrained(SMALL_MODEL, device_map="auto", max_memory={"cpu": "1GB"}).device.type == "cpu"


@pytest.mark.parametrize("arguments", [{}, {"use_kernels": True}])
def test_loading_asks_for_no_hub_kernels(monkeypatch, arguments):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, wanted, *rest: asked.append(wanted))
    from_pretrained(SMALL_MODEL, device_map=DEVICE, **arguments).train()
    assert asked == [False]


@pytest.mark.gpu
def test_loading_onto_a_card_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = from_pretrained(SMALL_MODEL, device_map="cuda").train()
    assert model.device.type == "cuda" and not model.use_kernels


def test_hub_kernels_are_undone(monkeypatch):
    """They cannot be fetched offline, so this binds a forward as the `kernels` package does."""
    model, ids = stock_model(num_hidden_layers=1), tokens(1, 4)
    expected, attention = model(ids).logits, model.model.layers[0].self_attn
    if hasattr(model, "reset_kernels"):
        pytest.importorskip("kernels")
        (module,) = attention._kernel_funcs.values()
        module.forward = MethodType(lambda _, q, k, *rest: (q, k), module)
    else:
        monkeypatch.setattr(GptOssRMSNorm, "kernel_layer_name", "RMSNorm", raising=False)
        model.model.norm.forward = MethodType(lambda _, x: x, model.model.norm)
    model._use_kernels = True
    attention.o_proj.forward = own = functools.partial(attention.o_proj.forward)
    assert not torch.equal(model(ids).logits, expected)
    loading.reset_kernels(model)
    assert torch.equal(model.train().eval()(ids).logits, expected)
    assert not model.use_kernels and attention.o_proj.forward is own


def on_hub_kernels(folder, name):
    """Stock's module for them, put in place by hand."""
    model = small_stock(folder)
    for layer in model.model.layers:
        experts = Mxfp4GptOssExperts(model.config).to(DEVICE)
        experts.down_proj_bias.data.copy_(layer.mlp.experts.down_proj_bias)
        experts.gate_up_proj_bias.data.copy_(layer.mlp.experts.gate_up_proj_bias)
        layer.mlp.experts = experts
    model.config._name_or_path = name
    return model


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Adds a revision of some/model to a cache of the Hub, with one tensor changed. `main` is the latest."""
    monkeypatch.setattr(revisions, "scan_cache_dir", lambda: huggingface_hub.scan_cache_dir(tmp_path))
    repo = tmp_path / "models--some--model"

    def add(digit, key):
        folder = shutil.copytree(SMALL_MODEL, repo / "snapshots" / (digit * 40))
        state = load_file(f"{SMALL_MODEL}/model.safetensors")
        save_file(state | {key: state[key] + int(digit)}, folder / "model.safetensors", {"format": "pt"})
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs/main").write_text(folder.name)
        return folder

    return add


def assert_reread(model, folder):
    ours = {key: x.dense() if isinstance(x, Packed) else x for key, x in optimize(model).state_dict().items()}
    torch.testing.assert_close(ours, small_stock(folder).state_dict(), atol=0, rtol=0)
    assert isinstance(model.get_parameter(FIRST), Packed)


def assert_refused(model, cause):
    with pytest.raises(ValueError, match=rf"{cause}.*gptoss_compile\.from_pretrained"):
        optimize(model)
    assert all(isinstance(layer.mlp.experts, Mxfp4GptOssExperts) for layer in model.model.layers)


def test_experts_are_reread_from_the_revision_that_was_loaded(cached):
    loaded, _ = cached("1", f"{FIRST}_bias"), cached("2", f"{FIRST}_bias")
    assert_reread(on_hub_kernels(loaded, "some/model"), loaded)


def test_revisions_that_only_the_commit_tells_apart(cached):
    loaded, _ = cached("1", f"{FIRST}_scales"), cached("2", f"{FIRST}_scales")
    model = on_hub_kernels(loaded, "some/model")
    model.config._commit_hash = None
    assert_refused(model, "several cached revisions")
    model.config._commit_hash = loaded.name
    assert_reread(model, loaded)


def test_a_checkpoint_that_is_gone_or_has_changed(cached):
    assert_refused(on_hub_kernels(SMALL_MODEL, "/no/such/folder"), "neither a folder nor")
    assert_refused(on_hub_kernels(SMALL_MODEL, str(cached("1", f"{FIRST}_bias"))), "other biases")


def test_each_layer_is_freed_before_its_experts_reach_the_device(monkeypatch):
    model, alive, move = on_hub_kernels(SMALL_MODEL, SMALL_MODEL), [], GptOssExperts.to
    earlier = [weakref.ref(layer.mlp.experts.down_proj) for layer in model.model.layers]

    def counting(self, device):
        alive.append(sum(weight() is not None for weight in earlier))
        return move(self, device)

    monkeypatch.setattr(GptOssExperts, "to", counting)
    assert_reread(model, SMALL_MODEL)
    assert alive == [3, 2, 1, 0]
