"""A campaign as one HTML page, which loads nothing from elsewhere."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from relay_gym.core.storage import storage_errors, write_file
from relay_gym.fuzz.reproducer import group_folder
from relay_gym.fuzz.store import Summary
from relay_gym.graph.picture import png_of

FILE = "index.html"


def write_page(folder: Path, summary: Summary) -> None:
    """The groups' folders must be there already."""

    def file_of(number: int, name: str) -> bytes:
        path = folder / group_folder(number) / name
        with storage_errors("read", path):
            return path.read_bytes()

    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        summary=summary,
        timeline=_timeline(summary),
        curve=lambda reach: _staircase(reach.curve, summary.seconds, "basic blocks reached"),
        file_of=file_of,
        group_folder=group_folder,
        image=lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}",
    )
    write_file(folder / FILE, page)


def _timeline(summary: Summary) -> bytes:
    firsts = sorted((group.times[0], group.number) for group in summary.faults if group.times)
    steps = [(0.0, 0), *((time, count) for count, (time, _) in enumerate(firsts, 1))]
    return _staircase(steps, summary.seconds, "distinct faults", ["", *(n for _, n in firsts)])


def _staircase(
    steps: Sequence[tuple[float, int]], seconds: float, label: str, names: Sequence[object] = ()
) -> bytes:
    """A count against time, up to `seconds`. `names` are written beside the steps."""
    times, counts = zip(*steps, (seconds, steps[-1][1]), strict=True)
    figure = Figure(figsize=(9, 2.8), dpi=130, layout="constrained")
    axes = figure.add_subplot(xlabel="minutes", ylabel=label)
    axes.step([time / 60 for time in times], counts, where="post", color="#b3261e")
    for name, (time, count) in zip(names, steps, strict=False):
        axes.text(time / 60, count, f"{name} ", ha="right", va="bottom", size=7)
    axes.set_xlim(left=0)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    return png_of(figure)
