"""The 20b on a CPU at batch 1, beside llama.cpp on the same weights, and beside the rate at which memory is read.

llama.cpp needs the `gguf` package, and a `llama-bench` on PATH that was built for this processor, as cmake builds it by
default. A packaged one may have no vector instructions. The files take 28 GB of the temporary folder. `--quick` takes a
sixth of the layers and of the vocabulary, and each row gives its layers.
"""

import functools
import importlib.util
import json
import mmap
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GptOssConfig

from gptoss_compile import from_pretrained
from gptoss_compile.weights.saving import PUBLISHED_SETTINGS, published

from . import models
from .harness import GIB, OURS, Run, Skip, require_memory, wall_seconds

CPU, PEER = torch.device("cpu"), "llama.cpp"
PROMPT, NEW_TOKENS, ROUNDS = 256, 32, 5
PREFILL, DECODE, BUSY = f"prefill of {PROMPT}", "decode", "decode, a core busy"
QUICK = {"num_hidden_layers": 4, "vocab_size": 33536}  # A sixth of each, so that the head keeps its share of the time.
GGUF_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "model.layers": "blk",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm", "mlp.router": "ffn_gate_inp",
    "self_attn.sinks": "attn_sinks.weight", "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output",
}  # fmt: skip
Figures = dict[str, dict[str, float]]  # By case, and then by unit.


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Only one model is in memory at a time, and a peak is that model's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _shards(config: Any) -> Iterator[dict[str, Tensor]]:
    yield models.build("20b", CPU, num_hidden_layers=0, vocab_size=config.vocab_size).state_dict()
    for number in range(config.num_hidden_layers):
        (layer,) = models.build("20b", CPU, num_hidden_layers=1, vocab_size=4).model.layers
        yield published(layer.state_dict(prefix=f"model.layers.{number}."))


def _write_checkpoint(folder: Path, quick: bool) -> None:
    """A layer at a time, which takes little memory."""
    torch.manual_seed(0)
    config = GptOssConfig(**models.SHAPES["20b"] | (QUICK if quick else {}), dtype="bfloat16")
    config.quantization_config = PUBLISHED_SETTINGS
    config.save_pretrained(folder)
    places: dict[str, str] = {}
    for number, shard in enumerate(_shards(config)):
        save_file(shard, file := folder / f"{number:02}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(shard, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _gguf_blocks(blocks: Tensor, scales: Tensor) -> Tensor:
    """There a block is its scale, and then bytes that each hold the weights i and i + 16."""
    first, second = blocks.chunk(2, -1)
    codes = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], -1).flatten(-2)
    return torch.cat([scales[..., None], codes], -1).flatten(2)


def _gguf_tensors(shard: dict[str, Tensor]) -> Iterator[tuple[str, Tensor, str]]:
    """Each with its name and type. llama.cpp takes vectors and routers in fp32, and gate and up apart."""
    for key, tensor in shard.items():
        name = functools.reduce(lambda name, pair: name.replace(*pair), GGUF_NAMES.items(), key)
        layer, is_experts, kind = name.partition(".mlp.experts.")
        if not is_experts:
            narrow = tensor.dim() == 2 and "router" not in key
            yield (name, tensor.view(torch.uint8), "BF16") if narrow else (name, tensor.float(), "F32")
            continue
        parts = ("gate", "up") if kind.startswith("gate_up") else ("down",)
        for first, part in enumerate(parts):
            rows = slice(None), slice(first, None, len(parts))
            if kind.endswith("bias"):
                yield f"{layer}.ffn_{part}_exps.bias", tensor[rows].float(), "F32"
            elif kind.endswith("blocks"):
                scales = shard[key.replace("_blocks", "_scales")]
                yield f"{layer}.ffn_{part}_exps.weight", _gguf_blocks(tensor[rows], scales[rows]), "MXFP4"


