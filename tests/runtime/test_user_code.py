"""Hooks, wrappers and edits of the stack run as Python, on what stock would give them."""

import copy
import functools
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from gptoss_compile import NotFusedError, optimize, report, restore
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import (
    DEVICE,
    OPS,
    assert_same,
    assert_same_logits,
    compiles,
    padded,
    pair,
    reasons,
    seeded,
    stock_model,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_grad")
PARTS = [
    "",
    ".self_attn",
    ".self_attn.q_proj",
    ".self_attn.o_proj",
    ".input_layernorm",
    ".mlp",
    ".mlp.router",
    ".mlp.experts",
]
PATHS = ["", "model", "lm_head", "model.norm", "model.embed_tokens", "model.rotary_emb"] + [
    f"model.layers.1{p}" for p in PARTS
]


def tensors(*values):
    return [x.clone() for x in tree_leaves(values) if torch.is_tensor(x)]


def assert_same_answers(both, **inputs):
    settings = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 12, "eos_token_id": None}
    assert_same(*(seeded(model, **inputs, **settings).logits for model in both))


@pytest.mark.parametrize("path", PATHS)
def test_a_hook_sees_stocks_tensors_and_its_changes_count(path, route):
    both, inputs, seen = pair(num_hidden_layers=3), padded(11, 11), []
    assert_same_answers(both, **inputs)
    for model in both:
        seen.append(calls := [])

        def hook(module, args, kwargs, output, calls=calls):
            calls.append(tensors(args, kwargs, output))
            next(x for x in tree_leaves(output) if torch.is_tensor(x)).mul_(0.5)

        model.get_submodule(path).register_forward_hook(hook, with_kwargs=True)
    assert_same_answers(both, **inputs)
    assert_same(*seen)
    assert len(seen[0]) == 12
    assert not report(both[0]).misses


@pytest.mark.oldest
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("path", ["model", *(f"model.layers.1{part}" for part in ("", ".self_attn", ".mlp.experts"))])
@pytest.mark.filterwarnings("ignore:gptoss_compile")
def test_a_forward_that_is_wrapped_before_or_after_optimize(path, first, route):
    def wrap(model):
        forward = model.get_submodule(path).forward

        def steered(*args, **kwargs):
            output = forward(*args, **kwargs)
            tree_leaves(output)[0][:, -1] += 3
            return output

        model.get_submodule(path).forward = steered
        return model

    stock = stock_model(num_hidden_layers=3)
    model = optimize(wrap(copy.deepcopy(stock))) if first else wrap(optimize(copy.deepcopy(stock)))
    assert_same_answers((model, wrap(stock)), **padded(5, 11))
    assert_same_logits(model, stock, input_ids=tokens(2, 9))
    assert not reasons(model, "experts")
    assert_same_logits(restore(model), stock, (), input_ids=tokens(2, 9))
    assert_same_logits(optimize(model), stock, input_ids=tokens(2, 9))


def test_hooks_on_layers_compile_nothing_and_cut_the_graph_only_there(replays):
    both, ids = pair(num_hidden_layers=4), tokens(2, 9)
    assert_same_logits(*both, input_ids=ids)
    before = report(both[0]).compiles
    for strength in (1.0, 2.0, 3.0):
        hooks = [m.model.layers[1].register_forward_hook(lambda _, __, h, s=strength: h + s) for m in both]
        replays.clear()
        assert_same_logits(*both, input_ids=ids)
        assert len(replays) == (2 if strength == 1 else 4)
        for hook in hooks:
            hook.remove()
    assert_same_logits(*both, input_ids=ids)
    assert report(both[0]).compiles == before


@pytest.mark.parametrize("in_place", [True, False])
def test_a_pre_hook_may_change_the_mask_and_the_angles(in_place, route):
    def hook(module, args, kwargs):
        mask = kwargs["attention_mask"] if in_place else kwargs["attention_mask"].clone()
        mask[..., 0] = -1e9
        return args, kwargs | {"attention_mask": mask, "position_embeddings": kwargs["position_embeddings"][::-1]}

    both = pair(num_hidden_layers=4)
    for model in both:
        model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    assert_same_answers(both, **padded(5, 11))


def test_a_hook_may_copy_and_save_its_mask(route):
    both, inputs, seen = pair(), padded(5, 11), []

    def hook(module, args, kwargs):
        torch.save(kwargs["attention_mask"], file := io.BytesIO())
        seen.append((copy.deepcopy(kwargs["attention_mask"]), torch.load(io.BytesIO(file.getvalue()))))

    for model in both:
        model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
        model(**inputs)
    assert_same(*seen)


@pytest.mark.parametrize("number", [0, 1, 3])
@pytest.mark.filterwarnings("ignore:gptoss_compile")
def test_a_layer_may_be_skipped(number, route):
    both = pair(num_hidden_layers=4)
    for model in both:
        model.model.layers[number].forward = lambda hidden, *_, **__: hidden
        assert model(tokens(1, 4))[CACHE_ARGUMENT].layers[number].keys is None
    inputs = padded(4) if number == 0 else padded(5, 11)
    assert torch.equal(*(seeded(model, **inputs, max_new_tokens=3) for model in both))


def test_a_hook_may_take_a_step_while_hidden_states_are_recorded(route):
    both, ids, results = pair(), tokens(1, 5), []
    for model in both:
        step = functools.partial(model, ids[:, :1], **{CACHE_ARGUMENT: model(ids)[CACHE_ARGUMENT]})

        def hook(*_, steps=[step]):  # noqa: B006
            if steps:
                steps.pop()()

        model.model.layers[0].register_forward_hook(hook)
        results.append(model(ids, output_hidden_states=True).hidden_states)
    assert_same(*results)


