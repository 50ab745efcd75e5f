"""Rows that begin alike are computed once, and nobody can tell."""

import pytest
import torch

from gptoss_compile import report
from gptoss_compile.hf import sharing
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import EXPERT_WEIGHTS, assert_same, assert_same_cache, pair, tokens, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:gptoss_compile")


@pytest.fixture(autouse=True)
def however_short(monkeypatch):
    monkeypatch.setattr(sharing, "WORTH_A_GRAPH", {False: 0, True: 0})


def groups(prefix, is_padded=False):
    """Two groups in mixed order. One has a row twice, and a row that parts inside the prefix."""
    ids = torch.cat([tokens(2, prefix)[[0, 1, 0, 0, 1, 0]], tokens(6, 7)], 1)
    ids[3], ids[5, prefix // 2] = ids[0], 3
    mask = torch.ones_like(ids)
    if is_padded:
        mask[[1, 4], :3], mask[2, -4:], mask[4, -1] = 0, 0, 0
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("prefix", "is_padded", "checkpoints"),
    [(6, False, None), (6, True, False), (30, True, None), (30, False, True), (30, True, False)],
)
@pytest.mark.parametrize("trained", ["weights", "LoRA"])
@pytest.mark.quick_cases(5)
def test_every_gradient_is_stocks(trained, prefix, is_padded, checkpoints):
    """The window is 8. `checkpoints` is `use_reentrant`."""
    both, inputs, results = (
        pair(options={"experts": "dense"} if trained == "weights" else {}),
        groups(prefix, is_padded),
        [],
    )
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for model in both:
        if trained == "LoRA":
            model = with_lora(model, target_modules="all-linear", target_parameters=EXPERT_WEIGHTS)
        if checkpoints is not None:
            model.gradient_checkpointing_enable({"use_reentrant": checkpoints})
        outputs = model.train()(**inputs, labels=labels, output_router_logits=True, use_cache=False)
        (outputs.loss + outputs.aux_loss).backward()
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        results.append((outputs.logits, outputs.aux_loss, outputs.router_logits, gradients))
    assert_same(*results)
    assert report(both[0]).shared_tokens >= 3 * prefix + 7 and not report(both[0]).misses


@pytest.mark.oldest
@pytest.mark.parametrize("settings", [{"output_hidden_states": True}, {"return_dict": False, "use_cache": False}])
def test_scoring_gives_stocks_outputs_and_cache(settings, no_grad, route):
    both, inputs = pair(), groups(20, True)
    ours, theirs = (model.model(**inputs, **settings) for model in both)
    assert report(both[0]).shared_tokens and type(ours) is type(theirs) and len(ours) == len(theirs)
    assert_same(ours[0], theirs[0])
    if "output_hidden_states" in settings:
        assert_same(ours.hidden_states, theirs.hidden_states)
        assert_same_cache(ours[CACHE_ARGUMENT], theirs[CACHE_ARGUMENT])


@pytest.mark.parametrize("case", ["dropout", "embeddings", "adapters", "hook", "gradients of states", "nothing alike"])
def test_it_stands_down_where_rows_could_differ_or_be_told_apart(case):
    both, inputs, results = pair(), groups(20) if case != "nothing alike" else {"input_ids": tokens(4, 20)}, []
    for model in both:
        given = dict(inputs, output_hidden_states=case == "gradients of states")
        if case == "embeddings":
            given["inputs_embeds"] = model.model.embed_tokens(given.pop("input_ids"))
        if case == "hook":
            model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: (out[0].roll(1, 0), out[1]))
        if case in ("dropout", "adapters"):
            model = with_lora(model, target_modules=["v_proj"], lora_dropout=0.5).train(case == "dropout")
            given |= {"adapter_names": ["default", "__base__"] * 3} if case == "adapters" else {}
        torch.manual_seed(0)
        results.append(model(**given).logits)
    assert_same(*results)
    assert not report(both[0]).shared_tokens


def test_invariant_log_probabilities_keep_their_bits():
    model, inputs = pair(torch.bfloat16, {"invariant": True})[0], groups(30, True)
    together = model(**inputs).logits
    assert report(model).shared_tokens
    for row, real in enumerate(inputs["attention_mask"].bool()):
        with torch.no_grad():
            assert torch.equal(together[row, real], model(inputs["input_ids"][None, row, real]).logits[0])


@pytest.mark.parametrize("way", ["grad", "retain_grad", "hook"])
def test_a_rows_own_gradient_for_router_logits_is_refused(way):
    model, inputs = pair()[0], groups(20)
    outputs = model(**inputs, labels=inputs["input_ids"], output_router_logits=True)
    logits, weight = outputs.router_logits[0], model.model.layers[0].self_attn.sinks
    assert torch.autograd.grad(outputs.loss, weight, retain_graph=True)[0].any()
    with pytest.raises(RuntimeError, match="gradient of router logits"):
        {"retain_grad": logits.retain_grad, "hook": lambda: logits.register_hook(print)}.get(way, int)()
        torch.autograd.grad(outputs.loss, [logits, weight]) if way == "grad" else outputs.loss.backward()
