"""The benchmarks measure what they say, and their checks can fail."""

import json

import pytest
import torch
from transformers import ContinuousBatchingConfig

from benchmarks import __main__ as command
from benchmarks import attention, batching, models, speculation, steps, timed
from benchmarks.harness import OURS, Run, Skip
from gptoss_compile import optimize

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("no_grad")


def raising(error):
    raise error


def test_a_row_holds_the_median_and_its_spread():
    run = Run(CPU, True)
    run.record("case", OURS, ms=[9.0, 1.0, 2.0], GiB=3)
    assert run.rows == [{"case": "case", "contender": OURS, "ms": 2, "GiB": 3, "spread": {"ms": [1, 9]}}]


@pytest.mark.parametrize(
    ("contender", "error", "capped", "fails"),
    [
        (OURS, Skip("no device"), False, False),
        (OURS, torch.OutOfMemoryError(), False, False),
        (OURS, torch.OutOfMemoryError(), True, True),
        ("stock", TypeError("wrong call"), False, True),
        ("a peer", ImportError("missing"), False, False),
    ],
)
def test_what_counts_as_a_failure(contender, error, capped, fails):
    run = Run(CPU, True, capped=capped)
    run.measure("case", contender, raising, error)
    assert run.failed == fails and run.rows[0]["note"].startswith("failed" if fails else "skipped")


def test_a_failing_case_stops_nothing_and_sets_the_status(tmp_path, monkeypatch):
    def suite(run):
        run.measure("first", OURS, raising, ValueError("broken"))
        run.measure("left out", OURS, raising, ValueError("broken"))
        run.measure("decode, batch 1", OURS, lambda: {"tok/s": [1.0, 2.0, 3.0]})

    monkeypatch.setitem(command.SUITES, "model", suite)
    assert command.main(["model", "--out", str(tmp_path), "--only", "first|decode"]) == 1
    failed, measured = json.loads((tmp_path / "results.json").read_text())["model"]["rows"]
    assert failed["note"] == "failed: ValueError: broken" and measured["tok/s"] == 2
    assert (tmp_path / "chart.svg").exists()
    assert command.main(["model", "--out", str(tmp_path), "--only", "decode"]) == 0


@pytest.mark.oldest
@pytest.mark.parametrize("arguments", [["model", "--only", "batch [18]:|prefill"], ["speculation"]])
def test_suites_run(arguments, tmp_path):
    assert command.main([*arguments, "--quick", "--device", "cpu", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())[arguments[0]]["rows"]
    assert {OURS, "stock"} <= {row["contender"] for row in rows if "tok/s" in row.get("spread", ())}


def test_the_batching_check_fails_wrong_answers():
    model = optimize(batching.attentive(models.build("tiny", CPU)))
    ids = timed.prompts(model, 4, 20)
    answers = batching.answered(model, ids, 20, ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64))
    batching.check(model, ids, answers)
    one_token = answers.clone()
    one_token[2, -1] = (one_token[2, -1] + 1) % model.config.vocab_size
    another_cache = timed.generate(model, torch.cat([ids[:, :10].roll(1, 0), ids[:, 10:]], 1), 20)[:, 20:]
    for wrong in (answers.roll(1, 0), one_token, another_cache):
        with pytest.raises(ArithmeticError, match="under the best"):
            batching.check(model, ids, wrong)


@pytest.mark.parametrize(("gain", "calls"), [(1, 24), (2, 12), (3, 8), (4, 6), (24, 3)])
def test_the_prompt_sets_the_tokens_gained_for_each_check(gain, calls):
    model, seen = timed.as_stock(speculation.counting(models.build("tiny", CPU))), []
    model.register_forward_hook(lambda *_: seen.append(1))
    answer = timed.generate(model, speculation.prompt(24, gain, CPU), 24, prompt_lookup_num_tokens=speculation.DRAFTS)
    assert (answer[0, -25:].diff() == 1).all() and len(seen) == calls


def test_experts_hit_is_what_the_experts_are_given():
    model, given = timed.as_stock(models.build("tiny", CPU)), []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: given.append(inputs[1].view(3, 9, -1)))
    found = timed.experts_hit(model, timed.prompts(model, 3, 9), 4)
    hits = [len(indices[:, column].unique()) for indices in given for column in range(4, 9)]
    assert found == pytest.approx(sum(hits) / len(hits))


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("queries", [1, 40])
def test_attention_over_the_cache_is_right_when_repeated(device, window, queries, monkeypatch):
    monkeypatch.setattr(attention, "CHUNK", 24)
    whole = attention.problem((1, 4, 40, 16), 2, True, window, torch.empty(0, device=device))
    call = attention.ours_cached(whole._replace(q=whole.q[:, :, -queries:]))
    for found in (call(), call()):
        torch.testing.assert_close(found, attention.ours(whole)()[:, :, -found.shape[2] :], atol=1e-4, rtol=1e-4)


def test_a_profile_is_cut_into_steps():
    layer = ["qkv_kernel", steps.ONCE_A_LAYER, "linear_kernel", "moe_few_kernel", "moe_few_kernel", "new_kernel"]
    names = [*layer, *layer, "add_rms_norm_kernel", "linear_kernel", "void at::native::reduce<float>"] * 4
    each_layer = "q, k, v and RoPE", "attention", "o_proj", "experts, gate_up", "experts, down", "new_kernel"
    expected = dict.fromkeys(each_layer, 2) | {"norm": 1, "lm_head": 1, "other kernels and gaps": 1}
    assert steps.by_step(list(enumerate(names)), 2, 3) == [expected] * 3
