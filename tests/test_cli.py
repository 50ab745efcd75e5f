import io
import json
import re
import shutil

import pytest
import torch
from serving.servers import HAS_SERVER, needs_server, with_published_template
from transformers import GptOssConfig

import gptoss_compile
from gptoss_compile.cli import SMALL_MODEL, main
from gptoss_compile.serving import checkpoint, terminal


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = with_published_template(tmp_path_factory.mktemp("cli") / "model")
    model = checkpoint.load_model(folder, None, False)
    model.generation_config.do_sample = False
    return folder, model


@pytest.fixture
def harmony(loaded, monkeypatch):
    """The commands share one model, so that it compiles once."""
    monkeypatch.setattr(checkpoint, "load_model", lambda *_, **__: loaded[1])
    return loaded[0]


def test_generate_shows_the_reasoning_apart(harmony, capsys):
    assert main(["generate", harmony, "--prompt", "What is the capital of Japan?", "--reasoning-effort", "high"]) == 0
    out, err = capsys.readouterr()
    assert out == "It is Tōkyō (東京).\n" and err.endswith("Reasoning: Thinking with high effort.\n")


def test_generate_says_when_the_reasoning_is_cut_off(harmony, capsys):
    assert main(["generate", harmony, "--prompt", "What is the capital of Peru?", "--tokens", "10"]) == 0
    out, err = capsys.readouterr()
    assert not out and "cut in its reasoning after 10 tokens" in err


def test_chat_keeps_its_cache_and_answers_as_without_it(harmony, loaded, capsys, monkeypatch):
    model, calls = loaded[1], []

    def generate(ids, stock=model.generate, **settings):
        calls.append((ids, settings[terminal.CACHE].get_seq_length()))
        return stock(ids, **settings | {"max_new_tokens": min(settings["max_new_tokens"], 60)})

    monkeypatch.setattr("sys.stdin", io.StringIO("What is the capital of Peru?\n\nWhat is the capital of France?\n"))
    with monkeypatch.context() as patch:
        patch.setattr(model, "generate", generate)
        assert main(["chat", harmony, "--reasoning-effort", "low"]) == 0
    out, err = capsys.readouterr()
    notes = re.findall(r"\[[\d,.]+ tok/s, (\d+) of the prompt's (\d+) tokens were cached\]", err)
    (cold, first), (held, _) = (map(int, note) for note in notes)
    assert (cold, held, calls[2][1]) == (0, first - 1, first - 1) and "Thinking with low effort." in err

    tokenizer, ids = checkpoint.load_tokenizer(harmony), calls[-1][0]
    assert "Peru?<|end|><|start|>assistant<|channel|>final<|message|>It is Lima.<|end|>" in tokenizer.decode(ids[0])
    uncached = tokenizer.decode(model.generate(ids, max_new_tokens=60)[0, ids.shape[1] :])
    assert out == f"It is Lima.\n{uncached.rpartition('<|message|>')[2].removesuffix('<|return|>')}\n"
    assert not gptoss_compile.report(model).loop.startswith("stock's")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"device_map": "auto", "invariant": False}),
        (["--device", "cpu", "--invariant"], {"device_map": "cpu", "invariant": True}),
    ],
)
def test_flags_reach_from_pretrained(flags, expected, monkeypatch):
    given = {}

    def from_pretrained(_, **arguments):
        given.update(arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "from_pretrained", from_pretrained)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert main(["chat", *flags]) == 130 and given == expected | {"dump_dir": None}


@needs_server
def test_invariant_reaches_the_servers_model(monkeypatch):
    def from_pretrained(_, **arguments):
        given.update(arguments)
        raise SystemExit

    given = {}
    monkeypatch.setattr(checkpoint, "from_pretrained", from_pretrained)
    with pytest.raises(SystemExit):
        main(["serve", "--invariant"])
    assert given["invariant"] is True


def test_explain_on_a_bf16_checkpoint(tmp_path, capsys):
    GptOssConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    fused = {site["pass_name"] for site in found["sites"] if site["status"] == "fused"}
    assert "attention" in fused and "experts" not in fused and "not MXFP4" in found["notes"][-1]


@pytest.mark.oldest
@pytest.mark.parametrize("command", ["generate", "serve"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./nope"], r"there is no folder \./nope"),
        (["."], r"\. is not a checkpoint: it has no config\.json"),
        (["mute"], r"cannot load the tokenizer of mute: it has no tokenizer\.json"),
        (["greedy"], "num_experts_per_tok is 9, but greedy has 8 experts"),
        (
            ["--device", "cuda:99" if torch.cuda.is_available() else "cuda"],
            "--device cuda.*: torch finds .* cuda device here",
        ),
        (["--device", "gpu"], "--device gpu: it should be auto, or a device such as cpu or cuda:0"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(command, arguments, cause, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SMALL_MODEL, "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    GptOssConfig(num_local_experts=8, num_experts_per_tok=9).save_pretrained("greedy")
    if command == "serve" and not HAS_SERVER:
        cause = r"serve needs transformers 5\.27.*"
    assert main([command, *arguments]) == 1
    assert re.fullmatch(f"gptoss-compile: {cause}\n", capfd.readouterr().err)


def test_effort_is_refused_where_it_would_do_nothing(harmony, capsys):
    assert main(["generate", harmony, "--raw", "--reasoning-effort", "low"]) == 1
    assert "--reasoning-effort is written by the chat template" in capsys.readouterr().err
