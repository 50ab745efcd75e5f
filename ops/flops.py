"""What each op counts under `FlopCounterMode`.

As in torch's own formulas, only matrix products count, at 2 m n k, and a mask saves nothing. So norms and RoPE count 0.
A backward counts the products that it computes again.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import linear, loss, norm  # noqa: F401 - They define the ops.
from .attention import paged  # noqa: F401
from .attention.table import FIRST, PAST
from .library import ops
from .moe import sum_is_read
from .mxfp4 import BLOCK

Formula = Callable[..., int]


def _formula(*packets: Any) -> Callable[[Formula], Formula]:
    """The formula takes the op's own arguments."""

    def register(formula: Formula) -> Formula:
        register_flop_formula(list(packets), get_raw=True)(lambda *args, out_val, **kwargs: formula(*args, **kwargs))
        return formula

    return register


def _products(x: Tensor, *weights: Tensor | None) -> int:
    """For every row of x through each of the weights."""
    rows = x.numel() // x.shape[-1]
    return 2 * rows * sum(weight.numel() for weight in weights if weight is not None)


@_formula(ops.sink_attention, ops._sink_attention_forward)
def _attention(q: Tensor, k: Tensor, *_: Any, **__: Any) -> int:
    return 4 * q.numel() * k.shape[2]


@_formula(ops._sink_attention_backward)
def _attention_backward(d_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, *_: Any) -> int:
    """The scores again, and two products for each of the forward's."""
    return 10 * q.numel() * k.shape[2]


@_formula(ops._paged_attention)
def _paged_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, table: Tensor, window: int | None, *_: Any, **__: Any
) -> int:
    """A query counts its sequence's new keys, and the earlier ones that stock's cache would hold."""
    if type(table) is not Tensor or table.is_meta:  # A table with no values tells of no cache.
        return _attention(q, k)
    earlier = table[:, PAST] if window is None else table[:, PAST].clamp(max=window - 1)
    new_tokens = table[:, FIRST].bincount()
    return 4 * q.shape[1] * q.shape[3] * int(earlier.sum() + new_tokens.square().sum())


@_formula(ops.add_rms_norm, ops._rms_norm, ops._rms_norm_backward)
def _norm(*_: Any) -> int:
    return 0


@_formula(ops._own_product)
def _own_product(x: Tensor, weight: Tensor, *_: Any) -> int:
    return _products(x, weight)


@_formula(ops._linear)
def _linear(x: Tensor, weight: Tensor, bias: Any, scales: Any, down: Tensor | None, up: Tensor | None, *_: Any) -> int:
    return _products(x, weight, down, up)


@_formula(ops._qkv_rope)
def _qkv_rope(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor, *fields: Any) -> int:
    weights, _, _, downs, ups, *_ = fields
    return _products(x, *weights, *downs, *ups)


@_formula(ops._route)
def _route(x: Tensor, router: Tensor, *_: Any) -> int:
    return _products(x, router)


@_formula(ops._norm_route)
def _norm_route(x: Tensor, residual: Tensor, weight: Tensor, eps: float, router: Tensor, *_: Any) -> int:
    return _products(x, router)


def _routed(indices: Tensor, blocks: Tensor) -> int:
    """For every route through one packed projection."""
    return 2 * indices.numel() * blocks.shape[1] * blocks.shape[2] * BLOCK


def _adapted(indices: Tensor, factors: Sequence[Tensor | None]) -> int:
    """For every route through its expert's LoRA factors."""
    return 2 * indices.numel() * sum(factor.shape[1] * factor.shape[2] for factor in factors if factor is not None)


@_formula(ops.mxfp4_moe)
def _moe(x: Tensor, indices: Tensor, weights: Tensor, *packed: Any) -> int:
    gate_up_blocks, _, _, down_blocks, *_ = packed
    return _routed(indices, gate_up_blocks) + _routed(indices, down_blocks)


@_formula(ops._experts)
def _experts(x: Tensor, indices: Tensor, *rest: Any) -> int:
    *_, residual, factors, _, _ = rest
    if residual is not None and not sum_is_read():
        return 0
    return _moe(x, indices, *rest) + _adapted(indices, factors[:4])


@_formula(ops._mxfp4_moe_backward)
def _moe_backward(d_out: Tensor, x: Tensor, indices: Tensor, weights: Tensor, packed: list[Tensor], *rest: Any) -> int:
    """The gate and up product again, and two products for each factor or trained weight, and one for a frozen one."""
    (gate_up_blocks, _, _, down_blocks, _, _), (*_, factors, _) = packed, rest
    again = _routed(indices, gate_up_blocks) + _adapted(indices, factors[:2])
    trained = 2 * _adapted(indices, factors[:4]) + _adapted(indices, factors[4:])
    return again + _routed(indices, gate_up_blocks) + _routed(indices, down_blocks) + trained


@_formula(ops._linear_loss)
def _linear_loss(x: Tensor, weight: Tensor, *_: Any) -> int:
    return _products(x, weight)


@_formula(ops._linear_loss_backward)
def _linear_loss_backward(d_losses: Tensor, x: Tensor, weight: Tensor, targets: Any, lse: Any, trains: bool) -> int:
    """The logits again, x's gradient, and the weight's if it trains."""
    return (2 + trains) * _products(x, weight)
