"""Telling library code, which may be traced or replayed, from everything else, which must run as Python."""

import functools
import inspect
import operator
import os
import sys
import sysconfig
from types import CodeType, MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module
from transformers import LogitsProcessorList, PrefixConstrainedLogitsProcessor, StoppingCriteriaList
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from . import adapters
from .overrides import is_inherited, is_ours

LIBRARIES = {"torch", "transformers", "kernels", "peft", "torchao", "gptoss_compile"}
KNOWN = {
    *(nn.Linear, nn.Embedding, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict),
    *(gpt_oss.GptOssDecoderLayer, gpt_oss.GptOssAttention, gpt_oss.GptOssRMSNorm, gpt_oss.GptOssRotaryEmbedding),
    *(gpt_oss.GptOssMLP, gpt_oss.GptOssTopKRouter, gpt_oss.GptOssExperts),
}
RECORDER = "output_capturing_hook"  # transformers installs these for good, and they act only when an output is wanted.
IDLE = (RECORDER, "make_inputs_require_grads", "make_inputs_require_grad")  # None of them changes a value.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(every_module, f"_global{name}") for name in HOOKS]
TRL_WRAPPER = "add_fused_lm_head.<locals>._fused_forward"  # It passes on every call but trl's own.
HOLDERS = (nn.Module, LogitsProcessorList, StoppingCriteriaList, PrefixConstrainedLogitsProcessor)
_hooks_of = operator.attrgetter(*HOOKS)
UNREAD = {"forward", "_apply", "_load_from_state_dict", "extra_repr"}  # Of the methods that an instance may replace.


@functools.cache
def _is_library_file(path: str) -> bool:
    roots = tuple(os.path.join(sys.modules[name].__path__[0], "") for name in LIBRARIES if name in sys.modules)
    standard = path.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in path
    return standard or path.startswith(roots)


def is_library_code(code: CodeType | None) -> bool:
    return code is not None and _is_library_file(code.co_filename)


def is_library_function(function: Any) -> bool:
    """By its file, since `functools.wraps` copies its module's name. A library's decorator may hold user code."""
    while is_library_code(getattr(function, "__code__", None)):
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


def _is_library_object(value: Any, *methods: str) -> bool:
    own = type(value).__module__.partition(".")[0] in LIBRARIES
    return own and all(is_library_function(getattr(value, name)) for name in methods if hasattr(value, name))


def runs_user_code(callback: Any) -> bool:
    """Of a logits processor or a stopping criterion."""
    return isinstance(callback, HOLDERS) or not _is_library_object(callback, "__call__")


def is_library_streamer(streamer: Any) -> bool:
    return _is_library_object(streamer, "put", "on_finalized_text")


def is_active(hooks: dict[int, Any]) -> bool:
    return bool(hooks) and any(getattr(hook, "__name__", "") not in IDLE for hook in hooks.values())


def has_stock_forward(module: nn.Module) -> bool:
    """Whether nothing but our own override stands before a library's `forward`."""
    own: Any = vars(module).get("forward")
    while type(own) is MethodType and getattr(getattr(own, "__code__", None), "co_qualname", "") == TRL_WRAPPER:
        own = inspect.getclosurevars(own).nonlocals["original_forward"]
    if own is not None and not is_inherited(module, own.args[1] if is_ours(own) else own):
        return False
    return is_library_function(type(module).forward)


def around(module: nn.Module) -> str:
    """What else runs when the module is called, as the end of a sentence about it, or ""."""
    if any(hooks := _hooks_of(module)) and any(map(is_active, hooks)):
        return "has a hook"
    if not is_library_function(type(module).__call__):
        return "has its own __call__"
    return "" if has_stock_forward(module) else "has a wrapped forward"


def known_class(module: nn.Module) -> type | None:
    """FSDP makes a subclass that only adds methods."""
    kind = type(module)
    if kind.__name__.startswith("FSDP") and kind.__module__.startswith("torch."):
        kind = kind.__bases__[-1]
    return kind if kind in KNOWN or adapters.is_plain(module) else None


def inside(root: nn.Module) -> str:
    """The first thing in the module's forward that is not known library code, as a sentence, or ""."""
    for name, module in root.named_modules():
        kind = known_class(module)
        if kind is None:
            return f"{name or 'it'} is a {type(module).__name__} that the passes do not know"
        if replaced := [key for key in vars(module).keys() - UNREAD if callable(getattr(kind, key, None))]:
            return f"{name or 'it'} has its own {replaced[0]}"
        if name and (found := around(module)):
            return f"{name} {found}"
    return ""
