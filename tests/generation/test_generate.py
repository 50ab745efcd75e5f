import collections
import concurrent.futures
import contextlib
import copy
import functools
import gc
import itertools
import threading
from unittest import mock

import pytest
import torch
import transformers
from accuracy import assert_accurate

from benchmarks import models
from gptoss_compile import from_pretrained, optimize, report
from gptoss_compile.cli import SMALL_MODEL
from gptoss_compile.diagnostics.accuracy import median_error
from gptoss_compile.engine import scheduler
from gptoss_compile.engine.kv_cache import KVCache
from gptoss_compile.hf import steps
from gptoss_compile.hf.generate import loop
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import (
    DEVICE,
    EXPERT_WEIGHTS,
    Collector,
    assert_same,
    assert_same_cache,
    compiles,
    counting_ops,
    padded,
    pair,
    seeded,
    small_stock,
    tokens,
    with_lora,
)

FAST, STOCK = "the fast loop, ", "stock's loop"


@pytest.fixture
def both(route):
    return pair()


def assert_same_tokens(both, loop=FAST, **arguments):
    ours, theirs = (seeded(model, **arguments) for model in both)
    assert torch.equal(ours, theirs) and report(both[0]).loop.startswith(loop)
    return ours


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
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True, "eos_token_id": MANY_ENDS},
    ],
    ids=str,
)
@pytest.mark.quick_cases(11)
def test_tokens_are_chosen_on_the_device_as_in_stock(both, lengths, settings):
    assert_same_tokens(both, **padded(*lengths), **settings)
    assert not report(both[0]).misses


@pytest.mark.oldest
def test_ops_run_and_nothing_compiles_for_new_shapes():
    both, results = pair(), []
    seeded(both[0], **padded(4))
    with counting_ops() as counts:
        seeded(both[0], **padded(4))
    assert all(counts[op] for op in ("_qkv_rope", "attention", "_norm_route", "_experts", "_linear"))
    for count, lengths in ((5, (4,)), (40, (30, 2)), (5, (7,))):
        ours = assert_same_tokens(both, **padded(*lengths), max_new_tokens=count)
        results.append((ours, ours.clone()))
    assert all(torch.equal(*result) for result in results) and compiles(both[0]) == 1


def test_chunked_prefill_and_a_growing_cache(both, monkeypatch):
    monkeypatch.setattr(steps, "CHUNK", 11)
    monkeypatch.setattr(scheduler, "EXPECTED_ANSWER", 1)
    assert_same_tokens(both, **padded(250, 3, 17, 11, 1), max_new_tokens=30, eos_token_id=None)


def test_streamer_gets_stocks_calls(both):
    inputs, streamers = padded(5, 9), [Collector(), Collector()]
    for model, streamer in zip(both, streamers, strict=True):
        seeded(model, **inputs, streamer=streamer, do_sample=True, eos_token_id=MANY_ENDS, max_new_tokens=200)
    assert streamers[0].calls == streamers[1].calls and report(both[0]).loop.startswith(FAST)


@pytest.mark.parametrize(
    "settings",
    [
        {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], -1)]},
        {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] % 5 == 0]},
        {"no_repeat_ngram_size": 1, "do_sample": True, "typical_p": 0.5},
    ],
)
def test_custom_processors_and_criteria(both, settings):
    assert_same_tokens(both, **padded(5, 9), **settings)


def test_top_k_keeps_every_tie_of_a_users_scores(both):
    flat = {"logits_processor": [lambda _, scores: scores * 0], "do_sample": True, "top_k": 5}
    assert_same_tokens(both, **padded(5, 9), **flat)


def test_top_k_keeps_every_tie_of_the_models_logits(route):
    both = pair(vocab_size=1024)
    for model in both:
        model.lm_head.weight.data.zero_()
    assert_same_tokens(both, **padded(5, 9), do_sample=True, top_k=5)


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


def test_a_padded_calls_cache_may_be_used_without_its_mask(both):
    inputs, more = padded(3, 9), tokens(2, 2)
    results = [seeded(model, **inputs, max_new_tokens=2, return_dict_in_generate=True) for model in both]
    assert report(both[0]).loop.startswith(FAST)
    assert_same(*(both[1](more, **{CACHE_ARGUMENT: result[CACHE_ARGUMENT]}).logits for result in results))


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
    assert report(both[0]).loop.startswith(FAST)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_cache": False}, "use_cache is off"),
        ({"attention_mask": torch.tensor([[1, 0, 1] * 4], device=DEVICE)}, "padding is not all on the left"),
    ],
)
def test_the_rest_takes_stocks_loop_on_fused_ops(both, settings, reason):
    settings = {"input_ids": tokens(1, 4).repeat(1, 3), "max_new_tokens": 8, **settings}
    assert_same_tokens(both, STOCK, **settings)
    with counting_ops() as counts:
        seeded(both[0], **settings)
    assert reason in report(both[0]).loop and counts["experts"] and not report(both[0]).misses


