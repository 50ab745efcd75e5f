import pytest
import torch
from transformers import generation as stock

from gptoss_compile.engine.sampler import GREEDY, Sampling, noise_for, sample
from gptoss_compile.hf.generate.processors import Processors
from helpers import DEVICE, pair, tokens

BAN = stock.MinLengthLogitsProcessor(9, list(range(0, 20000, 2)), DEVICE)
HEAT, TOP_K = stock.TemperatureLogitsWarper(0.7), stock.TopKLogitsWarper(50)


@pytest.mark.parametrize(
    "processors",
    [
        [],
        [TOP_K],
        [BAN, HEAT, TOP_K, stock.TopPLogitsWarper(1.0)],
        [stock.RepetitionPenaltyLogitsProcessor(1.3), HEAT, TOP_K],
        [HEAT, TOP_K, stock.TopPLogitsWarper(0.6)],
        [stock.TopPLogitsWarper(0.3), stock.MinPLogitsWarper(0.2)],
        [TOP_K, HEAT],
    ],
)
@pytest.mark.parametrize("levels", [None, 3])
@pytest.mark.quick_cases(9)
def test_bf16_logits_give_stocks_tokens(processors, levels, device):
    """With few levels, thousands of tokens tie."""
    ours, ids = Processors(processors, stock.GenerationConfig(do_sample=True), torch.device(DEVICE)), tokens(16, 5)
    logits = (torch.randint(levels, (16, 20000)) if levels else torch.randn(16, 20000)).to(DEVICE, torch.bfloat16)
    torch.manual_seed(1)
    expected = stock.LogitsProcessorList(processors)(ids, logits.float()).softmax(-1).multinomial(1)
    torch.manual_seed(1)
    assert torch.equal(ours(ids, logits)[0], expected[:, 0])


@pytest.mark.parametrize("top_k", [30, 500])
def test_top_p_keeps_as_many_ties_as_stock(top_k):
    logits = torch.randint(9, (16, 500), device=DEVICE).float()
    expected = stock.TopPLogitsWarper(0.63)(None, stock.TopKLogitsWarper(top_k)(None, logits))
    draw = sample(logits, (Sampling(1.0, top_k, 0.63),) * 16, noise_for(16, logits)).draw
    torch.testing.assert_close(*(x.softmax(1).sort().values for x in (draw.scores(logits), expected)))


def test_each_row_has_settings_of_its_own():
    settings = (
        GREEDY,
        Sampling(),
        Sampling(0.5, 7),
        Sampling(2.0, 40, 0.5),
        Sampling(top_p=0.8),
        Sampling(min_p=0.3),
    ) * 8
    logits = torch.randn(len(settings), 500, device=DEVICE)
    noise = noise_for(len(logits), logits)
    rows = zip(logits.split(1), settings, noise.split(1), strict=True)
    alone = [sample(row, (each,), own if each.temperature else None).tokens for row, each, own in rows]
    assert torch.equal(sample(logits, settings, noise).tokens, torch.cat(alone))


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("hooked", ["lm_head", ""])
def test_a_minimum_length_leaves_the_logits_that_a_hook_kept(samples, hooked):
    model, kept = pair()[0], []
    model.get_submodule(hooked).register_forward_hook(lambda _, __, out: kept.append(getattr(out, "logits", out)))
    model.generate(tokens(1, 5), do_sample=samples, min_new_tokens=4, max_new_tokens=4)
    assert len(kept) == 4 and all(logits.isfinite().all() for logits in kept)
