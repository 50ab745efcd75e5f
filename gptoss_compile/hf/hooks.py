"""Finding forward hooks that may change what a model computes."""

from collections.abc import Iterable

from torch import nn

# What transformers and peft hook in for training, GRPO anew at every step. None of it changes a value.
IDLE = ("output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad")


def first_hooked(modules: Iterable[tuple[str, nn.Module]]) -> str:
    """The name of the first module that has such a hook, or "" if none has."""
    for name, module in modules:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if getattr(hook, "__name__", "") not in IDLE:
                return name or "the model"
    return ""
