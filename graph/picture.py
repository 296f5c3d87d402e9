"""A picture of a graph, from its inputs at the top to its outputs at the bottom."""

from __future__ import annotations

import io
import statistics
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from relay_gym.graph.ir import Array, Graph, Value

MAX_DRAWN = 150
"""Only the last this many operations are drawn."""

_COLUMN, _ROW, _DPI = 1.75, 0.8, 90  # inches
_COLOURS = {"input": "#fde7b0", "inner": "#dbe9f6", "output": "#cdebc5", "marked": "#f6c1bd"}


class _Box(NamedTuple):
    label: str
    colour: str
    sources: list[int]


def draw(graph: Graph, marked: Collection[int] = ()) -> Figure:
    """Inputs are yellow, outputs green, and the nodes whose positions are `marked` red.

    A weight is a line in the box of the operation that uses it.
    """
    boxes = _boxes(graph, marked)
    places = _places(boxes)
    columns = max((x for x, _ in places), default=0) - (
        left := min((x for x, _ in places), default=0)
    )
    rows = max((y for _, y in places), default=0)
    figure = Figure(figsize=((columns + 1.6) * _COLUMN, (rows + 1.2) * _ROW), dpi=_DPI)
    axes = figure.add_axes(
        (0, 0, 1, 1), xlim=(left - 0.8, left + columns + 0.8), ylim=(rows + 0.6, -0.6)
    )
    axes.set_axis_off()
    for box, (x, y) in zip(boxes, places, strict=True):
        frame = {"boxstyle": "round,pad=0.3", "facecolor": box.colour, "edgecolor": "#667"}
        style = {"ha": "center", "va": "center", "size": 7.5, "parse_math": False}
        axes.text(x, y, box.label, bbox=frame, **style)  # type: ignore[arg-type]
    for box, (x, y) in zip(boxes, places, strict=True):
        for source in dict.fromkeys(box.sources):
            x0, y0 = places[source]
            bend = 0 if y - y0 == 1 else (1.3 if x <= x0 else -1.3) / (y - y0)
            ends = (x0, y0 + _half_height(boxes[source])), (x, y - _half_height(box))
            curve = f"arc3,rad={bend * (abs(x - x0) < 1)}"
            line = {"arrowstyle": "-|>", "color": "#667", "lw": 0.8, "shrinkA": 0, "shrinkB": 0}
            axes.add_patch(FancyArrowPatch(*ends, connectionstyle=curve, mutation_scale=8, **line))  # type: ignore[arg-type]
    return figure


def to_png(graph: Graph, marked: Collection[int] = ()) -> bytes:
    return png_of(draw(graph, marked))


def png_of(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def to_rgb(graph: Graph) -> Array:
    """The picture as a (height, width, 3) array of bytes."""
    return _pixels(draw(graph))


def text_to_rgb(text: str) -> Array:
    """The last lines of a text, in a picture of one size, as the frames of a video must be."""
    figure = Figure(figsize=(12.8, 4.8), dpi=100)
    shown = "\n".join(line[:190] for line in text.splitlines()[-32:])
    figure.text(0.005, 0.99, shown, family="monospace", size=8, va="top", parse_math=False)
    return _pixels(figure)


def _pixels(figure: Figure) -> Array:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.array(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]


def _boxes(graph: Graph, marked: Collection[int]) -> list[_Box]:
    boxes: list[_Box] = []
    box_of: dict[int, int] = {}
    outputs = {value.id for value in graph.outputs}
    skipped = max(len(graph.nodes) - MAX_DRAWN, 0)

    def source(value: Value) -> int:
        if value.id not in box_of:
            box_of[value.id] = len(boxes)
            name = f"%{value.name:.20}" if value.name else "(earlier operations)"
            boxes.append(_Box(f"{name}\n{_type(value)}", _COLOURS["input"], []))
        return box_of[value.id]

    for position, node in enumerate(graph.nodes[skipped:], skipped):
        sources = [source(value) for value in node.inputs if value.kind in ("input", "result")]
        weights = [value for value in node.inputs if value.kind in ("parameter", "constant")]
        lines = [node.op, _type(node.outputs[0])]
        if weights:
            more = f" +{len(weights) - 1}" if weights[1:] else ""
            lines.insert(1, f"{weights[0].kind[:5]} {_shape(weights[0])}{more}")
        role = "output" if any(value.id in outputs for value in node.outputs) else "inner"
        box_of.update((value.id, len(boxes)) for value in node.outputs)
        boxes.append(
            _Box("\n".join(lines), _COLOURS["marked" if position in marked else role], sources)
        )
    if not boxes:
        for value in graph.inputs[:8]:
            source(value)
    return boxes or [_Box("empty graph", _COLOURS["inner"], [])]


def _places(boxes: list[_Box]) -> list[tuple[float, int]]:
    """Each box goes a row below its last source, and as near to the middle of them as it can."""
    rows: list[int] = []
    for box in boxes:
        rows.append(max((rows[source] + 1 for source in box.sources), default=0))
    for index in (i for i, box in enumerate(boxes) if not box.sources):
        users = [rows[user] for user, box in enumerate(boxes) if index in box.sources]
        rows[index] = min(users, default=1) - 1
    members = defaultdict(list)
    for index, row in enumerate(rows):
        members[row].append(index)
    xs = [0.0] * len(boxes)
    for row in sorted(members):
        wanted = {
            i: statistics.mean([xs[s] for s in boxes[i].sources] or [0.0]) for i in members[row]
        }
        order = sorted(wanted, key=wanted.__getitem__)
        for previous, index in zip([None, *order], order, strict=False):
            xs[index] = wanted[index] if previous is None else max(wanted[index], xs[previous] + 1)
        shift = statistics.mean(xs[index] - wanted[index] for index in order)
        for index in order:
            xs[index] -= shift
    return list(zip(xs, rows, strict=True))


def _half_height(box: _Box) -> float:
    return (0.04 + 0.06 * (box.label.count("\n") + 1)) / _ROW


def _shape(value: Value) -> str:
    return "x".join(map(str, value.shape)) or "scalar"


def _type(value: Value) -> str:
    return f"{_shape(value)} {value.dtype.replace('float', 'f').replace('int', 'i')}"
