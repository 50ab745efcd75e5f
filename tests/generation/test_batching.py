import asyncio
import copy

import pytest
import torch
from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from benchmarks import models
from gptoss_compile import NotFusedError, from_pretrained, optimize, report
from gptoss_compile.cli import SMALL_MODEL, TEXT
from gptoss_compile.engine.batch import Batch
from gptoss_compile.runtime import memory
from helpers import DEVICE, compiles, not_on_oldest, pair, small_stock, stock_model, tokens, with_lora

PAGE_SIZE = "page_size" if "page_size" in ContinuousBatchingConfig.__dataclass_fields__ else "block_size"


def answers(model, prompts, count, cache=None, **settings):
    cache = ContinuousBatchingConfig(**{PAGE_SIZE: 16, "num_blocks": 64, "max_batch_tokens": 32} | (cache or {}))
    config = GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
    return [output.generated_tokens for output in model.generate_batch(prompts, config, cache, **settings).values()]


def one_by_one(model, prompts, count):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return [model.generate(torch.tensor([p], device=DEVICE), **settings)[0, len(p) :].tolist() for p in prompts]


@pytest.fixture
def paged_calls(monkeypatch):
    """The profiler does not follow the manager's thread."""
    calls, stock = [], Batch.paged if DEVICE == "cuda" else Batch.attend
    monkeypatch.setattr(Batch, stock.__name__, lambda *parts: calls.append(1) or stock(*parts))
    return calls


@pytest.mark.oldest
def test_the_small_model_gives_stocks_results(paged_calls):
    model, stock = (
        from_pretrained(SMALL_MODEL, dtype=torch.float32, device_map=DEVICE),
        small_stock(dtype=torch.float32),
    )
    text = AutoTokenizer.from_pretrained(SMALL_MODEL)(TEXT).input_ids
    prompts = [text[:3], text[5:14], text[20:40], text[10:100]]
    assert answers(model, prompts, 40) == answers(stock, prompts, 40) == one_by_one(model, prompts, 40)
    assert paged_calls and not report(model).misses and compiles(model) == 1


@pytest.mark.parametrize(
    ("cache", "settings"),
    [
        ({"num_blocks": 5}, {}),  # Too few, so requests are evicted and run again.
        ({"max_requests_per_batch": 2}, {"layer_types": ["sliding_attention"] * 2, "sliding_window": 20}),
        ({"max_batch_tokens": 40}, {"layer_types": ["full_attention"] * 2}),
    ],
)
def test_schedules_and_layer_kinds(cache, settings, paged_calls):
    model, stock = pair(**settings)
    prompts = [tokens(1, length)[0].tolist() for length in (3, 9, 20, 45, 1)]
    prompts.append(prompts[3][:40])
    assert answers(model, prompts, 20, cache) == one_by_one(stock, prompts, 20)
    assert paged_calls and report(model).loop == "continuous batching, in the fast loop"


@pytest.mark.gpu
def test_hundreds_of_requests_at_real_width(paged_calls, no_grad):
    model = models.build("20b", DEVICE, num_hidden_layers=2, vocab_size=8192)
    stock = models.expanded(copy.deepcopy(model))
    prompts = [tokens(1, length)[0].tolist() for length in torch.randint(1, 700, (300,)).tolist()]
    found = answers(optimize(model, strict=True), prompts, 40, {"num_blocks": 16384, "max_batch_tokens": 4096})
    agree = []
    for prompt, answer in zip(prompts[::15], found[::15], strict=True):
        ids = torch.tensor([prompt + answer], device=DEVICE)
        agree.append(stock(ids[:, :-1]).logits[0, -40:].argmax(-1) == ids[0, -40:])
    assert paged_calls and torch.cat(agree).float().mean() > 0.85  # Random logits in bf16 have near ties.


@pytest.mark.oldest
def test_prompts_of_all_lengths_and_a_kept_manager(route):
    model, stock = pair()
    prompts = [tokens(1, length)[0].tolist() for length in (1, 4, 5, 16, 17, 33, 65, 2)]
    expected = one_by_one(stock, prompts, 30)
    for kept in (True, False):
        assert answers(model, prompts, 30, persistent_manager=kept) == expected