def test_the_generator_is_left_as_stock_leaves_it(both):
    inputs, answers = padded(5), []
    for model in both:
        torch.manual_seed(0)
        settings = {"do_sample": True, "eos_token_id": MANY_ENDS, "max_new_tokens": 200}
        answers.append(
            [model.generate(**inputs, **settings).tolist() for _ in range(3)] + [torch.rand(3, device=DEVICE).tolist()]
        )
    assert answers[0] == answers[1] and report(both[0]).loop.startswith(FAST)


def test_a_cache_with_no_config_can_be_cropped_past_the_window(both):
    ids, results = tokens(1, 5), []
    for model in both:
        settings = {CACHE_ARGUMENT: (cache := transformers.DynamicCache()), "eos_token_id": None}
        first = seeded(model, input_ids=ids, max_new_tokens=40, **settings)
        cache.crop(-20)
        again = seeded(model, input_ids=first[:, :-20], return_dict_in_generate=True, output_logits=True, **settings)
        results.append((again.logits, cache))
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])
    assert report(both[0]).loop.startswith(FAST)


@pytest.mark.parametrize("reader", ["criterion", "streamer", "interrupt"])
def test_the_callers_cache_is_as_stocks_at_each_step(both, reader):
    inputs, results = padded(5), []

    def run(model):
        seen, cache = [], transformers.DynamicCache(config=model.config)

        def read(*_, **__):
            seen.append(cache.layers[0].keys.clone())
            return torch.zeros(1, dtype=torch.bool, device=DEVICE)

        streamer = Collector(12, read if reader == "streamer" else mock.Mock(side_effect=KeyboardInterrupt))
        settings = {"stopping_criteria": [read]} if reader == "criterion" else {"streamer": streamer}
        with contextlib.suppress(KeyboardInterrupt):
            seen.append(seeded(model, **inputs, **settings, **{CACHE_ARGUMENT: cache}, eos_token_id=None))
        return seen, cache

    results = [run(model) for model in both]
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])


class Holder(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Decorated(transformers.TemperatureLogitsWarper):
    def __init__(self, function):
        self.function = function

    @torch.no_grad()
    def __call__(self, ids, scores):
        return self.function(ids, scores)


@pytest.mark.parametrize("form", [lambda function: function, torch.no_grad(), Holder, Decorated])
def test_a_callback_may_change_the_model(both, form):
    def run(model):
        def steer(ids, scores):
            if ids.shape[1] == 12:
                model.model.layers[0].register_forward_hook(lambda _, __, hidden: -hidden)
            return scores

        return seeded(model, **inputs, logits_processor=[form(steer)], eos_token_id=None)

    inputs = padded(5, 9)
    plain = seeded(both[1], **inputs, eos_token_id=None)
    ours, theirs = map(run, both)
    assert torch.equal(ours, theirs) and not torch.equal(ours, plain) and "callback" in report(both[0]).loop


@pytest.mark.parametrize("callback", ["streamer", "criterion"])
def test_a_callbacks_edit_in_place_counts_from_the_next_token(both, callback):
    def run(model):
        streamer = Collector(8, model.lm_head.weight.data.neg_)
        criterion = [lambda ids, _, **__: streamer.put(ids) or ids[:, 0] < 0]
        settings = {"streamer": streamer} if callback == "streamer" else {"stopping_criteria": criterion}
        return seeded(model, **inputs, **settings, eos_token_id=None)

    inputs = padded(5)
    assert torch.equal(*map(run, both)) and report(both[0]).loop.startswith(FAST)


def test_a_criterion_may_overwrite_the_last_token(both):
    force = [lambda ids, _, **__: ids[:, -1].fill_(7) < 0]
    inputs, settings = padded(5, 9), {"return_dict_in_generate": True, "output_logits": True}
    assert_same(*(seeded(model, **inputs, **settings, stopping_criteria=force).logits for model in both))


def test_no_needless_step_draws_dropout_noise(both):
    inputs, draws = padded(5), []
    for model in both:
        model = with_lora(model, target_modules=["q_proj"], lora_dropout=0.3).train()
        seeded(model, **inputs, eos_token_id=list(range(400)))
        draws.append(torch.rand(2, device=DEVICE))
    assert torch.equal(*draws) and report(both[0]).loop.startswith(FAST)


def test_another_threads_change_is_seen_within_a_stretch(both):
    model, seen, step = both[0], [], loop.Generation.step
    change = functools.partial(model.model.layers[0].mlp.register_forward_hook, lambda *_: seen.append(1))
    threads = [threading.Thread(target=change)]

    def step_and_change(self):
        step(self)
        while threads:
            threads[0].start()
            threads.pop().join()

    with mock.patch.object(loop.Generation, "step", step_and_change):
        seeded(model, **padded(5), max_new_tokens=1 + loop.STRETCH + 5, eos_token_id=None)
    assert len(seen) >= 5


def test_only_a_users_streamer_has_the_model_checked_for_each_token(both):
    class Own(transformers.TextIteratorStreamer):
        def on_finalized_text(self, text, stream_end=False):
            pass

    tokenizer, checks = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL), []
    for kind in (transformers.TextIteratorStreamer, Own):
        with mock.patch.object(
            steps.Steps, "check_around_layers", autospec=True, side_effect=steps.Steps.check_around_layers
        ) as check:
            seeded(both[0], **padded(5), streamer=kind(tokenizer), eos_token_id=None)
        checks.append(check.call_count)
    assert checks[1] - checks[0] == 19


