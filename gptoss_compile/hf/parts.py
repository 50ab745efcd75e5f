"""The forwards of a layer's parts, for when they are really called, and of the last norm and the head."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from ..compile import kinds
from ..compile.guard import active_mode
from ..compile.modules import BoundGraph, CompiledModule, compiled_of
from ..compile.reads import Reads, StockCode
from ..compile.tracing import Input
from ..log import Fallback, NotFusedError, require
from ..passes import DISABLED, pattern
from ..passes import attention as attention_pass
from ..passes.fusion import Outcome
from ..passes.graph import plain_path
from ..passes.stock import ATTENTION_IMPLEMENTATION, is_plain_attention
from ..state import State
from . import adapters, patching, traced
from .attention import ARGUMENTS, CACHE_NAMES, OTHER_ARGUMENTS, Attention, are_plain, inputs_of
from .cover import come_back_beneath, compiled_to_run, cover, require_plain
from .masks import Mask, call_of
from .patching import Method, replacement
from .recording import Recording
from .views import IMPLEMENTATION, ConfigView, real_config, view_of

KINDS: dict[type, kinds.Kind] = {
    gpt_oss.GptOssAttention: kinds.ATTENTION,
    gpt_oss.GptOssMLP: kinds.MLP,
    gpt_oss.GptOssTopKRouter: kinds.ROUTER,
    gpt_oss.GptOssExperts: kinds.EXPERTS,
    gpt_oss.GptOssRMSNorm: kinds.NORM,
    nn.Linear: kinds.HEAD,
}
SETTINGS = {kinds.ATTENTION: "_attn_implementation", kinds.EXPERTS: "_experts_implementation"}
STOCK_ATTENTION = StockCode((gpt_oss, "eager_attention_forward"), (gpt_oss, "repeat_kv"))


def cover_parts(root: nn.Module, state: State, path: str) -> None:
    """Again whenever they are needed, since peft and users add and replace modules at any time."""
    for name, child in root.named_children():
        inner, kind = plain_path(f"{path}.{name}"), KINDS.get(type(adapters.base_of(child)), kinds.HEAD)
        if kind is not kinds.HEAD:
            cover(child, state, inner, "attention.forward" if kind is kinds.ATTENTION else "part.forward")
        if kind in SETTINGS and "config" in vars(child) and patching.beneath(child, "forward"):
            come_back_beneath(child, SETTINGS[kind])
        cover_parts(child, state, inner)


def cover_end(module: nn.Module | None, state: State, path: str, kind: type) -> None:
    if module is not None and type(adapters.base_of(module)) is kind:
        cover(module, state, path, "part.forward")
    elif module is not None and state.options.invariant:
        raise NotFusedError(f"invariant=True cannot be kept: {path} is a {type(module).__name__}")


def _kind_of(module: nn.Module) -> kinds.Kind:
    """peft makes a subclass while it parametrizes a weight."""
    classes = type(adapters.base_of(module)).__mro__
    return KINDS.get(classes[0]) or next((KINDS[each] for each in classes if each in KINDS), kinds.HEAD)


def _traced(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind = _kind_of(module)
    fits = not kwargs and len(args) == (3 if kind is kinds.EXPERTS else 1)
    return traced.part_result(module, kind, args) if fits else None


def bind(module: nn.Module, compiled: CompiledModule, inputs: tuple[Input, ...]) -> BoundGraph:
    """The graph of a part that is about to run. Raises `Fallback`."""
    require(len(inputs) == (3 if (kind := _kind_of(module)) is kinds.EXPERTS else 1), OTHER_ARGUMENTS)
    bound = compiled.bind(kind, module, inputs)
    compiled.state.log.ran[compiled.path] = bound.outcomes
    return bound


def _fused(module: nn.Module, compiled: CompiledModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    require(not kwargs and are_plain(*args), OTHER_ARGUMENTS)
    results = bind(module, compiled, tuple(map(Input.of, args)))(*args)
    return tuple(results) if len(results) > 1 else results[0]


def _runs_as_python(module: nn.Module, compiled: CompiledModule, reason: Fallback, exact: bool) -> None:
    compiled.runs_as_python(str(reason), exact)
    cover_parts(module, compiled.state, compiled.path)


@replacement("part.forward")
def forward(module: nn.Module, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """Behind each part that takes tensors alone."""
    if torch.compiler.is_compiling():
        result = _traced(module, args, kwargs) if patching.is_inherited(module, stock) else None
        return stock(*args, **kwargs) if result is None else result
    if compiled := compiled_to_run(module):
        try:
            require_plain(module, stock)
            return _fused(module, compiled, args, kwargs)
        except Fallback as reason:
            comes_back = isinstance(vars(module).get("config"), ConfigView)
            _runs_as_python(module, compiled, reason, comes_back or _kind_of(module) is kinds.MLP)
    return stock(*args, **kwargs)


def _experts(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    if torch.compiler.is_compiling() and (result := _traced(module, args, kwargs)) is not None:
        return result
    if compiled := compiled_to_run(module):
        try:
            require(not (mode := active_mode()), mode)
            return _fused(module, compiled, args, kwargs)
        except Fallback as reason:
            compiled.runs_as_python(str(reason), exact=False)
    chosen = real_config(module)._experts_implementation
    return ALL_EXPERTS_FUNCTIONS.get_interface(chosen, type(module).forward.__wrapped__)(module, *args, **kwargs)


def _require_known_function(module: Any, compiled: CompiledModule, like: Tensor | Input) -> None:
    """With user code around it, the op can still take the place of stock's attention function."""
    chosen = real_config(module)._attn_implementation
    require("attention" not in compiled.state.options.disable, DISABLED)
    require(not (mode := active_mode()), mode)
    require(is_plain_attention(chosen), f"the attention implementation was set to {chosen}")
    require(not (module.training and module.attention_dropout), attention_pass.DROPOUT)
    require(type(module.scaling) in (int, float), "its scaling is a tensor")
    require(ATTENTION_IMPLEMENTATION not in gpt_oss.ALL_ATTENTION_FUNCTIONS, "eager attention was registered anew")
    STOCK_ATTENTION.check()
    admitted = pattern.traced(attention_pass.Attention.patterns[0], like.device, like.dtype)
    require(isinstance(admitted, pattern.Traced), "the attention function is not stock's")
    compiled.state.log.ran[compiled.path] = [Outcome("attention", compiled.path, "fused")]


