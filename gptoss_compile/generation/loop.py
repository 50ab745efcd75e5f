"""The fast loop. Each step is started before the host waits for the token that it takes, so the device never idles.

If that token ends the answer, the step has only written a slot that the cache does not count, drawn no noise and run no
hook. A user's own streamer or criterion may edit weights in place, which no check can see, so the step waits for those.
"""

from .answer import Answer
from .decoder import Decoder
from .sampler import Sampler
from .speculation import Speculation


def run(decoder: Decoder, sampler: Sampler, answer: Answer, speculation: Speculation | None) -> None:
    calls_back = sampler.calls_back or answer.calls_back or bool(decoder.engine.cut)

    def check() -> None:
        if calls_back and not answer.is_complete:
            decoder.check()

    if calls_back:
        decoder.engine.held()
    logits = decoder.prefill(answer.config, (1, 2, 4, speculation.most + 1) if speculation else (1,))
    while True:
        logits = logits.to(answer.sequences.device, sampler.dtype)
        tokens, marked, scores = sampler(answer.sequences, logits)
        tokens = answer.append(tokens, marked, scores=scores, logits=logits, hidden_states=decoder.hidden_states)
        may_start = answer.room > 0 and not (speculation and speculation.is_due())
        started = decoder.start(tokens) if may_start and not answer.calls_back else None
        latest = answer.receive()
        if answer.calls_back and not answer.is_complete:
            tokens = answer.sequences[:, -1:]  # A criterion may have written to them.
            started = decoder.start(tokens) if may_start else None
        check()
        if speculation:
            speculation.saw(latest.tolist())
            while decoder.fast and not (started or answer.is_complete) and speculation.is_due() and speculation.check():
                tokens = answer.sequences[:, -1:]
                check()
        if answer.is_complete:
            return
        logits = decoder.finish(tokens, started)
