"""A picture of the agents against a swept option."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from relay_gym.agents.scoring.summary import Score
from relay_gym.core.errors import UsageError
from relay_gym.core.ownership import begins_with, claim_file
from relay_gym.core.storage import write_file

_SIGNATURE = "relay-gym score"
_SIGNED_IN = {".png": "Software", ".svg": "Creator"}
"""The field of each format's metadata that tells our plots from other pictures."""


def claim_plot(path: Path) -> None:
    if path.suffix.lower() not in _SIGNED_IN:
        raise UsageError(f"a plot's name must end in {' or '.join(_SIGNED_IN)}, unlike {path}")
    claim_file(path, begins_with(rb"(\x89PNG|<\?xml).*" + _SIGNATURE.encode()))


def plot(path: Path, title: str, option: str, rows: Mapping[str, Sequence[Score]]) -> None:
    """`rows` has each value's scores. It shows success if there are goals, or else the return."""
    has_goals = all(each.success_rate is not None for row in rows.values() for each in row)
    fields = ("success_rate", "success_low", "success_high") if has_goals else Score._fields[2:5]
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes, lines = figure.add_subplot(), []
    for scores in zip(*rows.values(), strict=True):
        mean, low, high = ([getattr(each, name) for each in scores] for name in fields)
        lines += axes.plot(mean, "o-")
        axes.vlines(range(len(rows)), low, high, lines[-1].get_color(), alpha=0.4, linewidth=4)
    axes.set_xticks(range(len(rows)), list(rows), parse_math=False)
    axes.set_xlabel(option, parse_math=False)
    axes.set_ylabel(f"{'goals met' if has_goals else 'mean return'}, with 95% intervals")
    axes.set_title(title, parse_math=False)
    axes.grid(axis="y", alpha=0.3)
    if has_goals:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    names = [each.agent for each in next(iter(rows.values()))]
    for text in axes.legend(lines, names).get_texts():
        text.set_parse_math(False)
    buffer, suffix = io.BytesIO(), path.suffix.lower()
    figure.savefig(buffer, format=suffix[1:], metadata={_SIGNED_IN[suffix]: _SIGNATURE})
    write_file(path, buffer.getvalue())
