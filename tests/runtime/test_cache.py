"""A caller's own loop, with a `DynamicCache` that they also use in every other way."""

import contextlib
import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

from gptoss_compile.engine.plan import Plan
from gptoss_compile.hf.cache import Paged
from gptoss_compile.passes.stock import CACHE_ARGUMENT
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
@pytest.mark.quick_cases(11)
def test_own_loop(use, with_config, route):
    both, steps, results = pair(), [tokens(2, length) for length in (3, 1, 1, 40, 1, 1, 1, 2, 50, 1, 1)], []
    for model in both:
        cache, logits = DynamicCache(config=model.config if with_config else None), []
        for ids in steps:
            logits.append(model(ids, **{CACHE_ARGUMENT: cache}).logits)
            assert model is both[1] or all(isinstance(layer, Paged) for layer in cache.layers)
            cache = USES[use](cache)
        results.append((logits, cache))
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])


STEPS = {
    "a mask": lambda mask: {"attention_mask": mask},
    "a mask with a hole": lambda mask: {"attention_mask": mask.index_fill(1, mask.new_tensor([7]), 0)},
    "a masked new token": lambda mask: {"attention_mask": torch.cat([mask[:, :-1], mask[:, :1]], 1)},
    "positions": lambda mask: {"attention_mask": mask, "position_ids": mask.sum(1, keepdim=True), "logits_to_keep": 1},
    "one row of positions": lambda mask: {"position_ids": mask.new_tensor([[mask.shape[1] * 3]])},
    "hidden states": lambda mask: {"attention_mask": mask, "output_hidden_states": True},
    "some hidden states": lambda mask: {"output_hidden_states": [1]},
    "a tuple": lambda mask: {"return_dict": False, "use_cache": False},
    "flags": lambda mask: {"output_attentions": None, "output_router_logits": False, "return_dict": True},
    "labels": lambda mask: {"labels": mask[:, -1:], "shift_labels": mask[:, -1:].contiguous()},
}
DIRECT = {"a mask", "a mask with a hole", "a masked new token", "positions", "one row of positions", "flags"}


@pytest.mark.oldest
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.quick_cases(10)
def test_a_step_with_other_arguments(step, hooked, route, directly):
    both, inputs, steps, results = pair(num_hidden_layers=3), padded(4, 9), tokens(12, 2)[..., None], []
    for model in both:
        cache, mask, seen = model(**inputs)[CACHE_ARGUMENT], inputs["attention_mask"], []

        def hook(module, args, kwargs, output, seen=seen):
            seen.append([kwargs["position_ids"], kwargs["position_embeddings"]])
            seen.append({name: value for name, value in kwargs.items() if isinstance(value, bool | None)})
            return output * 0.5

        if hooked:
            model.model.layers[1].register_forward_hook(hook, with_kwargs=True)
        for ids in steps:
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            outputs = model(ids, **STEPS[step](mask), **{CACHE_ARGUMENT: cache})
            seen.append([x for x in tree_leaves(outputs) if torch.is_tensor(x)])
        results.append((seen, cache))
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])
    assert directly.call_count == len(steps) * (step in DIRECT)


@pytest.mark.oldest
@pytest.mark.parametrize("setting", ["output_hidden_states", "output_router_logits", "return_dict", "use_cache"])
def test_a_step_follows_a_change_of_the_config(setting):
    both, ids, results = pair(), tokens(2, 5), []
    for model in both:
        cache = model(ids)[CACHE_ARGUMENT]
        model(ids[:, :1], **{CACHE_ARGUMENT: cache})
        setattr(model.config, setting, not getattr(model.config, setting))
        model.model.config = copy.copy(model.config)
        model.model.config.return_dict = True  # Stock's outer forward needs that of the inner.
        outputs = model(ids[:, 1:2], **{CACHE_ARGUMENT: cache})
        results.append((type(outputs), len(outputs), [x for x in tree_leaves(outputs) if torch.is_tensor(x)]))
    assert results[0][:2] == results[1][:2]
    assert_same(results[0][2], results[1][2])


