"""Having the kernels for a call compiled side by side, before it launches them one after another."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..compile import kinds
from ..compile.graphs import Input
from ..compile.units import Bound
from ..hf.backbone import FULL, SLIDING
from ..ops.compiling import rehearsal
from ..ops.target import has_kernels
from ..state import State
from .batch import Batch, table_of
from .cache import adopt
from .call import Call
from .cover import UNIT
from .replay import bucket, can_replay

Shape = tuple[int, int]  # Rows and their length.


def _bound(module: Any, kind: kinds.Kind, *inputs: Tensor) -> Any:
    """Its weights are detached, so that no hook on them sees the rehearsal's gradients."""
    unit = vars(module).get(UNIT)
    if not isinstance(bound := unit and unit.bind(kind, module, tuple(map(Input.of, inputs))), Bound):
        return lambda x, *_: (x,)
    weights = (w.detach().requires_grad_() if isinstance(w, Tensor) and w.requires_grad else w for w in bound.weights)
    return replace(bound, weights=tuple(weights), recorders=[])


def _rehearse(backbone: Any, state: State, head: Any, like: Tensor, shape: Shape, cached: bool) -> None:
    config, (rows, length), tokens = backbone.config, shape, shape[0] * shape[1]
    hidden = like.new_zeros(*shape, config.hidden_size).requires_grad_(torch.is_grad_enabled())
    angles, windows = like.new_zeros(*shape, config.head_dim // 2), [None, config.sliding_window]
    cache = DynamicCache([(None, None), (None, None, torch.tensor(windows[1]))])
    layers = (
        adopt(cache, windows, (rows, config.num_key_value_heads, config.head_dim), like, length) if cached else None
    )
    batch = Batch(
        table_of(np.arange(rows), 0, np.full(rows, length)), length, layers or (), like, state.options.invariant
    )
    layer, call = (
        _bound(backbone.layers[0], kinds.LAYER, hidden, angles, angles),
        Call(backbone, state, shape, None, None, None),
    )
    for index, kind in enumerate((FULL, SLIDING)):
        if can_replay(tokens):
            attend = batch.paged(
                *batch.split(batch.uploaded(tokens), tokens)[:2], batch.form(tokens)[0], index, windows[index]
            )
        else:
            attend = batch.attend(index, windows[index]) if layers else call.attend(kind, None, 0, hidden, {})
        result = layer(hidden, angles, angles, attend)[0]
        result = _bound(backbone.norm, kinds.NORM, hidden)(result)[0]
        if result.requires_grad:
            result.backward(result.detach())
    if head is not None:
        _bound(head, kinds.HEAD, hidden)(hidden[:, -1:])


def warm_up(backbone: Any, state: State, like: Tensor, shapes: Iterable[Shape], cached: bool, head: Any = None) -> None:
    """The kernels change with the size only at powers of two, so each such range is rehearsed once."""
    done, grad = state.kept.setdefault("rehearsed", set()), torch.is_grad_enabled()
    keys = {
        ((rows * length - 1).bit_length(), min(length, 2), rows > 1, cached, grad): (rows, length)
        for rows, length in shapes
    }
    if keys.keys() <= done or not (like.is_cuda and has_kernels(like)):
        return
    one_thread = torch.autograd.set_multithreading_enabled(False)  # The backward must see that this is a rehearsal.
    with rehearsal(like.device), torch.random.fork_rng([like.device]), one_thread:
        for key in [key for key in keys if key not in done]:
            done.add(key)
            rows, length = keys[key]
            with contextlib.suppress(Exception):  # The real call reports what is wrong.
                _rehearse(backbone, state, head, like, (rows, bucket(length) if rows == 1 else length), cached)
