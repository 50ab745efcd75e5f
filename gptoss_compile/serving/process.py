"""A `Backend` on the process in which transformers' server runs the model."""

import asyncio

import torch
from transformers.cli.serving.model_manager import EngineClient

from .backend import Generation, GrammarError, PromptError
from .batching import Prompt
from .harmony import END_OF_TEXT
from .refusal import Refusal


class ProcessStream:
    def __init__(self, engine: EngineClient, generation: Generation) -> None:
        self.unread: list[int] = []
        self.news = asyncio.Event()
        ends, sampling = generation.end_tokens, generation.sampling
        self.gives_up = engine.processor.convert_tokens_to_ids(END_OF_TEXT) if sampling.grammar else None
        ends = ends if self.gives_up is None else [*ends, self.gives_up]
        settings = generation.extras | {"max_new_tokens": generation.max_tokens, "eos_token_id": sorted(set(ends))}
        if engine.use_cb:
            prompt = Prompt(generation.prompt)
            prompt.sampling = sampling
            arguments = {"input_ids": prompt}, settings | {"do_sample": False}
        else:
            ids = torch.tensor([generation.prompt])
            arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, settings | {"sampling": sampling}
        self.task = asyncio.create_task(engine._send_request("generate", arguments, self))
        self.task.add_done_callback(lambda _: self.news.set())

    def put_token(self, token: int) -> None:
        self.unread.append(token)
        self.news.set()

    async def read(self) -> tuple[list[int], bool]:
        await self.news.wait()
        self.news.clear()
        tokens, self.unread = self.unread, []
        if self.task.done() and (error := self.task.exception()):
            if isinstance(error, ValueError):
                raise PromptError(error) if "prompt" in str(error) else Refusal("generation_config", str(error))
            raise error
        if tokens and tokens[-1] == self.gives_up:
            raise GrammarError
        return tokens, self.task.done()

    def cancel(self) -> None:
        self.task.cancel()


class ProcessBackend:
    def __init__(self, engine: EngineClient) -> None:
        self.engine, self.tokenizer, self.generation_config = engine, engine.processor, engine.generation_config
        self.vocab_size = engine.model_config.vocab_size
        self.context = engine.generation_state.context_length(engine.model_config)

    def submit(self, generation: Generation) -> ProcessStream:
        if generation.extras and self.engine.use_cb:
            field = f"generation_config.{next(iter(generation.extras))}"
            raise Refusal(field, "this is not supported under continuous batching")
        return ProcessStream(self.engine, generation)

    @property
    def is_dead(self) -> bool:
        return self.engine.is_dead
