"""The optimized forward: the stock one, compiled."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from .compile import compiler
from .compile.compiler import Backend, Compiled
from .diagnostics.log import NotFusedError
from .hf import adapters
from .hf.hooks import first_hooked
from .passes import FORWARD_PASSES, LOSS_PASSES
from .passes.stock import CACHE_ARGUMENT
from .state import State, state_of
from .weights import experts as weights

ARGUMENTS = ("input_ids", "attention_mask", "position_ids", CACHE_ARGUMENT, "inputs_embeds")
CAPTURED = ("output_attentions", "output_hidden_states", "output_router_logits")
FROZEN = 'packed experts are frozen, so training leaves them as they are. To train them, pass experts="dense"'
NO_GRAPH = "a call ran as stock, because Dynamo gave up on it (TORCH_LOGS=graph_breaks,recompiles says why)"
_as_stock = contextvars.ContextVar("as_stock", default=False)


@contextmanager
def as_stock() -> Iterator[None]:
    """Meanwhile, optimized models run their stock forward on this thread."""
    token = _as_stock.set(True)
    try:
        yield
    finally:
        _as_stock.reset(token)


def _document_masks(config: Any, arguments: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """Masks that keep apart the documents that `position_ids` pack into a row, as flash attention does."""
    tokens = arguments["input_ids"] if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    shaped = tokens.new_empty((*tokens.shape[:2], 0), dtype=dtype)
    builders = {"full_attention": create_causal_mask, "sliding_attention": create_sliding_window_causal_mask}
    return {kind: build(config, shaped, None, None, arguments["position_ids"]) for kind, build in builders.items()}


def _traced(stock: Callable[..., Any], arguments: dict[str, Any], documents: Any, loss_only: bool) -> Any:
    if documents is not None:
        arguments = {**arguments, "attention_mask": _document_masks(documents.config, arguments, documents.dtype)}
    outputs = stock(**arguments)
    return {name: value for name, value in outputs.items() if name != "logits"} if loss_only else outputs


def _packs_documents(state: State, arguments: dict[str, Any]) -> bool:
    if "flash" not in (state.original.attention or "") or arguments.get("position_ids") is None:
        return False
    mask = arguments.get("attention_mask")
    unpadded = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2 and bool(mask.all()))
    return unpadded and arguments.get(CACHE_ARGUMENT, arguments.get("past_key_values")) is None


def run(
    backbone: Any, state: State, kind: str, owner: Any, stock: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    """Call `stock`, the forward of `owner`, as one graph. `kind` is "forward", or "loss" to drop the logits."""
    if backbone.training and torch.is_grad_enabled() and weights.trains_around_frozen(backbone):
        state.log.warn_once(FROZEN)
    # Checkpointing hooks the embedding with a call that would break the graph.
    only_tokens = arguments.get("input_ids") is not None and arguments.get("inputs_embeds") is None
    if only_tokens and backbone.embed_tokens._forward_hooks:
        arguments["inputs_embeds"] = backbone.embed_tokens(arguments.pop("input_ids"))
    if any(arguments.get(name) or getattr(backbone.config, name, None) for name in CAPTURED):
        maybe_install_capturing_hooks(backbone)  # Stock does this on first use, under a lock that Dynamo cannot trace.
    adapters.make_traceable(backbone)
    # Dynamo remembers where a hook broke its graph, and would go on breaking it there after the hook was removed.
    if (key := f"hooked {kind}" if first_hooked(owner.named_modules()) else kind) not in state.compiled:
        chosen = LOSS_PASSES if kind == "loss" else FORWARD_PASSES
        backend = Backend(kind, owner, state.options, state.log, chosen, compiler.inductor)
        state.compiled[key] = Compiled(_traced, backend, whole=state.options.strict)
    documents = backbone if _packs_documents(state, arguments) else None
    with state.log.call(), as_stock():
        outputs = state.compiled[key](stock, arguments, documents, kind == "loss")
        if not state.log.ran:
            if state.options.strict:
                raise NotFusedError(NO_GRAPH)
            state.log.warn_once(NO_GRAPH)
    return outputs


def _outside_any_graph(backbone: Any, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state = state_of(backbone)
    if state is None or _as_stock.get():
        return stock(*args, **kwargs)
    named = dict(zip((*ARGUMENTS, "use_cache"), args, strict=False))
    return run(backbone, state, "forward", backbone, stock, dict(**named, **kwargs))


def forward(backbone: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Inside a larger graph of ours, or an export, this is the stock code. Other compilers' graphs break around it."""
    if torch.compiler.is_compiling() and _joins_the_graph():
        return stock(*args, **kwargs)
    return _beside_their_graph(backbone, stock, args, kwargs)


@torch.compiler.assume_constant_result
def _joins_the_graph() -> bool:
    return _as_stock.get() or torch.compiler.is_exporting()


_beside_their_graph = torch.compiler.disable(_outside_any_graph)
