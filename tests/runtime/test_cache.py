"""A caller's own loop, with a `DynamicCache` that they also use in every other way."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from transformers import DynamicCache

from gptoss_compile.passes.stock import CACHE_ARGUMENT
from gptoss_compile.runtime.cache import Resident
from helpers import DEVICE, assert_same, assert_same_cache, padded, pair, tokens, with_lora

pytestmark = pytest.mark.usefixtures("no_grad")


def in_place(action):
    return lambda cache: (action(cache), cache)[1]


USES = {
    "nothing": lambda cache: cache,
    "read": in_place(lambda cache: cache.layers[0].keys),
    "edit": in_place(lambda cache: cache.layers[1].values.neg_()),
    "assign": in_place(lambda cache: setattr(cache.layers[0], "keys", -cache.layers[0].keys)),
    "copy": copy.deepcopy,
    "save": lambda cache: pickle.loads(pickle.dumps(cache)),
    "rebuild": lambda cache: DynamicCache(list(cache)) if cache.get_seq_length() < 8 else cache,
    "reorder": in_place(lambda cache: cache.reorder_cache(torch.tensor([1, 1], device=DEVICE))),
    "select": in_place(lambda cache: cache.batch_select_indices(torch.tensor([1, 0], device=DEVICE))),
    "crop": in_place(lambda cache: cache.crop(-1) if not any(cache.is_sliding) or cache.get_seq_length() < 8 else 0),
    "record": in_place(
        lambda cache: cache.crop(-1) if cache.layers[0].__dict__.get("record_past") else cache.activate_past_recording()
    ),
}


@pytest.mark.oldest
@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize("use", USES)
def test_own_loop(use, with_config, route):
    both, steps, results = pair(), [tokens(2, length) for length in (3, 1, 1, 40, 1, 1, 1, 2, 50, 1, 1)], []
    for model in both:
        cache, logits = DynamicCache(config=model.config if with_config else None), []
        for ids in steps:
            logits.append(model(ids, **{CACHE_ARGUMENT: cache}).logits)
            assert model is both[1] or all(isinstance(layer, Resident) for layer in cache.layers)
            cache = USES[use](cache)
        results.append((logits, cache))
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])


def test_one_graph_serves_every_cache(replays):
    (model, stock), inputs = pair(), [padded(3, 9), padded(30, 2)]
    caches = [[m(**each)[CACHE_ARGUMENT] for m in (model, stock)] for each in inputs]
    replays.clear()
    for _ in range(50):
        for each, own in zip(inputs, caches, strict=True):
            each["attention_mask"] = torch.nn.functional.pad(each["attention_mask"], (0, 1), value=1)
            step = tokens(2, 1), each["attention_mask"]
            assert_same(*(m(*step, **{CACHE_ARGUMENT: c}).logits for m, c in zip((model, stock), own, strict=True)))
    assert len(replays) == 99


@pytest.mark.oldest
def test_a_step_that_ran_ahead_of_a_change_is_thrown_away(replays):
    both, steps, results = pair(), tokens(24, 2)[..., None], []
    for model in both:
        cache, logits, head = model(tokens(2, 1) * 0 + 5)[CACHE_ARGUMENT], [], model.lm_head.weight
        original, hook = head.data, functools.partial(model.model.norm.register_forward_hook, lambda _, __, x: -x)
        for number, ids in enumerate(steps):
            head.data = original.flip(0) if number in (4, 12, 13) else original
            with hook() if number in (8, 20) else contextlib.nullcontext():
                logits.append(model(ids, **{CACHE_ARGUMENT: cache}).logits)
        results.append((logits, cache))
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])
    assert len(replays) > 20


def test_a_step_through_peft_takes_the_whole_model_as_one_graph(replays):
    both, steps, results = [with_lora(m, target_modules=["v_proj"]) for m in pair()], tokens(6, 1)[..., None], []
    for model in both:
        cache = DynamicCache(config=model.config)
        results.append([model(input_ids=ids, **{CACHE_ARGUMENT: cache}).logits for ids in steps])
    assert_same(*results)
    assert len(replays) == 4 and "own loop" in both[0].get_base_model().model._gptoss_compile.kept


def test_a_cache_passes_between_stock_gradients_and_inference_mode(route):
    (model, stock), ids = pair(), tokens(2, 30)
    cache, logits = DynamicCache(config=stock.config), []
    turns = [(model, torch.inference_mode), (model, torch.no_grad), (stock, torch.no_grad), (model, torch.enable_grad)]
    for part, (runner, mode) in zip(ids.split(3, 1), turns * 3, strict=False):
        with mode():
            logits.append(runner(part, **{CACHE_ARGUMENT: cache}).logits.detach())
    assert_same(torch.cat(logits, 1), stock(ids).logits)


def test_a_hook_may_read_the_cache_in_the_middle_of_a_call(route):
    both, ids, seen = pair(num_hidden_layers=4), tokens(2, 14), []
    for model in both:
        cache = DynamicCache(config=model.config)
        model(ids[:, :9], **{CACHE_ARGUMENT: cache})
        model.model.layers[1].register_forward_hook(lambda *_, c=cache: seen.append([x.keys + 0 for x in c.layers]))
        seen.append([model(ids[:, n : n + 1], **{CACHE_ARGUMENT: cache}).logits for n in range(9, 14)])
    assert_same(seen[:6], seen[6:])
