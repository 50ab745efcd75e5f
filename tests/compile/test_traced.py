"""An optimized model under the user's own `torch.compile` and `torch.export`."""

import collections
import copy
import subprocess
import sys

import pytest
import torch
import transformers
from accuracy import assert_accurate
from transformers import DynamicCache, StaticCache
from transformers.models.gpt_oss import modeling_gpt_oss

from gptoss_compile import NotFusedError, optimize, report, restore
from gptoss_compile.diagnostics.accuracy import median_error
from gptoss_compile.hf.cache import Paged
from gptoss_compile.ops.packed import Packed
from helpers import (
    DEVICE,
    EXPERT_WEIGHTS,
    assert_same,
    counting_ops,
    padded,
    pair,
    tokens,
    with_lora,
)

PUBLIC = ("sink_attention", "add_rms_norm", "mxfp4_moe")
LOAD_AND_RUN = """
import torch, gptoss_compile
inputs, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(**inputs).logits, expected)
"""


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def calls(module):
    """How often a graph, with those inside it, calls each of our ops."""
    nodes = [node for inner in module.modules() if hasattr(inner, "graph") for node in inner.graph.nodes]
    return collections.Counter(str(n.target).split(".")[1] for n in nodes if str(n.target).startswith("gptoss."))


def public(module):
    return [calls(module)[name] for name in PUBLIC]


def compiled(model, then="eager", **settings):
    """The compiled model, and the graphs that its backend is given."""
    graphs = []

    def backend(module, inputs):
        graphs.append(copy.copy(module))
        return torch._dynamo.lookup_backend(then)(module, inputs)

    return torch.compile(model, backend=backend, **{"fullgraph": True} | settings), graphs


def has_square(module, length):
    values = [node.meta.get("example_value", node.meta.get("val")) for node in module.graph.nodes]
    return any(isinstance(x, torch.Tensor) and [*map(str, x.shape)].count(str(length)) > 1 for x in values)


