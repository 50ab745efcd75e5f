"""`python -m benchmarks.serving MODEL`: a chat's next turn, one client, a schema, and many clients, on one server.

MODEL is a shape, whose random weights are drawn on the device, or a folder with a config and weights. A tokenizer of
the right size is made up. Each load runs a few times, since the server captures a CUDA graph when a step's size comes
for the second time. Every run is printed.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import random
import re
import signal
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HOST, STARTED = "127.0.0.1", time.perf_counter()
SPECIAL = [f"<|{name}|>" for name in ("endoftext", "return", "call", "start", "end", "message", "channel", "constrain")]
TEMPLATE = (
    "<|start|>system<|message|>Be brief.<|end|>{% for m in messages if m.role == 'user' %}"
    "<|start|>user<|message|>{{ m.content }}<|end|><|start|>assistant{% endfor %}"
)
PROMPT_WORDS, HISTORY_WORDS, TURN_WORDS = 100, 16_000, 200
DIGITS = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 100, "maxItems": 100}
Text = Callable[[int], str]  # Of so many random words, which are one token each.


class Reply(NamedTuple):
    first: float  # Seconds to the first token.
    seconds: float
    tokens: int  # 0 if it was lost.
    cached: int
    stream: bytes


def say(text: str) -> None:
    print(f"[{time.perf_counter() - STARTED:5.1f} s] {text}", flush=True)


def link_with_tokenizer(source: Path, folder: Path) -> list[str]:
    """Returns the words that are one token each."""
    folder.mkdir()
    for file in [source / "config.json", *source.glob("*.safetensors*")]:
        (folder / file.name).symlink_to(file.resolve())
    size, alphabet = json.loads((source / "config.json").read_text())["vocab_size"], pre_tokenizers.ByteLevel.alphabet()
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    count = size - len(alphabet) - len(SPECIAL)
    words = list(map("".join, itertools.islice(itertools.chain.from_iterable(spellings), count)))
    tokens = [*sorted(alphabet), *(f"Ġ{word}" for word in words)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": "<|return|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ends = {"eos_token_id": tokenizer.token_to_id("<|return|>"), "pad_token_id": tokenizer.token_to_id(SPECIAL[0])}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    return words


def serve(model: str, scratch: str, *flags: str) -> None:
    """The server's process. Only this one imports torch."""
    import torch
    from transformers import GptOssConfig

    from gptoss_compile import cli, optimize
    from gptoss_compile.serving import checkpoint

    from . import models

    def drawn(*_: Any, **__: Any) -> Any:
        torch.manual_seed(0)
        return optimize(models.build(model, "cuda" if torch.cuda.is_available() else "cpu"))

    if model in models.SHAPES:
        GptOssConfig(**models.SHAPES[model]).save_pretrained(scratch)
        checkpoint.load_model = drawn
    words = link_with_tokenizer(Path(scratch if model in models.SHAPES else model), folder := Path(scratch, "model"))
    Path(scratch, "words").write_text(" ".join(words))
    sys.exit(cli.main(["serve", str(folder), *flags]))


