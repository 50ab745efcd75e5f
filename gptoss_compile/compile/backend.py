"""`torch.compile(model, backend="gptoss")`, for those who compile a stock model themselves.

It is the one route that traces a whole model, and the one that ends in Inductor, whose private names are used here.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch.fx import GraphModule

from .. import ops
from ..diagnostics.dumps import Dump
from ..log import first_line, logger
from ..options import checked
from ..passes import MAIN_PASSES, run
from ..passes.fusion import Outcome, Pass
from ..passes.graph import name_parameters

INDUCTOR_DEVICES = ("cpu", "cuda", "xpu")


@functools.cache
def _source_digest() -> str:
    """torch's compile caches see an op's name, but not its fake or its backward."""
    sources = sorted(Path(ops.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def inductor(
    module: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Inductor's cache does not see autograd's settings, such as `donated_buffer`, although they change its code."""
    patches = torch._TorchCompileInductorWrapper(mode, options, None).config  # Raises for an unknown mode or option.
    if any(x.device.type not in INDUCTOR_DEVICES for x in inputs if isinstance(x, torch.Tensor)):
        return module.forward
    autograd: Any = torch._functorch.config
    settings = {
        name: value for name, value in autograd.get_config_copy().items() if isinstance(value, int | float | str)
    }
    tag = torch.compiler.config.cache_key_tag + _source_digest() + repr(sorted(settings.items()))
    try:
        backward_too = autograd.patch(force_non_lazy_backward_lowering=True)  # Later, it would lack the tag.
        with torch.compiler.config.patch(cache_key_tag=tag), backward_too:  # type: ignore[attr-defined]
            return torch._dynamo.lookup_backend("inductor")(module, inputs, config_patches=patches)  # type: ignore[call-arg]
    except torch._dynamo.exc.RestartAnalysis:
        raise
    except Exception as error:
        message = f"Inductor failed, so the rewritten graph runs without it, more slowly: {first_line(error)}"
        warnings.warn(f"gptoss_compile: {message}", stacklevel=1)
        return module.forward


def rewrite(
    module: GraphModule, inputs: Sequence[Any], *, passes: Iterable[Pass] = (), disable: Iterable[str] = ()
) -> list[Outcome]:
    """Put our public ops into a graph that Dynamo handed to a backend, in place, after any `passes` of your own."""
    options = checked("dense", False, disable, None, False, passes=passes)
    dump = Dump("graph", options.dump_dir)
    name_parameters(module, list(inputs), {})
    outcomes = run(module, (*options.passes, *MAIN_PASSES), options.disable, dump.observe)
    dump.finish(outcomes)
    return outcomes


@torch._dynamo.register_backend(name="gptoss")  # type: ignore[misc, call-arg]
def gptoss(
    module: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The caller has no report to ask, so each reason for a miss is logged."""
    outcomes = rewrite(module, inputs)
    for name, reason in sorted({(o.pass_name, o.reason) for o in outcomes if o.status == "declined"}):
        logger.warning(f"gptoss_compile: the {name} pass declined: {reason}")
    return inductor(module, inputs, mode, options)
