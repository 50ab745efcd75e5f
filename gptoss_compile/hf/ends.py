"""The last norm and the head. A decode step replays them, since launching them takes longer than they run."""

import contextlib

from torch import Tensor, nn

from ..compile.modules import BoundGraph, compiled_of
from ..compile.tracing import Input
from ..engine.plan import HIDDEN
from ..engine.replay import Replay
from ..log import Fallback, require
from ..runtime.cuda_graphs import Buffer
from . import user_code
from .parts import bind

MOST_ROWS = 8  # With more, the device is what a step waits for, and copying the logits would only cost.


def _bound(module: nn.Module, like: Input) -> BoundGraph:
    if (compiled := compiled_of(module)) is None or user_code.around(module):
        raise Fallback("it must be really called")
    bound = bind(module, compiled, (like,))
    require(bound.can_capture(bound.whole) and not bound.drops_out, "it cannot be replayed")
    return bound


class Ends:
    """For one forward, in which stock's code calls `norm` and `head` in place of the modules."""

    def __init__(self, model: nn.Module, backbone: nn.Module) -> None:
        self.owners = (backbone, "norm"), (model, "lm_head")  # A hook may yet replace them.
        self.normed: Tensor | None = None

    def replay(self, replay: Replay, hidden: Tensor | Buffer, like: Input) -> Tensor | None:
        """The norm's result, if both could be replayed on the last layer's."""
        if replay.batch.length == 1 and replay.size <= MOST_ROWS:
            with contextlib.suppress(Fallback):
                norm, head = (_bound(getattr(*owner), like) for owner in self.owners)

                def body(values: dict[str, Tensor]) -> dict[str, Tensor]:
                    return {"normed": (normed := norm(values[HIDDEN])[0]), "logits": head(normed)[0]}

                key, shape = (norm.identity, head.identity, replay.size), replay.shape
                results = replay.graphs.run(key, body, {HIDDEN: hidden}, shape, replay.size)
                self.normed, self.logits = (each.holding(shape).part.clone() for each in results.values())
        return self.normed

    def norm(self, hidden: Tensor) -> Tensor:
        return hidden if hidden is self.normed else getattr(*self.owners[0])(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        is_done = self.normed is not None and hidden.is_set_to(self.normed)
        return self.logits if is_done else getattr(*self.owners[1])(hidden)
