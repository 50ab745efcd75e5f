"""One expert layer of gpt-oss's width."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from gptoss_compile.ops.moe import reference
from gptoss_compile.ops.moe.reference import Experts, Projection

from . import models
from .expert_peers import PEERS, Layer
from .harness import OURS, Calls, Run, relative_error, require_cuda

WIDTH, TOP_K = 2880, 4
TOKENS = (1, 8, 16, 64, 512, 4096, 16384)
CHECKED = 32  # Tokens.
ROUTINGS = {"even": 0, "skewed": models.SKEW, "very skewed": 1.5}


def layer(count: int, device: torch.device) -> Experts:
    def projection(n: int, gain: float) -> Projection:
        weight = models.packed(count, n, WIDTH, gain, torch.bfloat16, device)
        return Projection(weight.blocks, weight.scales, torch.randn(count, n, device=device).bfloat16() / 8)

    return Experts(projection(2 * WIDTH, models.GAINS["gate_up_proj"]), projection(WIDTH, 1), 1.702, 7.0)


def routed(tokens: int, count: int, skew: float, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    best, indices = (torch.randn(tokens, count, device=device) + skew * torch.randn(count, device=device)).topk(TOP_K)
    return torch.randn(tokens, WIDTH, device=device).bfloat16(), indices, best.softmax(-1).bfloat16()


def whole_op(experts: Experts) -> Layer:
    return lambda *inputs: lambda: torch.ops.gptoss.mxfp4_moe(*inputs, *experts.gate_up, *experts.down, *experts[2:])


def tables_given(experts: Experts) -> Layer:
    """The peers' share of the work: all but a kernel that groups the routes by expert, where there is one."""
    require_cuda(experts.down.bias.device)
    from gptoss_compile.ops.moe import kernels

    def bind(x: Tensor, indices: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        routes = kernels.plan(x, indices, experts, indices.numel() / len(experts.down.bias))
        return lambda: kernels.run(x, indices, weights, experts, routes)

    return bind


CONTENDERS = {OURS: tables_given, f"{OURS}, with sorting": whole_op, **PEERS}


def _measure(run: Run, count: int) -> None:
    layers = [layer(count, run.device) for _ in range(1 if run.quick else 2)]
    loaded = functools.cache(lambda name: [CONTENDERS[name](experts) for experts in layers])
    for (kind, skew), tokens in itertools.product(ROUTINGS.items(), TOKENS[:2] if run.quick else TOKENS):
        inputs = [routed(tokens, count, skew, run.device) for _ in range(16 if tokens <= 64 and not run.quick else 2)]
        x, *routing = (tensor[:CHECKED] for tensor in inputs[0])
        exact = reference.reference(x.float(), *routing, layers[0])  # type: ignore[call-arg]
        hit = sum(len(indices.unique()) for _, indices, _ in inputs) / len(inputs)

        def calls(name: str, inputs: list[tuple[Tensor, Tensor, Tensor]] = inputs) -> Calls:
            return [bind(*data) for bind, data in zip(itertools.cycle(loaded(name)), inputs)]

        case = f"{count} experts, {kind}, {tokens} tokens"
        run.compare(
            case,
            {name: functools.partial(calls, name) for name in CONTENDERS},
            lambda _, result, exact=exact: relative_error(result[:CHECKED], exact),  # type: ignore[misc]
            lambda times, hit=hit: {"µs": [t * 1e6 for t in times], "experts hit": hit},  # type: ignore[misc]
        )
        best = min(PEERS, key=lambda name, case=case: run.found(case, name, "µs") or math.inf)  # type: ignore[misc]
        run.ratio(f"{case}: time over ours", "µs", (case, best), (case, OURS))


def measure(run: Run) -> None:
    for count in (32,) if run.quick else (32, 128):
        _measure(run, count)
