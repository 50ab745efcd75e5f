"""`optimize`, `restore` and `from_pretrained`."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import GptOssForCausalLM

from . import legacy, options
from .compile.traces import NOT_EXACT
from .hf.cover import uncover
from .hf.install import install
from .log import NotFusedError
from .ops.target import why_no_kernels
from .passes.fusion import Pass
from .passes.stock import ATTENTION_IMPLEMENTATION
from .state import ATTRIBUTE, Original, State, parts_of, required_state, state_of
from .weights import experts as weights
from .weights import loading, saving

Model = TypeVar("Model", bound=nn.Module)
FP16 = "gpt-oss's activations can overflow fp16. Load the model in bf16"


def optimize(
    model: Model,
    *,
    experts: str = "auto",
    strict: bool = False,
    disable: Iterable[str] = (),
    dump_dir: str | os.PathLike[str] | None = None,
    loss_only: bool = False,
    invariant: bool = False,
    passes: Iterable[Pass] = (),
) -> Model:
    """Make a stock gpt-oss model run on fused ops, and return it. It compiles when it is first called.

    experts    "auto" packs the experts if that changes no bit, "dense" never does, and "mxfp4" rounds them to fit.
               "qat" makes them trainable weights, of which the forward sees the rounding.
    strict     Raise `NotFusedError` where something would otherwise run as stock.
    disable    The names of passes to leave out.
    dump_dir   A folder for each graph before and after each pass.
    loss_only  When training with labels, fuse `lm_head` with the loss and return `logits=None`.
    invariant  A row's logits depend on its own tokens alone, to the bit, whatever the batch and the route.
    passes     Passes of your own, which see each layer's graph before ours do.
    """
    outer, backbone = parts_of(model)
    chosen = options.checked(experts, strict, disable, dump_dir, loss_only, invariant, passes)
    legacy.upgrade(outer)
    if loss_only and not isinstance(outer, GptOssForCausalLM):
        raise ValueError(f"loss_only needs a model with a language modelling head, not {type(outer).__name__}")
    loading.reset_kernels(outer)
    if loading.is_on_hub_kernels(backbone):
        loading.reread_experts(outer, backbone)
    plan = weights.plan(backbone, experts)
    if not plan.whole and strict and "experts" not in chosen.disable:
        raise NotFusedError(NOT_EXACT)

    original = previous.original if (previous := state_of(backbone)) else Original()
    state = State(chosen, original)
    original.trainable = weights.install(backbone, plan, original.trainable)
    install(outer, backbone, state)

    overflow = FP16 if backbone.dtype == torch.float16 else ""
    for note in (overflow, why_no_kernels(backbone.device), plan.quantizer.summary()):
        if note:
            state.log.warn_once(note)
    return model


def restore(model: Model) -> Model:
    """Undo `optimize`, and return the model. Packed experts become dense, at nearly four times their size."""
    outer, backbone = parts_of(model)
    legacy.upgrade(outer)
    if state := state_of(backbone):
        weights.unpack(backbone, state.original.trainable)
        uncover(outer)
        saving.describe(outer.config, backbone)
        delattr(backbone, ATTRIBUTE)
    return model


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    experts: str = "auto",
    strict: bool = False,
    disable: Iterable[str] = (),
    dump_dir: str | os.PathLike[str] | None = None,
    loss_only: bool = False,
    invariant: bool = False,
    passes: Iterable[Pass] = (),
    **transformers_arguments: Any,
) -> Any:
    """Load a gpt-oss model, keeping MXFP4 experts packed, and `optimize` it with these options."""
    chosen = options.checked(experts, strict, disable, dump_dir, loss_only, invariant, passes)
    # Our ops take the place of these implementations, so they need not be installed or fetched.
    attention = transformers_arguments.pop("attn_implementation", None)
    transformers_arguments.pop("experts_implementation", None)
    wants_info = transformers_arguments.pop("output_loading_info", False)
    transformers_arguments["attn_implementation"] = ATTENTION_IMPLEMENTATION
    model, info = loading.load(name_or_path, experts=experts, **transformers_arguments)
    model.config._attn_implementation = attention or ATTENTION_IMPLEMENTATION
    required_state(optimize(model, **vars(chosen)).base_model).original.trainable = weights.keys(model.base_model)
    return (model, info) if wants_info else model
