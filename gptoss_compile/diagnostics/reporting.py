"""`report`: what was fused, what was not, and why."""

import html
import itertools
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from .. import legacy
from ..compile import kinds
from ..compile.modules import CompiledModule
from ..compile.tracing import Input
from ..hf import user_code
from ..log import Compile, Fallback, Log
from ..ops.target import implementation
from ..passes import DISABLED, MAIN_PASSES, PASSES
from ..passes.fusion import Outcome
from ..passes.graph import plain_path
from ..state import State, parts_of, required_state
from ..weights import experts as weights
from ..weights.offloading import on_the_host

UNSEEN = "did not run in any graph"
COLUMNS = ("pass", "module", "layers", "status", "reason")
MIB = 1 << 20


@dataclass(frozen=True)
class Report:
    """About the model's latest call. It prints as a table, and `as_dict` gives plain data."""

    sites: list[Outcome]  # Each has pass_name, module, status ("fused", "declined" or "skipped") and reason.
    kernels: str
    bytes_saved: int
    compiles: list[Compile]
    loop: str
    notes: list[str]
    shared_tokens: int = 0  # Tokens that were not computed, since another row or request began with them.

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
        facts += [f"Shared prompt tokens: {self.shared_tokens:,}"] if self.shared_tokens else []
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


def layer_inputs(backbone: Any) -> tuple[Input, Input, Input]:
    hidden = Input(backbone.dtype, 3, backbone.config.hidden_size, backbone.device)
    angles = hidden._replace(width=backbone.config.head_dim // 2)
    return hidden, angles, angles


def _dry_run(backbone: Any, state: State) -> Log:
    """Rewrite the graphs of a forward. Nothing is computed."""
    trial, inputs = State(replace(state.options, strict=False), state.original), layer_inputs(backbone)
    modules = {f"layers.{number}": (kinds.LAYER, layer, inputs) for number, layer in enumerate(backbone.layers)}
    for path, arguments in (modules | {"norm": (kinds.NORM, backbone.norm, inputs[:1])}).items():
        try:
            trial.log.ran[path] = CompiledModule(trial, path).bind(*arguments).outcomes
        except Fallback as reason:
            trial.log.ran[path] = str(reason)
    return trial.log


def _sites(backbone: nn.Module, state: State, ran: dict[str, list[Outcome] | str]) -> list[Outcome]:
    """One outcome for each pass and module. One in no graph has the reason of the innermost module around it."""
    sites: dict[tuple[str, str], Outcome] = {}
    for rewriter in MAIN_PASSES:
        for path, _ in backbone.named_parameters():
            if re.search(rewriter.parameter, path):
                module, off = plain_path(path).rpartition(".")[0], rewriter.name in state.options.disable
                around = (ran.get(module.rsplit(".", cuts)[0]) for cuts in range(module.count(".") + 1))
                reason = DISABLED if off else next((found for found in around if isinstance(found, str)), None)
                reason = reason or f"it {user_code.around(backbone.get_submodule(path.rpartition('.')[0])) or UNSEEN}"
                sites[rewriter.name, module] = Outcome(rewriter.name, module, "skipped" if off else "declined", reason)
    for outcomes in ran.values():
        sites |= {(o.pass_name, o.module): o for o in outcomes if isinstance(o, Outcome)}
    order = [rewriter.name for rewriter in (*state.options.passes, *PASSES)]
    return sorted(sites.values(), key=lambda site: order.index(site.pass_name))


def report(model: nn.Module) -> Report:
    """What ran in the model's latest call. Before its first, what a plain forward would run."""
    outer, backbone = parts_of(model)
    legacy.upgrade(outer)
    state = required_state(backbone)
    log = state.log
    ran = dict(log.ran if log.calls else _dry_run(backbone, state).ran)
    in_python = [f"{path} runs as Python, because {why}" for path, why in ran.items() if isinstance(why, str)]
    layers, size = on_the_host(backbone)
    where = f"{size / MIB:,.0f} MiB lie in host memory: the embedding, and the experts of layers {_spans(layers)}"
    return Report(
        sites=_sites(backbone, state, ran),
        kernels=implementation(backbone.device, backbone.dtype),
        bytes_saved=weights.bytes_saved(backbone),
        compiles=list(log.compiles.values()),
        loop=log.loop,
        notes=[*log.notes, *([where] if size else []), *in_python],
        shared_tokens=log.shared_tokens,
    )
