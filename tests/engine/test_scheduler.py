"""Random arrivals, shared prefixes, forks, cancellations and a pool that is too small."""

import contextlib
import gc
import random

import pytest
import torch
from transformers import DynamicCache

from gptoss_compile import report
from gptoss_compile.engine.kv_cache import KVCache
from gptoss_compile.engine.loop import Engine
from gptoss_compile.engine.requests import Request, Requests
from gptoss_compile.engine.scheduler import Scheduler
from gptoss_compile.hf.steps import Steps
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import DEVICE, Collector, assert_same, assert_same_cache, padded, pair, seeded, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
FULL, SLIDING = "full_attention", "sliding_attention"


def assert_every_page_is_back(cache):
    assert not any(cache.users) and not cache.expected
    assert sorted([*cache.empty, *cache.spare, *cache.kept]) == [*range(len(cache.users))]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.quick_cases(3)
def test_each_answer_is_the_one_made_alone_and_every_page_comes_back(seed, route, monkeypatch):
    draw, keeps = random.Random(seed), bool(seed % 2)
    kinds = [[SLIDING, FULL], [SLIDING, FULL], [FULL, FULL], [SLIDING, SLIDING]][seed % 4]
    model, stock = pair(layer_types=kinds, sliding_window=draw.choice([8, 20]))
    steps, preempted, preempt = Steps(model), [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(1) or preempt(self))
    cache = KVCache(steps.layout)
    cache.most_pages = cache.needs(150) + 1
    loop, texts, requests = Requests(Engine(steps, Scheduler(cache, draw.choice([9, 64]), 8, keeps))), [[]], []
    while len(requests) < 16 or loop.held:
        if len(requests) < 16 and draw.random() < 0.4:
            start = draw.choice(texts)[: draw.choice([17, 40, 90, 90])]
            texts.append(prompt := start + tokens(1, draw.choice([1, 15, 30]))[0].tolist())
            forks = [Request([*prompt], len(prompt) + draw.choice([1, 20, 30])) for _ in range(draw.choice([1, 1, 3]))]
            requests += [(request, len(prompt)) for request in forks]
            loop.submit(forks)
        if loop.held and draw.random() < 0.02:
            draw.choice([*loop.held]).is_cancelled = True
        loop.step()
    for request, given in requests:
        assert request.is_finished and not request.error
        assert request.is_cancelled or len(request.tokens) == request.limit
        logits = stock(torch.tensor([request.tokens], device=DEVICE)).logits[0, given - 1 : -1]
        assert logits.argmax(1).tolist() == request.tokens[given:]
    assert_every_page_is_back(cache)
    assert sum(request.shared or 0 for request, _ in requests) and (preempted or len({*kinds}) == 1)
    assert keeps or not (cache.listed or loop.scheduler.prefixes.root.children)


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_fork_and_are_cropped_keep_their_own_keys(seed, route):
    both, results = pair(), []
    for model in both:
        torch.manual_seed(seed)
        draw, cache, rows, logits = random.Random(seed), DynamicCache(config=model.config if seed else None), 3, []
        for _ in range(25):
            logits.append(model(tokens(rows, draw.choice([1, 1, 1, 5, 19])), **{CACHE_ARGUMENT: cache}).logits)
            if draw.random() < 0.5:
                cache.reorder_cache(torch.randint(rows, (rows := draw.choice([2, 4]),), device=DEVICE))
            if not seed and draw.random() < 0.3 and cache.get_seq_length() > 3:
                cache.crop(-3)
        results.append((logits, cache))
    pool = results[0][1].layers[0].rows
    assert sum(pool.cache.users) == sum((sequence.pages >= 0).sum() for sequence in pool.sequences)
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])


@pytest.mark.oldest
@pytest.mark.parametrize("is_seen", [False, True])
def test_generate_shares_prefixes_that_part_anywhere(is_seen, route):
    both, inputs = pair(), padded(70, 70, 60, 70, 70)
    ids = inputs["input_ids"]
    ids[1, :50], ids[2, 10:50], ids[4] = ids[0, :50], ids[0, :40], ids[0]
    settings = {"do_sample": True, "return_dict_in_generate": is_seen, "eos_token_id": list(range(1, 40))}
    ours, theirs = (seeded(model, **inputs, **settings) for model in both)
    assert torch.equal(*(each.sequences if is_seen else each for each in (ours, theirs)))
    assert report(both[0]).shared_tokens == 48 + 64 + 32 * (not is_seen)
    if is_seen:  # The padding too, since the caller may use it without its mask.
        assert_same_cache(ours[CACHE_ARGUMENT], theirs[CACHE_ARGUMENT])


def test_a_row_that_has_ended_is_not_computed(monkeypatch):
    both, sizes, call = pair(), [], Steps.__call__
    monkeypatch.setattr(
        Steps, "__call__", lambda self, batch, *rest: sizes.append(len(batch.table)) or call(self, batch, *rest)
    )
    ends, inputs = torch.tensor([6, 9, 12], device=DEVICE), padded(4, 4, 4)
    settings = {
        "stopping_criteria": [lambda ids, *_, **__: ids.shape[1] >= ends],
        "min_new_tokens": 9,
        "do_sample": True,
    }
    assert torch.equal(*(seeded(model, **inputs, **settings) for model in both))
    assert sizes == [12, 3, 2, 2, 2, 1, 1, 1]


def test_a_hook_that_a_streamer_adds_sees_every_row(route):
    def run(model):
        streamer = Collector(6, lambda: model.model.layers[0].register_forward_hook(lambda *x: x[2] * len(x[2])))
        return seeded(model, **inputs, streamer=streamer, do_sample=True, eos_token_id=list(range(1, 60)))

    inputs = padded(40, 3, 19, 40)
    assert torch.equal(*map(run, pair()))


def test_a_sliding_layer_holds_no_more_than_its_window_needs():
    model, _ = pair()
    cache = model(tokens(1, 500))[CACHE_ARGUMENT]
    for _ in range(40):
        model(tokens(1, 1), **{CACHE_ARGUMENT: cache})
    assert sum(cache.layers[0].rows.cache.users) <= 540 // 16 + 1 + 4


def test_no_pool_waits_for_the_garbage_collector(request):
    model, ids = pair()[0], tokens(2, 40)
    model(ids)
    gc.collect()
    request.addfinalizer(gc.enable)
    gc.disable()
    model.generate_batch(ids.tolist() * 2, max_new_tokens=2)
    for settings in ({}, {"num_beams": 2}, {"output_attentions": True, "return_dict_in_generate": True}):
        model.generate(ids, max_new_tokens=3, **settings)
    assert not any(type(each) is KVCache for each in gc.get_objects())


@pytest.mark.parametrize("room, fits", [(16, True), (12, False)])
def test_a_pool_grows_by_less_where_memory_is_short(room, fits, monkeypatch):
    both, ids, empty = pair(layer_types=[FULL, FULL]), tokens(1, 170), torch.empty

    def short(*shape, **options):
        if len(shape) == 4 and shape[0] == 2 and shape[2] > room * 16:
            raise torch.OutOfMemoryError
        return empty(*shape, **options)

    monkeypatch.setattr("gptoss_compile.engine.scheduler.EXPECTED_ANSWER", 60)
    monkeypatch.setattr(torch, "empty", short)
    with contextlib.nullcontext() if fits else pytest.raises(torch.OutOfMemoryError):
        assert torch.equal(*(seeded(model, input_ids=ids, max_new_tokens=80, eos_token_id=None) for model in both))
