"""The README's first example, on a saved random checkpoint with a made-up tokenizer."""

import tempfile
import time
from pathlib import Path
from typing import Any

import transformers

from gptoss_compile import from_pretrained, optimize, report

from . import timed
from .harness import OURS, Figures, Run, free_memory, peak_memory, timings
from .serving import link_with_tokenizer

EXAMPLE_TOKENS = 30


def made_up_tokenizer(model: Any) -> tuple[Any, list[str]]:
    """One of the model's size, and the words that are one token each."""
    with tempfile.TemporaryDirectory() as scratch:
        model.config.save_pretrained(scratch)
        words = link_with_tokenizer(Path(scratch), folder := Path(scratch) / "model")
        return transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>"), words


def _through_pipeline(model: Any, name: str, count: int) -> Figures:
    """Whole calls, with tokenizing and prefill: of `count` tokens, and of the few that the example asks for."""
    pipe, prompt = transformers.pipeline("text-generation", model, tokenizer=name), "A class definition is"
    (first_call,) = timings(lambda: pipe(prompt, max_new_tokens=EXAMPLE_TOKENS), model.device, 1)

    def answer(tokens: int) -> Any:
        return pipe(prompt, max_new_tokens=tokens, min_new_tokens=tokens)

    times = timings(lambda: answer(count), model.device)
    short = timed.latency(lambda: answer(EXAMPLE_TOKENS), model.device)["ms"]
    found = report(model)
    return {
        "tok/s": [count / seconds for seconds in times],
        f"ms for {EXAMPLE_TOKENS} tokens": short,
        "s first call": first_call,
        "note": f"{found.kernels}; {found.loop}",
    }


def measure(run: Run) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        optimize(timed.built(run)).save_pretrained(scratch, max_shard_size="5GB")
        link_with_tokenizer(Path(scratch), folder := Path(scratch) / "model")
        free_memory(run.device)
        with peak_memory(run.device) as peak:
            started = time.perf_counter()
            model = from_pretrained(folder, device_map="auto" if run.device.type == "cuda" else run.device)
        run.record("from_pretrained", OURS, s=time.perf_counter() - started, **peak)
        count = timed.new_tokens(run, OURS)
        run.measure("the README's pipeline", OURS, _through_pipeline, model, str(folder), count)
        run.measure("decode, batch 1", OURS, timed.decode, model, timed.prompts(model, 1, timed.PROMPT), count)
