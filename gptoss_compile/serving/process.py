"""A `Backend` on the process in which transformers' server runs the model."""

import asyncio
from collections.abc import Sequence

import torch
from transformers.cli.serving.model_manager import EngineClient

from .backend import Generation, GrammarError, PromptError, Update
from .batching import Prompt
from .harmony import END_OF_TEXT
from .refusal import Refusal


def _extras(generation: Generation) -> dict[str, float]:
    """The settings that only `generate` follows, under transformers' names."""
    sampling = generation.sampling
    given = {"min_p": sampling.min_p if sampling.temperature else 0, "min_new_tokens": generation.min_tokens}
    given["repetition_penalty"] = sampling.repetition_penalty if sampling.repetition_penalty != 1 else 0
    return generation.extras | {name: value for name, value in given.items() if value}


class ProcessStream:
    def __init__(self, engine: EngineClient, generation: Generation) -> None:
        self.unread: list[int] = []
        self.news, self.max_tokens = asyncio.Event(), generation.max_tokens
        ends, sampling = generation.end_tokens, generation.sampling
        self.gives_up = engine.processor.convert_tokens_to_ids(END_OF_TEXT) if sampling.grammar else None
        ends = ends if self.gives_up is None else [*ends, self.gives_up]
        ends = sorted(set(ends)) or [engine.model_config.vocab_size]  # With none, stock would use the checkpoint's.
        settings: dict[str, object] = {**_extras(generation)}
        settings |= {"max_new_tokens": max(self.max_tokens, 1), "eos_token_id": ends}
        arguments: tuple[dict[str, object], dict[str, object]]
        if engine.use_cb:
            prompt = Prompt(generation.prompt)
            prompt.sampling = sampling
            arguments = {"input_ids": prompt}, settings | {"do_sample": False}
        else:
            ids, own = torch.tensor([generation.prompt]), engine.generation_config
            # A request may turn off what the checkpoint turns on.
            settings |= {key: getattr(sampling, key) for key in ("min_p", "repetition_penalty") if getattr(own, key)}
            arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, settings | {"sampling": sampling}
        self.task = asyncio.create_task(engine._send_request("generate", arguments, self))
        self.task.add_done_callback(lambda _: self.news.set())

    def put_token(self, token: int) -> None:
        if self.max_tokens:
            self.unread.append(token)
            self.news.set()

    async def read(self) -> Update:
        await self.news.wait()
        self.news.clear()
        tokens, self.unread = self.unread, []
        if self.task.done() and (error := self.task.exception()):
            if isinstance(error, ValueError):
                raise PromptError(error) if "prompt" in str(error) else Refusal("generation_config", str(error))
            raise error
        if tokens and tokens[-1] == self.gives_up:
            raise GrammarError
        return Update(tokens, self.task.done())

    def cancel(self) -> None:
        self.task.cancel()


class ProcessBackend:
    adapters: Sequence[str] = ()

    def __init__(self, engine: EngineClient) -> None:
        self.engine, self.tokenizer, self.generation_config = engine, engine.processor, engine.generation_config
        self.vocab_size = engine.model_config.vocab_size
        self.context = engine.generation_state.context_length(engine.model_config)

    def submit(self, generation: Generation) -> ProcessStream:
        if generation.top_logprobs is not None:
            raise Refusal("logprobs", "this is not supported", "unsupported_parameter")
        if self.engine.use_cb and (extras := _extras(generation)):
            name = next(iter(extras)).replace("_new", "")
            field = f"generation_config.{name}" if generation.extras else name
            raise Refusal(field, "this is not supported under continuous batching", "unsupported_parameter")
        return ProcessStream(self.engine, generation)

    @property
    def is_dead(self) -> bool:
        return self.engine.is_dead
