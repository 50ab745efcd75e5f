"""What we assume about the stock code around the layers, checked against the installed transformers."""

import functools

import torch
from torch import Tensor
from transformers import GptOssConfig, GptOssForCausalLM

from ..passes.stock import ATTENTION_IMPLEMENTATION

FULL, SLIDING = LAYER_KINDS = ("full_attention", "sliding_attention")
WINDOW = 2


class _Recording(torch.nn.Module):
    def forward(self, hidden: Tensor, attention_mask: Tensor, **_: object) -> Tensor:
        self.seen = attention_mask[0, 0] == 0
        return hidden * 2 + 1


def _probe() -> bool:
    sizes = {"hidden_size": 4, "intermediate_size": 4, "head_dim": 4, "vocab_size": 4, "num_local_experts": 4}
    config = GptOssConfig(**sizes, num_hidden_layers=2, layer_types=list(LAYER_KINDS), sliding_window=WINDOW)
    config._attn_implementation = ATTENTION_IMPLEMENTATION
    model, layers = GptOssForCausalLM(config), [_Recording(), _Recording()]
    model.model.layers = torch.nn.ModuleList(layers)
    ids, column = torch.tensor([[0, 1, 2, 3, 1]]), torch.arange(5)
    causal, near, real = column <= column[:, None], column > column[:, None] - WINDOW, column != 1
    logits = model(ids, real[None].long(), use_cache=False)[0]
    known = torch.equal(logits, model.lm_head(model.model.norm((model.model.embed_tokens(ids) * 2 + 1) * 2 + 1)))
    known &= torch.equal(layers[0].seen, causal & real) and torch.equal(layers[1].seen, causal & near & real)
    model(ids, position_ids=column[None] % 3, use_cache=False)
    packs = torch.equal(layers[0].seen, causal & (column // 3 == column[:, None] // 3))
    return known and (packs or torch.equal(layers[0].seen, causal))


@functools.cache
def is_known(*code: object) -> bool:
    """Whether each layer gets the one before's result, under a causal mask with the padding and its window.

    `code` is the stock functions that it depends on, so that it is checked again if one is replaced.
    """
    try:
        with torch.device("cpu"), torch.random.fork_rng([]), torch.no_grad():
            return _probe()
    except Exception:  # Whatever a later transformers does here, the model must still run.
        return False
