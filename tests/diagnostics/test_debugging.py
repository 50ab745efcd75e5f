import json
import os
import re
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from transformers import GptOssConfig

from gptoss_compile import report, verify
from gptoss_compile.cli import main
from gptoss_compile.diagnostics import drawing
from gptoss_compile.ops import attention, moe, norm
from gptoss_compile.passes import LAYER_PASSES
from gptoss_compile.passes.fusion import Outcome
from gptoss_compile.passes.render import Line
from helpers import padded, pair, tokens


def test_report_before_any_call():
    found = report(pair(num_hidden_layers=4, options={"disable": ["experts"]})[0])
    assert_expected_inline(
        str(found).partition("\n\n")[0],
        """\
pass        module                    layers  status   reason
attention   self_attn                 0-3     fused
experts     mlp.experts               0-3     skipped  the pass is disabled
norm        input_layernorm           0-3     fused
norm        post_attention_layernorm  0-3     fused
norm        norm                              fused
rope_store  self_attn                 0-3     fused
qkv         self_attn                 0-3     fused
router      mlp.router                0-3     fused
linear      self_attn.o_proj          0-3     fused
last_layer  mlp                       0-3     skipped  more than the fused experts follow the router""",
    )
    assert json.loads(json.dumps(found.as_dict()))["sites"][0]["status"] == "fused"
    assert found.bytes_saved == 4 * 6 * 3 * 64 * 96 * (4 - 17 / 32)
    assert found._repr_html_().count("<tr>") == len(str(found).partition("\n\n")[0].splitlines())


def test_dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTOSS_COMPILE_DUMP_DIR", str(tmp_path))
    pair()[0](tokens(2, 5))
    folder = tmp_path / "00-layer"
    stages = [f"{number}-{rewriter.name}" for number, rewriter in enumerate(LAYER_PASSES, 1)]
    assert {f.name for f in folder.iterdir()} == {"0-stock.py", "layer.html"} | {
        f"{s}.{e}" for s in stages for e in ("py", "diff")
    }
    assert re.search(r"^\+.*gptoss\.mxfp4_moe", (folder / "2-experts.diff").read_text(), re.MULTILINE)
    assert "gptoss.sink_attention" not in (folder / "0-stock.py").read_text()
    assert "gptoss.sink_attention" in (folder / "layer.html").read_text()


def test_names_from_the_model_stay_text_in_the_page():
    lines = [Line(None, "v0 = linear(<script>)", [])]
    assert "<script>" not in drawing.page(
        "step", {"stock": lines, "norm": lines}, [Outcome("norm", "", "declined", "<script>")]
    )


@pytest.mark.slow
def test_graphs_reach_torch_trace(tmp_path):
    command = [sys.executable, "-c", "from gptoss_compile.cli import main; main(['explain'])"]
    subprocess.run(command, env=os.environ | {"TORCH_TRACE": str(tmp_path)}, check=True, capture_output=True)
    assert '"name": "gptoss_experts"' in next(tmp_path.iterdir()).read_text()


def test_verify_passes():
    result = verify(pair(torch.bfloat16)[0], padded(70, 50))
    assert result and len(result.checks) == 7 and "All 7 checks" in str(result)


@pytest.mark.parametrize(
    ("op", "pass_name"), [("sink_attention", "attention"), ("add_rms_norm", "norm"), ("mxfp4_moe", "experts")]
)
def test_verify_names_a_planted_fault(op, pass_name, monkeypatch):
    model, _ = pair(torch.bfloat16)
    verify(model, tokens(2, 9))  # Patterns are admitted while the op is still right.
    module, name = {"attention": (attention, "_forward"), "norm": (norm, "forward"), "experts": (moe, "_forward")}[
        pass_name
    ]
    right = getattr(module, name)

    def faulty(*args, **kwargs):
        result = right(*args, **kwargs)
        (result[0] if isinstance(result, tuple) else result).mul_(1.03)
        return result

    monkeypatch.setattr(module, name, faulty)
    failure = verify(model, tokens(2, 60)).first_failure
    assert (failure.op, failure.pass_name) == (op, pass_name) and failure.module.startswith("layers.0.")


def test_explain_needs_only_a_config(tmp_path, capsys):
    GptOssConfig(num_hidden_layers=4, quantization_config={"quant_method": "mxfp4"}).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {site["status"] for site in found["sites"]} == {"fused"} and found["bytes_saved"] > 17 * 2**30


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["generate", "--tokens", "9"], r"\w"),
        (["verify"], "All 13 checks meet"),
        (["bench", "--tokens", "40"], r"(?s)Stock:.*Optimized:.*fused.*differ from stock's by.*stock \d.*optimized \d"),
    ],
)
def test_commands(arguments, printed, capsys):
    assert main(arguments) == 0
    assert re.search(printed, capsys.readouterr().out)


def test_errors_are_one_line(tmp_path, capsys):
    assert main(["generate", str(tmp_path / "nothing")]) == 1
    assert capsys.readouterr().err == f"gptoss-compile: there is no folder {tmp_path / 'nothing'}\n"
