"""A campaign as one HTML page, which loads nothing from elsewhere."""

from __future__ import annotations

import base64
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from relay_gym.core.storage import storage_errors, write_file
from relay_gym.fuzz.reach import Reach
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
        curve=lambda reach: _curve(reach, summary.seconds),
        file_of=file_of,
        group_folder=group_folder,
        image=lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}",
    )
    write_file(folder / FILE, page)


def _timeline(summary: Summary) -> bytes:
    firsts = sorted((group.times[0] / 60, group.number) for group in summary.groups)
    minutes, count = [0.0, *(minute for minute, _ in firsts), summary.seconds / 60], len(firsts)
    figure = Figure(figsize=(9, 2.8), dpi=130, layout="constrained")
    axes = figure.add_subplot(xlabel="minutes", ylabel="distinct faults", ylim=(0, count + 1))
    axes.step(minutes, [*range(count + 1), count], where="post", color="#b3261e")
    for height, (minute, number) in enumerate(firsts, 1):
        axes.annotate(
            str(number), (minute, height), (-2, 1), textcoords="offset points", ha="right", size=7
        )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    return png_of(figure)


def _curve(reach: Reach, seconds: float) -> bytes:
    """The first graph reaches most of them, so the axis starts there."""
    times, blocks = zip(*reach.curve, (seconds, reach.blocks.reached), strict=True)
    figure = Figure(figsize=(9, 2.8), dpi=130, layout="constrained")
    axes = figure.add_subplot(xlabel="minutes", ylabel="basic blocks reached")
    axes.step([time / 60 for time in times], blocks, where="post", color="#1f5fa8")
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    return png_of(figure)
