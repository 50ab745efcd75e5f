"""The ways to run a model other than a plain `generate`: short calls, a caller's loop and adapters."""

import functools
from typing import Any

from transformers import StoppingCriteriaList, StopStringCriteria

from . import timed
from .harness import Figures, Run
from .loading import made_up_tokenizer

EXPERT_WEIGHTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
STOP_STRINGS = ["\n\nUser:", "THE END"]


def _with_lora(model: Any, *decoding: Any, **settings: Any) -> Figures:
    with timed.adapted(model, init_lora_weights=False, **settings) as wrapped:
        return timed.decode(wrapped.eval(), *decoding)


def measure(run: Run) -> None:
    model = timed.built(run)

    @functools.cache
    def criteria() -> StoppingCriteriaList:
        """What `stop_strings=` makes in each call, which takes stock longer than the answer takes us."""
        return StoppingCriteriaList([StopStringCriteria(made_up_tokenizer(model)[0], STOP_STRINGS)])

    def until_stop(*decoding: Any) -> Figures:
        return timed.decode(*decoding, stopping_criteria=criteria())

    for contender in timed.contenders(run, model):
        for length in (timed.PROMPT, 128 if run.quick else 1024):
            call = functools.partial(timed.generate, model, timed.prompts(model, 1, length), 1)
            run.measure(f"first token after {length}", contender, timed.latency, call, run.device)
        call = functools.partial(model, timed.prompts(model, 2, 128))
        run.measure("forward, 2 x 128", contender, timed.latency, call, run.device)
        both = timed.prompts(model, 1, timed.PROMPT), timed.new_tokens(run, contender)
        run.measure("own loop", contender, timed.decode, model, *both, timed.own_loop)
        logits = {"output_logits": True, "return_dict_in_generate": True}
        run.measure("output_logits", contender, timed.decode, model, *both, **logits)
        states = {"output_hidden_states": True, "return_dict_in_generate": True}
        run.measure("output_hidden_states", contender, timed.decode, model, *both, **states)
        run.measure("stop strings", contender, until_stop, model, *both)
        run.measure("LoRA on attention", contender, _with_lora, model, *both)
        everywhere = {"target_parameters": EXPERT_WEIGHTS}
        run.measure("LoRA on attention and experts", contender, _with_lora, model, *both, **everywhere)
