"""CUDA graphs on a CPU, so that a stale graph fails there too.

As a real one does, a tape fixes every number and address that it saw, runs nothing while it is recorded, and cannot
read a value on the host. Attention finds the cache by the addresses in `kv_pointers`.
"""

import functools
import threading
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gptoss_compile.compile.modules import BoundGraph
from gptoss_compile.engine import kv_cache
from gptoss_compile.ops import cpu
from gptoss_compile.runtime.cuda_graphs import CudaGraphCache

KEYS_AT = {torch.ops.gptoss._paged_attention.default: 9, torch.ops.gptoss._store.default: 3}
recording = threading.local()
pools = weakref.WeakValueDictionary()


def with_cache(op, args, find):
    at = KEYS_AT.get(op, len(args))
    return args if at >= len(args) or args[at] is None else (*args[:at], *find(*args[at : at + 3]), *args[at + 2 :])


def fixed(values):
    return tree_map_only(torch.Tensor, lambda x: x.data, values)


def again(op, args, kwargs, recorded):
    args = with_cache(op, args, lambda _, __, kv_pointers: [pools[address] for address in kv_pointers.tolist()[:2]])
    with torch.inference_mode():
        for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
            if isinstance(old, torch.Tensor) and op is not torch.ops.gptoss._gradient_like.default:  # It has no values.
                old.copy_(new)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.in_op = [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a graph cannot read a value on the host")
        self.in_op = True
        harmless = with_cache(op, args, lambda keys, values, _: (keys.clone(), values.clone()))
        result = None if op is torch.ops.aten._foreach_copy_.default else op(*harmless, **kwargs or {})
        self.in_op = False
        if op is not torch.ops.aten.detach.default and not (
            op.is_view and torch._C._is_alias_of(tree_leaves(result)[0], args[0])
        ):  # `to` may copy.
            self.steps.append(functools.partial(again, op, *fixed((args, kwargs or {}, result))))
        return result

    def replay(self):
        for step in self.steps:
            step()


def install(monkeypatch):
    def capture(_, body):
        with Tape() as tape, mock.patch.object(recording, "tape", tape, create=True):
            body()
        return tape.replay

    def run_cpp(*arguments, run=cpu.run):
        run(*arguments)
        if (tape := getattr(recording, "tape", None)) and not tape.in_op:
            tape.steps.append(functools.partial(run, *fixed(arguments)))

    def kv_pointers_of(*halves, stock=kv_cache.kv_pointers_of):
        pools.update({half.data_ptr(): half for half in halves})
        return stock(*halves)

    monkeypatch.setattr(cpu, "run", run_cpp)
    monkeypatch.setattr(CudaGraphCache, "capture", capture)
    monkeypatch.setattr(BoundGraph, "can_capture", lambda bound, _: not bound.trace.mode.autocast)
    monkeypatch.setattr(kv_cache, "kv_pointers_of", kv_pointers_of)
