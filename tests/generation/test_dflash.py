import copy

import pytest
import torch
import transformers

from gptoss_compile import from_pretrained, report
from gptoss_compile.cli import SMALL_MODEL
from gptoss_compile.hf import steps
from gptoss_compile.hf.generate import dflash as ours
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import DEVICE, small_stock, tokens

pytest.importorskip("transformers", minversion="5.27")
dflash = pytest.importorskip("dflash")

BLOCK, MASK, TAPS = 8, 3, [2, 0]
GREEDY = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None}


@pytest.fixture
def model():
    return from_pretrained(SMALL_MODEL, dtype=torch.float32, device_map=DEVICE)


@pytest.fixture(scope="module")
def stock():
    return small_stock(dtype=torch.float32)


@pytest.fixture
def drafts(monkeypatch):
    """Each text that the head drafted for, with the whole draft."""
    made, draft = [], ours.DFlash.draft

    def recorded(self, text, count):
        made.append((text.tolist(), draft(self, text, BLOCK - 1)))
        return made[-1][1][:count]

    monkeypatch.setattr(ours.DFlash, "draft", recorded)
    return made


def random_head(taps=TAPS, mask=MASK, **settings):
    """Its weights are large enough that a draft depends on every hidden state and position."""
    sizes = {"hidden_size": 192, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_target_layers": 4, "block_size": BLOCK}
    config = transformers.Qwen3Config(
        **sizes | settings,
        attention_bias=True,
        initializer_range=0.2,
        dflash_config={"target_layer_ids": taps, "mask_token_id": mask},
    )
    return dflash.DFlashDraftModel(config).to(DEVICE).eval()


def using(head):
    return {"assistant_model": head, "speculation_type": "dflash"}


def reference_draft(head, stock, text):
    """The package's first draft after `text`: what its own loop gives the model to check."""
    calls, ends = [], [token for token in range(1024) if token != text[-1]]

    def force_last_token(_, args, output):
        calls.append(args[0][0].tolist())
        output.logits[0, -1, text[-1]] = torch.inf

    with stock.register_forward_hook(force_last_token):
        head.spec_generate(stock, torch.tensor([text[:-1]], device=DEVICE), BLOCK, ends)
    return calls[1][1:]


def test_drafts_are_the_packages_round_after_round(model, stock, drafts, route, monkeypatch):
    """A random head is never right, so the loop is given drafts that are right for a chosen number of tokens."""
    head, ids, settings = random_head(), tokens(1, 37), GREEDY | {"max_new_tokens": 48}
    plain, right, draft = (
        stock.generate(ids, **settings),
        iter([7, 3, 0, 0, 0, 0, 1, 2, 1] + [7] * 9),
        ours.DFlash.draft,
    )

    def steered(self, text, count):
        draft(self, text, count)
        good = next(right)
        return [token ^ (place >= good) for place, token in enumerate(plain[0, len(text) :][:count].tolist())]

    monkeypatch.setattr(ours.DFlash, "draft", steered)
    monkeypatch.setattr(ours, "ROOM", 32)
    assert torch.equal(model.generate(ids, **settings, **using(head)), plain)
    gaps = torch.tensor([len(text) for text, _ in drafts]).diff().tolist()
    assert gaps[:2] == [8, 4] and gaps[5] > BLOCK and gaps[6:9] == [2, 3, 2]  # Plain steps follow useless drafts.
    assert [draft for _, draft in drafts] == [reference_draft(head, stock, text) for text, _ in drafts]
    assert len({tuple(draft) for _, draft in drafts}) > len(drafts) - 3  # So the head does read the text.


def test_a_padded_prompt_in_chunks(model, stock, drafts, route, monkeypatch):
    monkeypatch.setattr(steps, "CHUNK", 16)
    monkeypatch.setattr(ours, "MOST_ROWS", 8)
    head, ids = random_head(), tokens(1, 48)
    settings = GREEDY | {"attention_mask": (torch.arange(48, device=DEVICE) >= 5).long()[None], "max_new_tokens": 6}
    assert torch.equal(model.generate(ids, **settings, **using(head)), stock.generate(ids, **settings))
    assert drafts and all(draft == reference_draft(head, stock, text[5:]) for text, draft in drafts)


def test_the_draft_is_replayed_and_another_head_gets_its_own_graph(model, stock, drafts, replays, monkeypatch):
    passes, forward = [], ours.DFlash._forward
    monkeypatch.setattr(ours.DFlash, "_forward", lambda *args, **named: passes.append(1) or forward(*args, **named))
    monkeypatch.setattr("gptoss_compile.hf.generate.speculation.LONGEST_PAUSE", 1)
    ids = tokens(1, 6)
    plain = model.generate(ids, **GREEDY)
    for head in (random_head(), random_head(taps=[1, 2])):
        del passes[:], drafts[:]
        assert torch.equal(model.generate(ids, **GREEDY, **using(head)), plain)
        assert len(passes) == 2 and len(drafts) > 4  # One plain run, and the capture.
        assert drafts[-1][1] == reference_draft(head, stock, drafts[-1][0])
    assert report(model).loop.startswith("the fast loop, replaying its steps, with 1.")


def test_a_hook_on_the_head_sees_every_draft(model, drafts, replays, recwarn):
    head, calls = random_head(), []
    head.norm.register_forward_hook(lambda *_: calls.append(1))
    model.generate(tokens(1, 6), **GREEDY, **using(head))
    assert len(calls) == len(drafts) > 2
    assert any("not replayed" in str(each.message) for each in recwarn)


def test_a_passed_cache_and_a_head_of_another_dtype(model):
    first = model.generate(tokens(1, 6), **GREEDY, return_dict_in_generate=True)
    ids, cache = torch.cat([first.sequences, tokens(1, 3)], 1), first[CACHE_ARGUMENT]
    plain = model.generate(ids, **GREEDY, **{CACHE_ARGUMENT: copy.deepcopy(cache)})
    with pytest.warns(match="already in the cache"):
        drafted = model.generate(ids, **GREEDY, **{CACHE_ARGUMENT: cache}, **using(random_head().bfloat16()))
    assert torch.equal(drafted, plain)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": 96}, "its hidden size is 96, and the model's is 192"),
        ({"num_target_layers": 24}, "made for 24 layers, not 4"),
        ({"taps": [1, 3]}, "only 0 to 2 can be read"),
        ({"mask": 200000}, "mask token 200000 is not in the model's vocabulary"),
        ({"block_size": 1}, "no room for a draft"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "causal or sliding layers"),
    ],
)
def test_a_head_that_does_not_fit(model, settings, message):
    with pytest.raises(ValueError, match=f"this DFlash head cannot draft for the model: .*{message}"):
        model.generate(tokens(1, 6), **GREEDY, **using(random_head(**settings)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculation_type": None}, 'needs speculation_type="dflash"'),
        ({"prompt_lookup_num_tokens": 3}, "cannot be combined with prompt_lookup_num_tokens"),
        (
            {"output_hidden_states": True},
            "only the fast loop can run this DFlash head, but there are drafts, and output_hidden_states is on",
        ),
    ],
)
def test_a_call_that_the_head_cannot_serve(model, settings, message):
    with pytest.raises(ValueError, match=message):
        model.generate(tokens(1, 6), **GREEDY, **using(random_head()) | settings)


def test_transformers_own_head_takes_stocks_loop(model):
    sizes = {"hidden_size": 192, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16, "block_size": BLOCK}
    config = transformers.MuseGlimmerAssistantConfig(**sizes, mask_token_id=MASK, target_layer_ids=[0, 2])
    head, ids = transformers.MuseGlimmerAssistantModel(config).to(DEVICE).eval(), tokens(1, 6)
    plain = model.generate(ids, **GREEDY)
    assert torch.equal(model.generate(ids, **GREEDY, **using(head)), plain)
    assert report(model).loop == "stock's loop, because speculation_type is set"
