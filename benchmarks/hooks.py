"""Looking inside the model while it runs: forward hooks, and nnsight."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import timed
from .harness import Figures, Run, Skip, peak_memory, timings

PARTS = {"layer": "", "router": "mlp.router", "MLP": "mlp", "attention": "self_attn"}


@contextlib.contextmanager
def _hooked(modules: list[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        yield


def _decode(model: Any, modules: list[nn.Module], hook: Callable[..., Any], *decoding: Any) -> Figures:
    with _hooked(modules, hook):
        return timed.decode(model, *decoding)


def _forward(model: Any, modules: list[nn.Module], hook: Callable[..., Any], ids: Tensor) -> Figures:
    with _hooked(modules, hook):
        model(ids)
        with peak_memory(ids.device) as peak:
            times = timings(lambda: model(ids), ids.device)
    return {"tok/s": [ids.numel() / seconds for seconds in times]} | peak


def _nnsight(model: Any, long: Tensor, short: Tensor, count: int) -> Figures:
    """Each layer's last hidden state is saved. nnsight's wrappers stay, so they go on a copy of the modules."""
    try:
        import nnsight
    except ImportError:
        raise Skip("needs nnsight") from None
    wrapped = nnsight.NNsight(twin := copy.deepcopy(model, {id(x): x for x in model.parameters()}))

    def trace() -> None:
        with wrapped.trace(long):
            for layer in wrapped.model.layers:
                layer.output[:, -1].clone().save()

    trace()
    with peak_memory(long.device) as peak:
        speeds = [long.numel() / seconds for seconds in timings(trace, long.device)]
    return {"traced tok/s": speeds, "generated tok/s": timed.decode(twin, short, count)["tok/s"]} | peak


def measure(run: Run) -> None:
    model, seen = timed.built(run), {}
    layers, direction = list(model.model.layers), torch.randn_like(model.model.norm.weight) / 8
    sites = {f"every {name}": [layer.get_submodule(path) for layer in layers] for name, path in PARTS.items()}
    sites["all four"] = [module for modules in sites.values() for module in modules]

    def steer(layer: nn.Module, inputs: Any, hidden: Tensor) -> Tensor:
        return hidden + direction

    def read(module: nn.Module, inputs: Any, output: Any) -> None:
        seen[module] = (output[0] if isinstance(output, tuple) else output)[..., -1, :].clone()

    for contender in timed.contenders(run, model):
        both = timed.prompts(model, 1, timed.PROMPT), timed.new_tokens(run, contender)
        run.measure("steering hook on one layer", contender, _decode, model, [layers[len(layers) // 2]], steer, *both)
        for name, modules in sites.items():
            run.measure(f"reading hook on {name}", contender, _decode, model, modules, read, *both)
        ids, case = timed.prompts(model, 1, 128 if run.quick else 4096), "forward with a hook on every attention"
        run.measure(case, contender, _forward, model, sites["every attention"], read, ids)
        run.measure("nnsight", contender, _nnsight, model, ids, both[0], timed.STOCK_NEW_TOKENS)
