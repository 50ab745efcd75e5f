import pytest
import torch
from transformers import generation as stock

from gptoss_compile.generation.sampler import Sampler
from helpers import DEVICE, pair, tokens

BAN = stock.MinLengthLogitsProcessor(9, list(range(0, 20000, 2)), DEVICE)
HEAT, TOP_K = stock.TemperatureLogitsWarper(0.7), stock.TopKLogitsWarper(50)


@pytest.mark.parametrize(
    ("processors", "dtype"),
    [
        ([TOP_K], None),
        ([BAN, HEAT, TOP_K, stock.TopPLogitsWarper(1.0)], None),
        ([stock.RepetitionPenaltyLogitsProcessor(1.3), HEAT, TOP_K], torch.float32),
        ([HEAT], torch.float32),
    ],
)
def test_bf16_logits_give_stocks_tokens(processors, dtype):
    sampler, ids = Sampler(processors, stock.GenerationConfig(do_sample=True)), tokens(64, 5)
    logits = torch.randn(64, 20000, device=DEVICE).bfloat16()
    torch.manual_seed(1)
    expected = stock.LogitsProcessorList(processors)(ids, logits.float()).softmax(-1).multinomial(1)
    torch.manual_seed(1)
    assert sampler.dtype == dtype and torch.equal(sampler(ids, logits.to(dtype=dtype))[0], expected)


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("hooked", ["lm_head", ""])
def test_a_minimum_length_leaves_the_logits_that_a_hook_kept(samples, hooked):
    model, kept = pair()[0], []
    model.get_submodule(hooked).register_forward_hook(lambda _, __, out: kept.append(getattr(out, "logits", out)))
    model.generate(tokens(1, 5), do_sample=samples, min_new_tokens=4, max_new_tokens=4)
    assert len(kept) == 4 and all(logits.isfinite().all() for logits in kept)