@pytest.mark.oldest
@pytest.mark.parametrize("lengths", [(5,), (3, 12), (2,) * 19])
@pytest.mark.parametrize("extra", ["hidden states", "embeddings", "embeddings and ids", "a hook"])
@pytest.mark.quick_cases(6)
def test_hidden_states_embeddings_and_hooks_stay_in_the_fast_loop(both, extra, lengths):
    inputs, results = padded(*lengths), []
    settings = {"return_dict_in_generate": True, "output_logits": True, "do_sample": True, "eos_token_id": MANY_ENDS}
    settings["output_hidden_states"] = extra in ("hidden states", "embeddings and ids")
    if extra.startswith("embeddings"):
        inputs["inputs_embeds"] = both[1].model.embed_tokens(inputs["input_ids"]).detach() * 0.5
    if extra == "embeddings":
        del inputs["input_ids"]
    for model in both:
        if extra == "a hook":  # Its noise shows that it runs once for each step, and between the same draws.
            model.model.layers[1].register_forward_hook(lambda _, __, hidden: hidden + torch.randn_like(hidden))
        results.append((seeded(model, **inputs, **settings), torch.rand(3, device=DEVICE)))
    (ours, after_ours), (theirs, after_theirs) = results
    assert list(ours) == list(theirs) and torch.equal(after_ours, after_theirs)
    assert_same(*([each[name] for name in each if name != CACHE_ARGUMENT] for each in (ours, theirs)))
    assert_same_cache(ours[CACHE_ARGUMENT], theirs[CACHE_ARGUMENT])
    assert report(both[0]).loop.startswith(FAST) and not report(both[0]).misses


MEDDLING = {
    "removes itself": lambda model, handle, cache: handle.remove(),
    "hooks an earlier layer": lambda model, *_: model.model.layers[0].register_forward_hook(lambda *x: -x[2]),
    "hooks a later layer": lambda model, *_: model.model.layers[3].register_forward_hook(lambda *x: -x[2]),
    "hooks the embedding": lambda model, *_: model.model.embed_tokens.register_forward_hook(lambda *x: -x[2]),
    "edits in place": lambda model, *_: model.model.layers[0].input_layernorm.weight.data.neg_(),
    "rebinds earlier": lambda model, *_: setattr(model.model.layers[0].mlp.experts, "limit", 0.1),
    "rebinds later": lambda model, *_: setattr(model.model.layers[3].mlp.experts, "limit", 0.1),
    "edits the cache": lambda model, handle, cache: [layer.values.neg_() for layer in cache.layers],
    "calls the model": lambda model, *_: model.generate(model.lm_head.weight.new_ones(2, 3).long(), max_new_tokens=4),
}


@pytest.mark.parametrize("deed", MEDDLING)
@pytest.mark.quick_cases(4)
def test_a_hook_may_meddle_in_the_middle_of_a_step(deed, route):
    both, inputs = pair(num_hidden_layers=4), padded(4, 9)

    def run(model):
        calls = itertools.count()

        def hook(module, args, kwargs, hidden):
            if next(calls) == 6:
                MEDDLING[deed](model, handle, kwargs[CACHE_ARGUMENT])
            return hidden * 0.5

        handle = model.model.layers[1].register_forward_hook(hook, with_kwargs=True)
        return seeded(model, **inputs, return_dict_in_generate=True, output_logits=True, eos_token_id=None)

    results = [*map(run, both)]
    assert_same(*(result.logits for result in results))
    assert_same_cache(*(result[CACHE_ARGUMENT] for result in results))


