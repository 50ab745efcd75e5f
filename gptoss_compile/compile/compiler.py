"""Running a function of the model under Dynamo, with our passes as its backend.

The private names of Dynamo and Inductor that the package needs are used here.
"""

import functools
import hashlib
import re
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import nn
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._inductor import exc as inductor_errors
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .. import ops, passes
from ..diagnostics.dumps import Dump
from ..diagnostics.log import Compilation, Log, NotFusedError, first_line, logger, refuse_misses
from ..options import Options
from ..passes.experts import DENSE
from ..passes.fusion import Outcome, Pass
from ..passes.graph import read_sizes_from_tensors
from ..passes.pattern import fresh_copy

Lowering = Callable[[GraphModule, list[Any], Log], Callable[..., Any]]

NOT_EXACT = 'the expert weights are not exact MXFP4, so they stay dense (experts="mxfp4" would round them)'
MOST_GRAPHS = 64
LAYER = re.compile(r"layers\.\d+")
DYNAMO_SETTINGS = {
    "specialize_float": True,  # The passes read epsilon, scale, alpha and limit from the graph.
    "skip_nnmodule_hook_guards": False,  # Or hooks added after the first call would never fire.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # Router logits are collected by such a side effect.
    "optimize_ddp": False,  # It would cut the graph into pieces before the passes see it.
    "recompile_limit": MOST_GRAPHS,
}
INDUCTOR_DEVICES = ("cpu", "cuda", "xpu")
INDUCTOR_FAILURES = (
    inductor_errors.InductorError,
    inductor_errors.InvalidCxxCompiler,
    inductor_errors.TritonMissing,
    inductor_errors.GPUTooOldForTriton,
    # By torch's version, from the backward of stock's dense experts in any dtype but bf16.
    DataDependentOutputException,
    GuardOnDataDependentSymNode,
)
# Dynamo's settings, and the variable in which a compiled transformers model collects outputs, are process-wide.
_lock = threading.RLock()


