"""Models and checks that the tests of whole models share. They run on the GPU where there is one."""

import collections
import contextlib
import copy

import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

from benchmarks import models
from gptoss_compile import optimize, report
from gptoss_compile.cli import SMALL_MODEL

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPS = ("_sink_attention_forward", "mxfp4_moe", "add_rms_norm")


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
    """How often each of our ops ran, filled in when the block ends. Compile first: tracing them counts too."""
    counts = collections.Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    names = (event.name() for event in profile.kineto_results.events())
    counts.update(name.removeprefix("gptoss::") for name in names if name.startswith("gptoss::"))


def assert_same(ours, stock):
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


def assert_same_logits(model, stock, ran=OPS, **inputs):
    with torch.no_grad():
        model(**inputs)
        with counting_ops() as counts:
            ours = model(**inputs).logits
        assert_same(ours, stock(**inputs).logits)
    assert {name for name in OPS if counts[name]} == set(ran)


def reasons(model, pass_name):
    return {site.reason for site in report(model).sites if site.pass_name == pass_name and site.status != "fused"}


def compiles(model):
    return len(report(model).compiles)