def _write_gguf(folder: Path) -> None:
    import gguf

    config, writer = GptOssConfig.from_pretrained(folder), gguf.GGUFWriter(folder / "model.gguf", "gpt-oss")
    rope, files = config.rope_parameters, sorted(folder.glob("*.safetensors"))
    settings = {
        "context_length": config.max_position_embeddings, "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers, "vocab_size": config.vocab_size, "tokenizer_model": "none",
        "head_count": config.num_attention_heads, "head_count_kv": config.num_key_value_heads,
        "key_length": config.head_dim, "value_length": config.head_dim, "sliding_window": config.sliding_window,
        "expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok,
        "feed_forward_length": config.intermediate_size, "expert_feed_forward_length": config.intermediate_size,
        "layer_norm_rms_eps": config.rms_norm_eps, "rope_freq_base": rope["rope_theta"],
        "rope_scaling_type": gguf.RopeScalingType.YARN, "rope_scaling_factor": rope["factor"],
        "rope_scaling_orig_ctx_len": rope["original_max_position_embeddings"],
    }  # fmt: skip
    for setting, value in settings.items():
        getattr(writer, f"add_{setting}")(value)
    for file in files:  # The table of contents comes first, and needs only shapes.
        for name, like, kind in _gguf_tensors({key: x.to("meta") for key, x in load_file(file).items()}):
            dtype = like.new_empty(0, device=CPU).numpy().dtype
            raw = None if kind == "F32" else gguf.GGMLQuantizationType[kind]
            writer.add_tensor_info(name, like.shape, dtype, like.nbytes, raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for file in files:
        for _, tensor, _ in _gguf_tensors(load_file(file)):
            writer.write_tensor_data(tensor.contiguous().numpy())
    writer.close()


def _bytes_per_token(folder: Path) -> float:
    config = GptOssConfig.from_pretrained(folder)
    share = config.num_experts_per_tok / config.num_local_experts
    tensors = (pair for file in folder.glob("*.safetensors") for pair in load_file(file).items())
    return sum(x.nbytes * (share if ".experts." in key else "embed_tokens" not in key) for key, x in tensors)


def _read_rate() -> float:
    values = torch.ones(GIB // 4)
    return values.nbytes / wall_seconds(values.sum, CPU, 15)


@contextmanager
def _busy_core() -> Iterator[None]:
    """Another program computes meanwhile, on whichever core the system gives it. It ends with its parent."""
    program = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(10**6))"
    with subprocess.Popen([sys.executable, "-S", "-c", program], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout and other.stdout.readline()
            yield
        finally:
            other.kill()


def _drop_from_cache(folder: Path) -> None:
    """As after a restart. Else the size of the weights' pages would depend on what the other contender had evicted."""
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _ours(folder: Path, threads: int) -> Figures:
    """As llama-bench does it: random tokens, a warm-up, and decode from an empty context."""
    torch.set_num_threads(threads)
    model = from_pretrained(folder, strict=True)
    for weight in model.parameters():  # The file is only mapped so far, whereas llama.cpp reads it all at the start.
        getattr(weight, "blocks", weight.data).flatten().view(torch.uint8)[:: mmap.PAGESIZE].sum()

    def seconds(length: int, count: int) -> float:
        ids = torch.randint(model.config.vocab_size, (1, length))
        settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return wall_seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **settings), CPU, 1)

    seconds(PROMPT, 2)
    prefill = seconds(PROMPT, 1)
    seconds(1, 4)
    decode = NEW_TOKENS / seconds(1, NEW_TOKENS)
    with _busy_core():
        busy = NEW_TOKENS / seconds(1, NEW_TOKENS)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    return {
        PREFILL: {"tok/s": PROMPT / prefill},
        DECODE: {"tok/s": decode, "GiB resident": resident},
        BUSY: {"tok/s": busy},
    }


def _peer_command() -> list[str]:
    """It repacks the experts, and so is both faster and smaller if it does not map the file as well."""
    program = shutil.which("llama-bench")
    if not (program and importlib.util.find_spec("gguf")):
        raise Skip("needs llama-bench on PATH, and the gguf package")
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    return [program, "-ngl", "0", *(["--load-mode", "none"] if "--load-mode" in usage else ["--mmap", "0"])]


def _llama_bench(command: list[str], folder: Path, threads: int, prompt: int) -> list[dict[str, float]]:
    """The figures for a prompt, unless that is 0, and then for decoding."""
    settings = {"-m": folder / "model.gguf", "-t": threads, "-p": prompt, "-n": NEW_TOKENS, "-r": 1, "-o": "json"}
    arguments = [str(word) for pair in settings.items() for word in pair]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama-bench ended with {done.returncode}: {done.stderr.strip().rpartition(chr(10))[2]}")
    return [{"tok/s": row["avg_ts"]} for row in json.loads(done.stdout)]


def _peer(command: list[str], folder: Path, threads: int) -> Figures:
    quiet = _llama_bench(command, folder, threads, PROMPT)
    with _busy_core():
        busy = _llama_bench(command, folder, threads, 0)
    return dict(zip((PREFILL, DECODE, BUSY), quiet + busy, strict=True))


def _compare(run: Run, folder: Path, command: list[str] | None) -> None:
    """A shared machine's speed drifts, so the contenders alternate. Each ratio is of two medians."""
    threads, size = torch.get_num_threads(), _bytes_per_token(folder)
    samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    label = f", {GptOssConfig.from_pretrained(folder).num_hidden_layers} layers, {threads} thread{'s' * (threads > 1)}"
    for _ in range(ROUNDS):
        if sys.platform == "linux":
            _drop_from_cache(folder)
        found = {OURS: _in_new_process(_ours, folder, threads)}
        rate = _read_rate()
        found["torch.sum's rate"] = {DECODE: {"tok/s": rate / size, "GB/s": rate / 1e9}}
        if command:
            with run.attempt("both" + label, PEER):
                found[PEER] = _peer(command, folder, threads)
        for contender, cases in found.items():
            for case, figures in cases.items():
                for unit, value in figures.items():
                    samples[case, contender][unit].append(value)
    for case, contender in sorted(samples, key=lambda pair: pair[0]):
        run.record(case + label, contender, "", **samples[case, contender])
    for case in (PREFILL, DECODE, BUSY):
        run.ratio(f"{case}, against {PEER}", "tok/s", (case + label, OURS), (case + label, PEER))
    for contender in (OURS, PEER):
        run.ratio(f"{BUSY}, against none", "tok/s", (BUSY + label, contender), (DECODE + label, contender))


def measure(run: Run) -> None:
    if run.device != CPU:
        raise Skip("needs --device cpu")
    require_memory((4 if run.quick else 15) * GIB, CPU)
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), None
        _in_new_process(_write_checkpoint, folder, run.quick)
        with run.attempt("prefill and decode", PEER):
            installed = _peer_command()
            _in_new_process(_write_gguf, folder)
            command = installed
        _compare(run, folder, command)
