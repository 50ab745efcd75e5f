import contextlib
import copy
import warnings

import peft
import pytest
import torch
from accuracy import assert_accurate
from torch.optim import swa_utils

from gptoss_compile import optimize, report
from gptoss_compile.ops import moe
from gptoss_compile.runtime import cuda_graphs
from helpers import (
    DEVICE,
    EXPERT_WEIGHTS,
    assert_same,
    assert_same_logits,
    compiles,
    counting_ops,
    padded,
    pair,
    reasons,
    stock_model,
    tokens,
    with_lora,
)

BACKWARD_OPS = ("_sink_attention_backward", "_mxfp4_moe_backward")


def gradients(model, inputs, **settings):
    model.train().zero_grad()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    outputs = model(**inputs, labels=labels, use_cache=False, **settings)
    outputs.loss.backward()
    return {"loss": outputs.loss} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(model, stock, inputs, ran=("attention", "norm", *BACKWARD_OPS), **settings):
    ours, theirs = (gradients(m, inputs, **settings) for m in (model, stock))
    assert_same(gradients(model, inputs, **settings), ours)  # A replay, where there are any.
    with counting_ops() as counts:
        gradients(model, inputs, **settings)
    assert theirs.keys() - ours.keys() <= {name for name in theirs if name.endswith(tuple(EXPERT_WEIGHTS))}
    assert_same(ours, {name: theirs[name] for name in ours})
    assert not report(model).misses
    assert counts.keys() >= set(ran) and not counts["_dequantize"]


