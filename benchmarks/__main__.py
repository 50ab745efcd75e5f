"""Run benchmark suites, print their rows, and update a folder's results.json and chart.svg."""

import argparse
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path

import torch

from . import attention, batching, chart, cpu, experts, layer, norm, start, training, whole
from .harness import OURS, Run

SUITES = {
    "model": whole.measure,
    "error": whole.measure_error,
    "start": start.measure,
    "step": whole.measure_step,
    "stock-compiled": whole.measure_stock_compiled,
    "120b": whole.measure_120b,
    "batching": batching.measure,
    "training": training.measure,
    "experts": experts.measure,
    "attention": attention.measure,
    "attention-grid": attention.measure_grid,
    "norm": norm.measure,
    "layer": layer.measure,
    "cpu": cpu.measure,
}
PACKAGES = {
    "torch",
    "triton",
    "transformers",
    "peft",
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
    installed = {found.name.lower().replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} ({platform.machine()})",
        "versions": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
        "commit": commit.stdout.strip() or "unknown",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--device", type=torch.device, default=torch.accelerator.current_accelerator(True) or "cpu")
    parser.add_argument("--quick", action="store_true", help="small sizes, as GPU suites always take without CUDA")
    parser.add_argument("--out", type=Path, default="build/benchmarks", help="the folder (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    file, names = options.out / "results.json", options.suites or list(SUITES)
    torch._dynamo.config.recompile_limit = 64  # The peers compile for each shape.
    for number, name in enumerate(names, 1):
        print(f"\n[{number}/{len(names)}] {name}", flush=True)
        torch.manual_seed(0)
        run = Run(options.device, options.quick or (options.device.type != "cuda" and name != "cpu"))
        with run.attempt("the rest", OURS), torch.no_grad():
            SUITES[name](run)
        results = json.loads(file.read_text()) if file.exists() else {}
        results[name] = _context(run.device) | {"rows": run.rows}
        # One row to a line keeps the file readable in a diff.
        file.write_text(json.dumps(results).replace('{"case"', '\n{"case"').replace("]}, ", "]},\n") + "\n")
    if "model" in results:
        chart.draw(results, options.out / "chart.svg")


if __name__ == "__main__":
    main()
