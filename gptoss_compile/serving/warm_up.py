"""Requests that the server sends itself before it opens its port, so that no client waits for a compile."""

import contextlib
import json
from typing import Any

from .app import Service
from .fields import Body, ChatBody, CompletionBody
from .refusal import Refusal

# Prompts of different lengths take different kernels. On a CPU they do not, and long ones would take minutes.
CUDA_LENGTHS = (1, 8, 24, 48, 96, 192, 384, 768, 1536, 3072)
CHOICES: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 1, "response_format": {"type": "json_object"}},
    {},
)


async def warm_up(service: Service, on_cuda: bool) -> None:
    requests: list[tuple[type[Body], dict[str, Any]]] = [
        (CompletionBody, {"prompt": " a" * length, "temperature": 0}) for length in (CUDA_LENGTHS if on_cuda else (2,))
    ]
    requests += [(ChatBody, {"messages": [{"role": "user", "content": "Hello"}]} | choice) for choice in CHOICES]
    requests += [(CompletionBody, {"prompt": " a", "model": name, "logprobs": 1}) for name in service.models]
    for number, (kind, body) in enumerate(requests):
        fields = {"max_tokens": 4, "cache_salt": f"warm-up {number}"}  # So that each prompt is computed whole.
        with contextlib.suppress(Refusal):  # The context may be short, and there may be no chat template.
            await service.respond(kind, json.dumps(body | fields).encode())
