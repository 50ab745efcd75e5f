"""`generate` and `chat`: the answer on stdout, and the reasoning and any notes on stderr."""

import contextlib
import copy
import inspect
import sys
import time
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GptOssForCausalLM, TextStreamer

from . import harmony, prompt
from .harmony import Message
from .reader import Paragraphs, Piece, Reader

PLAIN_TOKENS, REASONING_TOKENS = 256, 4096
CACHE = "cache" if "cache" in inspect.signature(GptOssForCausalLM.forward).parameters else "past_key_values"


def _aside(text: str) -> None:
    print(f"\033[2m{text}\033[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)


class Printer:
    """A streamer for `generate`."""

    def __init__(self, tokenizer: Any, ends: list[int]) -> None:
        self.reader, self.paragraphs, self.ends = Reader(tokenizer, harmony.has_channels(tokenizer)), Paragraphs(), ends
        self.times: list[float] = []  # Of the prompt, and of each token.
        self.answer, self.kind, self.ended = "", "", False

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            self.ended = int(tokens) in self.ends
            self._show(self.reader.feed([] if self.ended else [int(tokens)]))

    def end(self) -> None:
        self._show(self.reader.finish(cut_off=not self.ended))
        self._write("\n" * bool(self.kind))
        if not self.ended:
            place = "in its reasoning" if self.kind == "reasoning" else "short"
            _aside(f"[The answer was cut {place} after {len(self.times) - 1} tokens. --tokens allows more.]\n")

    def _write(self, text: str) -> None:
        if self.kind == "answer":
            print(text, end="", flush=True)
        else:
            _aside(text)

    def _show(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.kind != self.kind:
                self._write("\n" * bool(self.kind))
                self.kind = piece.kind
                self._write({"reasoning": "Reasoning: ", "call": f"Call to {piece.tool}: "}.get(piece.kind, ""))
            self._write(text := self.paragraphs(piece))
            self.answer += text if piece.kind == "answer" else ""

    def speed(self) -> str:
        """From the first token on."""
        steps = len(self.times) - 2
        return f"{steps / (self.times[-1] - self.times[1]):,.1f} tok/s" if steps > 0 else "too short to time"


class Terminal:
    def __init__(self, model: Any, tokenizer: Any, tokens: int | None, effort: str | None) -> None:
        channels = harmony.has_channels(tokenizer)
        if effort and not (channels and tokenizer.chat_template):
            raise ValueError("--reasoning-effort needs a model with channels and a chat template")
        self.model, self.tokenizer = model, tokenizer
        self.limit = tokens or (REASONING_TOKENS if channels else PLAIN_TOKENS)
        self.settings = {"reasoning_effort": effort} if effort else {}
        self.ends = harmony.end_tokens(tokenizer, model.generation_config)
        self.cache, self.cached = DynamicCache(config=model.config), list[int]()

    def _encode(self, messages: list[Message]) -> list[int]:
        text = prompt.write(self.tokenizer, prompt.Conversation(messages, settings=self.settings, source="MODEL"))
        return prompt.encode(self.tokenizer, text, self.model.config.max_position_embeddings, "the conversation")

    def _generate(self, tokens: list[int], limit: int, **settings: Any) -> None:
        ids, ends = torch.tensor([tokens], device=self.model.device), self.ends or None
        self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, eos_token_id=ends, **settings
        )

    def answer(self, text: str, raw: bool) -> None:
        if not text:
            raise ValueError("the prompt is empty")
        if raw and self.settings:
            raise ValueError("--reasoning-effort is written by the chat template, which --raw leaves out")
        if raw or not self.tokenizer.chat_template:
            self._generate(self.tokenizer(text).input_ids, self.limit, streamer=TextStreamer(self.tokenizer, True))
        else:
            self._generate(
                self._encode([Message("user", text)]), self.limit, streamer=Printer(self.tokenizer, self.ends)
            )

    def _remember(self, tokens: list[int]) -> int:
        """Bring the cache up to `tokens`, and return how many of them it already held."""
        if tokens[: len(self.cached)] != self.cached:  # As when the date in the system message changes.
            self.cache, self.cached = DynamicCache(config=self.model.config), []
        held = len(self.cached)
        if len(tokens) > held:
            self._generate(tokens, 1, **{CACHE: self.cache})
        self.cached = tokens
        return held

    def chat(self, instructions: str | None) -> None:
        """The next prompt leaves this turn's reasoning out, and a sliding layer cannot go back to before it.

        So the cache that is kept holds only prompts, and each answer is written into a copy.
        """
        messages = [Message("developer", instructions)] if instructions else []
        with contextlib.suppress(EOFError):
            while True:
                if not (text := input("> " if sys.stdin.isatty() else "").strip()):
                    continue
                messages.append(Message("user", text))
                tokens, printer = self._encode(messages), Printer(self.tokenizer, self.ends)
                held = self._remember(tokens[:-1])
                self._generate(tokens, self.limit, streamer=printer, **{CACHE: copy.deepcopy(self.cache)})
                _aside(f"[{printer.speed()}, {held} of the prompt's {len(tokens)} tokens were cached]\n")
                messages += [Message("answer", printer.answer)] * bool(printer.answer)
