import copy

import pytest
import torch
from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.generation.continuous_batching.model_runner import ModelRunner

from benchmarks import models
from benchmarks.harness import free_memory
from gptoss_compile import NotFusedError, from_pretrained, optimize, report
from gptoss_compile.cli import SMALL_MODEL, TEXT
from gptoss_compile.generation import batching
from gptoss_compile.ops import paged
from helpers import DEVICE, compiles, pair, small_stock, stock_model, tokens, with_lora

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
    calls, stock = [], paged.Slots
    monkeypatch.setattr(paged, "Slots", lambda *parts: calls.append(1) or stock(*parts))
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
        ({"num_blocks": 12}, {}),  # Too few, so requests are evicted and run again.
        ({"max_requests_per_batch": 2}, {"layer_types": ["sliding_attention"] * 2, "sliding_window": 20}),
        ({"max_batch_tokens": 40}, {"layer_types": ["full_attention"] * 2}),
    ],
)
def test_schedules_and_layer_kinds(cache, settings, paged_calls):
    model, stock = pair(**settings)
    prompts = [tokens(1, length)[0].tolist() for length in (3, 9, 20, 45, 1)]
    prompts.append(prompts[3][:40])  # Shares its pages, where every layer is full.
    assert answers(model, prompts, 20, cache) == one_by_one(stock, prompts, 20)
    assert paged_calls and report(model).loop == "continuous batching, on the generation step"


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
@pytest.mark.parametrize(
    "overlapped", [pytest.param(way, marks=pytest.mark.gpu) for way in (False, True)] if DEVICE == "cuda" else [False]
)
def test_many_small_pages_in_padded_batches(overlapped, monkeypatch):
    """Stock pads only for CUDA graphs, and is made to on a CPU too. The second call starts a kept manager again."""
    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    model, stock = pair()
    cache = {PAGE_SIZE: 4, "num_blocks": 512, "kv_padding_interval_size": 4, "q_padding_interval_size": 8}
    prompts = [tokens(1, length)[0].tolist() for length in (1, 4, 5, 16, 17, 33, 65, 2)]
    cache["use_async_batching"], expected = overlapped, one_by_one(stock, prompts, 30)
    for kept in (True, False):
        assert answers(model, prompts, 30, cache, persistent_manager=kept) == expected


@pytest.mark.gpu
def test_a_batch_waits_for_its_inputs(monkeypatch):
    """As on a busy card, the copy of its pages is late."""
    prepare = ContinuousBatchingIOs.prepare_batch_tensors

    def late(self, *args, **kwargs):
        prepare(self, *args, **kwargs)
        pages = self.read_index_storage.clone()
        self.read_index_storage.zero_()
        torch.cuda._sleep(10**7)
        self.read_index_storage.copy_(pages)

    monkeypatch.setattr(ContinuousBatchingIOs, "prepare_batch_tensors", late)
    (model, stock), prompts = pair(), [tokens(1, length)[0].tolist() for length in (3, 20, 9)]
    assert answers(model, prompts, 20, {"use_async_batching": False}) == one_by_one(stock, prompts, 20)


@pytest.mark.gpu
def test_a_manager_that_has_ended_leaves_no_pool():
    def pools():
        free_memory(torch.device(DEVICE))
        return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} - {(0, 0)}

    model, before = pair(torch.bfloat16)[0], pools()
    for _ in range(2):
        answers(model, [[5, 6, 7] * 40] * 3, 4, {"max_batch_tokens": 256})
    assert pools() <= before


@pytest.mark.parametrize(
    ("free", "cap", "settings", "taken", "batch"),
    [
        (60, 80, {}, None, None),
        (5, 80, {}, 4, None),
        (1, 80, {}, 0.6, 2048),
        (1, 80, {"num_blocks": 64}, None, 2048),  # A smaller share could only refuse it.
        (1, 80, {"max_memory_percent": 0.95}, 0.95, 2048),
        (60, 15, {}, 1.2, 4096),
        (30, 15, {}, 1.2, 4096),
    ],
)
def test_the_manager_is_sized_for_what_a_card_has_left(free, cap, settings, taken, batch, monkeypatch):
    """In GiB, on a card of 80 of which the model takes 13."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: cap / 80)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 13 << 30)
    config = ContinuousBatchingConfig(**settings)
    batching._fit(config, torch.device("cuda"), 2880)
    assert config.max_batch_tokens == batch
    assert config.max_memory_percent == (taken and pytest.approx(taken / free))


def test_a_kept_manager_sees_new_weights():
    (model, stock), prompts = pair(), [[5, 6, 7], [8] * 12]
    for change in ("none", "in place", "replaced"):
        for head in (model.lm_head, stock.lm_head) if change != "none" else ():
            rolled = head.weight.detach().roll(1, 0)
            head.weight = torch.nn.Parameter(rolled if change == "replaced" else head.weight.detach().copy_(rolled))
        assert answers(model, prompts, 6, persistent_manager=True) == one_by_one(stock, prompts, 6)
    model.destroy_cached_continuous_batching_manager()


def test_hooks_fire_on_stocks_attention(paged_calls):
    (model, stock), prompts, seen = pair(), [[5, 6, 7], [8] * 12], []
    model.model.layers[1].register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="stock's attention, because model.layers.1 has a hook"):
        assert answers(model, prompts, 4) == one_by_one(stock, prompts, 4)
    assert len(seen) >= 4 and not paged_calls
    assert one_by_one(model, prompts, 4) == one_by_one(stock, prompts, 4)


@pytest.mark.oldest
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.merge_adapter(),
        lambda model: model.disable_adapter_layers(),
        lambda model: model.base_model.model.model.layers[1].register_forward_hook(lambda *_: None),
    ],
)
def test_a_running_manager_refuses_a_changed_model(change):
    model, prompt = with_lora(pair()[0], target_modules=["v_proj"]).eval(), [5, 6, 7]
    settings = GenerationConfig(do_sample=False, eos_token_id=-1)
    cache = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32)
    with model.continuous_batching_context_manager(settings, continuous_batching_config=cache) as manager:

        def ask():
            return manager.get_result(request_id=manager.add_request(prompt, max_new_tokens=6), timeout=60)

        model.eval().lm_head.weight.data.neg_()
        assert [ask().generated_tokens] == one_by_one(model.base_model, [prompt], 6)
        change(model)
        assert "the model changed while its batching manager was running" in ask().error


@pytest.mark.oldest
def test_a_manager_that_stock_kept_is_not_taken_for_ours(paged_calls):
    model, prompts = stock_model(), [[5, 6, 7], [8] * 12]
    expected = answers(model, prompts, 4, persistent_manager=True)
    assert answers(optimize(model), prompts, 4, persistent_manager=True) == expected and paged_calls
    model.destroy_cached_continuous_batching_manager()


def test_invariance_refuses_hooks_and_leaves_the_model_usable():
    (model, stock), prompts = pair(options={"invariant": True}), [[5, 6, 7]]
    with model.model.layers[1].register_forward_hook(lambda *_: None), pytest.raises(NotFusedError, match="has a hook"):
        answers(model, prompts, 4)
    with pytest.raises(NotFusedError, match=r"under torch\.func"):
        torch.func.vjp(lambda x: model(inputs_embeds=x).logits, torch.randn(1, 3, 96, device=DEVICE))
    assert answers(model, prompts, 4) == one_by_one(stock, prompts, 4)