@pytest.mark.gpu
def test_a_manager_that_has_ended_leaves_no_pool():
    model, held = pair(torch.bfloat16)[0], []
    for count in (40, 40, 40, 40):
        answers(model, [[5, 6, 7] * count] * 3, 4, {"max_batch_tokens": 256})
        held.append(torch.cuda.memory_allocated())
    assert held[-1] == held[-2]


@pytest.mark.parametrize(
    ("free", "cap", "share", "taken"),
    [(60, 80, None, 53), (5, 80, None, 3.5), (1, 80, 0.95, 0.95), (60, 15, None, 0.8)],
)
def test_the_pool_is_limited_to_what_a_card_has_left(free, cap, share, taken, monkeypatch):
    """In GiB, on a card of 80 of which the model takes 13."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: cap / 80)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 13 << 30)
    assert memory.for_cache(torch.device("cuda"), 512, 2880, share) / 2**30 == pytest.approx(taken, abs=0.05)


def manager_of(model, **cache):
    settings = GenerationConfig(do_sample=False, eos_token_id=-1)
    cache = ContinuousBatchingConfig(**{PAGE_SIZE: 16, "num_blocks": 64, "max_batch_tokens": 32} | cache)
    return model.continuous_batching_context_manager(settings, continuous_batching_config=cache)


def test_a_request_that_can_never_fit_or_is_no_prompt_fails_alone():
    (model, stock), prompts = pair(), [[5] * 200, [6, 7], [], [400], [8] * 20]
    cache = ContinuousBatchingConfig(**{PAGE_SIZE: 16, "num_blocks": 4})
    config = GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    long, first, empty, unknown, last = model.generate_batch(prompts, config, cache).values()
    assert "200 tokens does not fit in the KV cache" in long.error and "at least one token" in empty.error
    assert "ids from 0 to 399" in unknown.error
    assert [first.generated_tokens, last.generated_tokens] == one_by_one(stock, prompts[1::3], 5)


def test_streaming_cancelling_and_pausing():
    (model, stock), prompt = pair(), [5, 6, 7] * 9
    with manager_of(model) as manager:
        endless = manager.add_request([9], max_new_tokens=900, streaming=True)
        name, seen = manager.add_request(prompt, max_new_tokens=30, streaming=True), []
        for output in manager.request_id_iter(name):
            seen.append(output.generated_tokens)
            if len(seen) == 3:
                with manager.pause(release_memory=True) as released:
                    manager.cancel_request(endless)
        assert not any(output.is_finished() for output in manager.request_id_iter(endless))
        assert not any(manager.loop.scheduler.cache.users) and released > 0
    (expected,) = one_by_one(stock, [prompt], 30)
    assert seen == [expected[: count + 1] for count in range(30)] and not manager.is_running()


@not_on_oldest("generate_batch returns one sample for each prompt")
def test_several_samples_and_their_log_probabilities(no_grad):
    (model, stock), prompt = pair(), tokens(1, 40)[0].tolist()
    config = GenerationConfig(max_new_tokens=6, do_sample=True, temperature=0.5, top_k=0, num_return_sequences=3)
    outputs = model.generate_batch([prompt], config, ContinuousBatchingConfig(return_logprobs=True, num_blocks=8))
    assert [*outputs] == ["req_0__child#0", "req_0__child#1", "req_0"] and report(model).shared_tokens == 64
    assert len({tuple(output.generated_tokens) for output in outputs.values()}) == 3
    for output in outputs.values():
        ids = torch.tensor([prompt + output.generated_tokens], device=DEVICE)
        expected = (stock(ids).logits[0, 39:-1] / 0.5).log_softmax(1).gather(1, ids[0, 40:, None])
        assert output.logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_no_prefix_outlives_the_request_that_made_it():
    (model, stock), prompt = pair(), tokens(1, 70)[0].tolist()
    with manager_of(model) as manager:
        for _ in range(2):
            found = manager.get_result(manager.add_request(prompt, max_new_tokens=8), timeout=60)
            assert [found.generated_tokens] == one_by_one(stock, [prompt], 8)
            for each in (model, stock):
                each.model.layers[1].self_attn.v_proj.weight.data.mul_(-30)


def test_a_kept_manager_sees_new_weights():
    (model, stock), prompts = pair(), [[5, 6, 7], [8] * 12]
    for change in ("none", "in place", "replaced"):
        for head in (model.lm_head, stock.lm_head) if change != "none" else ():
            rolled = head.weight.detach().roll(1, 0)
            head.weight = torch.nn.Parameter(rolled if change == "replaced" else head.weight.detach().copy_(rolled))
        assert answers(model, prompts, 6, persistent_manager=True) == one_by_one(stock, prompts, 6)
    model.destroy_cached_continuous_batching_manager()


@pytest.mark.parametrize("path", ["", "model.layers.1", "model.layers.0.self_attn", "model.layers.1.mlp.router"])
def test_hooks_see_every_token_and_attention_stays_fused(path, paged_calls):
    (model, stock), prompts, seen = pair(), [[5, 6, 7], [8] * 20, [8] * 21], []
    model.get_submodule(path).register_forward_hook(lambda *_: seen.append(1))
    assert answers(model, prompts, 4) == one_by_one(stock, prompts, 4)
    assert len(seen) >= 4 and paged_calls and not report(model).misses and not report(model).shared_tokens


def test_stocks_attention_runs_over_the_pages_too():
    (model, stock), prompts = pair(options={"disable": ["attention"]}), [[5, 6, 7], [8] * 40, [9] * 13]
    assert answers(model, prompts, 12) == one_by_one(stock, prompts, 12)


@pytest.mark.oldest
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.merge_adapter(),
        lambda model: model.disable_adapter_layers(),
        lambda model: model.base_model.model.model.layers[1].register_forward_hook(lambda *x: -x[2]),
    ],
)
def test_a_running_manager_follows_a_changed_model(change):
    model, prompt = with_lora(pair()[0], target_modules=["v_proj"]).eval(), [5, 6, 7]
    with manager_of(model) as manager:

        def ask():
            return manager.get_result(request_id=manager.add_request(prompt, max_new_tokens=6), timeout=60)

        model.eval().lm_head.weight.data.neg_()
        assert [ask().generated_tokens] == one_by_one(model.base_model, [prompt], 6)
        change(model)
        assert [ask().generated_tokens] == one_by_one(model.base_model, [prompt], 6)


@pytest.mark.oldest
def test_a_manager_that_stock_kept_is_not_taken_for_ours(paged_calls):
    model, prompts = stock_model(), [[5, 6, 7], [8] * 12]
    expected = answers(model, prompts, 4, persistent_manager=True)
    assert answers(optimize(model), prompts, 4, persistent_manager=True) == expected and paged_calls
    model.destroy_cached_continuous_batching_manager()


def test_invariance_refuses_torch_func_and_leaves_the_model_usable():
    (model, stock), prompts = pair(options={"invariant": True}), [[5, 6, 7]]
    with pytest.raises(NotFusedError, match=r"torch\.func"):
        torch.func.vjp(lambda x: model(inputs_embeds=x).logits, torch.randn(1, 3, 96, device=DEVICE))
    assert answers(model, prompts, 4) == one_by_one(stock, prompts, 4)


def test_a_handler_gets_a_request_that_came_before_the_start():
    (model, stock), config = pair(), GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)

    async def streamed():
        manager, outputs = model.init_continuous_batching(config), asyncio.Queue()
        manager.register_result_handler(manager.add_request([5, 6, 7], streaming=True), outputs.put_nowait)
        manager.start()
        manager.stop()
        return [await outputs.get() for _ in range(4)][-1]

    assert [asyncio.run(streamed()).generated_tokens] == one_by_one(stock, [[5, 6, 7]], 4)
