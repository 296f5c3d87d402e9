"""Compare a compiler's outputs with the reference, and choose inputs that make that possible."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from relay_gym.compilers.oracle.nans import with_nans_required
from relay_gym.compilers.oracle.rounding import Tolerances, error_bounds, halved
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.graph.ir import FLOATS, INTEGERS, Array, Graph, Node, TensorType, Value
from relay_gym.graph.reference import bind, evaluate_exactly, random_inputs

_THOROUGH_RUNS = 24
_GRAVITY = (Verdict.OK, Verdict.INCONCLUSIVE, Verdict.WRONG_RESULT)
_ORDINARY = {"float16": 0.05, "float32": 1e-3, "float64": 1e-3}
"""A difference within the bounds is `ok` up to this size, relative or absolute."""


class Judgement(NamedTuple):
    """`ok`, `wrong-result` or `inconclusive`, and why."""

    verdict: Verdict
    message: str = ""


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
    strict_nan: bool = False
    requantized: bool = False
    again: tuple[Expectation, ...] = ()
    winograd: int = 0
    _bounds: dict[int, Tolerances] = field(default_factory=dict, init=False, repr=False)

    def bounds(self, runs: int = _THOROUGH_RUNS) -> Tolerances:
        if runs not in self._bounds:
            liberties = self.fast_math, self.half, self.requantized, self.winograd
            found = error_bounds(self.graph, self.arguments, runs, *liberties)
            self._bounds[runs] = with_nans_required(self.graph, found) if self.strict_nan else found
        return self._bounds[runs]

    @property
    def _quick_runs(self) -> int:
        """Each run leaves under a tenth as many bounds too narrow, and one such costs all runs."""
        elements = sum(value.size for value in self.graph.outputs)
        return max(2, math.ceil(math.log10(elements + 1)))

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
        if len(outputs) != len(self.graph.outputs):
            counts = f"{len(outputs)} outputs, not {len(self.graph.outputs)}"
            return Judgement(Verdict.WRONG_RESULT, f"there are {counts}")
        if wrong := next(self.wrong_outputs(outputs), None):
            return Judgement(Verdict.WRONG_RESULT, f"output {wrong[0]} {wrong[1]}")
        exact, _, undefined, _ = self.bounds(self._quick_runs)
        judged = differing = 0
        for value, got in zip(self.graph.outputs, outputs, strict=True):
            ordinary = _ORDINARY.get(halved(value.dtype) if self.half else value.dtype, 0)
            for piece, expected, lost in _pieces(got, exact[value.id], undefined[value.id]):
                close = _within(piece, expected, ordinary * (np.abs(expected) + 1.0))
                judged += int((~lost).sum())
                differing += int((~close & ~lost).sum())
        if differing:
            why = "near a step, a pole or an overflow, where rounding can explain it"
            return Judgement(
                Verdict.INCONCLUSIVE, f"{differing} of {judged} elements differ, {why}"
            )
        if outputs and not judged:
            return Judgement(Verdict.INCONCLUSIVE, "no element of the reference is finite")
        return Judgement(Verdict.OK)

    def wrong_outputs(self, outputs: Sequence[Array]) -> Iterator[tuple[int, str]]:
        """The position of each output that rounding cannot explain, and what is wrong with it."""
        for index, (value, got) in enumerate(zip(self.graph.outputs, outputs, strict=False)):
            if (found := TensorType(got.shape, got.dtype.name)) != value.type:
                yield index, f"has the type {found}, not {value.type}"
                continue
            for runs in (self._quick_runs, _THOROUGH_RUNS):
                exact, allowed, *_ = self.bounds(runs)
                pieces = _pieces(got, exact[value.id], allowed[value.id])
                wrong = np.concatenate([~_within(*piece) for piece in pieces])
                if not wrong.any():
                    break
            else:
                at = tuple(map(int, np.unravel_index(wrong.argmax(), value.shape)))
                first = f"at {list(at)} it is {got[at]:.9g}, not {exact[value.id][at]:.9g}"
                yield index, f"is wrong in {wrong.sum()} of {value.size} elements: {first}"


def judge(graph: Graph, arguments: Mapping[str, Array], outputs: Sequence[Array]) -> Judgement:
    """Compare the outputs that a compiled graph gave for `arguments` with the reference."""
    return Expectation(graph, arguments).judge(outputs)


@np.errstate(all="ignore")
def choose_arguments(graph: Graph, seed: int = 0) -> dict[str, Array]:
    """Seeded arguments that keep the graph as finite as a few tries can.

    Data of both signs comes first, since positive data hides some faults.
    """
    best, most, tables = {}, -math.inf, _table_sizes(graph)
    for attempt, (positive, scale) in enumerate([(False, 1), (True, 1), (False, 0.5), (True, 0.5)]):
        drawn = random_inputs(graph, 4 * seed + attempt)
        for name, data in drawn.items():
            if data.dtype.kind == "f":
                drawn[name] = (np.abs(data) if positive else data) * scale
            elif name in tables and data.dtype.kind != "b" and data.max() >= tables[name]:
                drawn[name] = np.asarray(data % tables[name])
        arguments = bind(graph, drawn)
        if (share := np.mean(_finite_shares(graph, arguments) or [1.0]) - 0.02 * attempt) > most:
            best, most = arguments, float(share)
        if most > 0.9:
            break
    return _with_masks(graph, best) if most < 1 else best


def _with_masks(graph: Graph, arguments: dict[str, Array]) -> dict[str, Array]:
    """An integer input may be a mask. It gets only 0 and 1, if that makes everything finite."""
    masks = {
        value.name: np.asarray(np.minimum(arguments[value.name], 1), value.dtype)
        for value in graph.inputs
        if value.dtype in INTEGERS and value.data is None
    }
    helps = masks and min(_finite_shares(graph, arguments | masks), default=0) == 1
    return arguments | masks if helps else arguments


def _table_sizes(graph: Graph) -> dict[str, int]:
    """For an argument that leads to the indices of an unchecked `take`: its shortest table."""
    sizes: dict[int, int] = {}
    for node in reversed(graph.nodes):
        found = [sizes[value.id] for value in node.outputs if value.id in sizes]
        operands = node.inputs
        if node.op == "take" and node.attrs["mode"] == "fast":
            table, axis, operands = node.inputs[0], node.attrs["axis"], node.inputs[1:]
            found = [table.size if axis is None else table.shape[axis]]
        for value in operands if found else ():
            sizes[value.id] = min(*found, sizes.get(value.id, found[0]))
    return {value.name: sizes[value.id] for value in graph.inputs if value.id in sizes}


def _finite_shares(graph: Graph, arguments: Mapping[str, Array]) -> list[float]:
    shares = []

    def count(node: Node, operands: list[Array], results: list[Array]) -> list[Array]:
        for value, result in zip(node.outputs, results, strict=True):
            if value.dtype in FLOATS:
                largest = float(np.finfo(value.dtype).max)
                shares.append(float(np.mean((-largest <= result) & (result <= largest))))
        return results

    evaluate_exactly(graph, arguments, count)
    return shares


def _pieces(*arrays: Array) -> Iterator[Sequence[Array]]:
    """Runs of elements that belong together, so that no temporary array is large."""
    return np.nditer(arrays, ["external_loop", "buffered"], order="C", buffersize=1 << 16)


@np.errstate(all="ignore")
def _within(got: Array, expected: Array, allowed: Array) -> Array:
    if expected.dtype.kind != "f":
        near = np.abs(np.subtract(got, expected, dtype=float)) <= allowed
        return np.asarray((got == expected) | (near & (allowed > 0)))
    same = (got == expected.astype(got.dtype)) | (np.isnan(got) & np.isnan(expected))
    return np.asarray(np.isinf(allowed) | same | (np.abs(got - expected) <= allowed))
