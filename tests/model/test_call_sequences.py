"""Random sequences of what users do to a model, done to an optimized one and to stock."""

import copy
import random

import pytest
import torch

from gptoss_compile import optimize, report, restore
from helpers import assert_same, assert_same_logits, padded, pair


def prompts(draw):
    return padded(*(draw([2, 7, 19]) for _ in range(draw([2, 3]))))


def forward(model, stock, draw):
    assert_same_logits(model, stock, **prompts(draw))


def generate(model, stock, draw):
    settings = prompts(draw) | {"max_new_tokens": draw([1, 5, 30]), "do_sample": draw([True, False])}
    answers = []
    for each in (model, stock):
        torch.manual_seed(0)
        answers.append(each.generate(**settings))
    assert torch.equal(*answers) and not report(model).misses


def change_a_weight(model, stock, draw):
    name = draw([name for name, parameter in model.named_parameters() if parameter.requires_grad])
    in_place, changed = draw([True, False]), stock.get_parameter(name).detach().flip(0)
    for each in (model, stock):
        if in_place:
            each.get_parameter(name).data.copy_(changed)
        else:
            each.get_parameter(name).data = changed.clone()


def reload_the_experts(model, stock, draw):
    weights = {name: weight.roll(1, 0) for name, weight in stock.state_dict().items() if "experts" in name}
    for each in (model, stock):
        each.load_state_dict(weights, strict=False)


def hook_for_one_call(model, stock, draw):
    inputs = prompts(draw)
    hooks = [each.model.norm.register_forward_hook(lambda _, __, out: out * 2) for each in (model, stock)]
    assert_same(model(**inputs).logits, stock(**inputs).logits)
    for hook in hooks:
        hook.remove()


def start_over(model, stock, draw):
    return draw([copy.deepcopy, optimize, lambda m: optimize(restore(m))])(model)


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_random_call_sequences(seed):
    chance, (model, stock) = random.Random(seed), pair()
    actions = [forward, generate] * 6 + [change_a_weight] * 4 + [reload_the_experts, hook_for_one_call, start_over]
    chance.shuffle(actions)
    for action in (*actions, forward, generate):
        model = action(model, stock, chance.choice) or model
