"""Each kind of hook on each kind of module, beside stock."""

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

from gptoss_compile import report
from gptoss_compile.compile.kinds import LAYER_PARTS
from gptoss_compile.hf import attention
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import assert_same, counting_ops, padded, pair, seeded, tokens, with_lora

pytestmark = pytest.mark.filterwarnings(
    "ignore:gptoss_compile", "ignore:Full backward hook", "ignore:For backward hooks"
)
LAYER = "model.layers.1"
PATHS = ["model.embed_tokens", "model.norm", "lm_head", LAYER, *(f"{LAYER}.{part}" for part in LAYER_PARTS)]


def floats(*values):
    return [x for x in tree_leaves(values) if torch.is_tensor(x) and x.is_floating_point()]


def other(values):
    """Experts are chosen by integers, of which there are 6."""
    return tree_map_only(torch.Tensor, lambda x: x * 0.5 if x.is_floating_point() else (x + 1) % 6, values)


def keep(module, seen):
    module.register_forward_pre_hook(lambda _, args: seen.append(args))
    module.register_forward_hook(lambda _, args, output: seen.append((args, output)))


def keep_after(module, seen):
    module.register_forward_hook(lambda _, args, kwargs, out: seen.append(floats(args, kwargs, out)), with_kwargs=True)


def in_place(module, _):
    module.register_forward_hook(
        lambda _, args, output: ([x.data.mul_(0.5) for x in floats(args, output)] and None) or None
    )


def in_place_before(module, _):
    def hook(_, args, kwargs):
        for x in floats(args, kwargs.get("hidden_states")):
            x.mul_(0.5)

    module.register_forward_pre_hook(hook, with_kwargs=True)


def replace(module, _):
    def hook(_, args, kwargs):
        return other(args), kwargs | other({name: kwargs[name] for name in kwargs.keys() & {"hidden_states"}})

    module.register_forward_pre_hook(hook, with_kwargs=True)
    module.register_forward_hook(lambda _, args, output: other(output))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.quick_cases(7)
def test_forward_hooks(path, route, no_grad):
    """In `generate`, whose later steps are replayed, in a plain forward, and in a step of the caller's own."""
    inputs, ids = padded(11, 6), tokens(2, 19)
    for kind in (keep, keep_after, in_place, in_place_before, replace):
        both, results = pair(num_hidden_layers=3), []
        for model in both:
            kind(model.get_submodule(path), seen := [])
            settings = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
            answer, first = seeded(model, **inputs, **settings, max_new_tokens=4), model(ids)
            step = model(ids[:, :1], **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]})
            results.append((answer.logits, first.logits, step.logits, seen))
        assert_same(*results)
        assert not report(both[0]).misses and not report(both[0]).notes, kind


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("path", PATHS[1:])
@pytest.mark.quick_cases(13)
def test_hooks_in_training(path, checkpoints, route):
    both, ids, results = pair(options={"experts": "dense"} if "experts" in path else {}), tokens(2, 13), []
    for model in both:
        module, seen = model.train().get_submodule(path), []
        if checkpoints:
            model.gradient_checkpointing_enable()
        module.register_forward_hook(lambda _, args, output: other(output))
        module.register_full_backward_pre_hook(lambda _, d_output: other(d_output))
        module.register_full_backward_hook(lambda _, *both, seen=seen: seen.append(floats(both[0], both[1][0])))
        model(ids, labels=ids, use_cache=False).loss.backward()
        results.append((seen, {name: x.grad for name, x in model.named_parameters() if not name.endswith("_proj")}))
    assert_same(*results)
    assert results[0][0] and not report(both[0]).misses


@pytest.mark.oldest
def test_hooks_everywhere_trace_nothing_and_keep_the_ops(replays, no_grad):
    both, inputs = [with_lora(model, target_modules=["q_proj"]) for model in pair()], padded(5, 9)
    seeded(both[0], **inputs)
    before, expected = report(both[0]).compiles, seeded(both[1], **inputs)
    hooks = [both[0].base_model.model.get_submodule(path).register_forward_hook(lambda *_: None) for path in PATHS]
    replays.clear()
    assert torch.equal(seeded(both[0], **inputs), expected) and len(replays) == 18 * 9
    with counting_ops() as counts:
        both[0](**inputs)
    assert (counts["attention"], counts["experts"]) == (2, 2) and report(both[0]).compiles == before
    for hook in hooks:
        hook.remove()
    assert torch.equal(seeded(both[0], **inputs), expected) and "since" not in report(both[0]).loop


