"""Unmodified trainers on the small model, beside the same run on stock."""

import functools

import datasets
import peft
import pytest
import torch
import transformers
import trl
from examples import examples, run

import gptoss_compile
from gptoss_compile import from_pretrained, report
from gptoss_compile.cli import SMALL_MODEL, TEXT
from gptoss_compile.hf import sharing
from helpers import DEVICE, assert_same, compiles, counting_ops, small_stock

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
TEXTS = [TEXT[start : start + size] for start, size in zip(range(0, 400, 25), [40, 150, 90, 65] * 4, strict=True)]
BRIEF = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "save_strategy": "no", "bf16": False}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ours(*_, **arguments):
    return from_pretrained(SMALL_MODEL, dtype=torch.float32, **arguments | {"device_map": DEVICE})


def stock(*_, **__):
    return small_stock(dtype=torch.float32)


def curve(trainer, name="loss"):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if name in entry])


def trained(trainer):
    trainer.train()
    return trainer


def trained_on_our_ops(trainer):
    step, steps = trainer.training_step, []

    def counted(*arguments):
        with counting_ops() as counts:
            loss = step(*arguments)
        steps.append(counts)
        return loss

    trainer.training_step = counted
    assert not report(trained(trainer).model).misses
    assert steps[-1]["_sink_attention_backward"] == steps[-1]["_mxfp4_moe_backward"] == 4
    assert not steps[-1]["_dequantize"]
    return trainer


@pytest.mark.slow
def test_the_docs_example_follows_stocks_loss_curve(monkeypatch):
    """In fp32, where the curves can be compared closely."""
    first, *others = examples("docs/fine-tuning.md")
    with monkeypatch.context() as patch:
        patch.setattr(trl, "SFTConfig", functools.partial(trl.SFTConfig, logging_steps=1, bf16=False))
        patch.setattr(gptoss_compile, "from_pretrained", stock)
        expected = curve(run(first)["trainer"])
        patch.setattr(gptoss_compile, "from_pretrained", ours)
        names = run(first)
    found = report(names["model"])
    assert len(expected) == 100 and compiles(names["model"]) == 1 and not found.misses and found.bytes_saved
    torch.testing.assert_close(curve(names["trainer"]), expected, rtol=5e-3, atol=0)
    with pytest.warns(UserWarning, match="rounded to MXFP4"):
        run(*others, **names)
    assert report(from_pretrained("merged")).bytes_saved


def test_trainer_with_loss_only_and_accumulation():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    arguments = transformers.TrainingArguments(per_device_train_batch_size=2, gradient_accumulation_steps=2, **BRIEF)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def trainer(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **ATTENTION))
        return transformers.Trainer(model, arguments, collator, [tokenizer(text) for text in TEXTS])

    fused = trained_on_our_ops(trainer(ours(loss_only=True)))
    assert_same(curve(fused), curve(trained(trainer(stock()))))
    assert "loss" in {site.pass_name for site in report(fused.model).sites if site.status == "fused"}


def test_packed_documents_train_as_if_alone():
    model, alone = ours(attn_implementation="flash_attention_2"), stock()
    config = trl.SFTConfig(packing=True, max_length=96, per_device_train_batch_size=2, router_aux_loss_coef=0, **BRIEF)
    data = datasets.Dataset.from_dict({"text": TEXTS * 2})
    trainer = trl.SFTTrainer(model, config, train_dataset=data, peft_config=peft.LoraConfig(**ATTENTION))
    batches, collate = [], trainer.data_collator
    trainer.data_collator = lambda rows: batches.append(collate(rows)) or batches[-1]
    loss = curve(trained_on_our_ops(trainer))[0]  # The adapters start at zero.
    ids, labels, positions = (batches[0][name].flatten() for name in ("input_ids", "labels", "position_ids"))
    starts = (positions == 0).nonzero()[1:, 0]
    parts = zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True)
    documents = [part[None].to(DEVICE) for part, wanted in parts if (wanted >= 0).any()]  # The others are padding.
    summed = sum(alone(part, labels=part).loss.item() * (part.numel() - 1) for part in documents)
    assert len(documents) > 2 and compiles(model) == 1
    assert_same(loss.item(), summed / sum(part.numel() - 1 for part in documents))


