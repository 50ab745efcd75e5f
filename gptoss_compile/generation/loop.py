"""The fast loop. Each step is queued before the host waits for the token that it takes, so the device never idles.

If that token ends the answer, the step has only written a slot that the cache does not count, and drawn no noise.
"""

import torch

from .answer import Answer
from .decoder import Decoder
from .sampler import Sampler


def run(decoder: Decoder, sampler: Sampler, answer: Answer, calls_back: bool) -> None:
    """If it `calls_back` to user code, that may change the model or the cache. The rest then calls the model."""
    logits, device, fast = decoder.prefill(), answer.sequences.device, True
    while True:
        logits = logits.to(device, torch.float32)
        tokens, marked, scores = sampler(answer.sequences, logits)
        tokens = answer.append(tokens, marked, scores=scores, logits=logits)
        ahead = decoder.step(tokens) if fast and decoder.engine.capturable and answer.room > 0 else None
        if answer.is_complete():
            return
        if fast := fast and (not calls_back or decoder.is_current()):
            logits = decoder.step(tokens) if ahead is None else ahead
            decoder.advance(1)
        else:
            decoder.engine.state.log.loop = "the fast loop, until a callback changed the model or read the cache"
            logits = decoder.call_model(tokens)
