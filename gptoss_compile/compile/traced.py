"""Our rewritten graphs inside someone else's trace: `torch.compile` with any backend, or `torch.export`.

Their tracer cannot follow the code that traces and checks a module. So that code runs outside their trace, and they
follow only its result. Dynamo's private names for that are used here.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardManagerType, install_guard
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables import torch_function as function_modes
from torch._higher_order_ops.utils import setup_compilation_env
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from ..hf import user_code
from ..log import Fallback, NotFusedError, require
from ..ops.packed import Packed
from ..passes import MAIN_PASSES, stock
from ..passes.pattern import outside_any_trace
from ..passes.rope import Rope
from . import kinds
from .canonical import canonical_copy, describe, own_weights, weights_of
from .guard import Guard, autocast_dtype
from .modules import Attend, CompiledModule, compiled_of, with_axes
from .reads import Reads
from .splitting import Cuts
from .traces import trace_for
from .tracing import Input, Mode

Result = TypeVar("Result")
# The other passes serve a few tokens, and would hide the public ops. An exported program has no Inductor to fuse RoPE.
PASSES = (*MAIN_PASSES, Rope())
CHANGED = "a module runs as stock, because the compiled code itself changes it. Make that change before the call"
INVARIANT = "invariant=True cannot be kept under torch.compile or torch.export"


@contextlib.contextmanager
def _not_exporting() -> Iterator[None]:
    """While export's flags are up, Dynamo gives a graph no inputs for its sizes."""
    compiler: Any = torch.compiler

    def switch(on: bool) -> None:
        if hasattr(compiler, "_is_exporting_flag"):  # torch 2.11
            compiler._is_exporting_flag = compiler._is_compiling_flag = on
        elif on:
            compiler._STASH_OBJ_IN_TLS(compiler._IS_EXPORTING, True)
        else:
            compiler._REMOVE_OBJ_FROM_TLS(compiler._IS_EXPORTING)

    switch(False)
    try:
        yield
    finally:
        switch(True)


@contextlib.contextmanager
def _outside() -> Iterator[None]:
    """With none of the tracer's modes, patches and settings, since our own traces are shared with every route."""
    config: Any = torch._dynamo.config
    theirs = function_modes.torch_function_mode_stack_state_mgr
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, theirs, "stack", theirs.stack)  # A nested trace empties it.
        for context in (outside_any_trace, setup_compilation_env, _disable_current_modes):
            stack.enter_context(context())
        if torch.compiler.is_exporting():
            stack.enter_context(_not_exporting())
        stack.enter_context(function_modes.TorchFunctionModeStackStateManager())
        stack.enter_context(torch.fx._symbolic_trace._maybe_revert_all_patches())
        changed = [name for name, value in config._get_dict(skip_default=True).items() if type(value) is bool]
        with config.patch({name: config._config[name].default for name in changed}):
            yield


def _is_changed_in_trace(tx: Any, module: nn.Module) -> bool:
    """Dynamo defers what traced code does to an object, such as switching an adapter off, until the graph has run."""
    effects = tx.output.side_effects
    inner = [value for each in module.modules() for value in (each, vars(each), *vars(each).values())]
    return any(value in effects and effects.is_modified(effects[value]) for value in inner)


def _decide_in_dynamo(context: ComptimeContext) -> None:
    tx: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    subject, watch, decide, inputs, settings = (
        tx.symbolic_locals[name].realize() for name in ("subject", "watch", "decide", "inputs", "settings")
    )
    real, watched, function = getattr(subject, "value", None), watch.get_function(), decide.get_function()
    constants = settings.as_python_constant()
    if subject.source is None or (isinstance(real, nn.Module) and _is_changed_in_trace(tx, real)):
        if isinstance(real, nn.Module):
            warnings.warn(f"gptoss_compile: {CHANGED}", stacklevel=1)
        return
    examples = [each.realize().as_proxy().node.meta["example_value"] for each in inputs.items]
    likes = tuple(like._replace(width=int(like.width)) for like in map(Input.of, examples))
    reads: list[Reads] = []

    def state(now: object) -> object:
        return watched(now), [(each.hold(), each.foreign) for each in reads]

    with _outside():
        result = function(real, likes, reads, *constants)
        seen = state(real)

    def guard(builder: Any, made: Any) -> None:
        manager, reason = builder.get_guard_manager(made), f"gptoss_compile: {made.name} has not changed"
        manager.add_lambda_guard(lambda now: state(now) == seen, [reason], None)
        # Without an accessor that it cannot see through, Dynamo may skip that while the dictionaries it knows hold.
        manager.lambda_manager(lambda _: None, made.name, None, GuardManagerType.GUARD_MANAGER)

    install_guard(subject.source.make_guard(guard))
    tx.symbolic_locals["result"] = VariableTracker.build(tx, result)


@torch.compiler.disable
def _decide_directly(subject: Any, decide: Callable[..., Result], inputs: Sequence[Tensor], *settings: Any) -> Result:
    with _outside():
        return decide(subject, tuple(map(Input.of, inputs)), [], *settings)


def decided(
    subject: Any,
    watch: Callable[[Any], object],
    decide: Callable[..., Result],
    inputs: tuple[Tensor, ...] = (),
    settings: tuple[str | bool, ...] = (),
) -> Result | None:
    """`decide(subject, the inputs' Input, reads, *settings)`, as a constant of the trace.

    Dynamo traces again whenever `watch(subject)` differs, or the code changes whose `Reads` were put into `reads`.
    The result is None if the traced code itself made or changed the subject.
    """
    if not torch.compiler.is_dynamo_compiling():  # Non-strict export, or a frame that Dynamo gave up on.
        return _decide_directly(subject, decide, inputs, *settings)
    result = None
    comptime(_decide_in_dynamo)
    return result


