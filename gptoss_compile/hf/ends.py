"""The last norm and the head. A decode step replays them, since launching them takes longer than they run."""

from torch import Tensor, nn

from ..compile.modules import BoundGraph, compiled_of
from ..compile.tracing import Input
from ..engine.plan import HIDDEN
from ..engine.replay import Replay
from ..log import Fallback, require
from ..runtime.cuda_graphs import Buffer
from .outside import Outside
from .parts import bind

MOST_ROWS = 8  # With more, the device is what a step waits for, and copying the logits would only cost.


def _bound(module: nn.Module, like: Input) -> BoundGraph:
    if (compiled := compiled_of(module)) is None:
        raise Fallback("it must be really called")
    bound = bind(module, compiled, (like,))
    require(bound.can_capture(bound.whole) and not bound.drops_out, "it cannot be replayed")
    return bound


def replayed_logits(outside: Outside, replay: Replay, hidden: Tensor | Buffer, like: Input) -> Tensor:
    """Of the last layer's result. Raises `Fallback`."""
    require(replay.batch.length == 1 and replay.size <= MOST_ROWS, "the step is too large")
    require(outside.guard.holds(), "a hook has changed them")
    model = outside.model
    norm, head = _bound(model.model.norm, like), _bound(model.lm_head, like)

    def body(values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"logits": head(*norm(values[HIDDEN]))[0]}

    key = norm.identity, head.identity, replay.size
    logits = replay.graphs.run(key, body, {HIDDEN: hidden}, replay.shape, replay.size)["logits"]
    return logits.holding(replay.shape).part.clone()
