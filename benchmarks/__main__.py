"""Run benchmark suites, print their rows, and update a folder's results.json and chart.svg."""

import argparse
import gc
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

from . import (
    attention,
    batching,
    chart,
    cpu,
    expert_training,
    experts,
    export,
    hooks,
    int8,
    invariant,
    layer,
    loading,
    norm,
    offload,
    routes,
    small,
    speculation,
    start,
    steps,
    trainers,
    training,
    whole,
)
from .harness import OURS, Run

SUITES = {
    "model": whole.measure,
    "load": loading.measure,
    "error": whole.measure_error,
    "start": start.measure,
    "step": steps.measure,
    "passes": whole.measure_passes,
    "routes": routes.measure,
    "speculation": speculation.measure,
    "int8": int8.measure,
    "invariant": invariant.measure,
    "stock-compiled": whole.measure_stock_compiled,
    "120b": whole.measure_120b,
    "offload": offload.measure,
    "offload-120b": offload.measure_120b,
    "batching": batching.measure,
    "hooks": hooks.measure,
    "training": training.measure,
    "training-long": training.measure_long,
    "expert-training": expert_training.measure,
    "expert-training-small": expert_training.measure_small,
    "trainers": trainers.measure,
    "export": export.measure,
    "experts": experts.measure,
    "attention": attention.measure,
    "attention-grid": attention.measure_grid,
    "norm": norm.measure,
    "layer": layer.measure,
    "small": small.measure,
    "cpu": cpu.measure,
}
CPU_SUITES = ("small", "cpu", "expert-training-small")
PACKAGES = {
    "torch",
    "triton",
    "transformers",
    "peft",
    "trl",
    "torchao",
    "humming-kernels",
    "tokenspeed-triton-kernels",
    "liger-kernel",
    "gpt-oss",
    "fla-core",
}


def _context(device: torch.device) -> dict[str, object]:
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], capture_output=True, text=True, cwd=Path(__file__).parent
    )
    on_path = reversed([*importlib.metadata.distributions()])  # The first of a name is the one that is imported.
    installed = {found.name.lower().replace("_", "-"): found.version for found in on_path}
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} ({platform.machine()})",
        "versions": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
        "commit": commit.stdout.strip() or "unknown",
    }


def main(arguments: list[str] | None = None) -> int:
    """Returns 1 if a case failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--device", type=torch.device, default=torch.accelerator.current_accelerator(True) or "cpu")
    parser.add_argument("--quick", action="store_true", help="small sizes, as GPU suites always take without CUDA")
    parser.add_argument("--out", type=Path, default="build/benchmarks", help="the folder (default: %(default)s)")
    parser.add_argument("--only", type=re.compile, default="", help='a pattern that "case: contender" must contain')
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    file, names = options.out / "results.json", options.suites or list(SUITES)
    torch._dynamo.config.recompile_limit = 64  # The peers compile for each shape.
    context, failed = _context(options.device), []
    for number, name in enumerate(names, 1):
        print(f"\n[{number}/{len(names)}] {name}", flush=True)
        torch.manual_seed(0)
        quick = options.quick or (options.device.type != "cuda" and name not in CPU_SUITES)
        run, started = Run(options.device, quick, options.only.pattern), time.perf_counter()
        with run.attempt("the rest", OURS), torch.no_grad():
            SUITES[name](run)
        seconds = round(time.perf_counter() - started, 1)
        print(f"{name} took {seconds} s", flush=True)
        failed += [name] if run.failed else []
        results = json.loads(file.read_text()) if file.exists() else {}
        results[name] = context | {"seconds": seconds, "rows": run.rows}
        # One row to a line keeps the file readable in a diff.
        file.write_text(json.dumps(results).replace('{"case"', '\n{"case"').replace("]}, ", "]},\n") + "\n")
    if "model" in results:
        chart.draw(results, options.out / "chart.svg")
    if failed:
        print(f"\nCases failed in: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    gc.freeze()  # So that freeing a model between suites does not walk all that was imported.
    sys.exit(main())
