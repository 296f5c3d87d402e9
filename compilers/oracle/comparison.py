"""Compare a compiler's outputs with the reference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from relay_gym.compilers.oracle.arguments import choose_arguments as choose_arguments
from relay_gym.compilers.oracle.rounding import TINIEST, Liberties, Tolerances, error_bounds
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.graph.costs import NOISY_RUNS
from relay_gym.graph.ir import FLOATS, Array, Graph, TensorType, Value
from relay_gym.graph.operators.numerics import UNIT

_RUNS = 24
"""A few noisy runs leave some bounds too narrow, so a mismatch counts only after this many."""
_GRAVITY = (Verdict.OK, Verdict.INCONCLUSIVE, Verdict.WRONG_RESULT)
ORDINARY = {"float16": 0.05, "float32": 1e-3, "float64": 1e-3}
"""A difference within the bounds is `ok` up to this share of the element and a typical one."""
_PIECE = 1 << 16


class Judgement(NamedTuple):
    """`ok`, `wrong-result` or `inconclusive`, and why."""

    verdict: Verdict
    message: str = ""


class _Tally(NamedTuple):
    """Counts of one output's elements."""

    judged: int
    differing: int
    """Those that are not close to the reference."""
    waived: int
    """Those that may be anything, since a NaN may be lost."""


