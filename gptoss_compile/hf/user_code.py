"""Telling library code, which may be traced or replayed, from everything else, which must run as Python."""

import functools
import inspect
import operator
import os
import sys
import sysconfig
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, CodeType, MethodType

from torch import nn
from torch.nn.modules import module as every_module
from transformers import LogitsProcessorList, PrefixConstrainedLogitsProcessor, StoppingCriteriaList
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from . import adapters, patching

LIBRARIES = {"torch", "transformers", "kernels", "peft", "torchao", "gptoss_compile"}
KNOWN = {
    *(nn.Linear, nn.Embedding, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict),
    *(gpt_oss.GptOssDecoderLayer, gpt_oss.GptOssAttention, gpt_oss.GptOssRMSNorm, gpt_oss.GptOssRotaryEmbedding),
    *(gpt_oss.GptOssMLP, gpt_oss.GptOssTopKRouter, gpt_oss.GptOssExperts),
}
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(every_module, f"_global{name}") for name in HOOKS]
TRL_WRAPPER = "add_fused_lm_head.<locals>._fused_forward"  # It passes on every call but trl's own.
HOLDERS = (nn.Module, LogitsProcessorList, StoppingCriteriaList, PrefixConstrainedLogitsProcessor)
# The methods that an instance may replace, since no forward calls them.
UNREAD = {
    "forward",
    "_apply",
    "extra_repr",
    "_load_from_state_dict",
    *(key.partition(".")[2] for key in patching.COPYING),
}

hooks_of = operator.attrgetter(*HOOKS)


def library_module(path: str) -> str:
    """The name of the module that a library's file holds, or "" for any other file."""
    for name in LIBRARIES & sys.modules.keys():
        if path.startswith(root := os.path.join(sys.modules[name].__path__[0], "")):
            return ".".join([name, *path[len(root) : -len(".py")].split(os.sep)]).removesuffix(".__init__")
    return ""


@functools.cache
def _is_library_file(path: str) -> bool:
    standard = path.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in path
    return (standard and "unittest" not in path) or bool(library_module(path))


def is_library_code(code: CodeType) -> bool:
    return _is_library_file(code.co_filename)


def is_library_callable(value: object) -> bool:
    """A function is judged by its file, since `functools.wraps` copies its module's name. A library's decorator or
    `partial` may hold user code, and so what they wrap is judged too.
    """
    if isinstance(value, functools.partial):
        return is_library_callable(value.func)
    if inspect.isfunction(value) or inspect.ismethod(value):
        known = is_library_code(value.__code__) if hasattr(value, "__code__") else False
    else:
        package = (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]
        known = package in LIBRARIES or (package in sys.stdlib_module_names and package != "unittest")
    if not known or isinstance(value, type | BuiltinFunctionType):
        return known
    inner = getattr(value, "__dict__", {}).get("__wrapped__")
    return inner is None or is_library_callable(inner)


def _is_library_object(value: object, *methods: str) -> bool:
    own = type(value).__module__.partition(".")[0] in LIBRARIES
    return own and all(is_library_callable(getattr(value, name)) for name in methods if hasattr(value, name))


def runs_user_code(callback: object) -> bool:
    """Of a logits processor or a stopping criterion."""
    return isinstance(callback, HOLDERS) or not _is_library_object(callback, "__call__")


def is_library_streamer(streamer: object) -> bool:
    return _is_library_object(streamer, "put", "on_finalized_text")


def is_recorder(hook: Callable[..., object]) -> bool:
    """transformers installs these hooks for good. They only collect an output, and only while it is wanted."""
    return getattr(hook, "__name__", "") == "output_capturing_hook" and is_library_callable(hook)


def _only_asks_for_a_gradient(hook: Callable[..., object]) -> bool:
    """As the hook that transformers, peft and trl put on the embeddings for checkpointing does."""
    return inspect.isfunction(hook) and hook.__code__.co_names == ("requires_grad_",) and not hook.__closure__


def is_active(hooks: Mapping[int, Callable[..., object]]) -> bool:
    return bool(hooks) and not all(map(is_recorder, hooks.values()))


def has_hooks(module: nn.Module) -> bool:
    forward, *others = hooks_of(module)
    if isinstance(module, nn.Embedding):
        return any(others) or not all(map(_only_asks_for_a_gradient, forward.values()))
    return any(others) or is_active(forward)


def has_stock_forward(module: nn.Module) -> bool:
    """Whether nothing but our own patch stands before a library's `forward`."""
    own = vars(module).get("forward")
    while type(own) is MethodType and getattr(getattr(own, "__code__", None), "co_qualname", "") == TRL_WRAPPER:
        own = inspect.getclosurevars(own).nonlocals["original_forward"]
    if patching.is_ours(module, own):
        own = patching.beneath(module, "forward")
    return (own is None or patching.is_inherited(module, own)) and is_library_callable(type(module).forward)


def wrapper_of(module: nn.Module) -> str:
    """What stands between a call of the module and its forward, beside hooks, as the end of a sentence, or ""."""
    if not is_library_callable(type(module).__call__):
        return "has its own __call__"
    if module._compiled_call_impl is not None:
        return "is compiled"
    if module._forward_hooks_always_called:
        return "has a hook that is always called"
    if module._backward_hooks and not module._is_full_backward_hook:
        return "has a backward hook of the deprecated kind"
    return "" if has_stock_forward(module) else "has a wrapped forward"


def around(module: nn.Module) -> str:
    """What else runs when the module is called, as the end of a sentence about it, or ""."""
    return "has a hook" if has_hooks(module) else wrapper_of(module)


def known_class(module: nn.Module) -> type | None:
    """FSDP makes a subclass that only adds methods."""
    kind = type(module)
    if kind.__name__.startswith("FSDP") and kind.__module__.startswith("torch."):
        kind = kind.__bases__[-1]
    return kind if kind in KNOWN or adapters.is_plain(module) else None


def inside(root: nn.Module, may_have_hooks: Mapping[str, nn.Module] = {}) -> str:
    """The first thing in the module's forward that is not known library code, as a sentence, or ""."""
    for name, module in root.named_modules(remove_duplicate=False):
        kind = known_class(module)
        if kind is None:
            return f"{name or 'it'} is a {type(module).__name__} that the passes do not know"
        if replaced := [key for key in vars(module).keys() - UNREAD if callable(getattr(kind, key, None))]:
            return f"{name or 'it'} has its own {replaced[0]}"
        if name and (found := wrapper_of(module) if name in may_have_hooks else around(module)):
            return f"{name} {found}"
    return ""
