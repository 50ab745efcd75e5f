"""A program written against the first release still runs."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

import gptoss_compile
from gptoss_compile import cli, testing

SAVED = Path(__file__).with_name("format-1")
TOKENS = json.loads((SAVED / "tokens.json").read_text())
PASS_NAMES = ["attention", "experts", "norm", "rope_store", "qkv", "router", "linear", "last_layer", "loss"]
pytestmark = pytest.mark.oldest


def answer(model):
    prompt = torch.tensor([TOKENS["prompt"]])
    return model.generate(input_ids=prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False)[0].tolist()


def test_the_public_functions_and_what_they_return(tmp_path):
    names = {"NotFusedError", "Report", "Verification", "from_pretrained", "optimize", "report", "restore", "verify"}
    assert names <= set(gptoss_compile.__all__)
    options = {"experts": "auto", "strict": True, "disable": [], "dump_dir": tmp_path, "loss_only": True}
    model, ids = gptoss_compile.from_pretrained(SAVED / "checkpoint", **options), torch.tensor([[*range(5, 25)]])
    model(ids)
    found = gptoss_compile.report(model)
    assert isinstance(found, gptoss_compile.Report) and found.misses == [] and any(tmp_path.iterdir())
    assert found.as_dict().keys() >= {"sites", "kernels", "bytes_saved", "compiles", "loop", "notes"}
    assert dataclasses.asdict(found.sites[0]).keys() >= {"pass_name", "module", "status", "reason"}
    assert dataclasses.asdict(found.compiles[0]).keys() >= {"graph", "cause", "seconds"}
    checked = gptoss_compile.verify(model, ids)
    assert isinstance(checked, gptoss_compile.Verification) and checked and checked.first_failure is None
    assert dataclasses.asdict(checked.checks[0]).keys() >= {"module", "pass_name", "op", "error", "allowed"}
    text = testing.snapshot(model, layer=0)
    assert text.count("gptoss.") == 4 and all(op in text for op in ("sink_attention", "add_rms_norm", "mxfp4_moe"))
    assert answer(gptoss_compile.optimize(model, disable=PASS_NAMES)) == TOKENS["base"]
    assert answer(gptoss_compile.restore(model)) == TOKENS["base"] and issubclass(
        gptoss_compile.NotFusedError, RuntimeError
    )
    assert "gptoss" in torch.compiler.list_backends()


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("sink_attention", "q k v sinks scale causal window key_start key_end key_mask bias"),
        ("add_rms_norm", "x residual weight eps"),
        (
            "mxfp4_moe",
            "x indices weights gate_up_blocks gate_up_scales gate_up_bias "
            "down_blocks down_scales down_bias alpha limit",
        ),
    ],
)
def test_the_ops_arguments(op, arguments):
    assert [each.name for each in getattr(torch.ops.gptoss, op).default._schema.arguments] == arguments.split()


@pytest.mark.parametrize(
    "command",
    [
        "generate {} --device cpu --tokens 3 --prompt class --raw",
        "explain {} --json --dump-dir dumps",
        "verify {} --device cpu",
        "bench {} --device cpu --tokens 4",
    ],
)
def test_the_commands_and_their_flags(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.format(cli.SMALL_MODEL).split()) == 0 and capsys.readouterr().out