def test_a_steered_step_is_two_graphs(replays):
    (model, _), inputs = pair(num_hidden_layers=5), padded(4)
    model.model.layers[2].register_forward_hook(lambda _, __, hidden: hidden + 1)
    counts = []
    for count in (5, 5, 5, 15):
        replays.clear()
        seeded(model, **inputs, max_new_tokens=count, eos_token_id=None)
        counts.append(len(replays))
    assert counts[3] - counts[2] == 20 and report(model).loop.endswith("since model.layers.2 has a hook")


def test_fractional_positions_take_stocks_loop():
    both, ids = pair(), tokens(1, 6)
    inputs = {"input_ids": ids, "position_ids": torch.arange(6, device=DEVICE)[None] * 0.7, "output_logits": True}
    assert_same(*(seeded(model, **inputs, return_dict_in_generate=True).logits for model in both))
    assert "the positions are fractions" in report(both[0]).loop


def test_an_fp32_model_under_bf16_autocast():
    (model, stock), inputs = pair(), padded(5, 30, 17)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = seeded(model, **inputs, return_dict_in_generate=True, output_logits=True, eos_token_id=None)
        theirs = forced_logits(stock, inputs, ours)
    assert_accurate(torch.stack(ours.logits, 1).bfloat16(), theirs, forced_logits(stock, inputs, ours), median_error)
    assert not report(model).misses


def test_static_caches(both):
    assert_same_tokens(both, **padded(3, 6), cache_implementation="static", disable_compile=True)
    inputs, cache = padded(3, 6), transformers.StaticCache(both[0].config, max_cache_len=30)
    assert torch.equal(seeded(both[0], **inputs, **{CACHE_ARGUMENT: cache}), seeded(both[1], **inputs))
    assert "StaticCache" in report(both[0]).loop and not report(both[0]).misses


def test_hooks_fire_for_every_token():
    both, shapes = pair(num_hidden_layers=1), []
    assert_same_tokens(both, **padded(5))
    both[0].lm_head.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    assert_same_tokens(both, **padded(5), max_new_tokens=4, eos_token_id=None)
    assert len(shapes) == 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_errors_leave_the_model_usable(both, error):
    with pytest.raises(error):
        seeded(both[0], **padded(5), streamer=Collector(4, mock.Mock(side_effect=error)), eos_token_id=None)
    with pytest.raises(IndexError, match="token ids must be from 0 to 399, not -100"):
        seeded(both[0], input_ids=tokens(1, 3) * 0 - 100)
    with pytest.raises(TypeError, match="input_ids must be int64 or int32"):
        seeded(both[0], input_ids=tokens(1, 3).float())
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
            seeded(both[0], **inputs, streamer=(streamer := Collector()), max_new_tokens=300)
        assert len(streamer.calls) == 1  # The prompt.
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


def test_changed_weights_and_modes_never_replay_a_stale_graph(replays):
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
    assert replays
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
    assert ours == theirs and report(both[0]).loop.startswith(FAST)
    inputs = tokenizer("The class", return_tensors="pt").to(DEVICE)
    stopped = assert_same_tokens(both, **inputs, stop_strings=["e"], tokenizer=tokenizer)
    assert stopped.shape[1] < 20


def test_sampled_tokens_follow_stocks_distribution():
    """Through the shortlist, and at the second token, which comes from the decode step."""
    ids, rows = tokens(1, 5), 8000
    model, stock = pair()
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


@torch.no_grad()
def forced_logits(model, inputs, answer):
    count = len(answer.logits)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count), value=1)
    return model(answer.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, -count - 1 : -1]


def sampled(model, inputs, count):
    return seeded(
        model,
        **inputs,
        do_sample=True,
        max_new_tokens=count,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
    )


def assert_loop_is_accurate(model, stock, inputs, count):
    ours = sampled(model, inputs, count)
    theirs, exact = forced_logits(stock, inputs, ours), forced_logits(stock.float(), inputs, ours)
    assert_accurate(torch.stack(ours.logits, 1).bfloat16(), theirs, exact, median_error)


def test_bf16_logits_meet_the_accuracy_rule_past_the_windows_wrap():
    assert_loop_is_accurate(*pair(torch.bfloat16), padded(5, 30, 17), 40)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(100,), (70, 200, 9, 33, 150, 1, 64, 128)])
