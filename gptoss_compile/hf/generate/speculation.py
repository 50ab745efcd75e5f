"""Checking drafts. One step takes the last token and the draft, and after each a token is chosen as in plain decoding.

They are kept up to the first that differs from the draft. So a draft decides how many tokens a step gains, and never
which: greedy tokens are plain decoding's, and sampled ones have its distribution.
"""

import numpy as np
import torch

from ...engine.kv_cache import MARGIN
from .answer import Answer
from .drafts import Drafter
from .processors import Processors
from .rows import Scheduled

LONGEST_PAUSE = 64  # Plain steps between two tries, while drafts are useless.


class Speculation:
    def __init__(self, drafter: Drafter, rows: Scheduled, processors: Processors, answer: Answer) -> None:
        self.drafter, self.rows, self.processors, self.answer = drafter, rows, processors, answer
        self.text = answer.sequences[0].cpu().long().numpy()
        self.most = self.length = min(drafter.most, MARGIN - 1)
        self.pause, self.next_pause, self.checks, self.gained = 0, 0, 0, 0

    def __str__(self) -> str:
        return f"{self.gained / self.checks:.1f} tokens for each check" if self.checks else "no draft to check"

    def saw(self, tokens: list[int]) -> None:
        self.text, self.pause = np.append(self.text, tokens), self.pause - 1

    def is_due(self) -> bool:
        return self.pause <= 0 and self.answer.room > 1 and self.drafter.has_draft(self.text)

    def _adapt(self, drafted: int, accepted: int) -> None:
        """Each drafted token reads more experts, so the next draft is about as long as this one was right."""
        self.length = min(2 * self.length if accepted == drafted else accepted + 1, self.most)
        self.pause = 0 if accepted else self.next_pause
        self.next_pause = 0 if accepted else min(2 * self.next_pause or 2, LONGEST_PAUSE)

    def check(self) -> bool:
        """Whether there was a draft."""
        answer = self.answer
        if not (draft := self.drafter.draft(self.text, min(self.length, answer.room - 1))):
            return False
        logits = self.rows.try_out([int(self.text[-1]), *draft]).to(answer.sequences.device)
        marked, scores, logits = self.processors.along(answer.sequences, draft, logits, answer.ends)
        chosen = marked.tolist()
        accepted = [*map(int.__eq__, chosen, draft), False].index(False)
        count = answer.extend(marked, chosen[: accepted + 1], scores=scores, logits=logits)
        self.rows.commit(count)
        self.saw(chosen[:count])
        self._adapt(len(draft), accepted)
        self.checks, self.gained = self.checks + 1, self.gained + count
        if answer.streamer is not None:
            answer.streamer.put(torch.tensor([chosen[:count]], device="cpu"))
        return True
