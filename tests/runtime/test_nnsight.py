"""nnsight wraps every module. It is run here as its users run it."""

import pytest
import torch
import transformers

from gptoss_compile import from_pretrained, report
from gptoss_compile.cli import SMALL_MODEL
from helpers import DEVICE, assert_same, counting_ops, pair, small_stock, tokens

nnsight = pytest.importorskip("nnsight")
pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:gptoss_compile")]


def logit_lens(model, ids):
    with model.trace(ids):
        lens = list().save()
        for layer in model.model.layers:
            lens.append(model.lm_head(model.model.norm(layer.output)))
    return list(lens)


def patching(model, ids):
    with model.trace(ids.flip(1)):
        clean = model.model.layers[0].mlp.output[0].save()
    with model.trace(ids):
        model.model.layers[0].mlp.output[0][:, 3] = clean[:, 3]
        logits = model.lm_head.output.save()
    return logits


def router_edit(model, ids):
    with model.trace(ids):
        weights = model.model.layers[1].self_attn.output[1].save()
        model.model.layers[1].mlp.router.output[2][:, 0] = 5
        logits = model.lm_head.output.save()
    return weights, logits


def inside_a_forward(model, ids):
    with model.trace(ids):
        normed = model.model.layers[1].source.self_input_layernorm_0.output.save()
    return normed


@pytest.mark.parametrize("use", [logit_lens, patching, router_edit, inside_a_forward])
def test_a_trace_equals_stocks(use, route):
    ids = tokens(2, 12)
    assert_same(*(use(nnsight.NNsight(model), ids) for model in pair()))


def test_with_no_trace_running_attention_stays_fused():
    (model, stock), ids = pair(), tokens(2, 12)
    nnsight.NNsight(model)
    assert torch.equal(*(each.generate(ids, max_new_tokens=5) for each in (model, stock)))
    assert report(model).loop.startswith("the fast loop") and not report(model).misses
    with counting_ops() as counts:
        model(ids)
    assert (counts["attention"], counts["experts"]) == (2, 2)


def test_generation_with_an_edit_in_each_step():
    def run(model):
        model = nnsight.LanguageModel(model, tokenizer=transformers.AutoTokenizer.from_pretrained(SMALL_MODEL))
        with model.generate("The class", max_new_tokens=4, min_new_tokens=4, do_sample=False) as tracer:
            logits = list().save()
            for _ in tracer.iter[:4]:
                model.model.layers[1].output[:, -1] *= 0.5
                logits.append(model.lm_head.output)
        return list(logits)

    ours = run(from_pretrained(SMALL_MODEL, device_map=DEVICE, dtype=torch.float32))
    assert_same(ours, run(small_stock(dtype=torch.float32)))
    assert len(ours) == 4
