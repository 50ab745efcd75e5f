"""Patches of torch and transformers that change a model's results, each as a context."""

from unittest import mock

import torch
import transformers
from torch.nn import functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.masking_utils import AttentionMaskInterface, eager_mask
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from helpers import DEVICE


def changing(owner, name, change):
    stock = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: change(stock, *args, **kwargs))


def halved(stock, *args, **kwargs):
    return stock(*args, **kwargs) * 0.5


def negated_values(stock, self, keys, values, *args, **kwargs):
    return stock(self, keys, -values, *args, **kwargs)


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {}) * 0.5 if function is F.linear else function(*args, **kwargs or {})


class Doubling(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {}) * 2 if op is torch.ops.aten.rsqrt.default else op(*args, **kwargs or {})


def louder(module, q, k, v, *args, **kwargs):
    return gpt_oss.eager_attention_forward(module, q, k, v * 9, *args, **kwargs)


def no_first_key(*args, **kwargs):
    return eager_mask(*args, **kwargs).index_fill(3, torch.tensor([0], device=DEVICE), -1e9)


PATCHES = {
    "topk": lambda: changing(torch, "topk", lambda stock, x, *args, **kwargs: stock(-x, *args, **kwargs)),
    "linear": lambda: changing(F, "linear", halved),
    "softmax": lambda: changing(F, "softmax", halved),
    "embedding": lambda: changing(F, "embedding", halved),
    "Tensor.cos": lambda: changing(torch.Tensor, "cos", halved),
    "repeat_kv": lambda: changing(gpt_oss, "repeat_kv", halved),
    "Linear.forward": lambda: changing(torch.nn.Linear, "forward", halved),
    "function mode": Halving,
    "dispatch mode": Doubling,
    "attention": lambda: mock.patch.dict(transformers.AttentionInterface._global_mapping, eager=louder),
    "mask": lambda: mock.patch.dict(AttentionMaskInterface._global_mapping, eager=no_first_key),
    "DynamicLayer.update": lambda: changing(DynamicLayer, "update", negated_values),
    "DynamicCache.update": lambda: changing(DynamicCache, "update", negated_values),
}
