"""Whether an optimised program is right. Such programs are large, and most of them are right.

So one run of the reference settles outputs that lie as near to it as rounding usually leaves them.
Only others need the bounds of an `Expectation`, which cost some twenty times as much.

Behind a step, as in a quantised network, there are no bounds: one rounding that falls the other way
moves all that follows. For the largest programs they would take many minutes. Such outputs are held
to how far noisy runs of the reference scatter.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.oracle.arguments import choose_trial, typical_size
from relay_gym.compilers.oracle.comparison import ORDINARY, Expectation, Judgement, pieces_of
from relay_gym.compilers.oracle.rounding import (
    TINIEST,
    Liberties,
    UsualError,
    noisy_outputs,
    usual_errors,
)
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.graph.ir import FLOATS, Array, Graph, TensorType
from relay_gym.graph.operators.numerics import MARGIN


class _Distance(NamedTuple):
    """Between an output and the reference, in standard deviations of the reference's elements."""

    mean: float
    """The root of the mean square."""
    largest: float
    line: float
    """The mean in the worst row, column or channel, or less where its own elements are large."""
    scale: float
    """The part that a wrong factor would explain."""
    shift: float
    """The part that a wrong summand would explain."""


_FARTHEST = _Distance(mean=0.3, largest=np.inf, line=0.7, scale=0.05, shift=0.05)
"""However far noisy runs scatter, an output beyond this is not `ok`. Zeros lie at 1 or more."""
_SLACK = _Distance(mean=2, largest=3, line=2, scale=4, shift=4)
"""How many times as far as any noisy run it may lie."""
_MOST_BOUNDED = 5e7
_MOST_IN_A_HURRY = 1e6
"""Elements in all results of a graph. Bounds take about a second for each million."""
_STRAYS, _FARTHEST_STRAY = 0.01, 0.01
"""A deep network magnifies the errors of a share of its elements, up to a share of their size."""
_SHORTEST_LINE = 64


