"""The fast loop. Each step is queued before the host waits for the token that it takes, so the device never idles.

If that token ends the answer, the step has only written a slot that the cache does not count, and drawn no noise.
"""

from .answer import Answer
from .decoder import Decoder
from .sampler import Sampler
from .speculation import Speculation

INTERRUPTED = "the fast loop, until a callback changed the model or read the cache"


def run(decoder: Decoder, sampler: Sampler, answer: Answer, speculation: Speculation | None, calls_back: bool) -> None:
    """If it `calls_back` to user code, that may change the model or the cache. The rest then calls the model."""
    logits, fast = decoder.prefill((1, 2, 4, speculation.most + 1) if speculation else (1,)), True

    def is_fast() -> bool:
        return fast and (not calls_back or decoder.is_current())

    while True:
        logits = logits.to(answer.sequences.device, sampler.dtype)
        tokens, marked, scores = sampler(answer.sequences, logits)
        tokens = answer.append(tokens, marked, scores=scores, logits=logits)
        runs_ahead = fast and decoder.engine.capturable and answer.room > 0
        ahead = decoder.step(tokens) if runs_ahead and not (speculation and speculation.is_due()) else None
        latest = answer.receive()
        fast = answer.is_complete or is_fast()
        if speculation:
            speculation.saw(latest.tolist())
            while fast and ahead is None and not answer.is_complete and speculation.is_due() and speculation.check():
                tokens, fast = answer.sequences[:, -1:], is_fast()
        if answer.is_complete:
            return
        if fast:
            logits = decoder.step(tokens) if ahead is None else ahead
            decoder.advance(1)
        else:
            decoder.engine.state.log.loop = INTERRUPTED
            logits = decoder.call_model(tokens)