def gradients(model, runner, **inputs):
    weights = [weight for name, weight in model.named_parameters() if weight.requires_grad and name[-5:] != "_proj"]
    loss = runner(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    return loss, *torch.autograd.grad(loss, weights)


@pytest.mark.oldest
def test_one_graph_serves_every_length_and_padding(no_grad):
    model, stock = pair()
    runner, graphs = compiled(model, dynamic=True)
    holes = padded(23, 23, 23)
    holes["attention_mask"] = (torch.rand(3, 23, device=DEVICE) < 0.7).long()
    for inputs in (padded(13, 5), padded(17, 30, 1), holes):
        assert_same(runner(**inputs, use_cache=False).logits, stock(**inputs).logits)
    assert [public(graph) for graph in graphs] == [[2, 2, 2]] and not calls(graphs[0])["_dequantize"]
    assert not report(model).misses


def test_packed_documents_stay_apart(no_grad):
    (model, stock), ids = pair(), tokens(1, 19)
    runner, graphs = compiled(model)
    positions = torch.cat([torch.arange(12), torch.arange(7)])[None].to(DEVICE)
    expected = torch.cat([stock(part).logits for part in ids.split(12, 1)], 1)
    assert_same(runner(ids, position_ids=positions, use_cache=False).logits, expected)
    assert not has_square(graphs[0], 19)


@pytest.mark.oldest
def test_the_accuracy_rule():
    (model, stock), inputs = pair(torch.bfloat16), {"input_ids": tokens(2, 150)}
    exact, (runner, graphs) = copy.deepcopy(stock).float(), compiled(model, "aot_eager")
    embeddings, found = stock.model.embed_tokens(inputs["input_ids"]).detach(), []
    for each, dtype in ((runner, torch.bfloat16), (stock, torch.bfloat16), (exact, torch.float32)):
        logits = each(inputs_embeds=(x := embeddings.to(dtype).requires_grad_()), use_cache=False).logits
        found.append((logits, *torch.autograd.grad(logits.float().logsumexp(-1).sum(), x)))
    for triple in zip(*found, strict=True):
        assert_accurate(*triple, measure=median_error)
    with torch.no_grad():
        program = torch.export.export(model, (), inputs | {"use_cache": False})
        assert_accurate(program.module()(**inputs, use_cache=False).logits, found[1][0], found[2][0], median_error)
    assert public(graphs[0]) == public(program.graph_module) == [2, 2, 2]


@pytest.mark.parametrize("kind", [DynamicCache, StaticCache])
def test_a_cache(kind, no_grad):
    (model, stock), inputs = pair(), padded(12, 7)
    runner, graphs = compiled(model)
    caches = [kind(config=model.config, **({"max_cache_len": 16} if kind is StaticCache else {})) for _ in range(2)]
    for new in (slice(0, 9), slice(9, 12)):
        step = {"input_ids": inputs["input_ids"][:, new], "attention_mask": inputs["attention_mask"][:, : new.stop]}
        assert_same(runner(**step, past_key_values=caches[0]).logits, stock(**step, past_key_values=caches[1]).logits)
    assert_same(*([(layer.keys, layer.values) for layer in cache.layers] for cache in caches))
    assert all(public(graph) == [2, 2, 2] for graph in graphs)


@pytest.mark.oldest
def test_a_cache_that_our_own_route_left_in_pages(no_grad):
    (model, stock), ids = pair(), tokens(2, 12)
    runner, graphs = compiled(lambda new, cache: (cache.get_seq_length(), model(new, past_key_values=cache).logits))
    for _ in range(2):
        model(ids[:, :10], past_key_values=(cache := DynamicCache(config=model.config)))
        assert all(isinstance(layer, Paged) for layer in cache.layers)
        assert_same(runner(ids[:, 10:11], cache), (10, stock(ids).logits[:, 10:11]))
        assert_same(model(ids[:, 11:], past_key_values=cache).logits, stock(ids).logits[:, 11:])
    assert len(graphs) == 1


@pytest.mark.oldest
@pytest.mark.slow
def test_lora_with_checkpointing_and_loss_only():
    settings = {"target_modules": ["q_proj", "o_proj"], "target_parameters": EXPERT_WEIGHTS}
    model, stock = (with_lora(each, **settings).train() for each in pair(options={"loss_only": True}))
    model.gradient_checkpointing_enable()
    (runner, graphs), inputs = compiled(model, "aot_eager"), padded(13, 9)
    assert_same(gradients(model, runner, **inputs), gradients(stock, stock, **inputs))
    found = calls(graphs[0])
    assert [found[name] for name in ("sink_attention", "add_rms_norm", "_experts", "_linear_loss")] == [2, 2, 2, 1]
    with counting_ops() as counts:
        gradients(model, runner, **inputs)
    assert counts["_sink_attention_forward"] == 4 and not counts["_dequantize"]


@pytest.mark.slow
def test_recorded_outputs():
    (model, stock), inputs = pair(), {"input_ids": tokens(2, 9), "output_router_logits": True}
    runner, graphs = compiled(model)
    assert_same(gradients(model, runner, **inputs), gradients(stock, stock, **inputs))
    assert public(graphs[0]) == [2, 2, 2]
    assert_same(*(each(**inputs, output_attentions=True).attentions for each in (runner, stock)))


def doubled(module, args, result):
    return (result[0] * 2, *result[1:]) if isinstance(result, tuple) else result * 2


@pytest.mark.oldest
def test_no_change_is_ignored(no_grad, monkeypatch):
    both, ids = pair(num_hidden_layers=1), tokens(2, 9)
    runner, graphs = compiled(both[0])

    def check(change, expected):
        for each in both:
            change(each.model.layers[0])
        for _ in range(3):  # Dynamo then skips the guards under a module whose dictionaries are as they were.
            assert_same(runner(ids, use_cache=False).logits, both[1](ids).logits)
        assert public(graphs[-1]) == expected

    check(lambda layer: None, [1, 1, 1])
    check(lambda layer: setattr(layer.self_attn, "sinks", torch.nn.Parameter(layer.self_attn.sinks + 1)), [1, 1, 1])
    assert len(graphs) == 1
    check(lambda layer: setattr(layer.mlp.experts, "limit", 0.5), [1, 1, 1])
    check(lambda layer: layer.register_forward_hook(doubled), [1, 1, 1])
    with monkeypatch.context() as patch:
        patch.setattr(modeling_gpt_oss, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
        check(lambda layer: None, [1, 0, 1])
    check(lambda layer: layer.self_attn.v_proj.register_forward_hook(doubled), [1, 0, 1])
    check(lambda layer: layer.self_attn.register_forward_hook(doubled), [0, 0, 1])
    restore(both[0])
    check(lambda layer: None, [0, 0, 0])


def test_a_change_that_the_traced_code_makes(no_grad):
    both, ids = pair(num_hidden_layers=1), tokens(2, 9)

    def run(model):
        model.model.layers[0].input_layernorm.variance_epsilon = 0.5
        return model(ids, use_cache=False).logits

    with pytest.warns(UserWarning, match="the compiled code itself changes it"):
        assert_same(compiled(run)[0](both[0]), run(both[1]))


@pytest.mark.slow
def test_a_hook_that_reads_the_mask_and_breaks_the_graph(no_grad):
    both, inputs, seen = pair(), padded(12, 5), []

    @torch.compiler.disable
    def hook(module, args, kwargs):
        seen.append(kwargs["attention_mask"].clone())

    for each in both:
        each.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
    runner, graphs = compiled(both[0], fullgraph=False)
    with pytest.warns(UserWarning, match="stock builds the masks"):
        assert_same(runner(**inputs).logits, both[1](**inputs).logits)
    assert_same(*seen)
    assert any(calls(graph)["sink_attention"] for graph in graphs)


def test_a_layer_that_is_compiled_alone(no_grad):
    (model, stock), inputs = pair(), padded(12, 5)
    model.model.layers[0].compile(backend="eager")
    assert_same(model(**inputs).logits, stock(**inputs).logits)


def test_promises_that_cannot_be_kept_raise(no_grad):
    model, ids = pair(num_hidden_layers=1, options={"invariant": True})[0], tokens(2, 9)
    with pytest.raises(NotFusedError, match="invariant=True cannot be kept"):
        torch.export.export(model, (ids,), {"use_cache": False})
    optimize(model, strict=True).model.layers[0].mlp.experts._apply_gate = lambda x: x[..., ::2]
    with pytest.raises(RuntimeError, match="would run as stock, because it has its own _apply_gate"):
        compiled(model, fullgraph=False)[0](ids)


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.quick_cases(1)
def test_export(strict, no_grad, tmp_path):
    model, stock = pair()
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=4096)}
    shapes = {"input_ids": axes, "attention_mask": axes, "use_cache": None}
    program = torch.export.export(model, (), padded(13, 5) | {"use_cache": False}, dynamic_shapes=shapes, strict=strict)
    assert public(program.graph_module) == [2, 2, 2]
    assert sum(isinstance(weight, Packed) for weight in program.state_dict.values()) == 4
    length = next(n for n in program.graph.nodes if n.name == "input_ids").meta["val"].shape[1]
    assert not has_square(program.graph_module, length)
    inputs = padded(30, 3, 17) | {"use_cache": False}
    with counting_ops() as counts:
        logits = program.module()(**inputs).logits
    assert_same([logits, model(**inputs).logits], [stock(**inputs).logits] * 2)
    assert not counts["_dequantize"]
    if not strict:
        torch.export.save(program, tmp_path / "model.pt2")
        torch.save((inputs, logits), tmp_path / "case.pt")
        run = subprocess.run([sys.executable, "-c", LOAD_AND_RUN], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr


@pytest.mark.slow
def test_aotinductor(no_grad, tmp_path):
    (model, stock), inputs = pair(num_hidden_layers=1), padded(12, 5) | {"use_cache": False, "return_dict": False}
    program = torch.export.export(model, (), inputs)
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert_same(torch._inductor.aoti_load_package(package)(**inputs)[0], stock(**inputs)[0])


@pytest.mark.oldest
def test_a_trainers_torch_compile(tmp_path):
    data = [{"input_ids": row, "labels": row, "attention_mask": row > 20} for row in tokens(4, 12).cpu()]
    settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
    settings["tf32"], curves = False, []  # A compiling trainer would turn it on for the process.
    for model, backend in zip(pair(options={"loss_only": True}), ("aot_eager", None), strict=True):
        arguments = transformers.TrainingArguments(
            tmp_path, torch_compile_backend=backend, gradient_checkpointing=True, save_strategy="no", **settings
        )
        trainer = transformers.Trainer(with_lora(model, target_modules=["q_proj"]), arguments, train_dataset=data)
        torch._dynamo.utils.counters.clear()
        trainer.train()
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0 or not backend
        assert not torch._dynamo.utils.counters["graph_break"]
        curves.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