@dataclass(frozen=True, eq=False)
class Expectation:
    """What a graph must give for the arguments that `bind` returns. It judges any number of runs.

    `fast_math` allows for approximate exponentials, and `half` for float16 in place of float32.
    With `strict_nan`, a NaN of the reference is required, and not merely allowed. `requantized`
    allows for integers in place of the floats between `qnn.dequantize` and `qnn.quantize`.
    `winograd` allows for Winograd's method with tiles of that side.
    If the graph has unknown sizes, `again` is what the same build must give at others.
    """

    graph: Graph
    arguments: Mapping[str, Array]
    fast_math: bool = False
    half: bool = False
    strict_nan: bool = True
    requantized: bool = False
    again: tuple[Expectation, ...] = ()
    winograd: int = 0
    _bounds: dict[int, Tolerances] = field(default_factory=dict, init=False, repr=False)

    def bounds(self, runs: int = _RUNS) -> Tolerances:
        """The widest bounds of at least that many noisy runs, which are made in batches."""
        if (batches := -(-runs // NOISY_RUNS)) not in self._bounds:
            liberties = Liberties(*(getattr(self, name) for name in Liberties._fields))
            found = error_bounds(self.graph, self.arguments, liberties, seed=batches)
            fewer = runs - NOISY_RUNS
            self._bounds[batches] = self.bounds(fewer).widened(found) if fewer > 0 else found
        return self._bounds[batches]

    def of_values(self, values: Sequence[Value]) -> Expectation:
        """The same for other outputs of the graph."""
        graph = replace(self.graph, outputs=tuple(self.graph.values[v.id] for v in values))
        return replace(self, graph=graph, again=tuple(e.of_values(values) for e in self.again))

    def by_run(self, outputs: Sequence[Array]) -> Iterator[tuple[Expectation, Sequence[Array]]]:
        """This and each of `again`, with its part of the outputs of all runs."""
        runs = self, *self.again
        each = -(-len(outputs) // len(runs))
        return ((run, outputs[i * each : (i + 1) * each]) for i, run in enumerate(runs))

    def judge_runs(self, outputs: Sequence[Array]) -> Judgement:
        """The gravest judgement of any run."""
        judged = [(run.judge(part), run.graph.dims) for run, part in self.by_run(outputs)]
        (verdict, message), dims = max(judged, key=lambda pair: _GRAVITY.index(pair[0].verdict))
        sizes = ", ".join(f"{name}={size}" for name, size in dims.items())
        return Judgement(verdict, f"with {sizes}, {message}" if sizes and message else message)

    def judge(self, outputs: Sequence[Array]) -> Judgement:
        """`ok` needs every element close to the reference, and evidence in every output."""
        if len(outputs) != len(self.graph.outputs):
            counts = f"{len(outputs)} outputs, not {len(self.graph.outputs)}"
            return Judgement(Verdict.WRONG_RESULT, f"there are {counts}")
        if wrong := next(self.wrong_outputs(outputs), None):
            return Judgement(Verdict.WRONG_RESULT, f"output {wrong[0]} {wrong[1]}")
        tallies = list(map(self._tally, self.graph.outputs, outputs))
        some_judged = any(tally.judged for tally in tallies)
        for index, (tally, got) in enumerate(zip(tallies, outputs, strict=True)):
            if tally.differing:
                counts = f"{tally.differing} of {got.size} elements of output {index} differ"
                why = "in a long sum or near a step, a pole or an overflow, where rounding may"
                return Judgement(Verdict.INCONCLUSIVE, f"{counts}, {why} explain it")
            if not (tally.judged or (some_judged and tally.waived)):
                why = "none is finite in the reference"
                return Judgement(
                    Verdict.INCONCLUSIVE, f"no element of output {index} is judged: {why}"
                )
        return Judgement(Verdict.OK)

    def share_judged(self, outputs: Sequence[Array]) -> float:
        """The share of the elements of all runs that are shown to be right, or to be wrong."""
        judged = sum(
            run._tally(value, got).judged
            for run, part in self.by_run(outputs)
            for value, got in zip(run.graph.outputs, part, strict=False)
            if TensorType(got.shape, got.dtype.name) == value.type
        )
        return judged / max(sum(got.size for got in outputs), 1)

    def wrong_outputs(self, outputs: Sequence[Array]) -> Iterator[tuple[int, str]]:
        """The position of each output that rounding cannot explain, and what is wrong with it."""
        for index, (value, got) in enumerate(zip(self.graph.outputs, outputs, strict=False)):
            if (found := TensorType(got.shape, got.dtype.name)) != value.type:
                yield index, f"has the type {found}, not {value.type}"
                continue
            for runs in range(1, _RUNS + 1, NOISY_RUNS):
                exact, allowed, _ = self.bounds(runs)
                pieces = pieces_of(got, exact[value.id], allowed[value.id])
                wrong = np.concatenate([~_within(*piece) for piece in pieces])
                if not wrong.any():
                    break
            else:
                # A wrong number is named first, or a known loss of NaN could hide it.
                numbers = wrong & np.isfinite(exact[value.id]).ravel()
                place = (numbers if numbers.any() else wrong).argmax()
                at = tuple(map(int, np.unravel_index(place, value.shape)))
                first = f"at {list(at)} it is {got[at]:.9g}, not {exact[value.id][at]:.9g}"
                yield index, f"is wrong in {wrong.sum()} of {value.size} elements: {first}"

    @np.errstate(all="ignore")
    def _tally(self, value: Value, got: Array) -> _Tally:
        """An element is judged if it is close to a definite reference, or beyond its bound."""
        exact, allowed = (table[value.id] for table in self.bounds(1)[:2])
        ordinary = least = 0.0
        if value.dtype in FLOATS:
            dtype = "float16" if self._rounds_to_half(value) else value.dtype
            ordinary = ORDINARY[dtype]
            least = ordinary * _typical(exact, allowed, value.dtype) + 4 * TINIEST[dtype]
        counts = np.zeros(3, int)
        for piece, expected, bound in pieces_of(got, exact, allowed):
            waived = np.isnan(expected) & (not self.strict_nan)
            tolerance = np.nan_to_num(ordinary * np.abs(expected) + least, posinf=0)
            close = _within(piece, expected, tolerance)
            definite = np.isfinite(bound) | np.isfinite(expected.astype(piece.dtype))
            judged = np.where(close, definite, ~_within(piece, expected, bound))
            counts += (judged & ~waived).sum(), (~close & ~waived).sum(), waived.sum()
        return _Tally(*map(int, counts))

    def _rounds_to_half(self, output: Value) -> bool:
        """Whether the output, or a result on the way to it, may be a float16."""
        halves = ("float16", "float32") if self.half else ("float16",)
        nodes = self.graph.needed_for([output]).nodes
        results = (v for node in nodes for v in node.inputs if v.kind == "result")
        return any(value.dtype in halves for value in (output, *results))


def judge(graph: Graph, arguments: Mapping[str, Array], outputs: Sequence[Array]) -> Judgement:
    """Compare the outputs that a compiled graph gave for `arguments` with the reference."""
    return Expectation(graph, arguments).judge(outputs)


def _typical(exact: Array, allowed: Array, dtype: str) -> float:
    """The upper quartile of the sizes of an output's elements, without zeros and masks, or else 1.

    What the reference's own rounding left of a 0 counts as one.
    """
    places = np.random.default_rng(0).integers(exact.size, size=min(4 * exact.size, _PIECE))
    sizes, bounds = np.abs(exact.flat[places]), np.nan_to_num(allowed.flat[places], posinf=0)
    sizes = sizes[(sizes > bounds * 2.0**-53 / UNIT[dtype]) & (sizes < np.finfo(dtype).max / 2)]
    return float(np.quantile(sizes, 0.75)) if sizes.size else 1.0


def pieces_of(*arrays: Array) -> Iterator[Sequence[Array]]:
    """Runs of elements that belong together, so that no temporary array is large."""
    return np.nditer(arrays, ["external_loop", "buffered"], order="C", buffersize=_PIECE)


@np.errstate(all="ignore")
def _within(got: Array, expected: Array, allowed: Array) -> Array:
    if expected.dtype.kind != "f":
        near = np.abs(np.subtract(got, expected, dtype=float)) <= allowed
        return np.asarray((got == expected) | (near & (allowed > 0)))
    same = (got == expected.astype(got.dtype)) | (np.isnan(got) & np.isnan(expected))
    return np.asarray(np.isinf(allowed) | same | (np.abs(got - expected) <= allowed))