def _restart(context: ComptimeContext) -> None:
    context._i_will_not_complain_if_bc_breaks_InstructionTranslator().speculation_log.clear()
    raise torch._dynamo.exc.RestartAnalysis


def trace_again() -> None:
    """For when a decision has changed something that Dynamo may have read."""
    comptime(_restart)


class Facts(NamedTuple):
    """All that a module's graph and its arguments depend on, beside its inputs and the code that it reads."""

    obstacle: str
    description: dict[str, object]
    weights: tuple[tuple[str, ...] | float, ...]  # The attributes that lead to each, or a LoRA scaling.
    hooked: tuple[bool, ...]  # Dynamo has no guard of its own against a module's first hook.
    options: object


def _facts(module: nn.Module, compiled: CompiledModule) -> Facts:
    named = dict(module.named_modules(remove_duplicate=False))
    hooked, options = tuple(map(user_code.has_hooks, named.values())), compiled.state.options
    if obstacle := user_code.inside(module) or stock.unknown_implementation(module):
        return Facts(obstacle, {}, (), hooked, options)
    paths = {
        id(weight): tuple(f"{path}.{name}".lstrip(".").split("."))
        for path, each in named.items()
        for name, weight in own_weights(each).items()
    }
    copy = canonical_copy(module)
    weights = tuple(paths[id(x)] if isinstance(x, Tensor) else x for x in weights_of(copy).values())
    return Facts("", describe(copy), weights, hooked, options)


def watch(module: nn.Module) -> object:
    """It runs before each call of the user's compiled function, and so takes microseconds while nothing changes."""
    if not (compiled := compiled_of(module)):
        return None
    if not (compiled.watched and compiled.watched[0].modules[0] is module and compiled.watched[0].holds()):
        modules = [*module.modules()]
        compiled.watched = Guard(modules, modules), _facts(module, compiled)
    return compiled.watched[1], any(user_code.GLOBAL_HOOKS)


def _graph(
    module: nn.Module,
    compiled: CompiledModule,
    kind: kinds.Kind,
    inputs: tuple[Input, ...],
    reads: list[Reads],
    routers: bool,
) -> Any:
    """Raises `Fallback`."""
    facts, options = _facts(module, compiled), compiled.state.options
    require(not (module._modules and any(user_code.GLOBAL_HOOKS)), "there are global module hooks")
    require(not facts.obstacle, facts.obstacle)
    trains_packed = any(isinstance(x, Packed) and x.requires_grad for x in module.parameters())
    mode = Mode(inputs, autocast_dtype(inputs[0].device), torch.is_grad_enabled() and trains_packed)
    trace = trace_for(kind, module, facts.description, mode, options)
    reads.append(trace.reads)
    if (graph := trace.graph) is None or trace.reads.foreign:
        raise Fallback(trace.reads.foreign or trace.obstacle)
    edges = [len(graph.edges) - 1, *([graph.place(kinds.ROUTER_PATH, True)] if routers else [])]
    cuts = Cuts(read=frozenset(edges[1:]))
    segment = trace.segment(0, edges[0], cuts, None if kind is kinds.LOSS else PASSES)
    outcomes = compiled.own(kind, segment.outcomes)
    compiled.state.log.add(trace.number, trace.seconds, kind.name, compiled.path, facts.description | mode._asdict())
    compiled.state.log.ran["loss" if kind is kinds.LOSS else compiled.path] = outcomes
    values = [value for edge in edges for value in graph.values(edge, cuts)]
    results = tuple((segment.writes.index(value.source), value.dim) for value in values)
    return cast(Any, segment.run).__self__, facts.weights, tuple(map(graph.inputs.index, segment.reads)), results


def _decide(module: nn.Module, inputs: tuple[Input, ...], reads: list[Reads], name: str, routers: bool) -> Any:
    if not (compiled := compiled_of(module)):
        return None
    if compiled.state.options.invariant:
        raise NotFusedError(INVARIANT)
    kind = kinds.BY_NAME[name]
    try:
        return _graph(module, compiled, kind, inputs, reads, routers)
    except Fallback as reason:
        compiled.runs_as_python(str(reason), exact=kind in (kinds.LAYER, kinds.MLP, kinds.ATTENTION))
        return None


def _run(
    graph: GraphModule, weights: list[Any], reads: Any, results: Any, *inputs: Tensor, attend: Attend | None = None
) -> list[Tensor]:
    shape = inputs[0].shape[:-1]
    written = graph(*weights, *[inputs[place] for place in reads], shape, attend, None)
    return [with_axes(written[place], dim, shape) for place, dim in results]


def graph_of(
    module: nn.Module, kind: kinds.Kind, inputs: tuple[Tensor, ...], routers: bool = False
) -> Callable[..., list[Tensor]] | None:
    """The module as a function of such inputs and of `attend`, or None if it must run as Python.

    With `routers`, a layer's results go on with those of its router.
    """
    if not (found := decided(module, watch, _decide, inputs, (kind.name, routers))):
        return None
    graph, paths, reads, results = found
    weights = [path if isinstance(path, float) else functools.reduce(getattr, path, module) for path in paths]
    return functools.partial(_run, graph, weights, reads, results)
