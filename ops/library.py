"""Defining an op: its schema, its fake, its gradient, and what it does under `torch.func`.

`torch.library.custom_op` costs tens of microseconds a call, fails under `torch.func.grad`, and gives tangents of zero.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._C._functorch import TransformType, peek_interpreter_stack
from torch.autograd import forward_ad

from .vmap import Fold, call_batched

Function = TypeVar("Function", bound=Callable[..., Any])
Context = Any  # Autograd's `ctx`, which takes any attribute.
Gradients = Mapping[str, Tensor | list[Tensor | None] | None]
LIBRARY = torch.library.Library("gptoss", "FRAGMENT")
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"  # Ops pass here before any transform of `torch.func` sees them.
without_autograd = torch._C._AutoDispatchBelowAutograd  # Spares each op its look for inputs that need a gradient.
ops = torch.ops.gptoss


class Gradient(NamedTuple):
    """An op's derivative, in reverse mode.

    `save(ctx, results, *arguments)` keeps what `backward(ctx, wanted, *d_results)` needs. `wanted` holds the names of
    the arguments that need a gradient, and `backward` returns the gradients by name.
    """

    save: Callable[..., None]
    backward: Callable[..., Gradients]


def needs_gradient(*arguments: Any) -> bool:
    """Lists count too, with None among their tensors. torch's own `_any_requires_grad` skips such a list."""
    return torch.is_grad_enabled() and any(
        needs_gradient(*each) if isinstance(each, list) else isinstance(each, Tensor) and each.requires_grad
        for each in arguments
    )


def _has_tangent(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_has_tangent, argument))
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def _refuse_forward_mode(name: str) -> NoReturn:
    raise NotImplementedError(f"{name} has no forward-mode derivative. Use reverse mode: grad, vjp or jacrev")


def refuse_second_derivative(*_: Any) -> NoReturn:
    """The backward of a backward. `once_differentiable` is not tied to its inputs, so `autograd.grad` would skip it."""
    raise RuntimeError(
        "gptoss_compile's ops have no second derivative, which torch.autograd.functional.jvp also takes. "
        "On a model, use torch.func, or call gptoss_compile.restore(model) first"
    )


NO_SECOND_DERIVATIVE = Gradient(lambda *_: None, refuse_second_derivative)  # For an op that is a backward.


def _recorders(op: torch._ops.OpOverload, gradient: Gradient, fold: Fold | None) -> list[Callable[..., Any]]:
    """Two functions that call `op` and record its gradient: for plain autograd, and under `torch.func`.

    Autograd does not look into lists, so their tensors follow the op's arguments once more.
    """
    name, names = op.name(), [argument.name for argument in op._schema.arguments]
    tensor_lists = "List[Tensor]", "List[Optional[Tensor]]"
    lists = [place for place, argument in enumerate(op._schema.arguments) if str(argument.type) in tensor_lists]

    def run(*inputs: Any) -> Any:
        with without_autograd():
            results = op(*inputs[: len(names)])
        return tuple(results) if isinstance(results, list) else results

    def save(ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.items = [(names[place], index) for place in lists for index in range(len(inputs[place]))]
        gradient.save(ctx, output, *inputs[: len(names)])

    def run_and_save(ctx: Context, *inputs: Any) -> Any:
        save(ctx, inputs, results := run(*inputs))
        return results

    def backward(ctx: Context, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        owners, needed = names + [owner for owner, _ in ctx.items], ctx.needs_input_grad
        wanted = {owner for owner, needs in zip(owners, needed, strict=True) if needs}
        found: Any = gradient.backward(ctx, wanted, *d_results)
        if missing := wanted - found.keys():
            raise ValueError(f"{name}: there is no gradient for {min(missing)}; detach it")
        own = [found[owner] if needs else None for owner, needs in zip(names, needed, strict=False)]
        return *own, *(found[owner][index] if owner in wanted else None for owner, index in ctx.items)

    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
        arguments, batch_dims = (dict(zip(names, each, strict=False)) for each in (inputs, dims))
        return call_batched(op, fold, info.batch_size, arguments, batch_dims), 0

    def recorder(**methods: Callable[..., Any]) -> Callable[..., Any]:
        methods |= {"backward": backward, "jvp": lambda *_: _refuse_forward_mode(name)}
        static = {key: staticmethod(method) for key, method in methods.items()}
        node: Any = type(name.replace("::", "_"), (torch.autograd.Function,), static)
        return lambda *arguments: node.apply(*arguments, *[item for place in lists for item in arguments[place]])

    # `torch.func` needs `setup_context`, which makes each `apply` inspect a signature.
    return [recorder(forward=run_and_save), recorder(forward=run, setup_context=save, vmap=vmap)]


def _define(
    prefix: str,
    fake: Callable[..., Any],
    steps: Callable[..., Any] | None = None,
    mutates: tuple[str, ...] = (),
    *,
    gradient: Gradient | None = None,
    fold: Fold | None = None,
) -> Callable[[Function], Function]:
    """Register a function as the op `gptoss::<prefix><its name>`, and return the function as it is.

    An op with a `gradient` works under `torch.func`, where `fold` says how one call serves a batch. A fused op has
    `steps` instead: a differentiable function of the same arguments, which runs where a gradient is needed.
    """

    def register(function: Function) -> Function:
        name = prefix + function.__name__
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        LIBRARY.define(name + schema, tags=() if mutates else (torch.Tag.pt2_compliant_tag,))
        torch.library.register_fake(f"gptoss::{name}", fake, lib=LIBRARY)
        op = getattr(ops, name).default
        recorded, transformed = _recorders(op, gradient, fold) if gradient else (steps, None)
        torchs_transforms = torch.library.get_kernel(op, TRANSFORMS_KEY)

        def autograd(*arguments: Any) -> Any:
            if forward_ad._current_level >= 0 and _has_tangent(arguments):
                _refuse_forward_mode(op.name())
            if recorded is not None and needs_gradient(*arguments):
                return recorded(*arguments)
            with without_autograd():
                return op(*arguments)

        def transforms(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
            if peek_interpreter_stack().key() == TransformType.Functionalize:
                return torchs_transforms.call_boxed(keys, *arguments)
            if transformed is None:
                raise NotImplementedError(f"{op.name()} is private, and does not run under torch.func")
            return transformed(*arguments)

        # Users call public ops from frames that Dynamo skips, where it would go on to trace the op's Python.
        opaque: Any = (lambda kernel: kernel) if prefix else torch.compiler.disable
        LIBRARY.impl(name, opaque(function), "CompositeExplicitAutograd")
        LIBRARY.impl(name, opaque(autograd), "Autograd")
        LIBRARY.impl(name, opaque(transforms), TRANSFORMS_KEY, with_keyset=True)
        return function

    return register


public_op = functools.partial(_define, "")
private_op = functools.partial(_define, "_")


def composite_op(schema: str) -> Callable[[Function], Function]:
    """Register a function that only calls other ops, and so needs neither a fake nor a gradient."""

    def register(function: Function) -> Function:
        LIBRARY.define(function.__name__ + schema, tags=(torch.Tag.pt2_compliant_tag,))
        for key in ("CompositeImplicitAutograd", TRANSFORMS_KEY):
            LIBRARY.impl(function.__name__, torch.compiler.disable(function), key)
        return function

    return register