@pytest.mark.parametrize("patched", ["model", "backbone", "rotary", "call"])
@pytest.mark.filterwarnings("ignore:gptoss_compile")
def test_a_patched_class_runs_even_under_a_librarys_decorator(patched, route, monkeypatch):
    both, calls = pair(), []
    pair()[0](tokens(1, 2))  # The first call in a process runs a tiny stock model too.
    module = {"backbone": both[0].model, "rotary": both[0].model.rotary_emb}.get(patched, both[0])
    kind, name = type(module), "__call__" if patched == "call" else "forward"
    stock = getattr(kind, name)

    @torch.no_grad()
    def counted(self, *args, **kwargs):
        calls.append(self is module)
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(kind, name, counted)
    assert_same_answers(both, **padded(5, 11))
    assert calls == [True] * 12 + [False] * 12


def test_torch_func_and_forward_mode_get_stocks_derivatives():
    hidden, direction, results = *torch.randn(2, 2, 3, 96, device=DEVICE), []
    for model in pair():
        lens = torch.nn.Sequential(model.model.norm, model.lm_head)
        model(tokens(1, 3))
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(lens(forward_ad.make_dual(hidden, direction))).tangent
        results.append((tangent, torch.func.jvp(lens, (hidden,), (direction,)), torch.vmap(lens)(hidden)))
    assert_same(*results)


def test_global_hooks_see_every_module(route, retraced):
    both, ids, seen = pair(), tokens(2, 9), []
    assert_same_logits(*both, input_ids=ids)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        results = [model(ids).logits for model in both]
    assert_same(*results)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert not reasons(both[0], "experts")


class Doubling(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs) * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.model.layers.__setitem__(1, Doubling(m.model.layers[1])),
        lambda m: setattr(m.model.layers[1].self_attn, "o_proj", Doubling(m.model.layers[1].self_attn.o_proj)),
        lambda m: m.config.layer_types.reverse() or m.config.layer_types.__setitem__(1, "sliding_attention"),
        lambda m: setattr(m.config, "sliding_window", 3),
        lambda m: m.model.layers.pop(2),
        lambda m: setattr(m.model, "layers", m.model.layers[::-1]),
        lambda m: torch.nn.utils.parametrizations.weight_norm(m.model.layers[0].self_attn.v_proj),
    ],
)
def test_edits_of_the_stack_after_a_call(change, route):
    both, inputs = pair(num_hidden_layers=3), padded(5, 11)
    assert_same_answers(both, **inputs)
    for model in both:
        change(model)
    assert_same_logits(*both, OPS, **inputs)
    assert_same_answers(both, **inputs)
    assert not report(both[0]).misses


def test_the_logit_lens_may_call_norm_and_head_in_any_shape():
    both = pair()
    for shape in ((96,), (3, 96), (2, 1, 4, 96), (0, 96)):
        hidden = torch.randn(shape, device=DEVICE)
        assert_same(*(model.lm_head(model.model.norm(hidden)) for model in both))
    assert compiles(both[0], "norm") == 3


def test_the_report_names_user_code_and_strict_refuses_what_it_unfuses():
    model, _ = pair(options={"strict": True})
    mlp, attention = model.model.layers[1].mlp, model.model.layers[0].self_attn
    mlp.forward = functools.partial(mlp.forward)
    attention.register_forward_hook(lambda *_: None)
    model(tokens(2, 5))
    assert report(model).notes == ["layers.1 runs as Python, because mlp has a wrapped forward"]
    attention.scaling = torch.tensor(attention.scaling)
    with pytest.raises(NotFusedError, match=r"layers\.0\.self_attn would run as stock"):
        model(tokens(2, 5))


@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("later", [1, 2])
def test_a_hook_may_call_a_later_layer_with_its_own_arguments(later, returns, route):
    def peek(model):
        layers, seen = model.model.layers, []

        def hook(module, args, kwargs, output):
            seen.append(layers[later](output, **kwargs))
            return seen[-1] if returns else None

        with layers[0].register_forward_hook(hook, with_kwargs=True), torch.no_grad():
            return [model(ids, use_cache=False).logits for _ in range(3)], seen

    ids = tokens(2, 9)
    assert_same(*map(peek, pair(num_hidden_layers=5)))


def test_a_layer_may_borrow_anothers_forward(route):
    both = pair(num_hidden_layers=6)
    for model in both:
        model.model.layers[1].forward = model.model.layers[3].forward
    assert_same_logits(*both, input_ids=tokens(2, 9), use_cache=False)


@pytest.mark.parametrize("end", ["model.norm", "lm_head"])
@pytest.mark.parametrize("change", ["hook", "weight"])
def test_a_hook_may_change_the_norm_or_the_head_in_the_middle_of_a_step(end, change, route):
    def run(model):
        module, calls = model.get_submodule(end), []

        def hook(*_):
            calls.append(1)
            if len(calls) == 5 and change == "hook":
                module.register_forward_hook(lambda _, __, output: -output)
            elif len(calls) == 5:
                module.weight.data = -module.weight.data

        model.model.layers[0].register_forward_hook(hook)
        return seeded(model, **inputs, max_new_tokens=8, return_dict_in_generate=True, output_logits=True).logits

    inputs = padded(4, 6)
    assert_same(*map(run, pair()))
