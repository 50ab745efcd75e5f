"""Having the kernels for a call compiled side by side, before it launches them one after another."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compile import kinds
from ..compile.modules import compiled_of
from ..compile.tracing import Input
from ..engine.batch import Batch, table_of, upload
from ..engine.kv_cache import KVCache
from ..engine.sequence import Sequence
from ..log import Fallback
from ..ops.attention.table import NEVER
from ..ops.compiling import rehearsal
from ..ops.target import has_kernels
from .cuda_graphs import bucket, can_replay

if TYPE_CHECKING:
    from ..hf.backbone import Backbone

Shape = tuple[int, int]  # Rows and their length.


def _bound(module: nn.Module, kind: kinds.Kind, *inputs: Tensor) -> Callable[..., list[Tensor]]:
    """Its weights are detached, so that no hook on them sees the rehearsal's gradients."""
    with contextlib.suppress(Fallback):
        if compiled := compiled_of(module):
            bound = copy.copy(compiled.bind(kind, module, tuple(map(Input.of, inputs))))
            weights: Any = bound.weights
            bound.weights = tuple(w.detach().requires_grad_() if getattr(w, "requires_grad", 0) else w for w in weights)
            return bound
    return lambda x, *_, **__: [x]


def _attends(backbone: "Backbone", like: Tensor, shape: Shape, is_cached: bool) -> Iterable[Callable[..., Tensor]]:
    (rows, length), tokens, windows = shape, shape[0] * shape[1], tuple(backbone.window_of.values())
    if is_cached:
        cache, work = KVCache(backbone.layout(like)._replace(windows=windows)), [(Sequence([]), length)] * rows
        cache.allocate(*work[0])
        batch = Batch.over(cache, work, backbone.invariant)
    else:
        table = table_of(np.arange(rows) * length, 0, np.full(rows, length), 0, NEVER)
        batch = Batch(table, length, like.device, backbone.invariant)
    for index, window in enumerate(windows):
        if can_replay(tokens, like.device):
            tables = batch.split(upload(batch.numbers(tokens), like.device), tokens)
            yield batch.paged(tables, batch.length_in(tokens), index, window)
        elif is_cached or backbone.invariant:
            yield batch.attend(index, window)
        else:
            yield lambda *x, window=window: torch.ops.gptoss.sink_attention.default(*x, True, window)


def _rehearse(backbone: "Backbone", head: nn.Module | None, like: Tensor, shape: Shape, is_cached: bool) -> None:
    hidden = like.new_zeros(*shape, like.shape[-1]).requires_grad_(torch.is_grad_enabled())
    angles = like.new_zeros(*shape, backbone.kv_shape[1] // 2)
    layer, norm = (
        _bound(backbone.layers[0], kinds.LAYER, hidden, angles, angles),
        _bound(backbone.module.norm, kinds.NORM, hidden),
    )
    for attend in _attends(backbone, like, shape, is_cached):
        if (result := norm(layer(hidden, angles, angles, attend=attend)[0])[0]).requires_grad:
            result.backward(result.detach())
    if head is not None:
        _bound(head, kinds.HEAD, hidden)(hidden[:, -1:])


def precompile(
    backbone: "Backbone", like: Tensor, shapes: Iterable[Shape], is_cached: bool, head: nn.Module | None = None
) -> None:
    """The kernels change with the size only at powers of two, so each such range is rehearsed once."""
    done, grad = backbone.state.kept.rehearsed, torch.is_grad_enabled()
    keys = {((rows * n - 1).bit_length(), min(n, 2), rows > 1, is_cached, grad): (rows, n) for rows, n in shapes}
    if keys.keys() <= done or not (like.is_cuda and has_kernels(like)):
        return
    one_thread = torch.autograd.set_multithreading_enabled(False)  # The backward must see that this is a rehearsal.
    with rehearsal(like.device), torch.random.fork_rng([like.device]), one_thread:
        for key in [key for key in keys if key not in done]:
            done.add(key)
            rows, length = keys[key]
            with contextlib.suppress(Exception):  # The real call reports what is wrong.
                _rehearse(backbone, head, like, (rows, bucket(length) if rows == 1 else length), is_cached)