@pytest.mark.parametrize("router_logits", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients(checkpointing, router_logits, route):
    models = pair()
    for model in models if checkpointing else ():
        model.gradient_checkpointing_enable()
    with pytest.warns(UserWarning, match="packed experts are frozen") as caught:
        for length in range(9, 21 if checkpointing else 11):
            assert_same_gradients(*models, padded(length, 5), output_router_logits=router_logits)
    assert sum("frozen" in str(warning.message) for warning in caught) == 1 and compiles(models[0]) == 1


@pytest.mark.oldest
def test_bf16_lora_gradients_meet_the_accuracy_rule():
    """Over several batches: from one to the next, stock's error varies by more than the rule's margin."""
    stock = with_lora(stock_model(torch.bfloat16, num_experts_per_tok=6), target_modules=["q_proj", "v_proj"])
    stock.gradient_checkpointing_enable()
    models = optimize(copy.deepcopy(stock), loss_only=True, strict=True), stock, copy.deepcopy(stock).float()
    batches = [padded(60, 45, 50) for _ in range(8)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gptoss_compile")
        found = [[gradients(model, inputs, output_router_logits=True) for inputs in batches] for model in models]
    ours, theirs, exact = (
        torch.cat([g.flatten() for batch in each for name, g in batch.items() if name != "loss"]) for each in found
    )
    assert_accurate(ours.bfloat16(), theirs.bfloat16(), exact)


def test_full_fine_tuning_with_dense_experts():
    model, stock = pair(options={"experts": "dense"})
    assert_same_gradients(model, stock, padded(12, 7), ("_sink_attention_backward", "add_rms_norm"))
    assert_same(*(m.model.layers[0].mlp.experts.gate_up_proj.grad for m in (model, stock)))


@pytest.mark.oldest
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_skips_only_the_experts_forward_that_nothing_reads(reentrant, monkeypatch):
    both, calls, forward = [with_lora(m, target_modules=["q_proj"]) for m in pair()], [], moe._forward
    for model in both:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        model.base_model.model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden.sin())
    monkeypatch.setattr(cuda_graphs, "MOST_TOKENS", 0)
    assert_same_gradients(*both, inputs := padded(12, 7))
    monkeypatch.setattr(moe, "_forward", lambda *arguments: calls.append(1) or forward(*arguments))
    gradients(both[0], inputs)
    assert len(calls) == 3


def test_hidden_states_are_in_the_graph_and_it_can_be_kept(route):
    ids, found = tokens(2, 9), []
    for model in pair():
        outputs = model(ids, labels=ids, output_hidden_states=True)
        outputs.hidden_states[1].retain_grad()
        outputs.loss.backward(retain_graph=True)
        outputs.logits.square().mean().backward()
        found.append((outputs.hidden_states[1].grad, model.model.layers[0].self_attn.sinks.grad))
    assert_same(*found)


@pytest.mark.oldest
@pytest.mark.parametrize("part", ["layers", "norm"])
def test_a_second_derivative_raises_by_every_route(part, route):
    model, stock = (m.requires_grad_(False) for m in pair())
    embeddings, found = torch.randn(2, 7, 96, device=DEVICE, requires_grad=True), []
    for each in (model, stock):
        each(tokens(1, 2))
        hidden = (
            each.model.norm(embeddings)
            if part == "norm"
            else each.model(None, inputs_embeds=embeddings, use_cache=False)[0]
        )
        found += torch.autograd.grad(hidden.sin().sum(), embeddings, create_graph=True)
    assert_same(*found)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(found[0].square().sum(), embeddings)


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:gptoss_compile")
@pytest.mark.parametrize("how", ["retain_grad", "a hook", "grad", "grad of the last", "grad with weights"])
def test_gradients_of_router_logits(how, route):
    both, ids = pair(), tokens(2, 9)

    def router_gradients(model):
        outputs = model.train()(ids, labels=ids, output_router_logits=True, use_cache=False)
        if how.startswith("grad"):
            logits = outputs.router_logits[how == "grad of the last" :]
            weights = [model.model.embed_tokens.weight] if how == "grad with weights" else []
            return torch.autograd.grad(outputs.loss, [*logits, *weights])
        seen = []
        for logits in outputs.router_logits:
            logits.retain_grad() if how == "retain_grad" else logits.register_hook(seen.append)
        outputs.loss.backward()
        return seen or [logits.grad for logits in outputs.router_logits]

    assert_same(*map(router_gradients, both))
    both[0].gradient_checkpointing_enable({"use_reentrant": False})
    with (
        pytest.raises(RuntimeError, match="gradient of router logits")
        if route == "replayed"
        else contextlib.nullcontext()
    ):
        assert_same(*map(router_gradients, both))


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:gptoss_compile")
def test_a_hook_may_read_the_mask_under_checkpointing(route):
    both, inputs = pair(num_hidden_layers=4), padded(9, 5)
    for model in both:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.model.layers[2].register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": kwargs["attention_mask"] + 0}), with_kwargs=True
        )
    ours, theirs = (gradients(model, inputs) for model in both)
    assert_same(ours, {name: theirs[name] for name in ours})


@pytest.mark.filterwarnings("ignore:gptoss_compile")
@pytest.mark.parametrize("index", [slice(None), 2])
def test_an_edit_of_packed_experts_before_the_backward_raises_as_in_stock(index, route):
    for model in pair():
        loss = model(ids := tokens(2, 9), labels=ids, use_cache=False).loss
        with torch.no_grad():
            model.model.layers[1].mlp.experts.down_proj[index].zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.oldest
def test_experts_that_were_unfrozen_while_packed_train():
    both, inputs = pair(), padded(9, 5)
    for model in both:
        model.requires_grad_(False).model.layers[0].mlp.experts.down_proj.requires_grad_()
    expected = gradients(both[1], inputs)
    assert_same(gradients(both[0], inputs), expected)
    assert_same(gradients(optimize(both[0], experts="dense"), inputs), expected)


def test_an_average_of_the_weights_keeps_unchanged_experts_packed():
    model, _ = pair()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75))
    average.update_parameters(model)
    expected = model.lm_head.weight.detach() * 1.25
    model.lm_head.weight.detach().mul_(2)
    average.update_parameters(model)
    assert_same(average.module.lm_head.weight, expected)
    assert torch.equal(*(m.model.layers[0].mlp.experts.down_proj.blocks for m in (average.module, model)))


