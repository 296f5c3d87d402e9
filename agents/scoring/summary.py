"""From episodes to a row of the scoreboard, and from rows to text."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import bootstrap

from relay_gym.graph.ir import Array

_ROUNDING = 1e-6


class Episode(NamedTuple):
    """What one agent did in one episode."""

    seed: int
    benchmark: str
    group: str
    """Episodes of one group, such as those on one graph, are not independent."""
    actions: list[int]
    total: float
    success: bool | None
    share_met: float | None
    best_known: float | None
    out_of_calls: bool
    compiler_calls: int
    seconds: float
    messages: list[dict[str, str]] | None = None
    """A language model's conversation."""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    refusal: str | None = None
    """Why the endpoint would not take the conversation, which counted as an empty reply."""


class Score(NamedTuple):
    """One agent's results. A field is None where the task has no such thing."""

    agent: str
    episodes: int
    mean_return: float
    low: float
    high: float
    """With `low`, the 95% interval of the mean return."""
    success_rate: float | None
    compiler_calls: float
    seconds: float
    """Like `compiler_calls`, a mean for an episode."""
    success_low: float | None = None
    success_high: float | None = None
    share_met: float | None = None
    """The mean share of a goal that was met."""
    difference: float | None = None
    """The mean return less that of the first agent, on the same episodes."""
    difference_low: float | None = None
    difference_high: float | None = None
    gap: float | None = None
    """The best known return less the agent's, as a mean."""
    records: int = 0
    """The benchmarks on which it did better than the best known."""
    out_of_calls: int = 0
    """The episodes that the budget of calls cut short."""
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    """Like `prompt_tokens`, a language model's mean for an episode."""
    refused: int = 0
    """The episodes whose conversation the endpoint would not take, as when it is too long."""


def summarise(agent: str, episodes: Sequence[Episode], first: Sequence[Episode] | None) -> Score:
    """`first` are the same episodes as the first agent played them."""
    groups, returns = [each.group for each in episodes], [each.total for each in episodes]
    successes = [bool(each.success) for each in episodes]
    has_goals = any(each.success is not None for each in episodes)
    rate, rate_low, rate_high = interval(successes, groups) if has_goals else (None, None, None)
    differences = np.subtract(returns, [each.total for each in first or episodes]).tolist()
    lead, lead_low, lead_high = interval(differences, groups) if first else (None, None, None)
    known = [each for each in episodes if each.best_known is not None]
    gaps = [(each.group, (each.best_known or 0) - each.total) for each in known]
    return Score(
        agent,
        len(episodes),
        *interval(returns, groups),
        success_rate=rate,
        compiler_calls=statistics.fmean(each.compiler_calls for each in episodes),
        seconds=statistics.fmean(each.seconds for each in episodes),
        success_low=rate_low,
        success_high=rate_high,
        share_met=_mean([each.share_met for each in episodes]),
        difference=lead,
        difference_low=lead_low,
        difference_high=lead_high,
        gap=statistics.fmean(gap for _, gap in gaps) if gaps else None,
        records=len({group for group, gap in gaps if gap < -_ROUNDING}),
        out_of_calls=sum(each.out_of_calls for each in episodes),
        prompt_tokens=_mean([each.prompt_tokens for each in episodes]),
        completion_tokens=_mean([each.completion_tokens for each in episodes]),
        refused=sum(bool(each.refusal) for each in episodes),
    )


def _mean(values: Sequence[float | None]) -> float | None:
    return None if {*values} == {None} else statistics.fmean(value or 0 for value in values)


def interval(values: Sequence[float], groups: Sequence[str]) -> tuple[float, float, float]:
    """The mean, and its 95% percentile interval when whole groups are resampled.

    With one group, as when one benchmark is played, the episodes are resampled.
    """
    mean = statistics.fmean(values)
    group = np.unique(groups, return_inverse=True)[1]
    group = group if group.any() else np.arange(len(values))
    totals, counts = np.bincount(group, values), np.bincount(group)
    if not np.ptp(totals / counts):
        return mean, mean, mean

    def resampled_mean(chosen: Array, axis: int) -> Array:
        means: Array = totals[chosen].sum(axis) / counts[chosen].sum(axis)
        return means

    numbers = (np.arange(len(totals)),)
    found = bootstrap(numbers, resampled_mean, method="percentile", batch=100, random_state=0)
    return mean, float(found.confidence_interval.low), float(found.confidence_interval.high)


def table(scores: Iterable[Score]) -> str:
    """The scores as text, an agent a line."""
    rows = list(scores)
    lines = Lines([each.agent for each in rows])
    return "\n".join(map(lines.of, rows))


class _Column(NamedTuple):
    heading: str
    width: int
    field: str
    """The column is left out if the first row has None here."""
    text: Callable[[Score], str]


def _difference(score: Score) -> str:
    if score.difference is None:
        return "-"
    return f"{score.difference:+.3f} ({score.difference_low:+.3f} to {score.difference_high:+.3f})"


_COLUMNS = (
    _Column("mean return", 11, "low", lambda s: f"{s.mean_return:.3f}"),
    _Column("95% interval", 18, "low", lambda s: f"{s.low:.3f} to {s.high:.3f}"),
    _Column("difference from first", 28, "low", _difference),
    _Column("success", 7, "success_rate", lambda s: f"{s.success_rate or 0:.1%}"),
    _Column(
        "met", 6, "success_rate", lambda s: "-" if s.share_met is None else f"{s.share_met:.1%}"
    ),
    _Column("gap to best", 11, "gap", lambda s: f"{s.gap or 0:.3f}"),
    _Column("calls", 7, "low", lambda s: f"{s.compiler_calls:.1f}"),
    _Column("seconds", 7, "low", lambda s: f"{s.seconds:.3f}"),
)


class Lines:
    """A table that is written a row at a time. The first row brings the heading with it."""

    def __init__(self, agents: Iterable[str]) -> None:
        self._width = max(map(len, ["agent", *agents]))
        self._columns: list[_Column] = []

    def of(self, score: Score) -> str:
        lines = []
        if not self._columns:
            self._columns = [each for each in _COLUMNS if getattr(score, each.field) is not None]
            lines.append(self._line("agent", lambda column: column.heading))
        lines.append(self._line(score.agent, lambda column: column.text(score)))
        if score.completion_tokens is not None:
            lines[-1] += (
                f"  Tokens: {score.prompt_tokens:.0f} in, {score.completion_tokens:.0f} out."
            )
        if score.records:
            lines[-1] += f"  New records: {score.records}."
        if score.out_of_calls:
            lines[-1] += f"  Episodes out of calls: {score.out_of_calls}."
        if score.refused:
            lines[-1] += f"  Episodes that the endpoint refused: {score.refused}."
        return "\n".join(lines)

    def _line(self, name: str, text: Callable[[_Column], str]) -> str:
        cells = (text(column).rjust(column.width) for column in self._columns)
        return "  ".join([name.ljust(self._width), *cells])
