"""The engine behind its pipe, with no HTTP: log-probabilities, kept prefixes, adapters, pacing and failures."""

import asyncio
import collections
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from serving.servers import HAS_SERVER, needs_server
from transformers import AutoTokenizer, ContinuousBatchingConfig

from gptoss_compile import from_pretrained, report
from gptoss_compile.cli import SMALL_MODEL, TEXT
from gptoss_compile.diagnostics.accuracy import allowed_error, median_error
from gptoss_compile.engine.loop import Engine
from gptoss_compile.engine.scheduler import MOST_SCORED
from gptoss_compile.hf.generate_batch import engine_for
from gptoss_compile.serving.backend import Generation, PromptError, Sampling
from gptoss_compile.serving.models import Models
from gptoss_compile.serving.remote import RemoteBackend, Served
from helpers import DEVICE, small_stock, with_lora

if HAS_SERVER:
    from gptoss_compile.serving import worker
    from gptoss_compile.serving.sampling import Grammars

pytestmark = needs_server

TOKENIZER = AutoTokenizer.from_pretrained(SMALL_MODEL)
IDS = TOKENIZER(TEXT * 8).input_ids
ADAPTERS = {
    "attention": {"target_modules": ["q_proj", "v_proj"], "bias": "lora_only"},
    "experts": {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"], "modules_to_save": ["lm_head"]},
}


class Watched(Models):
    """It notes each step's adapter and its number of logits."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.calls, self.error = [], None

    def __call__(self, *arguments):
        if error := self.error:
            self.error = None
            raise error
        logits = super().__call__(*arguments)
        self.calls.append((arguments[-1], len(logits)))
        return logits


def load(dtype=torch.float32):
    return from_pretrained(SMALL_MODEL, dtype=dtype, device_map=DEVICE)


def asking(prompt, count, **fields):
    return Generation(prompt, Sampling(), count, [], {}, **fields)


def serve(models, *rounds, blocks=64):
    """The generations of a round start together, once the round before has ended. Returns the updates of each."""

    async def read(stream):
        updates = [await stream.read()]
        while not updates[-1].is_last:
            updates.append(await stream.read())
        return updates

    async def ask():
        backend, results = RemoteBackend(theirs, TOKENIZER, Served(None, 0, 0, [], False)), []
        for generations in rounds:
            results += await asyncio.gather(*map(read, map(backend.submit, generations)), return_exceptions=True)
        return results

    scheduler = engine_for(models.base, ContinuousBatchingConfig(num_blocks=blocks), keeps_prefixes=True).scheduler
    ours, theirs = multiprocessing.Pipe()
    with ours, ThreadPoolExecutor(1) as thread, theirs:
        running = thread.submit(worker.Worker(Engine(models, scheduler), Grammars(TOKENIZER, 0), [ours]).run)
        results = asyncio.run(ask())
    running.result()
    assert not any(scheduler.cache.users)
    return results


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]


def positions_of(updates):
    return [*updates[0].prompt_logprobs, *(position for update in updates for position in update.logprobs)]


@torch.no_grad()
def errors(tokens, positions, exact, *others):
    """Of the last positions' log-probabilities, and of the other models' for the same tokens."""
    ids = torch.tensor([[each.token, *(token for token, _ in each.top)] for each in positions], device=DEVICE)
    ours = torch.tensor([[each.logprob, *(logprob for _, logprob in each.top)] for each in positions])
    assert ids[:, 0].tolist() == tokens[-len(ids) :]
    logits = (model(torch.tensor([tokens[:-1]], device=DEVICE)).logits[0, -len(ids) :] for model in (exact, *others))
    expected, *theirs = (each.float().log_softmax(1).gather(1, ids) for each in logits)
    return [median_error(each, expected) for each in (ours, *theirs)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """For each adapter, its folder and the stock model that has it."""
    folder, found = tmp_path_factory.mktemp("adapters"), {}
    for name, settings in ADAPTERS.items():
        model = with_lora(small_stock(dtype=torch.float32), lora_alpha=1, **settings).eval()
        for key, weight in model.named_parameters():
            if weight.requires_grad and "lora_" not in key:
                weight.data.mul_(0.8)
        model.save_pretrained(folder / name)
        found[name] = str(folder / name), model
    return found


@pytest.fixture(scope="module")
def models(tuned):
    return Watched(load(), {name: path for name, (path, _) in tuned.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logprobs_are_as_accurate_as_stocks_whether_cached_or_not(dtype):
    prompt, models, stocks = IDS[:600], Watched(load(dtype), {}), [small_stock(dtype=x) for x in (torch.float32, dtype)]
    plain, scored = (asking(prompt, 100, top_logprobs=20, scores_prompt=scores) for scores in (False, True))
    results = serve(models, [plain], [plain], [scored])
    assert [updates[0].cached_tokens for updates in results] == [0, 592, 0]
    assert [len(positions_of(updates)) for updates in results] == [100, 100, 699]
    assert max(count for _, count in models.calls) == MOST_SCORED
    for updates in results:
        ours, stocks_error = errors(prompt + tokens_of(updates), positions_of(updates), *stocks)
        assert ours <= allowed_error(stocks_error, dtype)


def test_the_next_turn_computes_only_what_is_new(models):
    (first,) = serve(models, [opening := asking(IDS[:300], 40)])
    turn = asking(IDS[:300] + tokens_of(first) + IDS[:20], 20, top_logprobs=5)
    rewritten = asking(IDS[:300] + IDS[50:90], 1)  # As when the reasoning is left out of the history.
    _, second, third = serve(models, [opening], [turn], [rewritten])
    assert (second[0].cached_tokens, third[0].cached_tokens) == (336, 288)
    assert errors(turn.prompt + tokens_of(second), positions_of(second), small_stock(dtype=torch.float32))[0] < 1e-4


def test_a_prefix_serves_only_its_own_salt_and_adapter(models):
    kinds = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"adapter": "attention"}, {"adapter": "experts"}]
    results = serve(models, *([asking(IDS[:40], 1, **fields)] for fields in kinds * 2))
    assert [updates[0].cached_tokens for updates in results] == [0] * 5 + [32] * 5


def test_adapters_take_turns_and_each_gives_what_peft_gives(models, tuned):
    names, stocks = [None] * 6 + [*tuned], {None: small_stock(dtype=torch.float32)}
    stocks |= {name: model for name, (_, model) in tuned.items()}
    models.calls.clear()
    results = serve(models, [asking(IDS[:50], 20, top_logprobs=5, scores_prompt=True, adapter=name) for name in names])
    assert [name for name, _ in models.calls] == [*stocks] * 20
    for name, updates in [*zip(names, results, strict=True)][-3:]:
        for other, stock in stocks.items():
            (error,) = errors(IDS[:50] + tokens_of(updates), positions_of(updates), stock)
            assert (error < 1e-4) == (other == name)


def test_adapters_share_the_base_weights_and_are_fused(models):
    serve(models, [asking(IDS[:5], 2, adapter=name) for name in models.steps])
    base, tuned = (models.steps[name].model for name in (None, "attention"))
    ours, theirs = (model.model.layers[0] for model in (base, tuned))
    assert ours.self_attn.q_proj.weight.data_ptr() == theirs.self_attn.q_proj.weight.data_ptr()
    assert ours.mlp.experts.down_proj is theirs.mlp.experts.down_proj
    assert {site.pass_name for site in report(tuned).sites if site.status == "fused"} >= {"attention", "experts"}


def test_an_adapter_that_cannot_be_served_is_named(models, tmp_path):
    import peft

    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(small_stock(), prompted).save_pretrained(tmp_path / "prompted")
    del (shorter := small_stock()).model.layers[1:]
    with_lora(shorter, target_modules=["q_proj"]).save_pretrained(tmp_path / "shorter")
    for name, cause in {"prompted": "only LoRA", "shorter": "do not match", "": "adapter_config.json"}.items():
        with pytest.raises(ValueError, match=f"--lora-modules a=.*{cause}"):
            Models(models.base.model, {"a": str(tmp_path / name)})


def test_a_crowd_sends_only_its_first_and_last_tokens_during_a_pause(models, monkeypatch):
    sent, news = collections.defaultdict(list), worker.Stream.news

    def noted(stream):
        sent[stream.number].append(len((update := news(stream)).tokens))
        return update

    monkeypatch.setattr(worker.Stream, "news", noted)
    monkeypatch.setattr(worker, "PAUSE", 1000)
    serve(models, [asking([5], 6)] * worker.FEW_STREAMS, [asking([5], 6)] * (worker.FEW_STREAMS + 1))
    assert [*sent.values()] == [[1] * 6] * worker.FEW_STREAMS + [[1, 5]] * (worker.FEW_STREAMS + 1)


def test_what_the_cache_cannot_hold(models):
    refused, cut_off, whole = serve(models, [asking(IDS[:600], 5), asking(IDS[:200], 400), asking([5], 5)], blocks=1)
    assert isinstance(refused, PromptError) and 0 < len(tokens_of(cut_off)) < 400 and len(tokens_of(whole)) == 5


def test_a_step_that_fails_takes_only_its_own_requests(models):
    models.error = ValueError("no good")
    failed, later = serve(models, [asking(IDS[:40], 5)], [asking(IDS[:40], 5)])
    assert repr(failed) == "RuntimeError('no good')" and len(tokens_of(later)) == 5 and not later[0].cached_tokens


def test_a_device_that_fails_stops_the_engine(models):
    models.error = torch.AcceleratorError("an illegal memory access")
    with pytest.raises(RuntimeError, match="the device failed: an illegal memory access"):
        serve(models, [asking([5], 5)])