MISFITS = {
    "one row for all": ("mlp", lambda module, args, out: (out[0][:1, -1:], out[1])),
    "a wider dtype": ("mlp", lambda module, args, out: (out[0].double().float(), None)),
    "fewer experts": ("mlp.router", lambda module, args, out: (out[0], out[1][:, :1], out[2][:, :1])),
    "a number": ("self_attn", lambda module, args, out: (0.0, None)),
    "a list": ("self_attn", lambda module, args, out: list(out)),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_hook_may_return_what_stock_would_take(name, route, no_grad):
    both, ids = pair(num_hidden_layers=3), tokens(2, 9)
    for model in both:
        model.get_submodule(f"{LAYER}.{MISFITS[name][0]}").register_forward_hook(MISFITS[name][1])
    assert_same([both[0](ids).logits for _ in range(3)], [both[1](ids).logits] * 3)


DEEDS = {
    "a hook": lambda layer: layer.mlp.experts.register_forward_hook(lambda *x: x[2] * 9),
    "a setting": lambda layer: setattr(layer.mlp.experts, "limit", 0.1),
    "a weight": lambda layer: setattr(layer.mlp.router.weight, "data", layer.mlp.router.weight.data.flip(0)),
    "a wrapper": lambda layer: setattr(layer.mlp, "forward", lambda x: (x, None)),
}


@pytest.mark.parametrize("deed", DEEDS)
@pytest.mark.parametrize("site", ["self_attn", "mlp"])
@pytest.mark.quick_cases(4)
def test_a_hook_may_change_the_rest_of_its_own_layer(site, deed, route, no_grad):
    def run(model):
        layer, calls = model.get_submodule(LAYER), []
        layer.get_submodule(site).register_forward_pre_hook(
            lambda *_: calls.append(len(calls) == 3 and DEEDS[deed](layer))
        )
        return [model(ids).logits for _ in range(6)]

    ids = tokens(2, 9)
    assert_same(*map(run, pair(num_hidden_layers=3)))


def test_attention_weights_are_computed_only_for_who_reads_them(route, no_grad, monkeypatch):
    both, inputs, calls, weights = pair(), padded(5, 12), [], attention._weights
    monkeypatch.setattr(attention, "_weights", lambda *given: calls.append(1) or weights(*given))
    kept = [], []
    for model, own in zip(both, kept, strict=True):
        model.model.layers[0].self_attn.register_forward_hook(lambda *x, own=own: own.append(x[2][1]))
        seeded(model, **inputs, max_new_tokens=50, eos_token_id=None)
    assert not calls
    assert_same(*kept)
    assert len(calls) == 50


@pytest.mark.oldest
def test_output_attentions(route, no_grad):
    both, inputs = pair(), padded(5, 12)
    settings = {"output_attentions": True, "return_dict_in_generate": True, "max_new_tokens": 4}
    assert_same(
        *((m(**inputs, output_attentions=True).attentions, seeded(m, **inputs, **settings).attentions) for m in both)
    )
    assert not report(both[0]).misses and report(both[0]).loop.startswith("the fast loop")


@pytest.mark.oldest
@pytest.mark.parametrize("use", ["retained", "in the loss", "a hook on their gradient"])
def test_gradients_of_and_through_attention_weights(use):
    both, inputs, results = pair(), padded(5, 12), []
    for model in both:
        outputs = model(**inputs, output_attentions=True, use_cache=False)
        weights, loss = outputs.attentions[1], outputs.logits[:, -1].square().mean()
        weights.retain_grad()
        if use == "a hook on their gradient":
            weights.register_hook(lambda gradient: gradient * 3)
        (loss + weights[..., -1].sum() if use == "in the loss" else loss).backward()
        results.append([weights.grad, *(x.grad for x in model.model.layers[1].self_attn.parameters())])
    assert_same(*results)


LATE_CHANGES = {
    "a hook on the norm": lambda model: model.model.norm.register_forward_hook(lambda _, __, hidden: -hidden),
    "a hook on the head": lambda model: model.lm_head.register_forward_pre_hook(lambda _, args: args[0].flip(-1)),
    "another head": lambda model: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head, torch.nn.Tanh())),
    "another weight": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
    "another epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 1.0),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
@torch.no_grad()
def test_the_last_layers_hook_may_change_a_norm_and_head_that_were_replayed(change, replays):
    steps, results = tokens(6, 1)[..., None], []
    for model in pair():
        cache, calls = transformers.DynamicCache(config=model.config), iter(range(len(steps)))

        def hook(*_, model=model, calls=calls):
            if next(calls) == 3:
                LATE_CHANGES[change](model)

        model.model.layers[-1].register_forward_hook(hook)
        outputs = [model(ids, **{CACHE_ARGUMENT: cache}, output_hidden_states=True) for ids in steps]
        results.append([(each.logits, each.hidden_states) for each in outputs])
    assert_same(*results)
