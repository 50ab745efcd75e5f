import collections
import concurrent.futures
import copy
import gc

import pytest
import torch
import transformers
from accuracy import assert_accurate

from benchmarks import models
from gptoss_compile import from_pretrained, optimize, report
from gptoss_compile.cli import SMALL_MODEL
from gptoss_compile.diagnostics.accuracy import median_error
from gptoss_compile.generation import decoder, prefill
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import DEVICE, assert_same, compiles, counting_ops, padded, pair, small_stock, tokens

ON_DEVICE = "the fast loop, " + ("replaying a CUDA graph" if DEVICE == "cuda" else "without a CUDA graph")
ON_HOST = f"{ON_DEVICE}, with a host sync"
STOCK = "stock's loop"


@pytest.fixture(scope="module")
def both():
    torch.manual_seed(0)
    return pair()


def seeded(model, seed=0, **arguments):
    torch.manual_seed(seed)
    return model.generate(**{"max_new_tokens": 20} | arguments)


def assert_same_tokens(both, loop=ON_DEVICE, **arguments):
    ours, theirs = (seeded(model, **arguments) for model in both)
    assert torch.equal(ours, theirs)
    found = report(both[0]).loop
    assert found == loop if loop == ON_DEVICE else found.startswith(loop)
    return ours


class Collector:
    def __init__(self, fail_at=None, error=None):
        self.calls, self.fail_at, self.error = [], fail_at, error

    def put(self, value):
        self.calls.append(value.tolist())
        if len(self.calls) == self.fail_at:
            raise self.error

    def end(self):
        self.calls.append("end")


MANY_ENDS = list(range(1, 40))


@pytest.mark.parametrize("lengths", [(1,), (13,), (3, 21, 9)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": 1},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.8},
        {"do_sample": True, "top_k": 0, "min_p": 0.2, "repetition_penalty": 1.5},
        {"do_sample": True, "num_return_sequences": 2},
        {"do_sample": True, "eos_token_id": MANY_ENDS, "max_new_tokens": 100000},
        {"do_sample": True, "eos_token_id": list(range(1, 300)), "min_new_tokens": 7},
        {"repetition_penalty": 1.3, "eos_token_id": None},
    ],
    ids=str,
)
def test_tokens_are_chosen_on_the_device_as_in_stock(both, lengths, settings):
    assert_same_tokens(both, **padded(*lengths), **settings)
    assert not report(both[0]).misses


@pytest.mark.oldest
def test_ops_run_and_nothing_compiles_for_new_shapes():
    both, results = pair(), []
    seeded(both[0], **padded(4))
    with counting_ops() as counts:
        seeded(both[0], **padded(4))
    assert all(
        counts[op] for op in ("_qkv_rope_store", "_sink_attention_forward", "_norm_route", "mxfp4_moe", "_linear")
    )
    for count, lengths in ((5, (4,)), (40, (30, 2)), (5, (7,))):
        ours = assert_same_tokens(both, **padded(*lengths), max_new_tokens=count)
        results.append((ours, ours.clone()))
    assert all(torch.equal(*result) for result in results) and compiles(both[0]) == 1


def test_chunked_prefill_and_a_growing_cache(both, monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK", 11)
    monkeypatch.setattr(decoder, "FIRST_ROOM", 1)
    assert_same_tokens(both, **padded(250, 3, 17, 11, 1), max_new_tokens=30, eos_token_id=None)


def test_streamer_gets_stocks_calls(both):
    inputs, streamers = padded(5, 9), [Collector(), Collector()]
    for model, streamer in zip(both, streamers, strict=True):
        seeded(model, **inputs, streamer=streamer, do_sample=True, eos_token_id=MANY_ENDS, max_new_tokens=200)
    assert streamers[0].calls == streamers[1].calls and report(both[0]).loop == ON_DEVICE


@pytest.mark.parametrize(
    "settings",
    [
        {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], -1)]},
        {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] % 5 == 0]},
        {"no_repeat_ngram_size": 1, "do_sample": True, "typical_p": 0.5},
    ],
)
def test_custom_processors_and_criteria(both, settings):
    assert_same_tokens(both, ON_HOST, **padded(5, 9), **settings)


def test_scores_and_logits(both):
    settings = {
        "return_dict_in_generate": True,
        "output_scores": True,
        "output_logits": True,
        "repetition_penalty": 2.0,
    }
    inputs = padded(5, 19)
    ours, theirs = (seeded(model, **inputs, **settings) for model in both)
    assert list(ours) == list(theirs)
    assert_same((ours.sequences, ours.scores, ours.logits), (theirs.sequences, theirs.scores, theirs.logits))


