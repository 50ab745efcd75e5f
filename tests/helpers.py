"""Models and checks that the tests of whole models share. They run on the GPU where there is one."""

import collections
import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, Mxfp4Config

from benchmarks import models
from gptoss_compile import optimize, report
from gptoss_compile.cli import SMALL_MODEL
from gptoss_compile.runtime import cuda_graphs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERT_WEIGHTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
OPS = ("attention", "experts", "norm")
FAMILIES = {
    "attention": ("_sink_attention_forward", "_paged_attention"),
    "experts": ("mxfp4_moe", "_experts"),
    "norm": ("add_rms_norm", "_rms_norm", "_norm_route"),
}


def not_on_oldest(reason):
    return pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason=f"in transformers 5.17, {reason}")


def stock_model(dtype=torch.float32, **settings):
    return models.expanded(models.build("tiny", DEVICE, dtype, **settings))


def pair(dtype=torch.float32, options=None, **settings):
    """An optimized model and an untouched copy."""
    stock = stock_model(dtype, **settings)
    return optimize(copy.deepcopy(stock), **options or {}), stock


def small_stock(source=SMALL_MODEL, dtype=torch.bfloat16):
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=Mxfp4Config(dequantize=True))
    return model.to(DEVICE, dtype)


def tokens(batch, length):
    return torch.randint(4, 400, (batch, length), device=DEVICE)


def padded(*lengths):
    """A left-padded batch."""
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long().to(DEVICE)
    return {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask}


@contextlib.contextmanager
def counting_ops():
    """How often each of our ops ran, filled in when the block ends. Compile first: tracing them counts too.

    No CUDA graph is replayed meanwhile, since it would hide them.
    """
    counts = collections.Counter()
    with torch.autograd.profiler.profile() as profile, mock.patch.object(cuda_graphs, "MOST_TOKENS", 0):
        yield counts
    ends = collections.Counter()  # An op that dispatches again below autograd shows a second time, inside itself.
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if (name := event.name()).startswith("gptoss::") and event.start_ns() >= ends[name]:
            counts[name.removeprefix("gptoss::")] += 1
            ends[name] = event.end_ns()
    counts.update({family: total for family, ops in FAMILIES.items() if (total := sum(counts[op] for op in ops))})


def assert_same(ours, stock):
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


def assert_same_logits(model, stock, ran=OPS, **inputs):
    with torch.no_grad():
        ours = [model(**inputs).logits for _ in range(2)]  # The second is a replay, where there are any.
        with counting_ops() as counts:
            ours.append(model(**inputs).logits)
        assert_same(ours, [stock(**inputs).logits] * 3)
    assert {name for name in OPS if counts[name]} == set(ran)


def reasons(model, pass_name):
    return {site.reason for site in report(model).sites if site.pass_name == pass_name and site.status != "fused"}


def compiles(model, graph="layer"):
    return sum(each.graph == graph for each in report(model).compiles)


def seeded(model, seed=0, **arguments):
    torch.manual_seed(seed)
    return model.generate(**{"max_new_tokens": 20} | arguments)


def with_lora(model, rank=4, **settings):
    import peft

    torch.manual_seed(1)
    settings = {"r": rank, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


class Collector:
    """A streamer that keeps its calls, and runs `action` on the one numbered `at`."""

    def __init__(self, at=None, action=None):
        self.calls, self.at, self.action = [], at, action

    def put(self, value):
        self.calls.append(value.tolist())
        if len(self.calls) == self.at:
            self.action()

    def end(self):
        self.calls.append("end")


def assert_same_cache(ours, theirs):
    assert len(ours.layers) == len(theirs.layers)
    for a, b in zip(ours.layers, theirs.layers, strict=True):
        assert a.get_seq_length() == b.get_seq_length() and a.keys.shape == b.keys.shape and type(a) is type(b)
        assert_same((a.keys, a.values), (b.keys, b.values))