def _has_known_function(module: Any, inputs: tuple[Input, ...], reads: list[Reads]) -> bool:
    if compiled := compiled_of(module):
        try:
            _require_known_function(module, compiled, inputs[0])
            reads.append(STOCK_ATTENTION.check())
            return True
        except Fallback as reason:
            compiled.runs_as_python(str(reason), exact=False)
    return False


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """In transformers' registry. Either a view brings its `attend`, or else the cache has been updated."""
    if isinstance(mask, traced.Attend):  # Under someone else's trace, it comes as the mask.
        return mask(q, k, v, module.sinks, float(kwargs["scaling"])).transpose(1, 2), None
    if not (attention := vars(module).get("attend")) and (compiled := compiled_to_run(module)):
        try:
            require(call_of(mask), "the mask is not a 2-D one, or user code has read it")
            require(not compiled.state.options.invariant, "it has a wrapped forward")
            _require_known_function(module, compiled, q)
            attention = Attention(module, {"attention_mask": mask}, False, watched=True)
        except Fallback as reason:
            compiled.runs_as_python(str(reason), exact=False)
    if attention:
        out = attention(q, k, v, module.sinks, float(kwargs["scaling"])).transpose(1, 2)
        return out, attention.take_weights(Recording.now().attentions)
    chosen = ATTENTION_IMPLEMENTATION if type(mask) is Mask else real_config(module)._attn_implementation
    function = gpt_oss.ALL_ATTENTION_FUNCTIONS.get_interface(chosen, gpt_oss.eager_attention_forward)
    return function(module, q, k, v, mask, **kwargs)


def _fused_attention(module: Any, compiled: CompiledModule, stock: Method, named: dict[str, Any]) -> tuple[Tensor, Any]:
    require(patching.is_inherited(module, stock), "it has a wrapped forward")
    inputs, invariant = inputs_of(named), compiled.state.options.invariant
    attention = Attention(module, named, invariant, watched=True)
    with contextlib.nullcontext() if invariant else contextlib.suppress(Fallback):
        require_plain(module, stock)
        bound = compiled.bind(kinds.ATTENTION, module, tuple(map(Input.of, inputs)))
        compiled.state.log.ran[compiled.path] = bound.outcomes
        return bound(*inputs, attend=attention)[0], attention.take_weights(Recording.now().attentions)
    _require_known_function(module, compiled, inputs[0])
    view = view_of(module, config=ConfigView(real_config(module), SETTINGS[kinds.ATTENTION]), attend=attention)
    return type(module).forward(view, **named | dict.fromkeys(CACHE_NAMES & named.keys()))


@replacement("attention.forward")
def attention_forward(module: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(ARGUMENTS[:4], args, strict=False), **kwargs)
    if traced.serves(named.get("attention_mask")):
        return traced.attention_results(module, stock, named, _has_known_function)
    if compiled := compiled_to_run(module):
        try:
            return _fused_attention(module, compiled, stock, named)
        except Fallback as reason:
            mask = named.get("attention_mask")
            if type(mask) is Mask and module.config._attn_implementation != ATTENTION_IMPLEMENTATION:
                come_back_beneath(module, SETTINGS[kinds.ATTENTION])  # No other implementation takes such a mask.
            compiled.runs_as_python(str(reason), exact=isinstance(module.config, ConfigView))
            is_only_read = patching.is_inherited(module, stock) and not isinstance(module.config, ConfigView)
            if is_only_read and call_of(kwargs.get("attention_mask")):
                kwargs["attention_mask"] = kwargs["attention_mask"].peek()  # So the other layers need not take it.
    return stock(*args, **kwargs)


ExpertsInterface.register(IMPLEMENTATION, _experts)
AttentionInterface.register(IMPLEMENTATION, _attention)
