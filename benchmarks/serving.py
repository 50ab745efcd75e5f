"""`python -m benchmarks.serving CHECKPOINT_DIR`: the server beside `generate` and `generate_batch`.

The folder needs only a config and weights, as `optimize(models.build("20b", "cuda")).save_pretrained(folder)` writes
them. A tokenizer of the right size is made up. Two servers and this process each load the model, side by side, which
takes about 65 GiB for the 20b. They are then timed one at a time. With no GPU the load is cut down to a smoke test.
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
PROMPT_WORDS, BLOCKS, RUNS = 100, 640, 3  # A request takes two blocks of the cache.
DIGITS = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 60, "maxItems": 60}


class Reply(NamedTuple):
    first: float  # Seconds to the first token.
    seconds: float
    tokens: int  # 0 if it was lost.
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


@contextlib.contextmanager
def server(folder: Path, name: str, *flags: str) -> Iterator[Callable[[], int]]:
    """Yields a function that waits until the server is ready, and returns its port."""
    with socket.create_server((HOST, 0)) as probe:
        port, log = probe.getsockname()[1], folder.with_name(f"{name}.log")
    command = [
        sys.executable,
        "-c",
        "import sys, gptoss_compile.cli as cli; sys.exit(cli.main())",
        "serve",
        str(folder),
    ]
    command += ["--host", HOST, "--port", str(port), *flags]

    def ready() -> int:
        while process.poll() is None:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection((HOST, port)):
                say(f"The server {name} is ready")
                return port
            time.sleep(0.1)
        raise RuntimeError(f"the server {name} stopped")

    with log.open("w") as errors, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors) as process:
        try:
            yield ready
        finally:
            process.kill()  # Its model's process follows it.
            if re.search("Traceback|gptoss-compile:|[Ff]ailed", text := log.read_text()):
                print(f"The end of the log of the server {name}:\n{text[-3000:]}", flush=True)


async def ask(port: int, prompt: str, tokens: int, **fields: Any) -> Reply:
    """Over a bare socket: the `openai` client spends more time on a chunk than the server does."""
    fields = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0} | fields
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
    usage = re.search(rb'"completion_tokens":(\d+).*\n\ndata: \[DONE\]', stream)
    return Reply(first, time.perf_counter() - started, int(usage[1]) if usage else 0, bytes(stream))


def one_client(name: str, port: int, prompts: Iterator[str], tokens: int, baseline: float) -> None:
    first, *rest = replies = [asyncio.run(ask(port, next(prompts), tokens)) for _ in range(1 + RUNS)]
    if lost := [reply for reply in replies if not reply.tokens]:
        raise RuntimeError(f"a request failed: {lost[0].stream[-500:]!r}")
    say(f"One client, {name}: the first request took {first.seconds:.2f} s, and its first token {first.first:.3f} s")
    speeds = [reply.tokens / reply.seconds for reply in rest]
    say(
        f"  then {spread(speeds)}, {statistics.median(speeds) / baseline:.0%} of generate. "
        f"First token: {1000 * statistics.median(reply.first for reply in rest):.0f} ms"
    )


def with_schema(name: str, port: int, prompt: str, folder: Path) -> None:
    """Random weights would never end their reasoning, so a bias takes them to the final channel."""
    bias = {Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("f"): 100}
    wanted = {"type": "json_schema", "json_schema": {"name": "digits", "schema": DIGITS}}
    reply = asyncio.run(ask(port, prompt, 250, response_format=wanted, logit_bias=bias))
    answer = b"".join(re.findall(rb'"content":"([^"]*)"', reply.stream)).decode()
    if not re.fullmatch(r"\[\d(, ?\d){59}\]", answer):
        raise ArithmeticError(f"the answer {answer!r} breaks its schema: {reply.stream[-500:]!r}")
    say(f"A schema, {name}: it holds, at {reply.tokens / reply.seconds:,.0f} tok/s")


def many_clients(name: str, port: int, prompts: list[str], tokens: int, baseline: float, **fields: Any) -> None:
    async def at_once() -> list[Reply]:
        return await asyncio.gather(*(ask(port, prompt, tokens, **fields) for prompt in prompts))

    started, replies = time.perf_counter(), asyncio.run(at_once())
    speed = sum(reply.tokens for reply in replies) / (time.perf_counter() - started)
    firsts = sorted(1000 * reply.first for reply in replies)
    say(
        f"{len(prompts)} clients, {name}: {speed:,.0f} tok/s, {speed / baseline:.0%} of generate_batch, "
        f"{sum(not reply.tokens for reply in replies)} lost. First token: {statistics.median(firsts):,.0f} ms at the "
        f"median, {firsts[math.ceil(0.99 * len(firsts)) - 1]:,.0f} ms at the 99th percentile"
    )


def spread(speeds: list[float]) -> str:
    return f"{statistics.median(speeds):,.0f} tok/s ({min(speeds):,.0f} to {max(speeds):,.0f})"


class Baseline:
    """Each method returns tok/s, prefill included. The batching manager's start and stop are not timed."""

    def __init__(self, folder: Path) -> None:
        import transformers  # Only now, so that the servers start meanwhile.

        import gptoss_compile

        self.model = gptoss_compile.from_pretrained(folder, device_map="auto")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        self.cache = transformers.ContinuousBatchingConfig(num_blocks=BLOCKS)

    def _encode(self, prompt: str, **arguments: Any) -> Any:
        chat = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, **arguments)

    def generate(self, prompt: str, tokens: int) -> float:
        inputs, started = self._encode(prompt, return_tensors="pt").to(self.model.device), time.perf_counter()
        sequence = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False).cpu()
        return (sequence.shape[1] - inputs.input_ids.shape[1]) / (time.perf_counter() - started)

    def generate_batch(self, prompts: list[str], tokens: int) -> float:
        ids, self.settings.max_new_tokens = [self._encode(prompt).input_ids for prompt in prompts], tokens
        results = self.model.generate_batch(ids, self.settings, self.cache, persistent_manager=True).values()
        seconds = max(result.lifespan[1] for result in results) - min(result.created_time for result in results)
        count = sum(len(result.generated_tokens) for result in results)
        if count != len(prompts) * tokens:
            raise ArithmeticError(f"generate_batch gave {count} tokens, not {len(prompts) * tokens}")
        return count / seconds