@functools.cache
def _source_digest() -> str:
    """torch's compile caches see an op's name, but not its fake or its backward."""
    sources = sorted(Path(ops.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def inductor(module: GraphModule, inputs: list[Any], log: Log) -> Callable[..., Any]:
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    if any(x.device.type not in INDUCTOR_DEVICES for x in tensors):
        return module.forward
    try:
        tag = torch.compiler.config.cache_key_tag + _source_digest()
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return torch._dynamo.lookup_backend("inductor")(module, inputs)
    except INDUCTOR_FAILURES as error:
        if all(x.is_cpu for x in tensors) and not ops.cpu.is_built():  # That has named the common cause.
            return module.forward
        log.warn_once(f"Inductor failed, so the rewritten graph runs without it, more slowly: {first_line(error)}")
        return module.forward


class _Bound(Exception):
    """Carries a graph and its arguments out of Dynamo."""


def hand_back(module: GraphModule, *_: Any) -> Callable[..., Any]:
    """The lowering for `Compiled.bind`."""
    read_sizes_from_tensors(module)

    def stop(*arguments: Any) -> None:
        raise _Bound(module, list(arguments))

    return stop


class Backend:
    """Dynamo keeps its backends out of the garbage collector's sight, so this must not keep the model alive."""

    def __init__(
        self, kind: str, model: nn.Module | None, options: Options, log: Log, chosen: Sequence[Pass], lower: Lowering
    ) -> None:
        self.kind, self.options, self.log, self.passes, self.lower = kind, options, log, chosen, lower
        self.model = weakref.ref(model) if model is not None else lambda: None
        self.cause, self.started = "first call", time.perf_counter()
        self.__name__ = "gptoss"

    def guard_failed(self, failure: Any) -> None:
        self.cause = str(failure.reason).partition("#")[0].partition(": ")[2].strip()

    def _in_context(self, outcome: Outcome) -> Outcome:
        if outcome.reason == DENSE and self.options.experts != "dense":
            return replace(outcome, status="declined", reason=NOT_EXACT)
        return outcome

    def _paths(self) -> dict[int, str]:
        model = self.model()
        return {} if model is None else {id(parameter): name for name, parameter in model.named_parameters()}

    def _for_layer_of(self, weight: torch.Tensor, compilation: Compilation) -> Compilation:
        if not (layer := LAYER.search(self._paths().get(id(weight), ""))):
            return compilation
        outcomes = [replace(outcome, module=LAYER.sub(layer[0], outcome.module)) for outcome in compilation.outcomes]
        return replace(compilation, outcomes=outcomes)

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        paths, dump, log = self._paths(), Dump(self.kind, self.options.dump_dir), self.log
        outcomes = passes.rewrite(module, inputs, self.passes, self.options.disable, paths, dump.observe)
        compilation = Compilation(self.kind, self.cause, [self._in_context(outcome) for outcome in outcomes])
        dump.finish(compilation.outcomes)
        if self.options.strict:
            refuse_misses(compilation.outcomes)
        if self.lower is inductor:
            if paths and not outcomes:  # A scrap between two graph breaks.
                return module.forward
            logger.warning(f"gptoss_compile: compiling the {self.kind} ({self.cause})")
        lowered = self.lower(module, inputs, log)
        now = time.perf_counter()
        compilation.seconds, self.started, self.cause = now - self.started, now, "a graph break"
        log.compilations.append(compilation)

        weight = next((place for place, x in enumerate(inputs) if LAYER.search(paths.get(id(x), ""))), None)
        layers = {found[0] for outcome in outcomes if (found := LAYER.search(outcome.module))}
        by_weight: dict[int, Compilation] = {}

        def run(*arguments: Any) -> Any:
            if len(layers) != 1 or weight is None:
                log.ran[compilation] = None
            else:  # Between graph breaks, as under FSDP, one layer's graph also serves the layers that are like it.
                if (key := id(arguments[weight])) not in by_weight:
                    by_weight[key] = self._for_layer_of(arguments[weight], compilation)
                log.ran[by_weight[key]] = None
            return lowered(*arguments)

        return run


@contextmanager
def _settings() -> Iterator[None]:
    # Without duck sizing, a batch as large as the length does not tie the two together.
    shapes = torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with _lock, torch._dynamo.config.patch(DYNAMO_SETTINGS), shapes, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        yield


def mark_dynamic(tensor: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """Leave these sizes open. Dynamo raises if the code fixes one."""
    torch._dynamo.mark_dynamic(tensor, list(axes))
    return tensor


class Compiled:
    """`function` under Dynamo, with graphs of its own that go when this object does."""

    def __init__(self, function: Callable[..., Any], backend: Backend, whole: bool, dynamic: bool = True) -> None:
        self.backend = backend
        optimize = torch._dynamo.optimize(backend, nopython=whole, dynamic=dynamic, guard_fail_fn=backend.guard_failed)
        own = fresh_copy(function)
        self.function, self.code = optimize(own), own.__code__

    def __call__(self, *arguments: Any) -> Any:
        with _settings():
            self.backend.started = time.perf_counter()
            try:
                return self.function(*arguments)
            except torch._dynamo.exc.BackendCompilerFailed as failure:
                if isinstance(failure.inner_exception, NotFusedError):
                    raise failure.inner_exception from None
                raise
            except torch._dynamo.exc.Unsupported as failure:
                raise NotFusedError(f"the model does not trace as one graph: {first_line(failure)}") from failure
            except Exception:
                # When bad input stops a trace, Dynamo would skip the function for good, and compile only its pieces.
                set_code_exec_strategy(self.code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))
                raise

    def bind(self, *arguments: Any) -> tuple[GraphModule, list[Any]]:
        """The rewritten graph for these arguments, and what Dynamo would pass it. Nothing is computed."""
        try:
            self(*arguments)
        except _Bound as bound:
            return bound.args  # type: ignore[return-value]
        raise NotFusedError("Dynamo traced no graph: it is turned off, or has reached its limit of recompiles")
