"""Choose the inputs on which a graph is checked, so that its results can be judged."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from relay_gym.graph.ir import FLOATS, INTEGERS, Array, Graph, Node, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.reference import bind, evaluate_exactly, random_inputs

_LOOKUPS = ("take", "gather", "scatter_elements")
_LEAST_PENALTY = 1e4
"""BERT subtracts this from the scores that it masks, and later models more."""
_PLACES = np.arange(1024) * 2654435761
"""Steps of a large prime fall into no pattern along any axis."""


class Trial(NamedTuple):
    """One run of the reference."""

    arguments: dict[str, Array]
    outputs: list[Array]
    finite: list[float]
    """For each result that is a float, the share of its elements that its type can hold."""
    sums: float
    """The typical size of the largest sums in it, or else that of seeded data."""


def choose_arguments(graph: Graph, seed: int = 0) -> dict[str, Array]:
    """Seeded arguments that keep the graph as finite as a few tries can."""
    return choose_trial(graph, seed).arguments


@np.errstate(all="ignore")
def choose_trial(graph: Graph, seed: int = 0, masking: bool = False) -> Trial:
    """Data of both signs comes first, since positive data hides some faults.

    With `masking`, minus infinity on the way to the outputs is no reason to try other data.
    """
    most, tables, masks = -math.inf, _table_sizes(graph), _masks(graph)
    for attempt, (positive, scale) in enumerate([(False, 1), (True, 1), (False, 0.5), (True, 0.5)]):
        drawn = random_inputs(graph, 4 * seed + attempt)
        for name, data in drawn.items():
            if name in masks:
                drawn[name] = np.asarray(np.abs(data) > 0.5, data.dtype)
                drawn[name].reshape(-1, *data.shape[-1:])[..., 0] = 1  # No row is all masked.
            elif data.dtype.kind == "f":
                drawn[name] = (np.abs(data) if positive else data) * scale
            elif name in tables and data.dtype.kind != "b" and data.max() >= tables[name]:
                drawn[name] = np.asarray(data % tables[name])
        trial = _tried(graph, bind(graph, drawn), masking)
        if (share := np.mean(trial.finite or [1.0]) - 0.02 * attempt) > most:
            best, most = trial, float(share)
        if most > 0.9:
            break
    return _with_binary_integers(graph, best, masking) if most < 1 and not masks else best


def _masks(graph: Graph) -> set[str]:
    """The inputs that are used as in (1 - mask) * -10000, and so should hold only 0 and 1."""
    shifted: dict[int, bool] = {}  # What leads to such a product, and whether through a shift.
    for node in reversed(graph.nodes):
        found = [shifted[value.id] for value in node.outputs if value.id in shifted]
        sizes = [_size_of_scalar(value) for value in node.inputs]
        if node.op == "multiply" and max(sizes) >= _LEAST_PENALTY:
            found.append(False)
        elif node.op in ("add", "subtract") and 1 in sizes:
            found = [True] if found else []
        elif node.op not in ("cast", "multiply") and not get_operator(node.op).numerics.exact:
            continue
        for value in node.inputs if found else ():
            shifted[value.id] = any(found) or shifted.get(value.id, False)
    return {value.name for value in graph.inputs if shifted.get(value.id)}


def _size_of_scalar(value: Value) -> float:
    return abs(value.data.item()) if value.data is not None and value.size == 1 else 0


def _with_binary_integers(graph: Graph, trial: Trial, masking: bool) -> Trial:
    """An integer input may be a mask of another form. It gets 0 and 1, if all is finite then."""
    masks = {
        value.name: np.asarray(np.minimum(trial.arguments[value.name], 1), value.dtype)
        for value in graph.inputs
        if value.dtype in INTEGERS and value.data is None
    }
    other = _tried(graph, trial.arguments | masks, masking) if masks else trial
    return other if min(other.finite, default=0) == 1 else trial


def _table_sizes(graph: Graph) -> dict[str, int]:
    """For an argument that leads to the indices of an unchecked lookup: its shortest table."""
    sizes: dict[int, int] = {}
    for node in reversed(graph.nodes):
        found = [sizes[value.id] for value in node.outputs if value.id in sizes]
        operands = node.inputs
        if node.op in _LOOKUPS and node.attrs.get("mode", "fast") == "fast":
            table, axis, operands = node.inputs[0], node.attrs["axis"], node.inputs[1:2]
            found = [table.size if axis is None else table.shape[axis]]
        for value in operands if found else ():
            sizes[value.id] = min(*found, sizes.get(value.id, found[0]))
    return {value.name: sizes[value.id] for value in graph.inputs if value.id in sizes}


def _tried(graph: Graph, arguments: dict[str, Array], masking: bool) -> Trial:
    shares, sums, outputs = [], [1.0], {value.id for value in graph.outputs}

    def count(node: Node, operands: list[Array], results: list[Array]) -> list[Array]:
        for value, result in zip(node.outputs, results, strict=True):
            if value.dtype in FLOATS:
                held: Any = True
                largest = float(np.finfo(value.dtype).max)
                if not -largest <= result.min() <= result.max() <= largest:
                    held = (-largest <= result) & (result <= largest)
                    held |= masking and value.id not in outputs and result == -np.inf
                shares.append(float(np.mean(held)))
        traits = get_operator(node.op).numerics
        if not traits.exact and node.outputs[0].dtype in FLOATS and traits.terms(node) > 1:
            sums.append(typical_size(results[0]))
        return results

    return Trial(arguments, evaluate_exactly(graph, arguments, count), shares, max(sums))


def typical_size(x: Array) -> float:
    """The upper quartile of a sample of the sizes that are finite and not 0, or else 0."""
    sizes = np.abs(x.flat[_PLACES[: x.size] % x.size])
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    return float(sizes[3 * sizes.size // 4]) if sizes.size else 0.0