def test_a_hook_that_raises_leaves_the_cache_as_stock_does(route):
    both, ids, caches = pair(num_hidden_layers=4), tokens(2, 9), []
    for model in both:
        caches.append(cache := model(ids)[CACHE_ARGUMENT])
        model.model.layers[2].register_forward_pre_hook(mock.Mock(side_effect=[None] * 3 + [KeyboardInterrupt]))
        with pytest.raises(KeyboardInterrupt):
            for column in ids.split(1, 1):
                model(column, **{CACHE_ARGUMENT: cache})
    assert_same_cache(*caches)
    assert [layer.get_seq_length() for layer in caches[0].layers] == [13, 13, 12, 12]


@pytest.mark.oldest
def test_a_crop_by_a_tensor(route):
    both, ids, results = pair(num_hidden_layers=4), tokens(1, 14), []
    for model in both:
        (cache := DynamicCache(config=model.config)).activate_past_recording()
        model(ids[:, :12], **{CACHE_ARGUMENT: cache})
        cache.crop(torch.tensor(-2, device=DEVICE))
        logits = model(ids[:, 12:13], **{CACHE_ARGUMENT: cache}).logits
        results.append((logits, [int(layer.get_seq_length()) for layer in cache.layers]))
    assert_same(*results)


@pytest.mark.oldest
def test_a_cache_whose_full_layers_were_thinned_out(route):
    both, ids, results = pair(num_hidden_layers=4), tokens(1, 25), []
    with pytest.warns(UserWarning, match="the cache's layers differ in length"):
        for model in both:
            cache = model(ids[:, :20])[CACHE_ARGUMENT]
            for layer in cache.layers[1::2]:
                layer.keys, layer.values = layer.keys[:, :, 10:], layer.values[:, :, 10:]
            results.append([model(part, **{CACHE_ARGUMENT: cache}).logits for part in ids[:, 20:].split(4, 1)])
    assert_same(*results)


def shrink_and_restore(model):
    """As offloading does. Another tensor takes the old memory."""
    weight = model.model.layers[0].self_attn.o_proj.weight
    values, storage = weight.detach().clone(), weight.untyped_storage()
    address, taken = weight.data_ptr(), []
    while weight.data_ptr() == address:  # The allocator may hand the weight its old memory again.
        storage.resize_(0)
        taken.append(torch.full_like(values, torch.nan))
        storage.resize_(values.nbytes)
    weight.copy_(values)
    return taken


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.resize_token_embeddings(500, mean_resizing=False),
        lambda model: setattr(model.model.embed_tokens, "max_norm", 0.01),
        lambda model: model.set_input_embeddings(torch.nn.Embedding(500, model.config.hidden_size, device=DEVICE)),
        shrink_and_restore,
    ],
)
def test_a_step_follows_a_change_of_the_embedding_or_of_a_weights_memory(change, replays):
    both, ids, results = pair(), tokens(1, 6), []
    for model in both:
        cache = DynamicCache(config=model.config)
        for column in ids.split(1, 1):
            model(column, **{CACHE_ARGUMENT: cache})
        torch.manual_seed(0)
        _, last = change(model), ids.new_tensor([[model.get_input_embeddings().num_embeddings - 1]])
        results.append(model(last, **{CACHE_ARGUMENT: cache}).logits)
    assert_same(*results)
    assert replays


@pytest.mark.parametrize("masked", [False, True])
def test_a_step_starts_before_the_layers_are_looked_over(masked, replays, monkeypatch):
    (model, stock), inputs, early, run_from = pair(), padded(4, 9), [], Plan.run_from
    caches, mask = [m(**inputs)[CACHE_ARGUMENT] for m in (model, stock)], inputs["attention_mask"]
    monkeypatch.setattr(Plan, "run_from", lambda *args: early.append(len(replays)) or run_from(*args))
    for ids in tokens(12, 2)[..., None]:
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        replays.clear()
        step = ids, mask if masked else None
        assert_same(*(m(*step, **{CACHE_ARGUMENT: c}).logits for m, c in zip((model, stock), caches, strict=True)))
        assert len(replays) <= 1
    assert early == [0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1]  # Column 16 needs a new page.


