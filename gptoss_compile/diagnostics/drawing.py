"""One HTML page that draws a decoder layer before and after the passes."""

import collections
from html import escape

from torch.fx import Node

from ..passes.fusion import Outcome
from ..passes.render import Line

COLOURS = ("#ffd9a8", "#bfe3c0", "#bcd9f7", "#e8cdf0", "#fbf0a0", "#f7c4c4", "#c4ecec", "#dcdcdc", "#d9f0a8")
ROW, GUTTER = 22, 70  # Pixels.
STYLE = f"""
body {{ font: 15px system-ui, sans-serif; margin: 24px; color: #1b1b1b; background: #fff }}
main {{ display: flex; gap: 24px }} section {{ flex: 1; min-width: 0 }}
.graph {{ display: flex; overflow-x: auto }} svg {{ flex: none; fill: none; stroke: #777 }}
.graph div div {{ font: 12px/{ROW}px ui-monospace, monospace; white-space: pre; padding: 0 6px }}
span {{ padding: 2px 8px }}
"""


def _graph(title: str, lines: list[Line], colours: dict[Node, str]) -> str:
    """A row for each call, and an arc from each result to its readers."""
    arcs = []
    for number, line in enumerate(lines):
        for source in set(line.reads):
            top, bottom = (ROW * row + ROW // 2 for row in (source, number))
            bend = GUTTER - min(10 + 5 * (number - source), GUTTER)
            arcs.append(f'<path d="M{GUTTER} {top} C{bend} {top} {bend} {bottom} {GUTTER} {bottom}"/>')
    rows = (f'<div style="background:{colours.get(line.node, "none")}">{escape(line.text)}</div>' for line in lines)
    drawing = f'<svg width="{GUTTER}" height="{ROW * len(lines)}">{"".join(arcs)}</svg><div>{"".join(rows)}</div>'
    return f'<section><h2>{title}: {len(lines)} calls</h2><div class="graph">{drawing}</div></section>'


def page(kind: str, stages: dict[str, list[Line]], outcomes: list[Outcome]) -> str:
    """`stages` has the layer as stock traced it and then after each pass. A call takes the colour of its pass."""
    (_, before), *passes = stages.items()
    colours: dict[Node, str] = {}
    legend, after = [], before
    for (name, lines), colour in zip(passes, COLOURS, strict=False):
        old, new = ({line.node: line.text.split()[2].partition("(")[0] for line in side} for side in (after, lines))
        colours |= {node: colour for node in old | new if old.get(node) != new.get(node)}
        counts = collections.Counter((o.status, o.reason) for o in outcomes if o.pass_name == name)
        told = "; ".join(f"{n} {status}{why and f' ({why})'}" for (status, why), n in counts.items()) or "no sites"
        legend.append(f'<p><span style="background:{colour}">{escape(name)}</span> {escape(told)}</p>')
        after = lines
    title = f"The graph of the {escape(kind)}"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
        f"<h1>{title}</h1>{''.join(legend)}"
        f"<main>{_graph('Stock', before, colours)}{_graph('Rewritten', after, colours)}</main></html>"
    )
