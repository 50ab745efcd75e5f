"""One call of `generate`, as the engine's loop: all its rows take each step together."""

import contextlib
from typing import Any

from torch import Tensor

from ...compile.guard import checked_once
from ...engine.loop import Loop
from ...engine.plan import Run
from ...log import Fallback, require
from ...runtime.cuda_graphs import can_replay
from ..context import UserCodeFound
from ..steps import Steps
from .answer import Answer
from .drafts import Drafter
from .processors import Processors
from .request import RECORDED, Request, is_callers
from .rows import Abandoned, Called, Scheduled
from .speculation import Speculation

STRETCH = 16  # Steps. Without callbacks only another thread can change the model, which is looked for this often.
INTERRUPTED = "the fast loop, calling the model once a callback had put user code in it"


def unseen_runs(steps: Steps, request: Request, calls_back: bool) -> list[Run]:
    """Raises `Fallback` if someone would notice what the scheduler leaves out."""
    require(request.tokens is not None, "inputs_embeds was passed")
    for name in RECORDED:
        require(not request.arguments.get(name), f"{name} is on")
    require(not (calls_back and is_callers(request.cache)), "a callback may read the cache")
    return steps.survey()


class Generation(Loop):
    """Making one raises `Fallback`."""

    def __init__(self, steps: Steps, answer: Answer, processors: Processors, drafter: Drafter | None) -> None:
        self.steps, self.answer, self.processors = steps, answer, processors
        request, config = answer.request, answer.config
        calls_back = processors.calls_back or answer.calls_back
        is_seen = is_callers(request.cache) or bool(config.return_dict_in_generate or request.past)
        # A row that has ended gets the padding token, if there is one. It may leave unless its logits or keys are seen.
        self.retires = answer.pad is not None and not (is_seen or processors.calls_back)
        self.rows: Scheduled | Called
        self.speculation: Speculation | None = None
        try:
            runs = unseen_runs(steps, request, calls_back)
        except Fallback as reason:
            require(not drafter, f"there are drafts, and {reason}")
            self.rows, self.note = Called(steps, request, config), f"the fast loop, calling the model, since {reason}"
            return
        self.rows = Scheduled(steps, request, answer.room, is_seen, drafter)
        self.speculation = Speculation(drafter, self.rows, processors, answer) if drafter else None
        steps.refuses_user_code = calls_back  # A callback may put some in the model at any step.
        replays = can_replay(len(request.given), steps.like.device) and all(run.can_capture for run in runs)
        self.note = "the fast loop, " + ("replaying its steps" if replays else "without replaying its steps")

    def waits(self) -> bool:
        """A user's own processor, criterion or streamer may edit weights in place, which no check can see."""
        return self.answer.calls_back or self.answer.room <= 0 or bool(self.speculation and self.speculation.is_due())

    def _wait(self) -> None:
        self.receive()
        if self.answer.is_complete:
            raise Abandoned

    def _logits(self) -> Tensor | None:
        """None if a draft was checked in place of a step."""
        answer, speculation = self.answer, self.speculation
        if self.steps.refuses_user_code:
            self.steps.check_around_layers()  # The runner sees to the layers, while the device works.
        if answer.arrival is None and speculation and speculation.is_due() and speculation.check():
            return None
        if self.retires:
            self.rows.retire(answer.ended)
        return self.rows.step(answer.sequences[:, -1].long(), self._wait)  # A criterion may have changed them.

    def run(self) -> Tensor | None:
        while self.answer.goes_on:
            try:
                if (logits := self._logits()) is not None:
                    return logits
            except Abandoned:
                break
            except (Fallback, UserCodeFound):
                if not isinstance(rows := self.rows, Scheduled):
                    raise
                rows.close(fills=True)
                self.rows = Called(self.steps, self.answer.request, self.answer.config, rows.width)
                self.note, self.speculation, self.steps.refuses_user_code = INTERRUPTED, None, False
        return None

    def receive(self) -> None:
        if self.answer.arrival:
            tokens = self.answer.receive()
            if self.speculation:
                self.speculation.saw(tokens.tolist())

    def _choose(self, logits: Tensor, live: Tensor | None) -> None:
        answer, rows = self.answer, self.rows
        tokens, marked, scores, logits = self.processors(answer.sequences, logits.to(answer.sequences.device), live)
        answer.append(
            tokens, marked, scores=scores, logits=logits, hidden_states=rows.hidden_states, attentions=rows.attentions
        )

    def choose(self, logits: Tensor) -> None:
        if not self.answer.is_complete:
            self.rows.commit(1)
            self._choose(logits, self.rows.live)

    def result(self) -> Any:
        speculation = self.speculation
        try:
            self._choose(self.rows.prefill((1, 2, 4, speculation.most + 1) if speculation else (1,)), None)
            while self.answer.goes_on:
                is_alone = isinstance(self.rows, Scheduled) and not (self.steps.refuses_user_code or speculation)
                with checked_once() if is_alone else contextlib.nullcontext():
                    for _ in range(STRETCH):
                        if self.answer.goes_on:
                            self.step()
        finally:
            self.rows.close()
        self.steps.state.log.loop = self.note + (f", with {speculation}" if speculation else "")
        return self.answer.result()
