"""`report`: what was fused, what was not, and why."""

import html
import itertools
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from ..compile.compiler import Backend, Compiled, hand_back
from ..forward import as_stock
from ..hf import adapters
from ..ops.target import implementation
from ..passes import DISABLED, FORWARD_PASSES, PASSES
from ..passes.fusion import Outcome
from ..passes.graph import plain_path
from ..state import State, parts_of, required_state
from ..weights import experts as weights
from .log import Compilation, Log

UNSEEN = "it ran outside any graph: a graph break or a device_map hook cuts it off"
COLUMNS = ("pass", "module", "layers", "status", "reason")
MIB = 1 << 20


@dataclass(frozen=True)
class Compile:
    graph: str
    cause: str
    seconds: float


@dataclass(frozen=True)
class Report:
    """About the model's latest call. It prints as a table, and `as_dict` gives plain data."""

    sites: list[Outcome]  # Each has pass_name, module, status ("fused", "declined" or "skipped") and reason.
    kernels: str
    bytes_saved: int
    compiles: list[Compile]
    loop: str
    notes: list[str]

    @property
    def misses(self) -> list[Outcome]:
        return [site for site in self.sites if site.status == "declined"]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _rows(self) -> list[tuple[str, ...]]:
        """Layers with the same outcome share a row."""
        groups: dict[tuple[str, str, str, str], list[int]] = {}
        for site in self.sites:
            layer, module = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*)", site.module).groups()  # type: ignore[union-attr]
            groups.setdefault((site.pass_name, module, site.status, site.reason), []).extend(
                [int(layer)] if layer else []
            )
        return [(*key[:2], _spans(layers), *key[2:]) for key, layers in groups.items()]

    def _facts(self) -> list[str]:
        facts = [f"Kernels: {self.kernels}", f"Memory saved by packed experts: {self.bytes_saved / MIB:,.0f} MiB"]
        facts += [f"Generation: {self.loop}"] if self.loop else []
        facts += [f"Compiled the {c.graph} in {c.seconds:.1f} s: {c.cause}" for c in self.compiles]
        return facts + [f"Note: {note}" for note in self.notes]

    def __repr__(self) -> str:
        rows = [COLUMNS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*table, "", *self._facts()])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

        table = row(COLUMNS, "th") + "".join(row(cells, "td") for cells in self._rows())
        return f"<table>{table}</table><p>{'<br>'.join(map(html.escape, self._facts()))}</p>"


def _spans(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _call(backbone: nn.Module, inputs: dict[str, Any]) -> Any:
    return backbone(**inputs)


def dry_run(backbone: Any, state: State, inputs: dict[str, Any]) -> tuple[list[Compilation], GraphModule]:
    """Rewrite the graph of a forward, and stop before it computes anything."""
    adapters.make_traceable(backbone)
    log, options = Log(), replace(state.options, strict=False)
    backend = Backend("forward", backbone, options, log, FORWARD_PASSES, hand_back)
    if not inputs:
        tokens = torch.zeros(2, 3, dtype=torch.int64, device=backbone.device)
        inputs = {"inputs_embeds": backbone.embed_tokens(tokens).detach(), "use_cache": False}
    with torch.no_grad(), as_stock():
        graph, _ = Compiled(_call, backend, whole=False, dynamic=False).bind(backbone, inputs)
    return log.compilations, graph


def _sites(backbone: nn.Module, state: State, graphs: list[Compilation]) -> list[Outcome]:
    """One outcome for each pass and module. A miss in any of the graphs counts."""
    sites: dict[tuple[str, str], Outcome] = {}
    for rewriter in FORWARD_PASSES:
        for path, _ in backbone.named_parameters():
            if re.search(rewriter.parameter, path):
                module, off = plain_path(path).rpartition(".")[0], rewriter.name in state.options.disable
                unseen = Outcome(rewriter.name, module, "skipped" if off else "declined", DISABLED if off else UNSEEN)
                sites[rewriter.name, module] = unseen
    for outcome in (outcome for graph in graphs for outcome in graph.outcomes):
        known = sites.get((outcome.pass_name, outcome.module))
        if known is None or known.reason == UNSEEN or outcome.status == "declined":
            sites[outcome.pass_name, outcome.module] = outcome
    order = [rewriter.name for rewriter in PASSES]
    return sorted(sites.values(), key=lambda site: order.index(site.pass_name))


def report(model: nn.Module) -> Report:
    """What ran in the model's latest call. Before its first, what a plain forward would run."""
    _, backbone = parts_of(model)
    state = required_state(backbone)
    log = state.log
    return Report(
        sites=_sites(backbone, state, list(log.ran) if log.calls else dry_run(backbone, state, {})[0]),
        kernels=implementation(backbone.device, backbone.dtype),
        bytes_saved=sum(w.nbytes - w.blocks.nbytes - w.scales.nbytes for w in weights.packed_weights(backbone)),
        compiles=[Compile(graph.kind, graph.cause, graph.seconds) for graph in log.compilations],
        loop=log.loop,
        notes=list(log.notes),
    )
