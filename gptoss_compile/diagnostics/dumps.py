"""Showing a graph at each stage of its rewrite: as files in a folder, and in `TORCH_TRACE`."""

import difflib
import itertools
from pathlib import Path

import torch._logging
from torch.fx import GraphModule

from ..passes.fusion import Outcome
from ..passes.render import Line, layer_lines
from .drawing import page


def _code(module: GraphModule) -> str:
    return module.print_readable(print_output=False)


def _new_folder(parent: Path, kind: str) -> Path:
    """Other models and processes may dump beside us."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(len(list(parent.iterdir()))):
        try:
            (folder := parent / f"{number:02}-{kind.replace(' ', '-')}").mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


class Dump:
    """Of one graph."""

    def __init__(self, kind: str, parent: Path | None) -> None:
        self.kind, self.folder = kind, parent and _new_folder(parent, kind)
        self.latest: tuple[str, str] | None = None
        self.layers: dict[str, list[Line]] = {}

    def observe(self, stage: str, module: GraphModule) -> None:
        metadata = {"name": f"gptoss_{stage}", "encoding": "string"}
        torch._logging.trace_structured("artifact", lambda: metadata, payload_fn=lambda: _code(module))
        if self.folder is None:
            return
        name, code = f"{len(self.layers)}-{stage}", _code(module)
        (self.folder / f"{name}.py").write_text(code)
        if self.latest:
            changes = difflib.unified_diff(self.latest[1].splitlines(True), code.splitlines(True), self.latest[0], name)
            (self.folder / f"{name}.diff").write_text("".join(changes))
        self.latest, self.layers[stage] = (name, code), layer_lines(module)

    def finish(self, outcomes: list[Outcome]) -> None:
        if self.folder is not None and self.layers:
            (self.folder / "layer.html").write_text(page(self.kind, self.layers, outcomes), encoding="utf-8")
