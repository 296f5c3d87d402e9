"""The NumPy reference: what a graph means, computed in float64."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.core.errors import UsageError, unknown
from relay_gym.graph.choices import sample_data
from relay_gym.graph.costs import check_evaluation, check_sizes, last_uses
from relay_gym.graph.ir import FLOATS, Array, Graph, Node, Value
from relay_gym.graph.operators import OPERATORS, get_operator
from relay_gym.graph.sizes import sized_for


def evaluate(graph: Graph, inputs: Mapping[str, ArrayLike] | None = None) -> list[Array]:
    """The graph's outputs, each rounded once to its declared type.

    `inputs` gives every input by name, and may replace parameters. Unknown sizes follow them.
    """
    graph = sized_for(graph, inputs)
    check_evaluation(graph)
    check_indices(graph, arguments := bind(graph, {} if inputs is None else inputs))
    results = evaluate_exactly(graph, arguments)
    with np.errstate(over="ignore"):
        return [np.array(r, value.dtype) for r, value in zip(results, graph.outputs, strict=True)]


def evaluate_exactly(
    graph: Graph,
    arguments: Mapping[str, Array],
    after: Callable[[Node, list[Array], list[Array]], list[Array]] | None = None,
) -> list[Array]:
    """The outputs with floats left in float64, from the arguments that `bind` returns.

    `after(node, operands, results)` sees each operation, and returns the results to go on with.
    """
    check_evaluation(graph)
    known: dict[int, Array] = {}

    def fetch(value: Value) -> Array:
        return known[value.id] if value.kind == "result" else leaf_data(value, arguments)

    for node, done in zip(graph.nodes, last_uses(graph), strict=True):
        operands = [fetch(value) for value in node.inputs]
        results = evaluate_node(node, operands)
        if after is not None:
            results = after(node, operands, results)
        known.update(zip((value.id for value in node.outputs), results, strict=True))
        for id_ in done:
            del known[id_]
    return [fetch(value) for value in graph.outputs]


def check_indices(graph: Graph, arguments: Mapping[str, Array]) -> None:
    """Refuse an index with which a compiled graph would read or write outside a tensor."""
    users = [
        node
        for node in graph.nodes
        if node.op in ("take", "gather", "scatter_elements")
        and OPERATORS.is_built_in(node.op)
        and node.attrs.get("mode", "fast") == "fast"
    ]
    wanted = graph.needed_for(node.inputs[1] for node in users)
    for node, indices in zip(users, evaluate_exactly(wanted, arguments), strict=True):
        x, axis = node.inputs[0], node.attrs["axis"]
        size = x.size if axis is None else x.shape[axis]
        least = 0 if node.op == "take" else -size
        for index in indices[(indices < least) | (indices >= size)][:1]:
            raise UsageError(f"{node.op} gets the index {index} for an axis of size {size}")


def trace(graph: Graph, arguments: Mapping[str, Array]) -> list[Array]:
    """Every value of the graph by its id, with floats in float64."""
    return evaluate_exactly(replace(graph, outputs=graph.values), arguments)


def leaf_data(value: Value, arguments: Mapping[str, Array]) -> Array:
    """The numbers of an input, a parameter or a constant, with floats in float64."""
    return _widened(value.data if value.kind == "constant" else arguments[value.name], value)


def evaluate_node(node: Node, operands: Sequence[Array]) -> list[Array]:
    """One operation. Floats go in and come out as float64."""
    operator = get_operator(node.op)
    extra = {"dtype": node.inputs[operator.main].dtype} if operator.reference_takes_dtype else {}
    with np.errstate(all="ignore"):
        results = operator.reference(*operands, **node.attrs, **extra)
        pairs = zip(results if operator.returns_tuple else [results], node.outputs, strict=True)
        return [_widened(result, value) for result, value in pairs]


def bind(graph: Graph, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """An array of the declared type for every input and parameter, in that order.

    A parameter that has no data and is not given gets the stand-in of `random_inputs`.
    """
    check_sizes(graph)
    declared = {value.name: value for value in graph.inputs + graph.parameters}
    if not isinstance(inputs, Mapping):
        raise UsageError(f"inputs must be a dict with the keys {[v.name for v in graph.inputs]}")
    for name in inputs:
        if name not in declared:
            raise unknown("input", name, declared)
    sample = _sampler(graph, 0)
    arguments = {}
    for name, value in declared.items():
        if name in inputs:
            arguments[name] = converted(inputs[name], value)
        elif value.kind == "input" and value.data is None:
            raise UsageError(f"the input {name!r} of type {value.type} is missing")
        else:
            arguments[name] = sample(value) if value.data is None else value.data
    return arguments


def random_inputs(graph: Graph, seed: int = 0) -> dict[str, Array]:
    """Seeded data for the inputs, and for the parameters that have none.

    Each array depends only on the seed, on its value's name and type, and on its use: it is
    positive where an operator needs that, and a wide layer's weight is scaled by its fan-in, so
    that deep networks stay finite.
    """
    check_sizes(graph)
    sample = _sampler(graph, seed)
    wanted = [value for value in graph.inputs + graph.parameters if value.data is None]
    return {value.name: sample(value) for value in wanted}


def _sampler(graph: Graph, seed: int) -> Callable[[Value], Array]:
    positive = {node.inputs[i].id for node in graph.nodes for i in get_operator(node.op).positive}
    fan_ins = {
        node.inputs[1].id: node.inputs[1].size // made
        for node in graph.nodes
        if node.inputs[1:] and (made := node.attrs.get("channels") or node.attrs.get("units"))
    }

    def sample(value: Value) -> Array:
        rng = np.random.default_rng([seed, zlib.crc32(value.name.encode(errors="replace"))])
        data = sample_data(rng, value.shape, value.dtype, value.id in positive)
        if value.dtype in FLOATS and fan_ins.get(value.id, 0) > 16:
            data *= 1 / math.sqrt(fan_ins[value.id])
        return data

    return sample


def converted(given: ArrayLike, value: Value) -> Array:
    """What a user gives for an input, as an array of its type."""
    try:
        array = np.asarray(given)
        with np.errstate(all="ignore"):
            typed = (
                np.asarray(array, value.dtype, order="C") if array.dtype.kind in "biuf" else None
            )
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the input {value.name!r} is not an array: {error}") from None
    if typed is None or not (value.dtype in FLOATS or np.array_equal(typed, array)):
        raise UsageError(f"the input {value.name!r} holds values that are not {value.dtype}")
    if array.shape != value.shape:
        raise UsageError(f"the input {value.name!r} has the shape {array.shape}, not {value.shape}")
    return typed


def _widened(array: object, value: Value) -> Array:
    return np.asarray(array).astype(float if value.dtype in FLOATS else value.dtype, copy=False)