@pytest.mark.parametrize("lengths", [(3,), (12, 20)])
def test_a_returned_cache_serves_the_next_turn_in_either_model(both, lengths):
    inputs, settings = padded(*lengths), {"return_dict_in_generate": True, "do_sample": True, "eos_token_id": MANY_ENDS}
    firsts = [seeded(model, **inputs, **settings) for model in both]
    assert torch.equal(firsts[0].sequences, firsts[1].sequences)
    assert firsts[0][CACHE_ARGUMENT].get_seq_length() == firsts[1][CACHE_ARGUMENT].get_seq_length()
    ids = torch.cat([firsts[0].sequences, tokens(len(lengths), 6)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - max(lengths)), value=1)
    turn = {"input_ids": ids, "attention_mask": mask, "output_logits": True, **settings}
    expected = seeded(both[1], **turn).logits
    for model, first in ((both[0], firsts[0]), (both[0], firsts[1]), (both[1], firsts[0])):
        assert_same(seeded(model, **turn, **{CACHE_ARGUMENT: copy.deepcopy(first[CACHE_ARGUMENT])}).logits, expected)
    assert report(both[0]).loop.startswith(ON_HOST)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted_generation"),
        ({"use_cache": False}, "use_cache is off"),
        ({"attention_mask": torch.tensor([[1, 0, 1] * 4], device=DEVICE)}, "padding is not all on the left"),
    ],
)
def test_the_rest_takes_stocks_loop_on_fused_ops(settings, reason):
    both = pair()
    settings = {"input_ids": tokens(1, 4).repeat(1, 3), "max_new_tokens": 8, **settings}
    assert_same_tokens(both, STOCK, **settings)
    with counting_ops() as counts:
        seeded(both[0], **settings)
    assert reason in report(both[0]).loop and counts["mxfp4_moe"] and not report(both[0]).misses


@pytest.mark.slow
def test_assisted_by_another_optimized_model():
    (model, stock), (assistant, _), ids = pair(), pair(), tokens(1, 10)
    assert torch.equal(
        model.generate(ids, assistant_model=assistant, max_new_tokens=5), stock.generate(ids, max_new_tokens=5)
    )


def test_static_caches(both):
    assert_same_tokens(both, **padded(3, 6), cache_implementation="static", disable_compile=True)
    inputs, cache = padded(3, 6), transformers.StaticCache(both[0].config, max_cache_len=30)
    assert torch.equal(seeded(both[0], **inputs, **{CACHE_ARGUMENT: cache}), seeded(both[1], **inputs))
    assert "StaticCache" in report(both[0]).loop and not report(both[0]).misses


def test_hooks_fire_for_every_token():
    both, shapes = pair(num_hidden_layers=1), []
    assert_same_tokens(both, **padded(5))
    both[0].lm_head.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    assert_same_tokens(both, STOCK, **padded(5), max_new_tokens=4, eos_token_id=None)
    assert len(shapes) == 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_errors_leave_the_model_usable(both, error):
    with pytest.raises(error):
        seeded(both[0], **padded(5), streamer=Collector(4, error), eos_token_id=None)
    with pytest.raises(IndexError, match="token ids must be from 0 to 399"):
        seeded(both[0], input_ids=tokens(1, 3) + 400)
    assert_same_tokens(both, **padded(5))


@pytest.mark.parametrize("top_k", [0, 5])
def test_sampling_from_nan_raises_as_in_stock(both, top_k):
    row, inputs = both[0].lm_head.weight.data[7], padded(5) | {"do_sample": True, "top_k": top_k}
    kept = row.clone()
    row.fill_(torch.nan)
    try:
        with pytest.raises(RuntimeError, match="NaN or infinity"):
            seeded(both[0], **inputs)
    finally:
        row.copy_(kept)
    assert_same_tokens(both, **inputs)


def test_a_padding_token_outside_the_vocabulary_is_left_to_stock(both):
    assert_same_tokens(both, STOCK, **padded(5, 9), pad_token_id=500, eos_token_id=list(range(400)))


def test_threads(both):
    prompts = [padded(3 + number, 9) for number in range(6)]
    expected = [seeded(model, **prompt) for model in both for prompt in prompts][6:]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda prompt: both[0].generate(**prompt, max_new_tokens=20, streamer=Collector()), prompts)
    assert all(map(torch.equal, results, expected))