@contextlib.contextmanager
def server(model: str, scratch: str) -> Iterator[int]:
    """Yields its port, once it is ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", "import sys, benchmarks.serving as b; b.serve(*sys.argv[1:])", model, scratch]
    with subprocess.Popen([*command, "--host", HOST, "--port", str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection((HOST, port)):
                    break
                if process.poll() is not None:
                    raise RuntimeError("the server stopped")
                time.sleep(0.05)
            yield port
        finally:
            process.kill()  # Its HTTP process follows it.


async def ask(port: int, turns: list[str], tokens: int, **fields: Any) -> Reply:
    """Over a bare socket: the `openai` client spends more time on a chunk than the server does."""
    messages = [{"role": "user", "content": turn} for turn in turns]
    fields = {"messages": messages, "max_tokens": tokens, "temperature": 0} | fields
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Type: application/json"
    started, first, stream = time.perf_counter(), math.inf, bytearray()
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_connection(HOST, port)
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        while data := await reader.read(1 << 16):
            stream += data
            if first == math.inf and re.search(rb'"(content|reasoning)":', stream):
                first = time.perf_counter() - started
        writer.close()
    usage = re.search(rb'"completion_tokens":(\d+).*"cached_tokens":(\d+).*\n\ndata: \[DONE\]', stream)
    made, cached = map(int, usage.groups()) if usage else (0, 0)
    return Reply(first, time.perf_counter() - started, made, cached, bytes(stream))


def alone(port: int, turns: list[str], tokens: int, **fields: Any) -> Reply:
    if not (reply := asyncio.run(ask(port, turns, tokens, **fields))).tokens:
        raise RuntimeError(f"a request failed: {reply.stream[-500:]!r}")
    return reply


def runs(values: list[float], unit: str) -> str:
    return f"{statistics.median(values):,.0f} {unit} at the median of {', '.join(f'{each:,.0f}' for each in values)}"


def one_client(port: int, text: Text, tokens: int) -> None:
    replies = [alone(port, [text(PROMPT_WORDS)], tokens, ignore_eos=True) for _ in range(5)]
    say(f"One client: {runs([reply.tokens / reply.seconds for reply in replies], 'tok/s')}")
    say(f"  its first token: {runs([1000 * reply.first for reply in replies], 'ms')}")


def with_schema(port: int, text: Text) -> None:
    """Random weights would never end their reasoning, so a bias takes them to the final channel."""
    bias = {sorted(pre_tokenizers.ByteLevel.alphabet()).index("f"): 100}
    wanted = {"type": "json_schema", "json_schema": {"name": "digits", "schema": DIGITS}}
    replies = [alone(port, [text(PROMPT_WORDS)], 400, response_format=wanted, logit_bias=bias) for _ in range(5)]
    for reply in replies:
        answer = b"".join(re.findall(rb'"content":"([^"]*)"', reply.stream)).decode()
        if not re.fullmatch(r"\[\d(, ?\d){99}\]", answer):
            raise ArithmeticError(f"the answer {answer!r} breaks its schema: {reply.stream[-500:]!r}")
    say(f"One client with a schema, which holds: {runs([reply.tokens / reply.seconds for reply in replies], 'tok/s')}")


def next_turns(port: int, text: Text) -> None:
    turns, replies = [text(HISTORY_WORDS)], []
    say(f"A history of {HISTORY_WORDS:,} tokens: {1000 * alone(port, turns, 2).first:,.0f} ms to the first token")
    for _ in range(9):
        turns.append(text(TURN_WORDS))
        replies.append(alone(port, turns, 2))
    if min(reply.cached for reply in replies) < HISTORY_WORDS - TURN_WORDS:
        raise ArithmeticError(f"the history was computed again: {[reply.cached for reply in replies]} were cached")
    say(f"  then turns of {TURN_WORDS} more: {runs([1000 * reply.first for reply in replies], 'ms')}")


def many_clients(name: str, port: int, prompts: list[str], tokens: int, **fields: Any) -> None:
    async def at_once() -> list[Reply]:
        return await asyncio.gather(*(ask(port, [prompt], tokens, ignore_eos=True, **fields) for prompt in prompts))

    started, replies = time.perf_counter(), asyncio.run(at_once())
    speed = sum(reply.tokens for reply in replies) / (time.perf_counter() - started)
    firsts = sorted(1000 * reply.first for reply in replies)
    say(
        f"{len(prompts)} clients, {name}: {speed:,.0f} tok/s, {sum(reply.tokens != tokens for reply in replies)} lost. "
        f"First token: {statistics.median(firsts):,.0f} ms at the median, "
        f"{firsts[math.ceil(0.99 * len(firsts)) - 1]:,.0f} ms at the 99th percentile"
    )


def measure(port: int, words: list[str], clients: int, tokens: int) -> None:
    draw = random.Random(0)

    def text(count: int) -> str:
        return "".join(f" {word}" for word in draw.choices(words, k=count))

    say(f"The server is ready. Unless it says otherwise, a request has {PROMPT_WORDS} tokens in and {tokens} out")
    one_client(port, text, tokens)
    with_schema(port, text)
    next_turns(port, text)
    loads = [("8 tokens each, to warm up", 8, 0), ("greedy", tokens, 0), ("greedy", tokens, 0), ("sampling", tokens, 1)]
    for name, count, temperature in loads:
        many_clients(name, port, [text(PROMPT_WORDS) for _ in range(clients)], count, temperature=temperature)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("model", help="20b, 120b, tiny, or a folder with a gpt-oss config and weights")
    parser.add_argument("--clients", type=int, default=256, help="how many at once (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=256, help="in each answer (default: %(default)s)")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the server is stopped too.
    with tempfile.TemporaryDirectory() as scratch, server(options.model, scratch) as port:
        measure(port, Path(scratch, "words").read_text().split(), options.clients, options.tokens)


if __name__ == "__main__":
    main()
