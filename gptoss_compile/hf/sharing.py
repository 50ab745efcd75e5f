"""A forward whose rows begin alike, as in GRPO's groups, DPO's pairs and multiple-choice scoring.

Everything but attention works token by token, so it runs on the distinct tokens alone, as one row. Attention gets each
row's keys back by a gather, and so do the results. Autograd then sums the rows' gradients.
"""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssDecoderLayer

from ..compile import kinds
from ..compile.modules import compiled_of
from ..compile.reads import StockCode
from ..compile.tracing import Input
from ..engine.batch import Batch, table_of, upload
from ..engine.sequence import Numbers
from ..log import Fallback, require
from ..ops.attention import mask as masking
from ..ops.attention.table import ROW, ranges
from ..runtime.cuda_graphs import can_replay
from . import user_code
from .context import Call, PaddedCall
from .recording import guard_gradient

if TYPE_CHECKING:
    from .backbone import Backbone

EMBEDDING = StockCode((torch.nn.Embedding, "forward"))
LEAST_SHARE = 1 / 8  # Of the tokens. Saving fewer would not pay for the gathers.
WORTH_A_GRAPH = {False: 512, True: 2048}  # Tokens saved that make up for a CUDA graph, without and with gradients.


class SharedCall(Call):
    """The rows are taken in sorted `order`, and each brings its tokens from where it `parts` from the last."""

    def __init__(self, rows: PaddedCall, order: Numbers, parts: Numbers, device: torch.device) -> None:
        (count, length), counts = rows.shape, rows.shape[1] - parts
        super().__init__(rows.backbone, (1, int(counts.sum())))
        origin, stop = (np.broadcast_to(x, count)[order] for x in (rows.origin, rows.stop))
        self.rows, self.table = rows.shape, table_of(np.arange(count) * length, parts, counts, origin, stop)
        is_own = np.arange(length) >= parts[:, None]
        places = np.maximum.accumulate(np.where(is_own, is_own.cumsum().reshape(count, length) - 1, 0))
        own = (order[:, None] * length + np.arange(length))[is_own]
        # Each distinct token's place in the rows, and each of the rows' among the distinct, sorted and as given.
        self.own, self.sorted, self.given = (upload(x.ravel(), device) for x in (own, places, places[order.argsort()]))
        self.masking = functools.cache(self._masking)  # type: ignore[method-assign, assignment]

    def key_count(self, kind: str) -> int:
        return len(self.sorted)

    def _masking(self, kind: str, device: torch.device) -> masking.Mask:
        table = torch.from_numpy(self.table)
        bounds = torch.stack(ranges(table, self.backbone.window_of[kind])) + table[:, ROW]
        return masking.Mask(False, None, *upload(bounds[:, None].numpy(), device))

    def alone(self, like: Tensor) -> Batch:
        return Batch(self.table, 0, like.device, self.backbone.invariant)

    def for_cache(self, x: Tensor) -> Tensor:
        return x[0].index_select(1, self.given).unflatten(1, self.rows).transpose(0, 1)

    def for_attention(self, cached: Tensor, new: Tensor) -> Tensor:
        return _gathered(new.transpose(1, 2)[0], self.sorted)[None].transpose(1, 2)

    def distinct(self, x: Tensor) -> Tensor:
        return x.expand(self.rows).flatten()[self.own][None]

    def as_rows(self, outputs: Any) -> Any:
        def states(x: Tensor | None) -> Tensor | None:
            return x if x is None else _gathered(x[0], self.given).unflatten(0, self.rows)

        outputs["last_hidden_state"] = result = states(outputs.last_hidden_state)
        if outputs.hidden_states:
            outputs["hidden_states"] = tuple(map(states, outputs.hidden_states))
        if outputs.router_logits:
            outputs["router_logits"] = tuple(
                guard_gradient(_gathered(x, self.given), result) for x in outputs.router_logits
            )
        return outputs


def _gathered(x: Tensor, places: Tensor) -> Tensor:
    """The gradients of a token's copies are summed in fp32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32)) if x.requires_grad else x
    return wide.index_select(0, places).to(x.dtype)


def _require_alike(backbone: "Backbone", like: Tensor) -> None:
    """Raises `Fallback` if rows could differ although their tokens do not, or if user code would see them."""
    module, hidden = backbone.module, Input.hidden(like)
    require(backbone.rotary and backbone.is_stack and not any(user_code.GLOBAL_HOOKS), "user code")
    require(
        not any(user_code.around(x) or user_code.inside(x) for x in (module.embed_tokens, module.norm)), "user code"
    )
    EMBEDDING.check()
    angles = hidden._replace(width=backbone.kv_shape[1] // 2)
    for layer in backbone.layers:
        if not (type(layer) is GptOssDecoderLayer and (compiled := compiled_of(layer))) or user_code.around(layer):
            raise Fallback("user code")
        require(not compiled.bind(kinds.LAYER, layer, (hidden, angles, angles)).drops_out, "dropout")
        require(not compiled.found.has_hooked_parts, "user code")


def shared_call(rows: PaddedCall, named: dict[str, Any], like: Tensor) -> SharedCall | None:
    """None unless sharing pays, and gives what stock gives."""
    (count, length), ids, positions = rows.shape, named.get("input_ids"), named.get("position_ids")
    tokens, config, grad = count * length, rows.backbone.module.config, torch.is_grad_enabled()
    least = max(tokens * LEAST_SHARE, WORTH_A_GRAPH[grad] if like.is_cuda and can_replay(tokens, like.device) else 0)
    if tokens - length < least or rows.past or rows.holes is not None or rows.documents is not None or ids is None:
        return None
    if positions is not None and not (isinstance(positions, Tensor) and positions.shape in (rows.shape, (1, length))):
        return None
    # A row's own gradient for a hidden state is not to be had from the sum.
    if any(named.get(name, getattr(config, name)) for name in ("output_attentions", *["output_hidden_states"] * grad)):
        return None
    column = np.arange(length)
    is_real = (column >= np.reshape(rows.origin, (-1, 1))) & (column < np.reshape(rows.stop, (-1, 1)))
    facts = ids.cpu().numpy(), is_real, 0 if positions is None else positions.detach().double().cpu().numpy()
    keys = np.stack(np.broadcast_arrays(*facts), 2).astype(np.float64)
    order = np.array(sorted(range(count), key=lambda row: keys[row].tobytes()))
    parts = np.append(0, (keys[order[1:]] == keys[order[:-1]]).all(2).cumprod(1).sum(1))
    if parts.sum() < least:
        return None
    try:
        _require_alike(rows.backbone, like)
    except Fallback:
        return None
    return SharedCall(rows, order, parts, ids.device)
