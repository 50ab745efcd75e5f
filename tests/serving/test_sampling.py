"""How a batch's tokens are drawn, beside stock's processors."""

import pytest
import torch
from serving.servers import HAS_SERVER, SMALL_HARMONY, needs_server
from transformers import AutoTokenizer, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from helpers import DEVICE

if HAS_SERVER:
    from gptoss_compile.serving import grammar
    from gptoss_compile.serving.fields import Tool
    from gptoss_compile.serving.sampling import Sampling, Steering, Vocabulary, draw

pytestmark = needs_server


def test_each_row_is_drawn_from_its_own_distribution():
    rows, draws = [Sampling(0.7), Sampling(2.0, top_k=5), Sampling(1.0, top_p=0.6), Sampling(3.0, 8, 0.8)], 5000
    scores = torch.randn(1, 20, device=DEVICE)
    tokens = draw(scores.repeat(len(rows) * draws, 1), rows * draws, [0] * len(rows) * draws).view(draws, -1)
    for row, drawn in zip(rows, tokens.T, strict=True):
        warped = TopKLogitsWarper(row.top_k or 20)(None, TemperatureLogitsWarper(row.temperature)(None, scores))
        expected = TopPLogitsWarper(row.top_p)(None, warped).softmax(1)[0]
        found = drawn.bincount(minlength=20) / draws
        torch.testing.assert_close(found, expected, atol=0.025, rtol=0)
        assert not found[expected == 0].any()


@pytest.mark.parametrize(
    "ending", ["<|channel|>final<|message|>{}<|return|>", " to=functions.f<|channel|>commentary<|message|>{}<|call|>"]
)
def test_a_grammar_bears_one_step_past_its_end(ending):
    """On CUDA, a batch is queued before the one that ends the request has been read."""
    tokenizer, tool = AutoTokenizer.from_pretrained(SMALL_HARMONY), Tool(type="function", name="f")
    rules = grammar.build(tokenizer, grammar.ANY_ARGUMENTS, [tool])
    steering = Steering(Sampling(grammar=rules), Vocabulary(tokenizer, 1056))
    for token in tokenizer(ending).input_ids:
        steering.accept(token)
    steering.apply(scores := torch.zeros(1056, device=DEVICE))
    assert tokenizer.decode(scores.isfinite().nonzero()[:, 0]) == "<|return|>"