def test_grpo_samples_and_trains_on_the_same_bits():
    """The recipe in the docs, with `generate` keeping the logits that it sampled from."""
    names, sampled = run(examples("docs/invariance.md")[0].replace("trainer.train()", "")), []
    trainer, stock_model = names["trainer"], names["trainer"].model.get_base_model()
    generate = stock_model.generate

    def keeping(*args, **kwargs):
        answer = generate(*args, **kwargs, return_dict_in_generate=True, output_logits=True)
        sampled.append((answer.sequences, kwargs["attention_mask"], torch.stack(answer.logits, 1)))
        return answer.sequences

    def compare(module, args, kwargs, outputs):
        """trl takes its log-probabilities from the backbone's result, in batches of its own."""
        sequences, _, logits = sampled[-1]
        trained_on = stock_model.lm_head(outputs[0].detach())[:, -logits.shape[1] - 1 : -1].float()
        for ids, mask, row in zip(kwargs["input_ids"], kwargs["attention_mask"], trained_on, strict=True):
            (place, *_), real = (sequences == ids).all(1).nonzero()[:, 0], mask[-len(row) :] == 1
            same.append(torch.equal(row.log_softmax(-1)[real], logits[place].log_softmax(-1)[real]))

    same, stock_model.generate, step = [], keeping, trainer.compute_loss

    def compared(*args, **kwargs):
        with stock_model.model.register_forward_hook(compare, with_kwargs=True):
            return step(*args, **kwargs)

    trainer.compute_loss = compared
    assert trained(trainer).state.global_step == 3 and len(same) == 3 * 4 and all(same)
    assert report(trainer.model).loop.startswith("the fast loop")


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU that takes invariant=True")
def test_the_first_step_shows_no_kl_and_no_margin():
    def model():
        return from_pretrained(SMALL_MODEL, dtype=torch.bfloat16)

    adapters, settings = peft.LoraConfig(**ATTENTION), BRIEF | {"max_steps": 1, "per_device_train_batch_size": 4}
    config = trl.GRPOConfig(num_generations=2, max_completion_length=12, beta=0.1, **settings)
    data = datasets.Dataset.from_dict({"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS[1:] + TEXTS[:1]})
    grpo = trl.GRPOTrainer(
        model(), lambda completions, **_: [*map(len, completions)], config, data, peft_config=adapters
    )
    assert curve(trained(grpo), "kl").tolist() == [0]
    dpo = trl.DPOTrainer(model(), None, trl.DPOConfig(**settings), train_dataset=data, peft_config=adapters)
    assert curve(trained(dpo), "rewards/margins").tolist() == [0]


@pytest.mark.slow
def test_grpo():
    config = trl.GRPOConfig(per_device_train_batch_size=4, num_generations=2, max_completion_length=12, **BRIEF)
    data, said = datasets.Dataset.from_dict({"prompt": TEXTS}), []

    def length(completions, **_):
        said.append(completions)
        return [float(len(text)) for text in completions]

    def trainer(model):
        torch.manual_seed(0)
        return trl.GRPOTrainer(model, length, config, data, peft_config=peft.LoraConfig(**ATTENTION))

    fused, plain = trained_on_our_ops(trainer(ours())), trained(trainer(stock()))
    assert compiles(fused.model) == 1
    torch.testing.assert_close(curve(fused, "grad_norm"), curve(plain, "grad_norm"), rtol=1e-2, atol=0)
    assert said[:3] == said[3:] and report(fused.model).loop.startswith("the fast loop")


def test_trls_groups_and_pairs_are_shared(monkeypatch):
    monkeypatch.setattr(sharing, "WORTH_A_GRAPH", {False: 0, True: 0})
    data = datasets.Dataset.from_dict({"prompt": TEXTS[1::4], "chosen": [" is"] * 4, "rejected": [" if not"] * 4})
    settings, adapters = BRIEF | {"max_steps": 1, "per_device_train_batch_size": 4}, peft.LoraConfig(**ATTENTION)
    config = trl.GRPOConfig(num_generations=4, max_completion_length=4, **settings)
    for trainer in (
        trl.GRPOTrainer(ours(), lambda completions, **_: [*map(len, completions)], config, data, peft_config=adapters),
        trl.DPOTrainer(ours(), None, trl.DPOConfig(**settings), train_dataset=data, peft_config=adapters),
    ):
        assert report(trained(trainer).model).shared_tokens > 60