@pytest.mark.oldest
@pytest.mark.parametrize("checkpointing", [False, True])
def test_short_steps_replay_and_accumulate_over_calls_in_flight(checkpointing, replays):
    both, batches = (
        [with_lora(m, target_modules="all-linear") for m in pair()],
        [tokens(1, n) for n in (80, 77, 79, 80)],
    )
    for model in both:
        if checkpointing:
            model.gradient_checkpointing_enable()
        for pair_of_batches in (batches[:2], batches[2:]):
            sum(model.train()(ids, labels=ids, use_cache=False).loss for ids in pair_of_batches).backward()
    assert_same(*([p.grad for p in model.parameters() if p.requires_grad] for model in both))
    assert len(replays) == 2 * 2 * 2  # Half of the calls, for two layers, forward and backward.


def test_adapter_dropout_is_fused_and_repeats_under_checkpointing():
    model, inputs = with_lora(pair()[0], target_modules="all-linear", lora_dropout=0.5), padded(12, 7)
    found = []
    for seed, change in ((0, model.train), (1, model.train), (0, model.gradient_checkpointing_enable)):
        change()
        torch.manual_seed(seed)
        found.append(gradients(model, inputs))
    assert_same(found[0], found[2])
    assert found[0]["loss"] != found[1]["loss"] and not reasons(model, "qkv")


def test_loss_only():
    model, stock = pair(options={"loss_only": True})
    inputs = padded(12, 7)
    assert_same_gradients(
        model, stock, inputs, ("_linear_loss", "_linear_loss_backward"), num_items_in_batch=torch.tensor(9)
    )
    assert_same_gradients(model, stock, inputs, ("_linear_loss",))
    assert model(**inputs, labels=inputs["input_ids"], use_cache=False).logits is None
    assert_same_logits(model.eval(), stock.eval(), **inputs, labels=inputs["input_ids"])


@pytest.mark.parametrize("peft_first", [True, False])
def test_lora_on_attention_router_and_experts(peft_first, route):
    targets = {"target_modules": ["q_proj", "o_proj"], "target_parameters": [*EXPERT_WEIGHTS, "mlp.router.weight"]}
    base = stock_model()
    model = copy.deepcopy(base)
    model = optimize(with_lora(model, **targets)) if peft_first else with_lora(optimize(model), **targets)
    stock = with_lora(copy.deepcopy(base), **targets)
    optimizers = [torch.optim.SGD([p for p in m.parameters() if p.requires_grad], 0.1) for m in (model, stock)]
    for m in (model, stock) if peft_first else ():
        m.gradient_checkpointing_enable()
    for step in range(5):
        assert_same_gradients(model, stock, padded(9 + step, 5), BACKWARD_OPS)
        for optimizer in optimizers:
            optimizer.step()
        inputs = padded(4, 7)
        assert torch.equal(*(m.eval().generate(**inputs, max_new_tokens=9) for m in (model, stock)))
        assert report(model).loop.startswith("the fast loop")
    assert compiles(model) == 1
    with model.disable_adapter():
        assert_same_logits(model, base, input_ids=tokens(2, 9))


@pytest.mark.oldest
def test_adapters_save_merge_and_load_in_stock(tmp_path):
    (model, base), ids = pair(), tokens(2, 9)
    model = with_lora(model, target_modules=["v_proj"], target_parameters=EXPERT_WEIGHTS).eval()
    model.save_pretrained(tmp_path)
    expected = peft.PeftModel.from_pretrained(base, tmp_path)(ids).logits
    assert_same(model(ids).logits, expected)
    with torch.no_grad(), pytest.warns(UserWarning, match="expanded a layer's experts"):
        assert_same(model.merge_and_unload()(ids).logits, expected)
