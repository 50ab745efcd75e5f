"""`invariant=True`: a row's logits are the same bits by every route."""

import random

import pytest
import torch
from accuracy import assert_accurate
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from benchmarks import models
from gptoss_compile import NotFusedError, optimize, report, verify
from gptoss_compile.diagnostics.accuracy import median_error
from gptoss_compile.hf import steps
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import DEVICE, EXPERT_WEIGHTS, pair, seeded, tokens, with_lora

NEW = 12
LORA = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "target_parameters": EXPERT_WEIGHTS}


def among_others(row, draw, left):
    """A padded batch that has the row somewhere, the row's place, and the columns that it takes."""
    rows = [tokens(1, draw.randint(1, len(row) + 9))[0] for _ in range(draw.randint(1, 4))]
    rows.insert(place := draw.randint(0, len(rows)), row)
    side = "left" if left else "right"
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side)
    columns = slice(-len(row), None) if left else slice(len(row))
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}, place, columns


def in_batching(model, prompt, draw, monkeypatch):
    """The logits that chose each new token."""
    seen, logits = [], steps.Steps.__call__

    def spy(model, batch, ids, positions, keep, adapter):
        result = logits(model, batch, ids, positions, keep, adapter)
        seen.extend(zip((positions if keep is None else positions[keep]).tolist(), result.clone(), strict=True))
        return result

    page = "page_size" if "page_size" in ContinuousBatchingConfig.__dataclass_fields__ else "block_size"
    sizes = {page: 16, "num_blocks": 2 * len(prompt) + 64, "max_batch_tokens": max(len(prompt) // 3, 8)}
    prompts = [tokens(1, draw.randint(1, 30))[0].tolist(), [*prompt[:-1].tolist(), 1, 2], prompt.tolist()]
    with monkeypatch.context() as patch:
        patch.setattr(steps.Steps, "__call__", spy)
        config = GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
        model.generate_batch(prompts, config, ContinuousBatchingConfig(**sizes))
    return seen


def assert_invariant(model, length, draw, monkeypatch):
    settings = {"max_new_tokens": NEW, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    prompt, stock_model = tokens(1, length)[0], getattr(model, "get_base_model", lambda: model)()
    answer = seeded(model.eval(), input_ids=prompt[None], **settings)
    row, found = answer.sequences[0, :-1].clamp(min=0), {"generate": torch.cat(answer.logits)}
    with torch.no_grad():
        expected = model(row[None]).logits[0].float()
        found["no cache"] = model(row[None], use_cache=False).logits[0]
        for left in (True, False):
            inputs, place, columns = among_others(row, draw, left)
            inputs["attention_mask"][place, columns] = 1
            found[f"padded, {left=}"] = model(**inputs).logits[place, columns]
        cuts = sorted({*draw.sample(range(1, len(row)), 3), len(row) - 2, len(row) - 1})
        cache = DynamicCache(config=draw.choice([stock_model.config, None]))
        found["chunks"] = torch.cat(
            [model(x[None], **{CACHE_ARGUMENT: cache}).logits[0] for x in row.tensor_split(cuts)]
        )
    inputs, place, _ = among_others(prompt, draw, True)
    monkeypatch.setattr(steps, "CHUNK", max(length // 2, 7))
    found["generate in a batch"] = torch.stack(seeded(model, **inputs, **settings).logits)[:, place]
    drafted = seeded(model, input_ids=prompt[None], **settings, prompt_lookup_num_tokens=4)
    found["speculation"] = torch.cat(drafted.logits)
    for checkpointing in ("disable", "enable"):
        getattr(model, f"gradient_checkpointing_{checkpointing}")()
        found[f"training, {checkpointing}"] = model.train()(row[None]).logits[0].detach()
    model.gradient_checkpointing_disable()
    assert [name for name, x in found.items() if not torch.equal(x.float(), expected[-len(x) :])] == []
    batched = in_batching(stock_model.eval(), prompt, draw, monkeypatch)
    for position in range(length - 1, len(row)):
        assert any(at == position and torch.equal(logits.float(), expected[position]) for at, logits in batched)
    assert not report(model).misses


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.filterwarnings("ignore:gptoss_compile. packed experts are frozen")
@pytest.mark.quick_cases(2)
def test_every_route_gives_the_same_bits(seed, route, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model, _ = pair(torch.float32 if seed == 5 and DEVICE == "cpu" else torch.bfloat16, {"invariant": True})
    model = with_lora(model, **LORA) if seed % 2 else model
    assert_invariant(model, draw.randint(5, 150), draw, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize(("layers", "length", "lora"), [(2, 8180, False), (2, 700, True), (24, 300, False)])
@pytest.mark.filterwarnings("ignore:gptoss_compile. packed experts are frozen")
def test_real_width(layers, length, lora, monkeypatch):
    model = optimize(models.build("20b", DEVICE, num_hidden_layers=layers, vocab_size=8192), invariant=True)
    assert layers > 2 or verify(model, tokens(2, 150))
    assert_invariant(with_lora(model, 8, **LORA) if lora else model, length, random.Random(layers), monkeypatch)


def test_an_adapter_at_zero_changes_no_bit_and_the_accuracy_rule_holds(no_grad):
    (model, stock), ids = pair(torch.bfloat16, {"invariant": True}), tokens(3, 40)
    base = model(ids).logits
    assert_accurate(base, stock(ids).logits, stock.float()(ids).logits, median_error)
    settings = LORA | {"target_parameters": [*EXPERT_WEIGHTS, "mlp.router.weight"], "init_lora_weights": True}
    assert torch.equal(with_lora(model, **settings)(ids).logits, base)


def test_a_hook_inside_a_layer_changes_no_bit(no_grad):
    (model, _), ids = pair(torch.bfloat16, {"invariant": True}), tokens(3, 40)
    base = model(ids).logits
    model.model.layers[0].mlp.router.register_forward_hook(lambda *_: None)
    assert torch.equal(model(ids).logits, base)


@pytest.mark.parametrize(
    ("options", "inputs", "cause"),
    [
        ({"experts": "dense"}, {}, "is not one of our kernels"),
        ({"disable": ["linear"]}, {}, "linear at .* is not one of our kernels"),
        ({}, {"attention_mask": torch.tensor([[1, 0, 1]])}, "the mask has holes"),
        ({}, {"attention_mask": torch.zeros(1, 1, 3, 3)}, "the mask is not a 2-D one"),
    ],
)
def test_it_never_drifts_quietly(options, inputs, cause, no_grad):
    model, _ = pair(options={"invariant": True, **options})
    with pytest.raises(NotFusedError, match=f"invariant=True cannot be kept: .*{cause}"):
        model(tokens(1, 3), **{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()})


def test_a_device_without_such_kernels_is_refused():
    with pytest.raises(NotFusedError, match=r"invariant=True cannot be kept: .*portable PyTorch"):
        pair(torch.float64, {"invariant": True})[0](tokens(1, 3))
