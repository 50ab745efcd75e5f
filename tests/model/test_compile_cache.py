import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gptoss_compile

TRAINING_STEP = """
import json, sys, torch
from torch._dynamo.utils import counters
from transformers import GptOssModel
import gptoss_compile
from helpers import counting_ops, stock_model, tokens

for kind in sys.argv[1:]:
    torch.compiler.reset()
    torch.manual_seed(0)
    model = stock_model(kind=GptOssModel, num_hidden_layers=1).requires_grad_(False)
    model.set_experts_implementation("batched_mm")
    ids, sinks = tokens(2, 9), model.layers[0].self_attn.sinks.requires_grad_()
    runner = torch.compile(model) if kind == "plain" else gptoss_compile.optimize(model)
    counters.clear()
    for _ in range(2):
        with counting_ops() as counts:
            [gradient] = torch.autograd.grad(runner(ids, use_cache=False)[0][..., 0].sum(), sinks)
    sites = [] if kind == "plain" else gptoss_compile.report(model).sites
    fused, hit = sum(site.status == "fused" for site in sites), counters["inductor"]["fxgraph_cache_hit"] > 0
    print(json.dumps({"gradient": gradient.tolist(), "ops": counts, "fused": fused, "hit": hit}))
"""


@pytest.mark.slow
def test_processes_that_share_a_compile_cache(tmp_path):
    package = tmp_path / "gptoss_compile"
    for part, target in ((gptoss_compile, ""), (gptoss_compile.ops, "ops"), (gptoss_compile.passes, "passes")):
        shutil.copytree(part.__path__[0], package / target, dirs_exist_ok=True)
    path = os.pathsep.join([*map(str, Path(__file__).parents[1:3]), os.environ.get("PYTHONPATH", "")])

    def process(*kinds):
        command = [sys.executable, "-c", TRAINING_STEP, *kinds]
        run = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
        assert run.returncode == 0, run.stderr.decode()
        return [json.loads(line) for line in run.stdout.splitlines()]

    first, again = process("ours", "ours")
    assert again == first | {"hit": True} and first["fused"] == 4 and first["ops"]["_sink_attention_backward"]
    source = package / "ops/sink_attention/__init__.py"
    source.write_text(source.read_text().replace("return *_backward(d_out,", "return *_backward(2 * d_out,"))
    [edited], [plain] = process("ours"), process("plain")
    assert edited["gradient"] == pytest.approx([2 * value for value in first["gradient"]], rel=1e-4)
    assert not plain["ops"] and plain["gradient"] == pytest.approx(first["gradient"], rel=1e-3)