class Acceptance:
    """Judges any number of programs for one graph, on the arguments of `trial`."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.trial = graph, choose_trial(graph, masking=True)
        self._size = sum(value.size for node in graph.nodes for value in node.outputs)
        self._is_large = self._size > _MOST_BOUNDED
        self._expectation = functools.cache(
            functools.partial(Expectation, graph, self.trial.arguments)
        )
        self._scatter = functools.cache(self._noisy_distances)

    @np.errstate(all="ignore")
    def judge(self, outputs: Sequence[Array], hurry: bool = False, **allowed: Any) -> Judgement:
        """`allowed` are `fast_math` and `winograd`, as in an `Expectation`.

        In a `hurry`, outputs that would take long to judge are inconclusive.
        """
        liberties = Liberties(**allowed)
        types = [TensorType(got.shape, got.dtype.name) for got in outputs]
        if types != [value.type for value in self.graph.outputs]:
            return self._expectation(**allowed).judge(outputs)
        usual = usual_errors(self.graph, liberties)
        nearness = map(self._is_near, outputs, self.trial.outputs, usual)
        if not (far := [index for index, is_near in enumerate(nearness) if not is_near]):
            return Judgement(Verdict.OK)
        if hurry and self._size > _MOST_IN_A_HURRY:
            return Judgement(Verdict.INCONCLUSIVE, f"output {far[0]} is not near the reference")
        why = f"output {far[0]} differs by more than noisy runs do, or than they can excuse"
        judged = Judgement(Verdict.INCONCLUSIVE, why)
        if not self._is_large:
            judged = self._expectation(**allowed).judge(outputs)
        if judged.verdict is Verdict.INCONCLUSIVE:
            return self._by_scatter({index: outputs[index] for index in far}, liberties) or judged
        return judged

    @np.errstate(all="ignore")
    def error(self, outputs: Sequence[Array]) -> float:
        """The largest finite difference from the reference."""
        pairs = (
            pair
            for both in zip(outputs, self.trial.outputs, strict=True)
            for pair in pieces_of(*both)
        )
        errors = (np.abs(np.subtract(*pair, dtype=float)) for pair in pairs)
        return max(float(np.max(each, initial=0, where=np.isfinite(each))) for each in errors)

    def _is_near(self, got: Array, exact: Array, usual: UsualError) -> bool:
        """A small element may err as a sum in the graph does, but not as a mask beside it does."""
        if (dtype := got.dtype.name) not in FLOATS:
            return np.array_equal(got, exact)
        share = min(MARGIN * usual.share, ORDINARY[dtype])
        widest = max(share, min(usual.depth * share, _FARTHEST_STRAY))
        typical, near = min(typical_size(exact), self.trial.sums), 0
        spare = int(_STRAYS * got.size)
        for piece, expected in pieces_of(got, exact):
            errors, sizes = np.abs(piece - expected) - TINIEST[dtype], np.abs(expected) + typical
            near += int(np.count_nonzero(is_near := errors < share * sizes))
            if not is_near.all():
                strays = ~(is_near | _same(piece, expected))
                spare -= int(strays.sum())
                if spare < 0 or not np.all(errors[strays] < widest * sizes[strays]):
                    return False
        return near > 0

    def _by_scatter(self, outputs: dict[int, Array], liberties: Liberties) -> Judgement | None:
        """`ok` if the outputs at these positions are like those of noisy runs, and near enough."""
        found = np.array([self._distance(got, i) for i, got in outputs.items()])
        widest = np.zeros_like(found)
        runs = 3 if self._is_large else 8
        for seed in range(runs if np.all(found < _FARTHEST) else 0):
            widest = np.fmax(widest, self._scatter(liberties, seed)[list(outputs)])
            if np.all(found <= widest * _SLACK):
                ours, theirs = (f"{100 * each[:, 0].max():.2g}%" for each in (found, widest))
                why = f"roundings that fall the other way move the reference itself by {theirs}"
                return Judgement(Verdict.OK, f"to {ours} of the outputs' spread; {why}")
        return None

    def _noisy_distances(self, liberties: Liberties, seed: int) -> Array:
        noisy = noisy_outputs(self.graph, self.trial.arguments, liberties, seed)
        typed = (x.astype(value.dtype) for x, value in zip(noisy, self.graph.outputs, strict=True))
        return np.array([self._distance(x, index) for index, x in enumerate(typed)])

    def _distance(self, got: Array, index: int) -> _Distance:
        """Masks, infinities and NaNs do not count. But it is NaN unless they are all in place."""
        exact = self.trial.outputs[index]
        limit = 1000 * self.trial.sums if got.dtype.kind == "f" else np.inf
        plain = np.abs(exact.astype(got.dtype), dtype=float) < limit
        if not np.all(plain | _same(got, exact) | np.isclose(got, exact, 1e-3, 0)):
            return _Distance(*[np.nan] * len(_Distance._fields))
        return _distance(np.where(plain, got, 0.0), np.where(plain, exact, 0.0))


def _same(got: Array, exact: Array) -> Array:
    return np.asarray((got == exact.astype(got.dtype)) | (np.isnan(got) & np.isnan(exact)))


def _distance(got: Array, exact: Array) -> _Distance:
    spread = exact.std() or np.abs(exact).max()
    x, error = exact / spread, (got - exact) / spread
    squares, sizes, lines = error**2, (x - x.mean()) ** 2, [0.0]
    for axis in range(x.ndim):
        if x.size >= _SHORTEST_LINE * x.shape[axis]:
            others = tuple(np.delete(range(x.ndim), axis))
            lines.append(np.max(squares.mean(others) / np.maximum(sizes.mean(others), 1)))
    roots = np.sqrt([squares.mean(), squares.max(), max(lines)])
    return _Distance(*roots, *np.abs([np.sum(error * x) / np.sum(x * x), error.mean()]))
