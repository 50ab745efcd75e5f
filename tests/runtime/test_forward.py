import copy
import random
import threading

import pytest
import torch
import transformers
from accuracy import assert_accurate

from gptoss_compile import from_pretrained, optimize, report
from gptoss_compile.cli import SMALL_MODEL, TEXT
from gptoss_compile.compile.modules import BoundGraph
from gptoss_compile.diagnostics.accuracy import median_error
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from gptoss_compile.runtime import cuda_graphs
from helpers import (
    DEVICE,
    OPS,
    assert_same,
    assert_same_logits,
    compiles,
    counting_ops,
    not_on_oldest,
    padded,
    pair,
    small_stock,
    stock_model,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.oldest
def test_small_model_is_fused_and_within_the_accuracy_rule():
    model = from_pretrained(SMALL_MODEL, device_map=DEVICE, strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL, padding_side="left")
    inputs = tokenizer([TEXT, TEXT[200:]], padding=True, return_tensors="pt").to(DEVICE)
    model(**inputs)
    with counting_ops() as counts:
        ours = model(**inputs).logits
    assert [counts[name] for name in OPS] == [4, 4, 5]  # The other norms are in the kernel of q, k and v.
    stock, exact = (small_stock(dtype=dtype)(**inputs).logits for dtype in (torch.bfloat16, torch.float32))
    real = inputs.attention_mask == 1
    assert_accurate(ours[real], stock[real], exact[real], median_error)
    assert (compiles(model), report(model).misses, report(model).notes) == (1, [], [])


@pytest.mark.slow
def test_lm_eval_gets_stocks_scores_from_one_graph():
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
    assert compiles(model) == 1 and not report(model).misses


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.oldest
def test_stock_caches(kind, route):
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
    assert compiles(model) == 1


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


@not_on_oldest("stock lets packed documents see each other")
def test_positions_pack_documents_as_in_stock(route):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0], [*range(15)]], device=DEVICE)
    for use_cache in (False, True):
        assert_same_logits(*pair(), input_ids=tokens(2, 15), position_ids=positions, use_cache=use_cache)


def test_padding_on_the_right(route):
    inputs = {name: x.flip(1) for name, x in padded(20, 3, 11).items()}
    assert_same_logits(*pair(), **inputs)


@pytest.mark.parametrize(
    "inputs",
    [
        {},
        {"input_ids": torch.ones(2, 3)},
        {"inputs_embeds": torch.ones(2, 3, 95)},
        {"inputs_embeds": torch.ones(3, 96)},
        {"input_ids": torch.ones(2, 3, dtype=torch.int64), "position_ids": torch.ones(2, 4, dtype=torch.int64)},
        {"input_ids": torch.ones(2, 3, dtype=torch.int64), "attention_mask": torch.ones(2, 5), "use_cache": False},
    ],
)
@pytest.mark.filterwarnings("ignore:gptoss_compile")
def test_bad_input_gets_stocks_error_and_harms_nothing(inputs):
    both, errors = pair(), []
    for model in both:
        with pytest.raises((RuntimeError, ValueError)) as caught:
            model(**{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()})
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
    assert_same_logits(*both, input_ids=tokens(2, 9))


def test_results_outlive_the_next_call(replays):
    (model, stock), calls = pair(), [tokens(2, 9) for _ in range(4)]
    results = [model(ids, output_hidden_states=True) for ids in calls]
    for ids, ours in zip(calls, results, strict=True):
        theirs = stock(ids, output_hidden_states=True)
        assert_same((ours.logits, ours.hidden_states), (theirs.logits, theirs.hidden_states))
    assert len(replays) == 3


def test_fractional_positions_after_whole_ones(replays):
    both, ids, positions = pair(), tokens(1, 6), torch.arange(6, device=DEVICE)[None]
    for scale in (1, 1, 1, 0.5, 0.5, 1.5, 1):
        assert_same_logits(*both, input_ids=ids, position_ids=positions * scale, use_cache=True)
    assert len(replays) == 12


def test_lengths_share_a_bounded_number_of_graphs(replays, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 3)
    model, stock = pair()
    for length in (33, 34, 35, 36, 5, 6, 7, 8, 33):
        assert_same(model(ids := tokens(1, length)).logits, stock(ids).logits)
    ((graphs,),) = model.model._gptoss_compile.kept.graphs.values()
    assert len(replays) == 3 and len(graphs.entries) == 3


def test_a_capture_that_fails_falls_back_with_one_warning(replays, monkeypatch):
    """Reading a value on the host ends a capture, on a CPU too."""
    (model, stock), ids, call = pair(), tokens(2, 9), BoundGraph.run
    monkeypatch.setattr(BoundGraph, "run", lambda *args: (args[2][0].sum().item(), call(*args))[1])
    with pytest.warns(UserWarning, match="not replayed") as caught:
        assert_same([model(ids).logits for _ in range(3)], [stock(ids).logits] * 3)
    monkeypatch.setattr(BoundGraph, "run", call)
    assert_same_logits(model, stock, input_ids=tokens(1, 5))
    assert sum("gptoss_compile" in str(warning.message) for warning in caught) == 1 and len(replays) == 1


def test_one_models_forward_does_not_stop_another_threads():
    (waiting, _), (other, stock), ids, results = pair(), pair(), tokens(2, 9), []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: results.append(other.generate(ids, max_new_tokens=3)))
        thread.start()
        thread.join(120)

    waiting.model.layers[0].register_forward_hook(meanwhile)
    waiting.generate(ids, max_new_tokens=1)
    assert torch.equal(results[0], stock.generate(ids, max_new_tokens=3))


def test_autocast_and_inference_mode():
    (model, stock), ids = pair(), tokens(4, 40)
    with torch.inference_mode():
        assert_same_logits(model, stock, input_ids=ids)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = model(ids).logits, stock(ids).logits
    assert_accurate(ours, theirs, stock(ids).logits, median_error)
    assert not report(model).misses


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.quick_cases(2)
def test_random_configs_and_masks(seed, route):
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
