"""Other attention implementations. Each takes a `Problem` and returns the call to time, which gives [B, H, L, D]."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import elu, pad, scaled_dot_product_attention
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from .harness import Skip, require_cuda, require_memory

Call = Callable[[], Tensor]
LINEAR_CHUNK = 128
_flex = torch.compile(flex_attention, dynamic=False)
_block_mask = torch.compile(create_block_mask, dynamic=True)


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor
    causal: bool
    window: int | None

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    def dense_mask(self, copies: float) -> Tensor:
        """`copies` is how many tensors of all the scores the caller will need."""
        length = self.q.shape[2]
        require_memory(copies * self.q.nbytes / self.q.shape[3] * length, self.q.device)
        seen = self.q.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - (self.window or length))
        return self.q.new_zeros(1, 1, length, length).masked_fill_(~seen, -torch.inf)


def stock_eager(p: Problem) -> Call:
    module, mask = SimpleNamespace(num_key_value_groups=p.group, sinks=p.sinks, training=False), p.dense_mask(6)
    return lambda: eager_attention_forward(module, p.q, p.k, p.v, mask, p.q.shape[3] ** -0.5)[0].transpose(1, 2)


def sdpa_extra_key(p: Problem) -> Call:
    """Eight more keys keep the rows aligned. The first is the sink."""
    bias = pad(p.dense_mask(4).expand(-1, len(p.sinks), -1, -1), (0, 8), value=-torch.inf)
    bias[..., -8] = p.sinks[:, None]
    k, v = (pad(x, (0, 0, 0, 8)).repeat_interleave(p.group, 1) for x in (p.k, p.v))
    return lambda: scaled_dot_product_attention(p.q, k, v, bias)


def sdpa(p: Problem) -> Call:
    return lambda: scaled_dot_product_attention(p.q, p.k, p.v, is_causal=p.causal, enable_gqa=p.group > 1)


def sdpa_decode(p: Problem) -> Call:
    """One query, on a copy of the keys that it sees. It writes no cache."""
    k, v = (x[:, :, -(p.window or 0) :].clone() for x in (p.k, p.v))
    return sdpa(p._replace(k=k, v=v, causal=False))


def cudnn(p: Problem) -> Call:
    require_cuda(p.q.device)
    if p.window:
        raise Skip("torch gives it no window")
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa(p))


def flex(p: Problem) -> Call:
    require_cuda(p.q.device)
    length = p.q.shape[2]
    reach = torch.tensor(p.window or length, device=p.q.device)
    blocks = _block_mask(lambda b, h, i, j: (j <= i) & (i - j < reach), None, None, length, length, p.q.device)
    blocks.mask_mod = (lambda b, h, i, j: (j <= i) & (i - j < p.window)) if p.window else (lambda b, h, i, j: j <= i)
    return lambda: _flex(p.q, p.k, p.v, block_mask=blocks, enable_gqa=True)  # type: ignore[return-value]


def gpt_oss(p: Problem) -> Call:
    require_cuda(p.q.device)
    if p.q.shape[2] > 32768 and not p.window:
        raise Skip("a call would take many seconds")
    from gpt_oss.triton.attention import attention

    q, k, v = (x.transpose(1, 2).contiguous() for x in p[:3])
    grouped, start = q.unflatten(2, (-1, p.group)), q.new_zeros(1, dtype=torch.int32)
    return lambda: attention(grouped, k, v, p.sinks, q.shape[3] ** -0.5, p.window, start).view(q.shape).transpose(1, 2)


def _features(p: Problem) -> tuple[Tensor, Tensor, Tensor]:
    return elu(p.q) + 1, (elu(p.k) + 1).repeat_interleave(p.group, 1), p.v.repeat_interleave(p.group, 1)


def linear_reference(p: Problem, queries: int) -> Tensor:
    """elu+1 linear attention in its quadratic form, for the last few queries."""
    q, k, v = (x.float() for x in _features(p))
    weights = q[:, :, -queries:] @ k.mT
    weights = weights.tril(k.shape[2] - queries) if p.causal else weights
    return weights @ v / weights.sum(-1, keepdim=True)


def linear(p: Problem) -> Call:
    def call() -> Tensor:
        q, k, v = _features(p)
        q, k, v = q / 64, k / 64, pad(v, (0, 8), value=1)  # Scaled to fit fp16. The ones sum the weights.
        if p.causal:
            q, k, v = (x.unflatten(2, (-1, LINEAR_CHUNK)) for x in (q, k, v))
            states = k.mT @ v
            mixed = ((q @ k.mT).tril() @ v + q @ (states.cumsum(2, dtype=torch.float32) - states).to(q.dtype)).flatten(
                2, 3
            )
        else:
            mixed = q @ (k.mT @ v)
        return mixed[..., :-8] / mixed[..., -1:]

    return call


def flash_linear_attention(p: Problem) -> Call:
    require_cuda(p.q.device)
    if not p.causal or p.q.dtype != torch.bfloat16:
        raise Skip("timed only causal, in bf16")
    from fla.ops.linear_attn import chunk_linear_attn

    return lambda: chunk_linear_attn(*(x.transpose(1, 2) for x in _features(p)), normalize=True)[0].transpose(1, 2)
