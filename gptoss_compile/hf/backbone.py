"""The backbone's forward: the stock code, given our masks, and with the runner in place of its loop over the layers."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GptOssModel
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from ..compile.canonical import COMPILED
from ..compile.guard import Guard, active_mode
from ..compile.modules import CompiledModule
from ..compile.reads import Reads, StockCode
from ..compile.traced import decided
from ..engine.kv_cache import Layout
from ..engine.plan import Plan
from ..engine.runner import Runner
from ..log import Fallback, NotFusedError, require, why_not
from ..passes.stock import MASK_BUILDER, is_plain_attention
from ..runtime.precompile import precompile
from ..state import Kept, State, state_of
from ..weights import experts as weights
from . import behaviour, patching, traced, user_code
from .attention import are_plain, cache_of
from .cache import is_uneven
from .context import Call, PaddedCall
from .cover import as_stock, stands_aside
from .layers import cover_layers
from .masks import Mask, masks_of
from .parts import cover_end
from .patching import Method, replacement
from .recording import RECORDING_FLAGS
from .sharing import SharedCall, shared_call

ARGUMENTS = tuple(inspect.signature(GptOssModel.forward).parameters)[1:-1]
FROZEN = 'packed experts are frozen, so training leaves them as they are. To train them, pass experts="qat" or "dense"'
STOCK_MASKS = "stock builds the masks, in memory that grows with the square of the length, because"
MASK_FUNCTIONS = ("create_causal_mask", "create_sliding_window_causal_mask")
MASKS = StockCode(
    *((gpt_oss, name) for name in MASK_FUNCTIONS), names=("eager", MASK_BUILDER, "ALL_MASK_ATTENTION_FUNCTIONS")
)
LOOP = StockCode((GptOssModel, "forward"))
ROTARY = StockCode((gpt_oss.GptOssRotaryEmbedding, "forward"))
HOOKS_INSTALLED = "_output_capturing_hooks_installed"

# While it is set, a forward may replay graphs, but calls this before it does anything that would leave a trace.
gate = contextvars.ContextVar[Callable[[], None] | None]("gate", default=None)


def _check(code: StockCode, reads: list[Reads]) -> None:
    try:
        code.check()
    finally:
        reads += [code.reads] if code.reads else []


def _check_masks(module: Any, reads: list[Reads]) -> None:
    """Raises `Fallback` unless our masks can stand for stock's."""
    require(type(module).forward is GptOssModel.forward, "the backbone's forward is not one that we know")
    _check(LOOP, reads)
    _check(MASKS, reads)
    require(set(module.config.layer_types) <= set(behaviour.LAYER_KINDS), "the model has layers of an unknown type")
    with as_stock():
        code = GptOssModel.forward, *(getattr(gpt_oss, name) for name in MASK_FUNCTIONS)
        require(behaviour.is_known(*code), "the backbone's forward is not one that we know")


class Backbone:
    """What is known about a backbone, for as long as its `guard` holds. A config is slow to read."""

    def __init__(self, module: Any, state: State) -> None:
        config, self.state, self.invariant = module.config, state, state.options.invariant
        cover_layers(module.layers, state)
        cover_end(module.norm, state, "norm", gpt_oss.GptOssRMSNorm)
        self.module, self.layers = module, list(module.layers)
        self.layer_types, self.kinds = config.layer_types, list(config.layer_types)
        self.window_of = {kind: None if kind == behaviour.FULL else config.sliding_window for kind in self.kinds}
        self.windows = tuple(self.window_of[kind] for kind in self.kinds[: len(self.layers)])
        self.kv_shape = config.num_key_value_heads, config.head_dim
        self.implementation, self.use_cache = config._attn_implementation or "", config.use_cache
        self.is_causal = getattr(config, "is_causal", True)
        self.is_stack = 0 < len(self.layers) <= min(len(self.kinds), config.num_hidden_layers)
        self.reads: list[Reads] = []
        self.obstacle, self.rotary = why_not(_check_masks, module, self.reads), self._plain_rotary()
        self.plan = Plan(self.layers, self.reads)
        self.guard = Guard([module, module.layers, module.rotary_emb], [module.rotary_emb], self.reads)

    def _plain_rotary(self) -> nn.Module | None:
        """The module for the angles, if a CUDA graph can replay it."""
        rotary = self.module.rotary_emb
        with contextlib.suppress(Fallback):
            _check(ROTARY, self.reads)
            if not (user_code.around(rotary) or user_code.inside(rotary)):
                return None if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope" else rotary
        return None

    def holds(self) -> bool:
        return self.guard.holds() and self.layer_types == self.kinds

    def layout(self, like: Tensor) -> Layout:
        return Layout(self.windows, *self.kv_shape, like.dtype, like.device)

    def runner(self, named: dict[str, Any], masks: dict[str, Mask], rotary: nn.Module | None) -> Runner:
        return Runner(self.plan, self.state, named, [masks[kind] for kind in self.kinds], rotary)


