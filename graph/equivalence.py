"""Whether two graphs compute the same, by the float64 reference on fresh random arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from relay_gym.graph.ir import FLOATS, Array, Graph, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.reference import check_indices, evaluate_exactly

SCALES = (1, 30, 1e-6, 1e6)
"""At the first, products keep the size of their factors. The others show what only holds nearby."""
TOLERANCE = 1e-5
"""Of an output's size. It allows for constants that were folded and written in float32."""

_INDEXING = ("take", "gather", "scatter_elements")


def difference(original: Graph, other: Graph) -> str | None:
    """Where `other`, which takes some of the same arguments, gives other outputs.

    The arguments have no seed, so that no answer can be remembered.
    """
    rng = np.random.default_rng()
    for arguments, expected in _trials(original, rng):
        check_indices(other, arguments)
        found = evaluate_exactly(other, arguments)
        for number, (want, got) in enumerate(zip(expected, found, strict=True)):
            is_wrong = _is_wrong(want, got, 0)
            if is_wrong.any() and want.dtype.kind == "f":
                noise = _noise(original, arguments, rng, number, want)
                is_wrong = _is_wrong(want, got, noise)
            for place in np.argwhere(is_wrong)[:1].tolist():
                return (
                    f"with {_told(original, arguments)}, output {number} is {got[*place]:.7g} at"
                    f" {place}, and the original gives {want[*place]:.7g}"
                )
    return None


def _trials(
    graph: Graph, rng: np.random.Generator
) -> Iterator[tuple[dict[str, Array], list[Array]]]:
    """Arguments with their outputs. Roots and logarithms also get some that are all positive."""
    for scale in SCALES:
        for positive in False, True:
            arguments = _arguments(graph, rng, scale, positive)
            yield arguments, (outputs := evaluate_exactly(graph, arguments))
            if not any(np.isnan(each).any() for each in outputs):
                break


def _is_wrong(want: Array, got: Array, noise: Array | float) -> Array:
    """Where the original has no finite value, anything is right."""
    if want.dtype.kind != "f":
        return np.asarray(want != got)
    sizes = np.abs(np.nan_to_num(want, posinf=0, neginf=0))
    with np.errstate(all="ignore"):
        allowed = TOLERANCE * (sizes + sizes.mean()) + noise
        return np.asarray(np.isfinite(want) & ~(np.abs(got - want) <= allowed))


def _noise(
    graph: Graph, arguments: Mapping[str, Array], rng: np.random.Generator, number: int, want: Array
) -> float:
    """How far an output moves when the arguments are rounded, which is far if terms cancel."""
    shaken = {
        name: x * rng.uniform(1 - 1e-7, 1 + 1e-7, x.shape) if x.dtype.kind == "f" else x
        for name, x in arguments.items()
    }
    with np.errstate(all="ignore"):
        moved = np.abs(evaluate_exactly(graph, shaken)[number] - want)
    return 30 * float(moved.max(initial=0, where=np.isfinite(moved)))


def _arguments(
    graph: Graph, rng: np.random.Generator, scale: float, positive: bool
) -> dict[str, Array]:
    unsigned = {node.inputs[i].id for node in graph.nodes for i in get_operator(node.op).positive}

    def draw(value: Value) -> Array:
        if value.dtype not in FLOATS:
            return rng.integers(*_range(graph, value), value.shape).astype(value.dtype)
        size = scale * 2 / math.sqrt(max(value.shape, default=1))
        return rng.uniform(0 if positive or value.id in unsigned else -size, size, value.shape)

    return {value.name: draw(value) for value in graph.inputs + graph.parameters}


def _range(graph: Graph, value: Value) -> tuple[int, int]:
    """Whole numbers span their own data, or else every position that they may index."""
    if value.dtype == "bool":
        return 0, 2
    if value.data is not None:
        return int(value.data.min()), int(value.data.max()) + 1
    sizes = [
        node.inputs[0].size if (axis := node.attrs["axis"]) is None else node.inputs[0].shape[axis]
        for node in graph.nodes
        if node.op in _INDEXING and value.id in _sources(graph, node.inputs[1])
    ]
    return 0, min(np.iinfo(value.dtype).max, *sizes or [100])


def _sources(graph: Graph, value: Value) -> set[int]:
    return {value.id, *(v.id for node in graph.needed_for([value]).nodes for v in node.inputs)}


def _told(graph: Graph, arguments: Mapping[str, Array]) -> str:
    """The inputs: small ones in full, and others by their range."""
    parts = []
    for value in graph.inputs[:4]:
        x = arguments[value.name]
        numbers = np.array2string(x.ravel(), separator=", ", precision=4)
        spread = f"drawn from {x.min():.3g} to {x.max():.3g}"
        parts.append(f"%{value.name} {f'= {numbers}' if x.size <= 8 else spread}")
    return ", ".join(parts) + " and random weights" * bool(graph.parameters)
