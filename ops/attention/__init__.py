"""`gptoss::sink_attention`: schema, fake, gradient and dispatch."""

from typing import Any

import torch
from torch import Tensor

from .. import cpu
from ..checks import check_float, check_shape
from ..library import NO_SECOND_DERIVATIVE, Context, Gradient, Gradients, composite_op, ops, private_op
from ..target import has_kernels, without_autocast
from ..vmap import Fold
from . import portable
from .mask import Mask

MAX_KERNEL_HEAD_SIZE = 128
HEAD_AXES = {"q": 1, "k": 1, "v": 1, "sinks": 0}  # Under vmap, samples become heads, so that each has its own sinks.


@composite_op(
    "(Tensor q, Tensor k, Tensor v, Tensor sinks, float? scale=None, bool causal=True, int? window=None,"
    " Tensor? key_start=None, Tensor? key_end=None, Tensor? key_mask=None, Tensor? bias=None) -> Tensor"
)
def sink_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float | None = None, *masking: Any, **named: Any
) -> Tensor:
    """Grouped-query attention whose softmax has one more logit for each head, the sink, with no value.

    q and the result are [B, H, L, D], k and v [B, H_kv, S, D], sinks [H]. `scale` defaults to D^-0.5.
    A query sees the keys that pass all of these, and gives 0 if there are none:

    causal              query i stands at key S - L + i and sees none after it
    window              it sees that many keys at most, its own included
    key_start, key_end  integers [B, L]: it sees keys start <= j < end
    key_mask            bool [B, S]: False hides a key from every query
    bias                float, broadcasts to [B, H, L, S]: added to the scores
    """
    mask = Mask(*masking, **named)
    _check(q, k, v, sinks, mask)
    # The forward op also returns what the backward needs, which callers should not have to unpack.
    return _forward(q, k, v, sinks, q.shape[-1] ** -0.5 if scale is None else scale, *mask)[0]


def _check(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Mask) -> None:
    op = "sink_attention"
    if q.dim() != 4 or k.dim() != 4:
        raise ValueError(f"{op}: q and k must be [batch, heads, length, head size], not {q.shape} and {k.shape}")
    (batch, heads, queries, head_size), (_, kv_heads, keys, _) = q.shape, k.shape
    check_shape(op, "k", k, (batch, kv_heads, keys, head_size), q)
    check_shape(op, "v", v, k.shape, q)
    check_shape(op, "sinks", sinks, (heads,), q)
    check_float(op, "sinks", sinks)
    if heads % kv_heads:
        raise ValueError(f"{op}: {heads} query heads cannot share {kv_heads} key heads")
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"{op}: q, k and v must share a float dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    if mask.window is not None and (mask.window < 1 or not mask.causal):
        raise ValueError(f"{op}: a window must be at least 1, and needs causal=True")
    for name, bound in (("key_start", mask.key_start), ("key_end", mask.key_end)):
        if bound is not None:
            check_shape(op, name, bound, (batch, queries), q)
            if bound.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{op}: {name} must be int32 or int64, not {bound.dtype}")
    if mask.key_mask is not None:
        check_shape(op, "key_mask", mask.key_mask, (batch, keys), q)
        if mask.key_mask.dtype != torch.bool:
            raise TypeError(f"{op}: key_mask must be bool, not {mask.key_mask.dtype}")
    if mask.bias is not None:
        if mask.bias.dim() != 4 or not mask.bias.is_floating_point():
            raise TypeError(f"{op}: bias must be a 4-D float tensor, not {mask.bias.dim()}-D {mask.bias.dtype}")
        check_shape(op, "bias", mask.bias.expand(batch, heads, queries, keys), (batch, heads, queries, keys), q)
        if mask.bias.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{op}: there is no gradient for bias; detach it")


def uses_kernels(q: Tensor, k: Tensor) -> bool:
    return has_kernels(q) and q.shape[-1] <= MAX_KERNEL_HEAD_SIZE and q.numel() > 0 and k.numel() > 0


def empty_result(q: Tensor) -> Tensor:
    """It lies in memory as [B, L, H, D], as the output projection reads it."""
    _, heads, queries, head_size = q.shape
    return q.new_empty_strided(q.shape, (queries * heads * head_size, head_size, heads * head_size, 1))


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_result(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _save(
    ctx: Context, results: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, *rest: Any
) -> None:
    scale, causal, window, *masks = rest
    ctx.save_for_backward(*results, q, k, v, sinks, *masks)
    ctx.scalars = scale, causal, window
    ctx.mark_non_differentiable(results[1])


def _backward(ctx: Context, wanted: set[str], d_out: Tensor, _: Tensor) -> Gradients:
    d_q, d_k, d_v, d_sinks = gradients(d_out, *ctx.saved_tensors, *ctx.scalars)
    return {"q": d_q, "k": d_k, "v": d_v, "sinks": d_sinks}


@private_op(_outputs, gradient=Gradient(_save, _backward), fold=Fold(HEAD_AXES, (1, 1), unless=("bias",)))
def sink_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    key_start: Tensor | None,
    key_end: Tensor | None,
    key_mask: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result, and each row's base-2 log-sum-exp. Only Triton's backward needs that: other forms give zeros."""
    mask = Mask(causal, window, key_start, key_end, key_mask, bias)
    out, lse = _outputs(q)
    if uses_kernels(q, k):
        from . import kernels

        kernels.forward(q, k, v, sinks, scale, mask, out, lse)
        return out, lse
    if key_mask is None and bias is None and cpu.serves_attention(q, k, v):
        cpu.attention(q, k, v, sinks, scale, *mask.ranges(q, k), out)
    else:
        with without_autocast(q):
            portable.forward(q, k, v, sinks, scale, mask, out)
    return out, lse.zero_()


def _by_token(out: Tensor) -> Tensor:
    """In the layout of `empty_result`, which the kernels assume and vmap does not keep."""
    return out if out.transpose(1, 2).is_contiguous() else empty_result(out).copy_(out)


def _gradient_outputs(
    d_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return torch.empty_like(_by_token(out)), *(x.new_empty(x.shape) for x in (k, v, sinks))


@private_op(
    _gradient_outputs,
    gradient=NO_SECOND_DERIVATIVE,
    fold=Fold(HEAD_AXES | {"d_out": 1, "out": 1, "lse": 1}, (1, 1, 1, 0), unless=("bias",)),
)
def sink_attention_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    key_start: Tensor | None,
    key_end: Tensor | None,
    key_mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
    causal: bool,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mask, out = Mask(causal, window, key_start, key_end, key_mask, bias), _by_token(out)
    if uses_kernels(q, k):
        from . import kernels

        return kernels.backward(d_out, out, lse.contiguous(), q, k, v, sinks, scale, mask)
    with without_autocast(q):
        d_q, *others = portable.backward(d_out, q, k, v, sinks, scale, mask)
    return torch.empty_like(out).copy_(d_q), *others  # type: ignore[return-value]


_forward, gradients = ops._sink_attention_forward.default, ops._sink_attention_backward.default
