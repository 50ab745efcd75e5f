"""CUDA graphs on a CPU, so that a stale graph fails there too.

As a real one does, a tape fixes every number and address that it saw, runs nothing while it is recorded, and cannot
read a value on the host. Attention finds the cache by the addresses in `where`.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gptoss_compile.compile.units import Bound
from gptoss_compile.runtime import cache
from gptoss_compile.runtime.replay import Replays

KEYS_AT = {torch.ops.gptoss._paged_attention.default: 9, torch.ops.gptoss._store.default: 3}
pools = weakref.WeakValueDictionary()


def with_cache(op, args, find):
    at = KEYS_AT.get(op, len(args))
    return args if at >= len(args) or args[at] is None else (*args[:at], *find(*args[at : at + 3]), *args[at + 2 :])


class Tape(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.made = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value on the host"
        result = op(*with_cache(op, args, lambda keys, values, _: (keys.clone(), values.clone())), **kwargs or {})
        fixed = tree_map_only(torch.Tensor, lambda x: x if id(x) in self.made else x.detach(), (args, kwargs or {}))
        self.made |= {id(x): x for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        self.calls.append((op, fixed, tree_leaves(result)))
        return result

    def replay(self):
        Tape.replays += 1
        fresh = {}

        def current(x):
            return fresh.get(id(x), x)

        for op, fixed, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, current, fixed)
            args = with_cache(op, args, lambda _, __, where: pools[int(where[0])].flatten(2, 3).unbind())
            fresh.update(zip(map(id, recorded), tree_leaves(op(*args, **kwargs)), strict=True))


def install(monkeypatch):
    def capture(_, body):
        with Tape() as tape:
            body()
        return tape.replay

    def place(layer, pool, stock=cache.Resident.place):
        pools[pool.data_ptr()] = pool
        stock(layer, pool)

    monkeypatch.setattr(Replays, "capture", capture)
    monkeypatch.setattr(Bound, "capturable", property(lambda bound: not bound.autocasts))
    monkeypatch.setattr(cache.Resident, "place", place)
    monkeypatch.setattr(cache, "uses_rings", lambda like: True)