def backbone_of(module: nn.Module, state: State) -> Backbone:
    if not ((known := state.kept.backbone) and known.module is module and known.holds()):
        known = state.kept.backbone = Backbone(module, state)
    return known


def padded_call(backbone: Backbone, is_wrapped: bool, named: dict[str, Any]) -> Call | None:
    """None where the masks are the caller's or stock's to make. Bad input is left to stock too."""
    module, cache, padding, ids = backbone.module, cache_of(named), named.get("attention_mask"), named.get("input_ids")
    tokens = named.get("inputs_embeds") if ids is None else ids
    if not isinstance(tokens, Tensor) or tokens.dim() != 2 + (ids is None) or not tokens.numel():
        return None
    like = tokens if ids is None else next(module.embed_tokens.parameters(), None)
    if like is None or like.is_meta:
        return None
    shape = tokens.shape[0], tokens.shape[1]
    if padding is not None and not (type(padding) is Tensor and padding.dim() == 2 and len(padding) == shape[0]):
        return None
    if (cache is None and padding is not None and padding.shape[1] != shape[1]) or not isinstance(cache, Cache | None):
        return None
    if not is_plain_attention(backbone.implementation or None) or named.get("is_causal", backbone.is_causal) is False:
        return None
    if active_mode() or (tokens.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    reason = backbone.obstacle or ("the backbone's forward is wrapped" if is_wrapped else "")
    if reason := reason or ("the cache's layers differ in length" if is_uneven(cache, len(backbone.layers)) else ""):
        backbone.state.log.warn_once(f"{STOCK_MASKS} {reason}")
        return None
    use_cache = backbone.use_cache if named.get("use_cache") is None else named["use_cache"]
    use_cache = use_cache and not (module.gradient_checkpointing and module.training and torch.is_grad_enabled())
    # Flash attention keeps documents apart, and so does eager attention with no mask and no cache.
    positions, packs = (
        named.get("position_ids"),
        "flash" in backbone.implementation or (padding is None and not use_cache),
    )
    packs = packs and cache is None and isinstance(positions, Tensor) and positions.shape in (shape, (1, shape[1]))
    call: Any = PaddedCall(backbone, shape, cache, padding, positions if packs else None)
    if backbone.invariant and positions is None and padding is not None:
        named["position_ids"] = ((padding != 0).cumsum(1) - 1).clamp(min=0)[:, call.past :]  # As `generate` does.
    is_cached = not torch.is_grad_enabled() and bool(cache is not None or use_cache)
    if shape[0] > 1 and type(cache) in (DynamicCache, type(None)) and (shared := shared_call(call, named, like)):
        positions = named.get("position_ids")
        positions = torch.arange(shape[1], device=tokens.device) if positions is None else positions
        named |= {"input_ids": shared.distinct(tokens), "position_ids": shared.distinct(positions)}
        backbone.state.log.shared_tokens += tokens.numel() - shared.shape[1]
        call, is_cached = shared, False
    precompile(backbone, like, [call.shape], is_cached)
    named["attention_mask"] = masks_of(call, like.dtype, like.device)
    return call


def _with_runner(call: Call, /, **named: Any) -> Any:
    """Stock's forward, on a view that has one layer. That is the runner, which computes the angles too where it can."""
    backbone, masks = call.backbone, named["attention_mask"]
    module, rotary = backbone.module, backbone.rotary

    def angles(hidden: Tensor, positions: Tensor) -> Any:
        nonlocal rotary
        fits = are_plain(hidden, positions) and hidden.dim() == 3 and hidden.shape[:2] == call.shape
        fits = fits and positions.shape in (call.shape, (1, call.shape[1])) and positions.device == hidden.device
        if rotary and fits and backbone.guard.holds() and not (active_mode() or any(user_code.GLOBAL_HOOKS)):
            return None
        rotary = None
        call.pass_gate()
        return module.rotary_emb(hidden, positions)

    def layers(hidden: Tensor, attention_mask: Mask, **kwargs: Any) -> Tensor:
        return backbone.runner(kwargs, masks, rotary)(hidden)

    view: Any = object.__new__(type(module))
    vars(view).update(vars(module), layers=[layers], rotary_emb=angles)
    try:
        return GptOssModel.forward(view, **named)
    finally:
        if HOOKS_INSTALLED in vars(view):
            vars(module)[HOOKS_INSTALLED] = vars(view)[HOOKS_INSTALLED]


def _forward(backbone: Backbone, stock: Method, named: dict[str, Any]) -> Any:
    masks, waiting = named.get("attention_mask"), gate.get() or (lambda: None)
    is_wrapped = not patching.is_inherited(backbone.module, stock)
    given = next(iter(masks.values()), None) if type(masks) is dict else None
    if type(given) is Mask and not given.call.is_finished:
        call, uses_runner = given.call, not (is_wrapped or backbone.obstacle)
    elif made := padded_call(backbone, is_wrapped, named):
        call, uses_runner = made, not torch.is_grad_enabled()
    else:
        waiting()
        return stock(**named)
    if not (uses_runner := uses_runner and backbone.is_stack and call.backbone is backbone):
        waiting()
    run, call.gate = functools.partial(_with_runner, call) if uses_runner else stock, gate.get()
    try:
        if not isinstance(call, SharedCall):
            return run(**named)
        as_dict = named.pop("return_dict", backbone.module.config.return_dict)
        outputs = call.as_rows(run(**named, return_dict=True))
        return outputs.to_tuple() if as_dict is False else outputs
    finally:
        call.close()


def _mask_readers(module: Any) -> tuple[object, ...]:
    """Why user code may be handed a layer's mask, or "". Then all else that `_takes_ranges` depends on."""
    found = ["there are global module hooks"] if any(user_code.GLOBAL_HOOKS) else []
    for layer in module.layers:
        for each in (layer, getattr(layer, "self_attn", layer)):
            is_known = COMPILED in vars(each) and user_code.known_class(each) and not user_code.wrapper_of(each)
            if not is_known or each._forward_hooks_with_kwargs or each._forward_pre_hooks_with_kwargs:
                found.append("user code is handed them")
    return "".join(found[:1]), id(state_of(module)), *map(user_code.has_hooks, module.children())


def _takes_ranges(module: Any, _: object, reads: list[Reads], records: bool) -> bool:
    """Under someone else's trace, whether `traced.Ranges` can stand for stock's masks."""
    if (state := state_of(module)) is None:
        return False
    if records:
        maybe_install_capturing_hooks(module)  # It takes a lock, at which Dynamo would break the graph.
    with state.log.call():  # `report` then tells of this trace.
        cover_layers(module.layers, state)
    if module.training and torch.is_grad_enabled() and weights.trains_around_frozen(module):
        state.log.warn_once(FROZEN)
    if reason := why_not(_check_masks, module, reads) or _mask_readers(module)[0]:
        state.log.warn_once(f"{STOCK_MASKS} {reason}")
    return not reason


@replacement("backbone.forward")
def forward(module: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and len(args) <= len(ARGUMENTS):
        named = dict(**dict(zip(ARGUMENTS, args, strict=False)), **kwargs)
        traced.release(cache_of(named))
        records = any(named.get(flag, getattr(module.config, flag, False)) for flag in RECORDING_FLAGS)
        if decided(module, _mask_readers, _takes_ranges, (), (records,)) and patching.is_inherited(module, stock):
            named["attention_mask"] = traced.masks_for(module, named)
            named = traced.embedded(module, named)
        return stock(**named)
    if stands_aside() or (state := state_of(module)) is None or len(args) > len(ARGUMENTS):
        return stock(*args, **kwargs)
    if state.options.invariant and (mode := active_mode()):
        raise NotFusedError(f"invariant=True cannot be kept: {mode}")
    if module.training and torch.is_grad_enabled() and weights.trains_around_frozen(module):
        state.log.warn_once(FROZEN)
    with state.log.call():
        named = dict(**dict(zip(ARGUMENTS, args, strict=False)), **kwargs)
        return _forward(backbone_of(module, state), stock, named)


@replacement("backbone._apply")
def forget(module: nn.Module, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """Behind `.to()`. What we keep would hold the old weights, and the old device's memory."""
    if state := state_of(module):
        state.kept = Kept()
    for inner in module.modules():
        if compiled := vars(inner).get(COMPILED):
            vars(inner)[COMPILED] = CompiledModule(compiled.state, compiled.path)
    return stock(*args, **kwargs)
