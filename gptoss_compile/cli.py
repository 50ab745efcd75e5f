"""The `gptoss-compile` command."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import optimize, report, restore, verify
from .diagnostics.accuracy import median_error
from .serving import checkpoint
from .serving.harmony import EFFORTS
from .serving.terminal import PLAIN_TOKENS, REASONING_TOKENS, Terminal
from .weights import loading

SMALL_MODEL = str(Path(__file__).parent / "small_model")
PROMPT = "A class definition is"
# For `verify`, which needs enough tokens for a steady median.
TEXT = (
    "A function definition is an executable statement. Its execution binds the function name in the current local "
    "namespace to a function object. This object contains a reference to the current global namespace, which is used "
    "when the function is called. The definition does not execute the function body: that runs only on a call.\n"
) * 2


def _load(options: argparse.Namespace) -> tuple[Any, Any]:
    checkpoint.check_device(options.device)
    loading.read_config(options.model)
    tokenizer = checkpoint.load_tokenizer(options.model)
    return checkpoint.load_model(options.model, options.device, options.invariant, dump_dir=options.dump_dir), tokenizer


def _encode(tokenizer: Any, prompt: str, device: torch.device) -> Any:
    if not prompt:
        raise ValueError("the prompt is empty")
    return tokenizer(prompt, return_tensors="pt").to(device)


def _generate(options: argparse.Namespace) -> int:
    Terminal(*_load(options), options.tokens, options.reasoning_effort).answer(options.prompt, options.raw)
    return 0


def _chat(options: argparse.Namespace) -> int:
    Terminal(*_load(options), options.tokens, options.reasoning_effort).chat(options.system)
    return 0


def _explain(options: argparse.Namespace) -> int:
    model = loading.hollow(options.model)
    packed = loading.is_mxfp4(model.config)
    found = report(optimize(model, experts="auto" if packed else "dense", dump_dir=options.dump_dir))
    if not packed:
        found.notes.append("the checkpoint is not MXFP4. Its experts are packed and fused only if that changes no bit")
    print(json.dumps(found.as_dict(), indent=1) if options.json else found)
    return 0


def _verify(options: argparse.Namespace) -> int:
    model, tokenizer = _load(options)
    result = verify(model, _encode(tokenizer, options.prompt, model.device))
    print(result)
    return int(not result)


def _timed(model: Any, inputs: Any, tokens: int) -> tuple[torch.Tensor, float]:
    settings = {"do_sample": False, "max_new_tokens": tokens, "min_new_tokens": tokens}
    model.generate(**inputs, **settings)
    started = time.perf_counter()
    sequence = model.generate(**inputs, **settings).cpu()
    return sequence, tokens / (time.perf_counter() - started)


def _bench(options: argparse.Namespace) -> int:
    """One model takes each form in turn, so that the larger ones need memory for just one."""
    model, tokenizer = _load(options)
    inputs = _encode(tokenizer, options.prompt, model.device)
    sequence, speed = _timed(model, inputs, options.tokens)
    found, text = report(model), sequence.to(model.device)
    with torch.no_grad():
        ours, checked = model(text, use_cache=False).logits, verify(model, text)
        stock_sequence, stock_speed = _timed(restore(model), inputs, options.tokens)
        difference = median_error(ours, model(text, use_cache=False).logits)
    for title, tokens in (("Stock", stock_sequence), ("Optimized", sequence)):
        print(f"\n{title}:\n{tokenizer.decode(tokens[0])}")
    print(f"\n{found}\n\nThe logits differ from stock's by {difference:.2%} (median over tokens). {checked}.")
    print(f"Speed on {model.device}: stock {stock_speed:,.0f} tok/s, optimized {speed:,.0f} tok/s")
    return int(not checked)


def _serve(options: argparse.Namespace) -> int:
    from .serving.server import serve

    serve(options)
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not over 0 and at most 1")
    return float(text)


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def _adapter(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH")
    return name, path


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    """They have the names that `transformers serve` or vLLM gives them."""
    add = parser.add_argument
    add("--host", default="localhost", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--served-model-name", help="the name that requests give as `model` (default: the checkpoint's)")
    add("--lora-modules", type=_adapter, nargs="+", action="extend", default=[], metavar="NAME=PATH", help="adapters")
    add("--dtype", default="auto", choices=("auto", "bfloat16", "float16", "float32"), help="default: the checkpoint's")
    add("--max-model-len", type=_positive, help="the most tokens in a prompt and its answer (default: the model's)")
    add("--chat-template-kwargs", type=_json_object, default={}, help="a JSON object of defaults for the template")
    add("--default-seed", type=int, help="seeds the requests that have no seed of their own")
    add("--continuous-batching", action="store_true", help="batching is always on")
    add("--cb-num-blocks", type=_positive, help="the most blocks in the cache (default: most of the free memory)")
    add("--cb-block-size", type=_positive, default=256, help="tokens in a block (default: %(default)s)")
    add("--cb-max-memory-percent", type=_share, help="the cache's share of the free memory, up to 1")
    add("--cb-max-batch-tokens", type=_positive, help="the most tokens in a step")
    add("--api-server-count", type=_positive, default=1, help="processes that speak HTTP (default: %(default)s)")
    add("--enable-cors", action="store_true", help="let web pages of any origin call the server")
    add("--log-level", type=str.lower, default="info", choices=("debug", "info", "warning", "error", "critical"))
    add("--enable-log-requests", action="store_true", help="log each request, and at the debug level its body")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gptoss-compile", description="Run and inspect gpt-oss on fused ops.")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Any, purpose: str, prompt: str = "", loads: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.set_defaults(run=run)
        sub.add_argument(
            "model", nargs="?", default=SMALL_MODEL, help="a Hub name or a folder (default: the small model)"
        )
        sub.add_argument("--dump-dir", help="a folder for the graphs before and after each pass")
        if prompt:
            sub.add_argument("--prompt", default=prompt, help="the text to start from")
        if loads:
            sub.add_argument("--device", help="default: auto with CUDA or ROCm, or else cpu")
            sub.add_argument("--invariant", action="store_true", help="give the same bits by every route")
        return sub

    generate = command("generate", _generate, "stream an answer", PROMPT)
    generate.add_argument("--raw", action="store_true", help="do not apply the chat template")
    chat = command("chat", _chat, "hold a conversation, a line for each turn, until Ctrl-D")
    chat.add_argument("--system", help="instructions for the model")
    for sub in (generate, chat):
        most = f"the most in an answer (default: {REASONING_TOKENS}, or {PLAIN_TOKENS} if the model does not reason)"
        sub.add_argument("--tokens", type=_positive, help=most)
        sub.add_argument("--reasoning-effort", choices=EFFORTS, help="default: the chat template's, which is medium")
    explain = command("explain", _explain, "say what would be fused, from the config alone", loads=False)
    explain.add_argument("--json", action="store_true", help="print plain data")
    command("verify", _verify, "check each op against stock on the model's own weights", TEXT)
    bench = command("bench", _bench, "compare stock and optimized: text, error and speed", PROMPT)
    bench.add_argument("--tokens", type=_positive, default=100, help="how many to generate (default: %(default)s)")
    _add_server_flags(command("serve", _serve, "answer OpenAI's clients over HTTP"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except checkpoint.USER_ERRORS as error:
        print(f"gptoss-compile: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
