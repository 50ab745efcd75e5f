import collections
import copy
import re

import pytest
import torch
import transformers

from gptoss_compile import from_pretrained, report
from gptoss_compile.cli import SMALL_MODEL, TEXT
from gptoss_compile.hf.generate import drafts
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import DEVICE, Collector, assert_same, assert_same_cache, pair, seeded, stock_model, tokens

LOOKUP = {"prompt_lookup_num_tokens": 6}


def gained(model):
    return float(re.fullmatch(r"the fast loop, .*, with ([\d.]+) tokens for each check", report(model).loop)[1])


@pytest.fixture
def small():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    ids = tokenizer(TEXT[:150] * 2, return_tensors="pt").input_ids.to(DEVICE)
    return from_pretrained(SMALL_MODEL, dtype=torch.float32, device_map=DEVICE), ids, tokenizer


@pytest.fixture
def oracle(monkeypatch):
    """Makes prompt lookup draft from a given text."""

    def install(text):
        monkeypatch.setattr(drafts.Lookup, "has_draft", lambda *_: True)
        monkeypatch.setattr(drafts.Lookup, "draft", lambda _, known, count: text[len(known) :][:count])

    return install


@pytest.mark.oldest
@pytest.mark.quick_cases(1)
def test_the_small_model_gives_plain_greedy_tokens(small, route):
    (model, ids, _), settings = small, {"max_new_tokens": 80, "do_sample": False}
    ids = torch.cat([model.generate(ids, **settings), ids], 1)  # So that there is something to look up.
    plain = model.generate(ids, **settings)
    assert torch.equal(model.generate(ids, **settings, **LOOKUP), plain) and gained(model) > 1
    assert (
        torch.equal(model.generate(ids, **settings, assistant_model=copy.deepcopy(model)), plain) and gained(model) > 10
    )


@pytest.mark.parametrize("optimized", [True, False])
def test_an_assistant_that_is_mostly_wrong(optimized, route):
    (model, stock), ids = pair(), tokens(1, 10)
    assistant = pair()[0] if optimized else stock_model(num_hidden_layers=1)
    assert torch.equal(seeded(model, input_ids=ids, assistant_model=assistant), seeded(stock, input_ids=ids))
    assert gained(model) < 1.5


@pytest.mark.parametrize("limit", ["length", "end token", "minimum length", "criterion", "penalty"])
def test_a_draft_that_crosses_a_limit(limit, oracle, route):
    (model, stock), ids = pair(), tokens(1, 10)
    penalty = 1.5 if limit == "penalty" else 1.0
    text = seeded(stock, input_ids=ids, max_new_tokens=40, eos_token_id=None, repetition_penalty=penalty)[0].tolist()
    oracle(text)
    settings = {"input_ids": ids, "max_new_tokens": 30, "eos_token_id": None, "return_dict_in_generate": True} | {
        "length": {"max_new_tokens": 12},
        "end token": {"eos_token_id": text[21]},
        "minimum length": {"eos_token_id": [text[19], text[21]], "min_new_tokens": 11},
        "criterion": {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] == text[21]]},
        "penalty": {"repetition_penalty": penalty},
    }[limit]
    ours = seeded(model, **settings, **LOOKUP, output_scores=True, streamer=(streamer := Collector()))
    theirs = seeded(stock, **settings, output_scores=True)
    assert_same((ours.sequences, ours.scores), (theirs.sequences, theirs.scores))
    assert_same_cache(ours[CACHE_ARGUMENT], theirs[CACHE_ARGUMENT])
    streamed = [token for call in streamer.calls[:-1] for token in torch.tensor(call).flatten().tolist()]
    assert streamed == theirs.sequences[0].tolist() and gained(model) > 1.5


def test_useless_drafts_become_short_and_rare(monkeypatch):
    (model, stock), ids, asked = pair(), tokens(1, 10), []
    monkeypatch.setattr(drafts.Lookup, "has_draft", lambda *_: True)
    monkeypatch.setattr(drafts.Lookup, "draft", lambda _, text, count: asked.append(count) or [0] * count)
    settings = {"input_ids": ids, "max_new_tokens": 200, "eos_token_id": None, "suppress_tokens": [0]}
    assert torch.equal(seeded(model, **settings, **LOOKUP), seeded(stock, **settings))
    assert asked[0] == 6 and set(asked[1:]) == {1} and len(asked) < 10 and gained(model) == 1


@pytest.mark.slow
def test_sampled_tokens_have_plain_generates_distribution(small, oracle):
    """The draft is the likeliest text, so a rule that favoured drafts would show in the second and third token."""
    (model, ids, _), draws = small, 600
    ids, settings = ids[:, :6], {"do_sample": True, "top_k": 3, "temperature": 2.0, "max_new_tokens": 3}
    oracle(text := model.generate(ids, max_new_tokens=3, do_sample=False)[0].tolist())
    torch.manual_seed(0)
    plain = model.generate(ids, **settings, num_return_sequences=20 * draws)[:, 6:]
    drafted = torch.cat([model.generate(ids, **settings, **LOOKUP)[:, 6:] for _ in range(draws)])

    def distance(rows):
        ours, theirs = (collections.Counter(map(tuple, each.tolist())) for each in (rows, plain))
        return sum(abs(ours[key] / len(rows) - theirs[key] / len(plain)) for key in ours | theirs) / 2

    biased = drafted.clone()
    biased[::4, 1] = text[7]
    assert distance(drafted) < 0.11 < distance(biased)


def test_with_a_hook_stocks_loop_checks_the_drafts_on_our_cache(route):
    both, ids = pair(), tokens(1, 6).repeat(1, 3)
    for model in both:
        model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden * 2)
    assert torch.equal(*(seeded(model, input_ids=ids, **LOOKUP) for model in both))
    assert report(both[0]).loop == "stock's loop, because there are drafts, and model.layers.0 has a hook"
    assert not report(both[0]).misses


@pytest.mark.parametrize("draft", [[12, 13, 14, 15, 16], [12, 77, 78, 1, 16, 17], [12, 77, 14, 15]])
def test_processors_see_only_what_plain_decoding_shows_them(draft, oracle, route):
    (model, _), ids, answer, seen = pair(), tokens(1, 5), [12, 77, 78, 1], []
    oracle(ids[0].tolist() + draft)

    def allowed(_, text):
        seen.append(text[5:].tolist())
        return [answer[len(text) - 5]]

    assert seeded(model, input_ids=ids, prefix_allowed_tokens_fn=allowed, **LOOKUP)[0, 5:].tolist() == answer
    assert seen == [answer[:count] for count in range(4)] and gained(model) >= 1
