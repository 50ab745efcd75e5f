"""What a new user does first. scripts/test runs these on torch's CPU-only build alone."""

import pytest
import torch
from examples import examples, run
from serving.servers import needs_server, running

from gptoss_compile import cli, from_pretrained, report
from helpers import assert_same, counting_ops, small_stock, tokens, with_lora

pytestmark = [
    pytest.mark.cpu_build,
    pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs the CPU-only build"),
]
KERNELS = "Kernels: C++ on cpu"


def test_the_readmes_example(capsys):
    found = report(run(*examples("README.md"))["model"])
    assert KERNELS in capsys.readouterr().out and found.bytes_saved and not found.misses


def test_bench(capsys):
    assert cli.main(["bench", "--tokens", "8"]) == 0 and KERNELS in capsys.readouterr().out


def test_a_lora_step():
    both = from_pretrained(cli.SMALL_MODEL, dtype=torch.float32), small_stock(dtype=torch.float32)
    both, ids = [with_lora(each, target_modules=["q_proj", "v_proj"]).train() for each in both], tokens(2, 20)
    for model in both:
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    with counting_ops() as counts:
        assert_same(*(model(ids, labels=ids).loss for model in both))
    assert counts["experts"] == counts["attention"] == 4 and KERNELS in str(report(both[0]))


@needs_server
@pytest.mark.filterwarnings("ignore:deprecated")
def test_serving(tmp_path):
    with running(tmp_path, None, "--dtype", "float32") as server:
        answer = server.client.completions.create(model=server.model, prompt=cli.PROMPT, max_tokens=8, temperature=0)
    inputs = server.tokenizer(cli.PROMPT, return_tensors="pt")
    expected = small_stock(dtype=torch.float32).generate(**inputs, max_new_tokens=8, do_sample=False)
    assert cli.PROMPT + answer.choices[0].text == server.tokenizer.decode(expected[0])