SURPRISES = {
    "a hook": lambda model, step: model.model.layers[0].mlp.register_forward_hook(lambda *x: (-x[2][0], x[2][1])),
    "a setting": lambda model, step: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
    "a weight in place": lambda model, step: model.model.layers[0].self_attn.v_proj.weight.data.mul_(3),
    "a transposed weight": lambda model, step: model.model.layers[0].self_attn.q_proj.weight.t_(),
    "a mask": lambda model, step: step.update(attention_mask=(torch.arange(8, device=DEVICE) > 2)[None]),
    "positions": lambda model, step: step.update(position_ids=torch.tensor([[40]], device=DEVICE)),
    "fractional positions": lambda model, step: step.update(position_ids=torch.tensor([[6.5]], device=DEVICE)),
    "int32 ids": lambda model, step: step.update(input_ids=step["input_ids"].int()),
    "a copy that goes on": lambda model, step: model(**step | {CACHE_ARGUMENT: copy.copy(step[CACHE_ARGUMENT])}),
    "another call": lambda model, step: model(step["input_ids"] + 1),
}


@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_wrong_guess_leaves_no_trace(surprise, replays):
    steps, results = tokens(10, 1)[..., None], []
    for model in pair(hidden_size=64, num_attention_heads=4, head_dim=16):
        cache, logits = DynamicCache(config=model.config), []
        for number, ids in enumerate(steps):
            step = {"input_ids": ids, CACHE_ARGUMENT: cache}
            if number == 7:
                SURPRISES[surprise](model, step)
            logits.append(model(**step).logits)
        results.append((logits, cache))
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])


def test_a_hooks_edit_of_the_positions_does_not_reach_the_next_step(replays):
    def shift(module, args, kwargs):
        kwargs["position_ids"].add_(5)

    steps, results = tokens(6, 1)[..., None], []
    for model in pair():
        model.model.layers[1].register_forward_pre_hook(shift, with_kwargs=True)
        cache = DynamicCache(config=model.config)
        results.append([model(ids, **{CACHE_ARGUMENT: cache}).logits for ids in steps])
    assert_same(*results)


def test_a_cache_keeps_no_weight_alive(replays):
    model, _ = pair()
    cache, weight = DynamicCache(config=model.config), weakref.ref(model.lm_head.weight)
    for ids in tokens(5, 1)[..., None]:
        model(ids, **{CACHE_ARGUMENT: cache})
    del model
    gc.collect()
    assert cache.layers[0].rows.guess and weight() is None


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
def test_each_step_follows_a_change_of_the_head_or_the_norm(replays):
    both, steps, results = pair(), tokens(24, 2)[..., None], []
    for model in both:
        cache, logits, head = model(tokens(2, 1) * 0 + 5)[CACHE_ARGUMENT], [], model.lm_head.weight
        original, hook = head.data, functools.partial(model.model.norm.register_forward_hook, lambda _, __, x: -x)
        flipped = original.flip(0)  # Once, or the count of replays would depend on which addresses are reused.
        for number, ids in enumerate(steps):
            head.data = flipped if number in (4, 12, 13) else original
            with hook() if number in (8, 20) else contextlib.nullcontext():
                logits.append(model(ids, **{CACHE_ARGUMENT: cache}).logits)
        results.append((logits, cache))
    assert_same(results[0][0], results[1][0])
    assert_same_cache(results[0][1], results[1][1])
    assert len(replays) > 20


def test_a_step_through_peft_takes_all_the_layers_as_one_graph(replays):
    both, steps, results = [with_lora(m, target_modules=["v_proj"]) for m in pair()], tokens(6, 1)[..., None], []
    for model in both:
        cache = DynamicCache(config=model.config)
        results.append([model(input_ids=ids, **{CACHE_ARGUMENT: cache}).logits for ids in steps])
    assert_same(*results)
    assert len(replays) == 4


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
