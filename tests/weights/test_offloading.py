import copy

import pytest
import torch

from benchmarks import models
from gptoss_compile import from_pretrained, optimize, report, verify
from gptoss_compile.weights import offloading, placing
from gptoss_compile.weights.offloading import GIB, Sizes
from helpers import padded, seeded, tokens, with_lora

TWENTY_B = Sizes(dense=2.27 * GIB, embedding=1.08 * GIB, experts=0.394 * GIB, layers=24)


@pytest.fixture(autouse=True)
def made_up_cards(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(placing, "get_max_memory", lambda given: {name: size * GIB for name, size in given.items()})
        monkeypatch.setattr(placing, "_allowed", lambda card: float("inf"))


@pytest.mark.parametrize(
    ("memory", "placement"),
    [
        ({0: 8, 1: 15, 2: 80}, ({"": 1}, None)),
        ({0: 8, 1: 8}, ("auto", None)),
        ({0: 4, 1: 8, "cpu": 30}, ("cpu", (1, 8 * GIB))),
        ({"cpu": 30}, ("auto", None)),
    ],
)
def test_where_the_20b_goes(memory, placement):
    assert placing.choose(TWENTY_B, True, memory) == placement


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        ({0: 4}, "needs 4.2 GiB on the card at least, but has 4.0"),
        ({0: 8, "cpu": 5}, "7.0 GiB of host memory, but has 5.0"),
    ],
)
def test_too_little_memory_is_an_early_error(memory, message):
    with pytest.raises(MemoryError, match=message):
        placing.choose(TWENTY_B, True, memory)


@pytest.mark.gpu
def test_a_model_with_experts_on_the_host_does_all_that_one_on_the_card_does(tmp_path, monkeypatch):
    whole = optimize(models.build("20b", "cuda", num_hidden_layers=3, vocab_size=8192))
    whole.save_pretrained(tmp_path / "whole")
    monkeypatch.setattr(offloading, "WORKING", 0)
    monkeypatch.setattr(placing, "WORKING", 0)
    before = torch.cuda.memory_allocated()
    model = from_pretrained(tmp_path / "whole", device_map="auto", max_memory={0: "1.2GiB", "cpu": "20GiB"})
    assert torch.cuda.memory_allocated() - before < 0.7 * GIB and "the experts of layers 1-2" in report(model).notes[0]
    for inputs in (padded(70), padded(5, 9, 3)):
        assert torch.equal(seeded(model, **inputs), seeded(whole, **inputs))
        assert report(model).loop == "the fast loop, replaying its steps"
    ids = tokens(1, 200)
    assert verify(model, ids)
    model.save_pretrained(tmp_path / "again")
    saved = from_pretrained(tmp_path / "again", device_map="cuda")
    assert torch.equal(saved(ids).logits, whole(ids).logits)
    gradients = []
    for each in (with_lora(m, target_modules=["q_proj"]) for m in (model, copy.deepcopy(whole))):
        gradients.append(
            torch.autograd.grad(each(ids, labels=ids).loss, [p for p in each.parameters() if p.requires_grad])
        )
    torch.testing.assert_close(*gradients)