def test_real_width(lengths):
    model = models.build("20b", DEVICE, num_hidden_layers=4, vocab_size=8192)
    stock = models.expanded(copy.deepcopy(model))
    assert_loop_is_accurate(optimize(model, strict=True), stock, padded(*lengths), 200)


def own_loop_logits(model, ids, count):
    cache = transformers.DynamicCache(config=model.config)
    logits = [
        model(part, **{CACHE_ARGUMENT: cache}).logits for part in ids.split([ids.shape[1] - count] + [1] * count, 1)
    ]
    return torch.cat(logits[1:], 1)


@pytest.mark.parametrize("width", ["tiny", pytest.param("20b", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("change", ["none", "steering", "reading", "LoRA"])
def test_hooks_adapters_and_own_loops_meet_the_accuracy_rule(width, change, no_grad):
    model = models.build(width, DEVICE, **{"num_hidden_layers": 4, "vocab_size": 8192} if width == "20b" else {})
    stock = models.expanded(copy.deepcopy(model))
    both, direction = [optimize(model, strict=True), stock], torch.randn_like(model.model.norm.weight) / 2
    for each in both:
        if change == "steering":
            each.model.layers[0].register_forward_hook(lambda layer, inputs, hidden: hidden + direction)
        for layer in each.model.layers if change == "reading" else ():
            layer.register_forward_hook(lambda *_: None)
    if change == "LoRA":
        adapter = {"target_modules": ["q_proj", "v_proj", "o_proj"], "target_parameters": EXPERT_WEIGHTS}
        both = [with_lora(each, **adapter).eval() for each in both]
    # One flipped expert in a prompt doubles the error of all that follows, in stock too. So several prompts are pooled.
    (model, stock), ids = both, tokens(16 if width == "20b" else 2, 160)
    stocks, prompts = (stock, copy.deepcopy(stock).float()), [padded(100) for _ in ids]
    ours = torch.cat([own_loop_logits(model, row[None], 60) for row in ids])
    assert_accurate(ours, *(each(ids).logits[:, -60:] for each in stocks), median_error)
    answers = [sampled(model, inputs, 60) for inputs in prompts]
    forced = (torch.cat([forced_logits(each, *both) for both in zip(prompts, answers, strict=True)]) for each in stocks)
    assert_accurate(torch.cat([torch.stack(x.logits, 1) for x in answers]).bfloat16(), *forced, median_error)
    assert report(model).loop.startswith(FAST)


@pytest.mark.parametrize(("length", "new"), [(1024, 24), (1000, 1), (1030, 2)])
def test_a_long_prompts_pool_is_made_once_and_its_chunks_leave_room_for_it(length, new, monkeypatch):
    """A pool that grew by a quarter at the last chunk would not fit a small card."""
    monkeypatch.setattr(steps, "CHUNK", 256)
    model, _ = pair(sliding_window=128)
    with (
        mock.patch.object(steps.Steps, "chunk", autospec=True, side_effect=steps.Steps.chunk) as chunk,
        mock.patch.object(KVCache, "_grow", autospec=True, side_effect=KVCache._grow) as grow,
    ):
        seeded(model, **padded(length), max_new_tokens=new, eos_token_id=None)
    (pool,) = [call.args[0] for call in grow.call_args_list if len(call.args[0].users) > 50]  # Not a rehearsal's.
    assert chunk.call_args.args[2] == sum(half.nbytes for plane in pool.planes for half in plane)


@pytest.mark.gpu
def test_dense_experts_replay_too():
    assert_loop_is_accurate(*pair(torch.bfloat16, {"experts": "dense"}), padded(5, 30, 17), 40)


@pytest.mark.gpu
def test_memory_is_flat_over_200_calls():
    (model, _), shapes, marks = pair(torch.bfloat16), [(3,), (300, 7), (40,) * 9, (1500,)], []
    for call in range(200):
        inputs = padded(*shapes[call % 4])
        seeded(model, **inputs, do_sample=call % 3 == 0, max_new_tokens=3 + call % 6)
        with model.model.layers[call % 2].register_forward_hook(lambda *_: None), torch.set_grad_enabled(call % 3 == 1):
            model(**inputs, use_cache=call % 3 == 0)
            seeded(model, **inputs, max_new_tokens=3)
        if call in (47, 191):
            gc.collect()
            marks.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert marks[1][0] <= marks[0][0] + 2**16 and marks[1][1] <= marks[0][1] + 2**22
