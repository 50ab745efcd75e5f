"""The README's chart."""

from pathlib import Path
from typing import Any

from .harness import OURS

PANELS = (
    ("Decode, batch 1", ("model", "stock-compiled"), "decode, batch 1"),
    ("Decode, batch 64", ("model",), "decode, batch 64"),
    ("Prefill, 8,192 tokens", ("model",), "prefill, 8192 tokens"),
    ("LoRA step, 4,096 tokens", ("training",), "4096 tokens"),
)


def draw(results: dict[str, Any], file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (title, suites, case) in zip(figure.subplots(2, 2).flat, PANELS, strict=True):
        rows = [row for suite in suites for row in results.get(suite, {}).get("rows", []) if row["case"] == case]
        speeds: dict[str, float] = {}
        for row in (row for row in rows if "tok/s" in row):
            speeds.setdefault("gptoss_compile" if row["contender"] == OURS else row["contender"], row["tok/s"])
        colors = ["#1f6feb" if name == "gptoss_compile" else "#9aa4af" for name in speeds]
        bars = axes.barh(list(speeds), list(speeds.values()), color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=title, xticks=[], xmargin=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Tokens per second: gpt-oss-20b's shape with random weights, {results['model']['device']}")
    with rc_context({"svg.hashsalt": "chart"}):
        figure.savefig(file, metadata={"Date": None})
