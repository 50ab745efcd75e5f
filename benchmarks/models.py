"""Random gpt-oss models in the published format, for the benchmarks and the tests.

Stock's initialisation would hide bugs and flatter speeds: its biases are zero, nothing reaches the SwiGLU clamp, and
every token takes the same few experts.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GptOssConfig, GptOssForCausalLM
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

from gptoss_compile.ops import mxfp4
from gptoss_compile.ops.packed import Packed
from gptoss_compile.weights import experts as weights

SHAPES = {
    "20b": {"num_hidden_layers": 24, "num_local_experts": 32},
    "120b": {"num_hidden_layers": 36, "num_local_experts": 128},
    "tiny": {
        "num_hidden_layers": 2, "num_local_experts": 6, "num_experts_per_tok": 2, "hidden_size": 96,
        "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16,
        "sliding_window": 8, "vocab_size": 400,
    },
}  # fmt: skip
NIBBLE_RMS = 2.93  # Of uniformly drawn E2M1 values.
GAINS = {"gate_up_proj": 3.5, "down_proj": 0.05}  # About a tenth of the pre-activations pass the clamp.
# The spread of the experts' mean logits, over that of one token's. With it 8 tokens hit about 15 of 32 experts, as real
# text is reported to.
SKEW = 0.85


def packed(experts: int, n: int, k: int, gain: float, dtype: torch.dtype, device: Any) -> Packed:
    """A weight whose outputs are about `gain` times as large as its inputs."""
    blocks = torch.randint(256, (experts, n, k // mxfp4.BLOCK, mxfp4.BLOCK // 2), dtype=torch.uint8, device=device)
    middle = mxfp4.SCALE_BIAS + round(math.log2(gain / NIBBLE_RMS / k**0.5))
    scales = torch.randint(middle - 1, middle + 2, blocks.shape[:-1], dtype=torch.uint8, device=device)
    return Packed(blocks, mxfp4.kernel_layout(scales), dtype)


def _draw(name: str, like: Tensor, device: Any) -> Tensor:
    if gain := GAINS.get(name.rpartition(".")[2]):
        return packed(like.shape[0], like.shape[2], like.shape[1], gain, like.dtype, device)
    normal = torch.randn(like.shape, dtype=like.dtype, device=device)
    if name.endswith("norm.weight"):
        return 1 + normal / 8
    if name.endswith("bias"):
        return normal / 32
    if name.endswith(("sinks", "embed_tokens.weight")):
        return normal
    # A weak attention output keeps the tokens of a batch apart, and with them their routes.
    return normal.mul_((0.3 if "o_proj" in name else 1) / like.shape[1] ** 0.5)


def build(
    shape: str, device: Any, dtype: torch.dtype = torch.bfloat16, kind: Any = GptOssForCausalLM, **settings: Any
) -> Any:
    """A stock model with packed experts, not yet optimized."""
    config = GptOssConfig(**SHAPES[shape] | {"pad_token_id": 0, "eos_token_id": [1, 2, 3]} | settings)
    with torch.device("meta"):
        model = kind(config).to(dtype)
    for name, like in list(model.named_parameters()):
        path, _, attribute = name.rpartition(".")
        value = _draw(name, like, device)
        setattr(model.get_submodule(path), attribute, nn.Parameter(value, requires_grad=not isinstance(value, Packed)))
    model.base_model.rotary_emb = GptOssRotaryEmbedding(config).to(device)
    return model.eval()


@contextlib.contextmanager
def skewed(model: Any) -> Iterator[None]:
    """Meanwhile each router favours some of its experts."""
    biases = [layer.mlp.router.bias.data for layer in model.model.layers]
    before = [bias.clone() for bias in biases]
    for bias in biases:
        bias.normal_(std=SKEW)
    try:
        yield
    finally:
        torch._foreach_copy_(biases, before)


def expanded(model: Any) -> Any:
    """The model with dense experts, as stock loads it without Hub kernels."""
    weights.unpack(model, weights.keys(model))
    return model