def test_changed_weights_and_modes_never_replay_a_stale_graph():
    both, inputs = pair(), padded(6)
    seen = [assert_same_tokens(both, **inputs)]
    for change in (
        lambda m: m.lm_head.weight.data.neg_(),
        lambda m: setattr(m.model.norm.weight, "data", m.model.norm.weight.data.flip(0)),
        lambda m: setattr(m.model.embed_tokens.weight, "data", m.model.embed_tokens.weight.data.flip(0)),
        lambda m: [setattr(layer.mlp.experts, "limit", 0.1) for layer in m.model.layers],
    ):
        for model in both:
            change(model)
        seen.append(assert_same_tokens(both, **inputs))
        assert not torch.equal(*seen[-2:])
    with torch.inference_mode():
        assert_same_tokens(both, **inputs)
    assert_same_tokens(both, **inputs)
    assert_same_tokens([model.cpu() for model in both], "the fast loop", input_ids=inputs["input_ids"].cpu())


def test_pipeline_and_stop_strings_on_the_small_model():
    both, tokenizer = (
        (from_pretrained(SMALL_MODEL, device_map=DEVICE).float(), small_stock(dtype=torch.float32)),
        transformers.AutoTokenizer.from_pretrained(SMALL_MODEL),
    )
    settings = {"max_new_tokens": 60, "do_sample": False}
    ours, theirs = (
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)("The class", **settings)
        for model in both
    )
    assert ours == theirs and report(both[0]).loop == ON_DEVICE
    inputs = tokenizer("The class", return_tensors="pt").to(DEVICE)
    stopped = assert_same_tokens(both, ON_HOST, **inputs, stop_strings=["e"], tokenizer=tokenizer)
    assert stopped.shape[1] < 20


def test_sampled_tokens_follow_stocks_distribution(both):
    """Through the shortlist, and at the second token, which comes from the decode step."""
    ids, rows = tokens(1, 5), 8000
    model, stock = both
    drawn = seeded(model, input_ids=ids, do_sample=True, top_k=4, num_return_sequences=rows, max_new_tokens=2)[:, 5:]
    first = int(drawn[:, 0].mode().values)
    settings = {
        "do_sample": True,
        "top_k": 4,
        "return_dict_in_generate": True,
        "output_scores": True,
        "max_new_tokens": 1,
    }
    expected = (
        seeded(stock, input_ids=torch.cat([ids, ids.new_tensor([[first]])], 1), **settings).scores[0][0].softmax(-1)
    )
    counts = collections.Counter(drawn[drawn[:, 0] == first, 1].tolist())
    assert sum(abs(count / counts.total() - expected[token]) for token, count in counts.items()) < 0.08


def assert_loop_is_accurate(model, stock, inputs, count):
    ours = seeded(
        model,
        **inputs,
        do_sample=True,
        max_new_tokens=count,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count), value=1)
    forced = {"input_ids": ours.sequences, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        theirs, exact = stock(**forced).logits[:, -count - 1 : -1], stock.float()(**forced).logits[:, -count - 1 : -1]
    assert_accurate(torch.stack(ours.logits, 1).bfloat16(), theirs, exact, median_error)


def test_bf16_logits_meet_the_accuracy_rule_past_the_windows_wrap():
    assert_loop_is_accurate(*pair(torch.bfloat16), padded(5, 30, 17), 40)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(100,), (70, 200, 9, 33, 150, 1, 64, 128)])
def test_real_width(lengths):
    model = models.build("20b", DEVICE, num_hidden_layers=4, vocab_size=8192)
    stock = models.expanded(copy.deepcopy(model))
    assert_loop_is_accurate(optimize(model, strict=True), stock, padded(*lengths), 200)


@pytest.mark.gpu
def test_dense_experts_replay_too():
    assert_loop_is_accurate(*pair(torch.bfloat16, {"experts": "dense"}), padded(5, 30, 17), 40)


@pytest.mark.gpu
def test_memory_is_flat_over_200_calls():
    (model, _), shapes, marks = pair(torch.bfloat16), [(3,), (300, 7), (40,) * 9, (1500,)], []
    for call in range(200):
        seeded(model, **padded(*shapes[call % 4]), do_sample=call % 3 == 0, max_new_tokens=3 + call % 5)
        if call in (47, 191):
            gc.collect()
            marks.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert marks[1][0] <= marks[0][0] + 2**16 and marks[1][1] <= marks[0][1] + 2**22
