"""After which steps the requests of a batch send their tokens on."""

from serving.servers import HAS_SERVER, needs_server
from transformers.generation.continuous_batching import RequestState

if HAS_SERVER:
    from gptoss_compile.serving.batching import FEW_STREAMS, PAUSE, Pacer

pytestmark = needs_server


def under_way(count):
    return [RequestState(str(number), [1], generated_tokens=[2]) for number in range(count)]


def sending(states, times):
    pace, found = Pacer(), []
    for time in times:
        pace(states, 100 + time * PAUSE)
        found.append([state for state in states if state.streaming])
    return found


def test_a_few_requests_send_every_token():
    states = under_way(FEW_STREAMS)
    assert sending(states, [0, 0.1, 0.2]) == [states] * 3


def test_a_crowd_sends_after_each_pause_and_a_first_token_at_once():
    new = RequestState("new", [1])
    states = [*under_way(FEW_STREAMS), new]
    assert sending(states, [0, 0.6, 1.2, 1.8, 2.4]) == [states, [new], states, [new], states]