def measure(source: Path, folder: Path) -> None:
    words, draw = link_with_tokenizer(source, folder), random.Random(0)
    prompts = ("".join(f" {word}" for word in draw.choices(words, k=PROMPT_WORDS)) for _ in itertools.count())
    with (
        server(folder, "without batching") as plain_ready,
        server(folder, "with batching", "--continuous-batching", "--cb-num-blocks", str(BLOCKS)) as batching_ready,
    ):
        baseline = Baseline(folder)
        clients, tokens = (256, 256) if baseline.model.device.type == "cuda" else (8, 32)
        say(f"Loaded on {baseline.model.device}. Each request has {PROMPT_WORDS} words in and {tokens} tokens out")
        baseline.generate(next(prompts), tokens)
        baseline.generate_batch(list(itertools.islice(prompts, clients)), 4)
        say("The baselines are warm")
        plain, batching = plain_ready(), batching_ready()

        speeds = [baseline.generate(next(prompts), tokens) for _ in range(RUNS)]
        say(f"generate: {spread(speeds)}")
        one_client("without batching", plain, prompts, tokens, statistics.median(speeds))
        one_client("with batching", batching, prompts, tokens, statistics.median(speeds))
        throughput = baseline.generate_batch(list(itertools.islice(prompts, clients)), tokens)
        say(f"generate_batch, {clients} prompts: {throughput:,.0f} tok/s")
        for name, temperature in (("greedy", 0), ("greedy again", 0), ("sampling", 1)):
            burst = list(itertools.islice(prompts, clients))
            many_clients(name, batching, burst, tokens, throughput, temperature=temperature)
        with_schema("without batching", plain, next(prompts), folder)
        with_schema("with batching", batching, next(prompts), folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder with a gpt-oss config and weights")
    if not ((source := parser.parse_args().checkpoint) / "config.json").exists():
        parser.error(f"{source} has no config.json")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the servers are stopped too.
    with tempfile.TemporaryDirectory() as scratch:
        measure(source, Path(scratch) / "model")


if __name__ == "__main__":
    main()
