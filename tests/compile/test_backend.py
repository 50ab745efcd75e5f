"""`torch.compile(backend="gptoss")`, through Inductor."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gptoss_compile
from gptoss_compile.compile import backend
from helpers import assert_same, assert_same_logits, counting_ops, padded, stock_model, tokens

TRAINING_STEP = """
import json, sys, torch
from torch._dynamo.utils import counters
import gptoss_compile

def block(q, sinks):
    return torch.ops.gptoss.sink_attention(q.sin(), q, q, sinks).exp().square().sum()

for name in sys.argv[1:]:
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    q, sinks = torch.randn(1, 2, 5, 16, requires_grad=True), torch.randn(2)
    torch._functorch.config.donated_buffer = name != "kept"
    loss = (block if name == "eager" else torch.compile(block, backend="gptoss"))(q, sinks)
    for _ in range(2 if name == "kept" else 1):
        [gradient] = torch.autograd.grad(loss, q, retain_graph=name == "kept")
    print(json.dumps({"gradient": gradient.flatten().tolist(), "hit": counters["inductor"]["fxgraph_cache_hit"] > 0}))
"""


@pytest.fixture
def model():
    torch.compiler.reset()
    model = stock_model(num_hidden_layers=1)
    model.set_experts_implementation("batched_mm")
    return model


@pytest.mark.oldest
def test_a_forward_with_padding(model):
    assert_same_logits(
        torch.compile(model, backend="gptoss", fullgraph=True), model, ("attention", "norm"), **padded(9, 4)
    )


@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
@pytest.mark.slow
def test_gradients_under_checkpointing(model, monkeypatch):
    """Without this setting, stock's own checkpointing breaks the graph after transformers 5.17."""
    model.train().gradient_checkpointing_enable()
    ids, sinks, found = tokens(2, 9), model.model.layers[0].self_attn.sinks, []
    for runner in (model, torch.compile(model, backend="gptoss")):
        with counting_ops() as counts:
            found += torch.autograd.grad(runner(ids, labels=ids, use_cache=False).loss, sinks)
    assert_same(*found)
    assert counts["_sink_attention_backward"]


def add_and_norm(x):
    return torch.ops.gptoss.add_rms_norm(x, x, x[0], 1e-5)[0]


@pytest.mark.oldest
def test_the_mode_and_options_reach_inductor():
    torch.compiler.reset()
    x, seen = torch.randn(3, 8), []
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(torch._inductor.config.max_autotune)}
    assert_same(torch.compile(add_and_norm, backend="gptoss", options=options)(x), add_and_norm(x))
    with torch._inductor.config.patch(options):
        assert_same(torch.compile(add_and_norm, backend="gptoss", mode="max-autotune")(x), add_and_norm(x))
    assert seen == [False, True]


@pytest.mark.oldest
@pytest.mark.parametrize("settings", [{"mode": "fastest"}, {"options": {"fastest": True}}])
def test_an_unknown_mode_or_option_is_an_error(settings):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"(Unrecognized mode=|Unexpected optimization option )fastest"):
        torch.compile(add_and_norm, backend="gptoss", **settings)(torch.randn(3, 8))


def test_a_failure_of_inductor_falls_back(model, monkeypatch):
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="Inductor failed"):
        assert_same_logits(
            torch.compile(model, backend=backend.gptoss), model, ("attention", "norm"), input_ids=tokens(2, 9)
        )


@pytest.mark.slow
def test_processes_that_share_a_compile_cache(tmp_path):
    package = shutil.copytree(Path(gptoss_compile.__file__).parent, tmp_path / "gptoss_compile")
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}

    def process(*names):
        command = [sys.executable, "-c", TRAINING_STEP, *names]
        run = subprocess.run(command, cwd=tmp_path, env=os.environ | caches, capture_output=True)
        assert run.returncode == 0, run.stderr.decode()
        return [json.loads(line) for line in run.stdout.splitlines()]

    eager, first, again, kept = process("eager", "donated", "donated", "kept")
    assert [each["hit"] for each in (first, again, kept)] == [False, True, False]
    for each in (first, again, kept):
        assert each["gradient"] == pytest.approx(eager["gradient"], rel=1e-3, abs=1e-4)
    source = package / "ops/attention/__init__.py"
    source.write_text(source.read_text().replace("= gradients(d_out,", "= gradients(2 * d_out,"))
    [edited] = process("donated")
    assert edited["gradient"] == pytest.approx([2 * value for value in first["gradient"]], rel=1e-3, abs=1e-4)
