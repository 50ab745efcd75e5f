"""`torch.compile(model, backend="gptoss")`, for those who compile a stock model themselves."""

from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch.fx import GraphModule

from .. import options
from ..diagnostics.log import Log, logger
from ..passes import FORWARD_PASSES
from . import compiler


@torch._dynamo.register_backend(name="gptoss")  # type: ignore[misc, call-arg]
def gptoss(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """The caller has no report to ask, so each reason for a miss is logged."""
    log, chosen = Log(), options.checked("dense", False, (), None, False)
    compiled = compiler.Backend("graph", None, chosen, log, FORWARD_PASSES, compiler.inductor)(module, inputs)
    misses = {(o.pass_name, o.reason) for o in log.compilations[0].outcomes if o.status == "declined"}
    for name, reason in sorted(misses):
        logger.warning(f"gptoss_compile: the {name} pass declined: {reason}")
    return compiled
