import copy
import random

import pytest
import torch
import transformers
from accuracy import assert_accurate

from gptoss_compile import from_pretrained, optimize, report
from gptoss_compile.cli import SMALL_MODEL, TEXT
from gptoss_compile.diagnostics.accuracy import median_error
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from gptoss_compile.state import state_of
from helpers import (
    DEVICE,
    OPS,
    assert_same,
    assert_same_logits,
    compiles,
    counting_ops,
    padded,
    pair,
    small_stock,
    stock_model,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.inductor
@pytest.mark.oldest
def test_small_model_is_one_fused_graph_within_the_accuracy_rule():
    model = from_pretrained(SMALL_MODEL, device_map=DEVICE, strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL, padding_side="left")
    inputs = tokenizer([TEXT, TEXT[200:]], padding=True, return_tensors="pt").to(DEVICE)
    model(**inputs)
    with counting_ops() as counts:
        ours = model(**inputs).logits
    assert [counts[name] for name in OPS] == [4, 4, 8]
    stock, exact = (small_stock(dtype=dtype)(**inputs).logits for dtype in (torch.bfloat16, torch.float32))
    real = inputs.attention_mask == 1
    assert_accurate(ours[real], stock[real], exact[real], median_error)
    assert (compiles(model), report(model).misses, report(model).notes) == (1, [], [])


@pytest.mark.slow
def test_lm_eval_gets_stocks_scores_from_few_graphs():
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    stock, text = small_stock(dtype=torch.float32), tokenizer(TEXT).input_ids
    model = optimize(copy.deepcopy(stock))
    halves = [tuple(map(tokenizer.decode, (text[:length], text[length : length + 1]))) for length in range(2, 42)]
    requests = [Instance("loglikelihood", {}, half, 0) for half in halves]
    for batch in (1, 4):
        scorers = (HFLM(pretrained=m, tokenizer=tokenizer, batch_size=batch) for m in (model, stock))
        assert_same(*(scorer.loglikelihood(requests) for scorer in scorers))
    assert compiles(model) <= 4 and not report(model).misses
    assert "input_ids" in report(model).compiles[1].cause


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.oldest
def test_stock_caches(kind):
    """A prompt, steps past the window, and a second prompt on the filled cache."""
    model, stock = pair()
    inputs, results = padded(34, 31), []
    for runner in (model, stock):
        cache = transformers.DynamicCache(config=stock.config)
        if kind == "static":
            cache = transformers.StaticCache(stock.config, max_cache_len=40)
        ends, logits = [5, *range(6, 20), 30, 31, 32, 33, 34], []
        for start, end in zip([0, *ends], ends, strict=False):
            step = inputs["input_ids"][:, start:end].clone(), inputs["attention_mask"][:, :end].clone()
            logits.append(runner(*step, **{CACHE_ARGUMENT: cache}).logits)
            assert not report(model).misses
        results.append(torch.cat(logits, 1))
    assert_same(*results)
    assert compiles(model) <= 6


def test_long_input():
    assert_same_logits(*pair(), input_ids=tokens(1, 2100))


def test_packed_documents_in_a_model_set_to_flash_attention():
    alone, ids = stock_model(), tokens(1, 25)
    model = copy.deepcopy(alone)
    model.config._attn_implementation = "flash_attention_2"
    positions = torch.cat([torch.arange(14), torch.arange(11)])[None].to(DEVICE)
    expected = torch.cat([alone(part).logits for part in ids.split(14, 1)], 1)
    assert_same(optimize(model, strict=True)(ids, position_ids=positions).logits, expected)


@pytest.mark.parametrize("head", ["GptOssModel", "GptOssForSequenceClassification", "GptOssForTokenClassification"])
def test_other_heads(head):
    model, stock = pair(kind=getattr(transformers, head), num_hidden_layers=1)
    model(**(inputs := padded(9, 4)))
    with counting_ops() as counts:
        assert_same(model(**inputs)[0], stock(**inputs)[0])
    assert all(counts[name] for name in OPS)


def test_hidden_states_and_router_outputs():
    model, stock = pair()
    calls, ids = [], tokens(2, 9)
    for layer in model.model.layers:
        layer.mlp.router.register_forward_hook(lambda module, inputs, output: calls.append(output[0]))
    ours, theirs = (m(ids, labels=ids, output_router_logits=True, output_hidden_states=True) for m in (model, stock))
    for name in ("loss", "aux_loss", "router_logits", "hidden_states"):
        assert_same(ours[name], theirs[name])
    assert_same(tuple(calls), theirs.router_logits)
    assert not report(model).misses


def test_hooks_added_and_removed_after_the_first_call():
    models, ids = pair(), tokens(2, 9)
    assert_same_logits(*models, input_ids=ids)
    hooks = [m.model.layers[1].mlp.register_forward_hook(lambda _, __, out: (out[0] * 3, out[1])) for m in models]
    assert_same_logits(*models, input_ids=ids)
    for hook in hooks:
        hook.remove()
    assert_same_logits(*models, input_ids=ids)


def test_the_graph_is_whole_again_after_bad_input_or_an_untraceable_hook(no_grad):
    (model, stock), ids = pair(num_hidden_layers=1), tokens(2, 9)
    model(ids)
    with pytest.raises(RuntimeError, match="Long, Int"):
        model(ids.float())
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        model()
    with model.model.layers[0].mlp.register_forward_hook(lambda *_: print("This breaks the graph")):
        assert_same(model(ids).logits, stock(ids).logits)
    before = compiles(model)
    assert_same_logits(model, stock, input_ids=ids)
    assert len(state_of(model.model).log.ran) == 1 and compiles(model) == before


def test_autocast_and_inference_mode():
    (model, stock), ids = pair(), tokens(4, 40)
    with torch.inference_mode():
        assert_same_logits(model, stock, input_ids=ids)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = model(ids).logits, stock(ids).logits
    assert_accurate(ours, theirs, stock(ids).logits, median_error)
    assert not report(model).misses


@pytest.mark.parametrize("seed", range(5))
def test_random_configs_and_masks(seed):
    draw = random.Random(seed).choice
    kv_heads, layers = draw([1, 2, 3]), draw([1, 2, 3])
    model, stock = pair(
        num_hidden_layers=layers,
        layer_types=[draw(["full_attention", "sliding_attention"]) for _ in range(layers)],
        num_key_value_heads=kv_heads,
        num_attention_heads=kv_heads * draw([1, 2, 5]),
        head_dim=draw([16, 24, 32]),
        hidden_size=draw([32, 160]),
        num_local_experts=draw([3, 4, 8]),
        num_experts_per_tok=draw([1, 2, 3]),
        sliding_window=draw([2, 3, 17]),
        attention_bias=draw([True, False]),
    )
    for _ in range(4):
        ids = tokens(draw([2, 3]), draw([2, 9, 40]))
        assert_same_logits(model, stock, input_ids=ids, attention_mask=(torch.rand(ids.shape) > 0.3).to(ids))
        inputs = padded(*(draw([1, 5, 23]) for _ in range(draw([1, 3]))))
        assert torch.equal(*(m.generate(**inputs, max_new_tokens=20) for m in (model, stock)))
        assert report(model).loop.startswith("the fast loop") and not report(model).misses


@pytest.mark.gpu
@pytest.mark.inductor
def test_no_length_by_length_buffer():
    model, _ = pair(torch.bfloat16)
    peaks = []
    for length in (16384, 16384, 32768):
        inputs = padded(length, length - 99)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.enable_grad():
            model.model(**inputs, use_cache=False)[0].sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[2] < min(2.5 * peaks[1], 32768**2)
