"""How far a correct compiler's results may lie from the float64 reference, element by element.

The reference is run several times with noise, a few times larger than rounding, put into every
inexact operation. The spread of those runs bounds the error where the graph is smooth. Elements
where it is not (near a step or a pole, not finite, undefined), and all that depend on them, get
no bound.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.graph.ir import FLOATS, Array, Graph, Node, Value
from relay_gym.graph.operators import OPSETS
from relay_gym.graph.reference import evaluate_node

NOISE = 2.0
"""The standard deviation of the noise, in units of the largest error of one rounding."""
MARGIN = 4.0
"""The bound, in units of the largest deviation that the noise caused."""

_UNIT = {"float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-48}
_TINIEST = {"float16": 2.0**-24, "float32": 2.0**-126, "float64": 2.0**-126}
"""The error of an underflow. In float32 it may flush all subnormal numbers to 0."""
_FAST_MATH_UNIT = 1e-5


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMPARISONS = _names("equal not_equal less less_equal greater greater_equal")
_STAIRS = _names("floor ceil round trunc sign")
_EXACT = (_COMPARISONS | _STAIRS) | _names(
    "abs negative maximum minimum max min where copy reshape transpose concatenate split squeeze"
    " expand_dims broadcast_to strided_slice take nn.relu nn.dropout nn.batch_flatten"
)
_SATURATING = _names("sigmoid tanh erf sin cos log nn.softmax nn.log_softmax")
"""Their usual formulas are accurate relative to 1, not to a small result."""
_APPROXIMATED = _names("exp erf tanh nn.softmax")
_STANDARDIZING = _names("nn.layer_norm nn.instance_norm nn.group_norm")
_PRODUCTS = _names("nn.dense nn.matmul nn.batch_matmul")
_RESIZES = _names("image.resize2d nn.upsampling nn.upsampling3d")
_INDEXED = _names("take scatter_elements")
_ELEMENTWISE = _COMPARISONS | _names("cast power divide logical_and logical_or logical_not")
"""Those that may turn a NaN into a number, or take no floats."""
_OVERFLOWING = _names("add subtract multiply divide negative abs sum nn.bias_add")


class Bounds(NamedTuple):
    """By the id of each value: its reference, and the error allowed, which may be infinite."""

    exact: Mapping[int, Array]
    allowed: Mapping[int, Array]
    undefined: Mapping[int, Array]
    """The elements that are, or depend on, a number that is not finite in its type."""
    hazardous: bool
    """Whether an index or an integer divisor is undefined, so that a run may even crash."""


def trace(
    graph: Graph,
    arguments: Mapping[str, Array],
    evaluate: Callable[[Node, Sequence[Array]], list[Array]] = evaluate_node,
) -> dict[int, Array]:
    """Every value of the graph by its id, with floats in float64."""
    known = {}
    for value in graph.values:
        if value.kind != "result":
            data = np.asarray(value.data if value.kind == "constant" else arguments[value.name])
            known[value.id] = data.astype(float) if value.dtype in FLOATS else data
    for node in graph.nodes:
        results = evaluate(node, [known[value.id] for value in node.inputs])
        known.update(zip((value.id for value in node.outputs), results, strict=True))
    return known


@np.errstate(all="ignore")
def error_bounds(
    graph: Graph, arguments: Mapping[str, Array], runs: int, fast_math: bool = False
) -> Bounds:
    """The bounds from `runs` noisy runs. More runs widen the few that came out too narrow."""
    exact = trace(graph, arguments)
    allowed = {id_: np.zeros(()) for id_ in exact}
    rng = np.random.default_rng(0)
    for _ in range(runs):
        noisy = trace(graph, arguments, lambda n, xs: _evaluate_noisily(n, xs, rng, fast_math))
        for id_ in graph.producers:
            deviation = np.abs(np.subtract(noisy[id_], exact[id_], dtype=float))
            allowed[id_] = np.maximum(allowed[id_], MARGIN * deviation)
    undefined = {value.id: _overflows(value, exact[value.id]) for value in graph.values}
    for value in graph.values:
        if value.kind != "result" and undefined[value.id].any():
            allowed[value.id] = np.where(undefined[value.id], np.inf, 0)
    hazardous = False
    for node in graph.nodes:
        operands = [exact[value.id] for value in node.inputs]
        radii = [allowed[value.id] for value in node.inputs]
        hazard = _is_hazard(node, operands, radii)
        hazardous |= hazard
        near = hazard | _near_trouble(node, operands, radii)
        unbounded = _reached(node, operands, [np.isinf(radius) for radius in radii])
        spoilt = _reached(node, operands, [undefined[value.id] for value in node.inputs])
        # An approximation scales by a power of 2, which may overflow before its result does.
        headroom = 2 if fast_math and node.op in _APPROXIMATED else 1
        for index, value in enumerate(node.outputs):
            radius = allowed[value.id]
            reach = headroom * np.abs(exact[value.id]) + radius
            lost = _overflows(value, reach) | near | unbounded[index]
            allowed[value.id] = np.where(lost, np.inf, radius)
            if value.dtype not in FLOATS:
                allowed[value.id] = np.where(allowed[value.id] == 0, 0, np.inf)
            undefined[value.id] = undefined[value.id] | spoilt[index]
    return Bounds(exact, allowed, undefined, hazardous)


def _overflows(value: Value, data: Array) -> Array:
    if value.dtype not in FLOATS:
        return np.zeros((), bool)
    return np.asarray(~(np.abs(data) <= float(np.finfo(value.dtype).max)))


def _terms(node: Node) -> int:
    """How many numbers the operation sums for each element of its result, at most."""
    op, x, result = node.op, node.inputs[0], node.outputs[0]
    if op in _PRODUCTS:
        return x.shape[-2 if node.attrs.get("transpose_a") else -1]
    if _is_product(node):
        return node.inputs[1].size // int(node.attrs["channels"])
    if op in ("nn.softmax", "nn.log_softmax", "nn.layer_norm"):
        return int(x.shape[node.attrs["axis"]])
    if op == "nn.instance_norm":
        return x.size // int(x.shape[0] * x.shape[node.attrs["axis"]])
    if op == "nn.group_norm":
        return math.prod(x.shape[node.attrs["axis"] :]) // int(node.attrs["num_groups"])
    if op in _RESIZES:  # The error of a coordinate grows with the size.
        return 16 * (max(x.shape) ** 2 if x.dtype != "float16" else 1)
    if "pool_size" in node.attrs:
        return math.prod(node.attrs["pool_size"])
    if op in OPSETS["all"] or op == "variance":
        return -(-x.size // result.size) * (4 if op == "nn.batch_norm" or "pool" in op else 1)
    return min(x.size, 256)


def _is_product(node: Node) -> bool:
    return node.op in _PRODUCTS or "kernel_layout" in node.attrs


def _unit(node: Node, fast_math: bool) -> float:
    """The relative error of one rounding in the operation, or 0 if it is exact."""
    op, source, dtype = node.op, node.inputs[0].dtype, node.outputs[0].dtype
    if op in _EXACT or "max_pool" in op or dtype not in FLOATS:
        return 0.0
    if op == "cast":
        return 0.0 if source not in FLOATS or _UNIT[source] >= _UNIT[dtype] else _UNIT[dtype]
    if op == "nn.pad" or node.attrs.get("method") == "nearest_neighbor":
        return _UNIT["float32"] if dtype == "float64" else 0.0
    unit = max(_UNIT[dtype], _UNIT.get(source, 0))
    if op in _RESIZES or any(isinstance(item, float) for item in node.attrs.values()):
        unit = max(unit, _UNIT["float32"])  # TVM keeps such numbers in 32 bits.
    return max(8 * unit, _FAST_MATH_UNIT) if fast_math and op in _APPROXIMATED else unit


def _evaluate_noisily(
    node: Node, operands: Sequence[Array], rng: np.random.Generator, fast_math: bool
) -> list[Array]:
    """Noise in the operands stands for cancellation within the operation, or across a rewrite."""
    if not (unit := _unit(node, fast_math)):
        return evaluate_node(node, operands)
    level = NOISE * unit * math.sqrt(_terms(node))

    def shaken(x: Array, floor: Any = 0.0) -> Array:
        if x.dtype.kind != "f":
            return x
        bias = 0.5 * rng.standard_normal()  # Equal numbers err alike, and a mean keeps that error.
        return np.asarray(x + (level * np.abs(x) + floor) * rng.normal(bias, 1, x.shape))

    shaken_operands = 1 if _is_product(node) or node.op == "power" else len(operands)
    first, *others = evaluate_node(
        node, [*map(shaken, operands[:shaken_operands]), *operands[shaken_operands:]]
    )
    if node.op in _SATURATING:
        floor: Any = NOISE * unit
    elif node.op in _STANDARDIZING:
        floor = level + _variance_noise(node) * _variance_sensitivity(node, operands)
    else:
        floor = NOISE * _TINIEST[node.outputs[0].dtype] * math.sqrt(_terms(node)) * (first != 0)
    return [shaken(first, floor), *others]


def _variance_noise(node: Node) -> float:
    """Where TVM takes E[x²] - E[x]² for the variance, it does so in float32, even for float16."""
    return NOISE * _UNIT["float32"] * math.sqrt(_terms(node))


def _variance_sensitivity(node: Node, operands: Sequence[Array]) -> Array:
    """A normalisation's error for a unit of rounding, if its variance is E[x²] - E[x]²."""
    mean, square = _moments(node, operands[0])
    spread = np.maximum(square - mean**2, 0) + node.attrs["epsilon"]
    ratio = square / spread
    uncentred = node._replace(attrs=type(node.attrs)(node.attrs | {"center": False}))
    gain = np.abs(operands[1]).max() if node.attrs["scale"] else 1.0
    return np.asarray(np.abs(evaluate_node(uncentred, operands)[0]) * ratio + gain * np.sqrt(ratio))


def _moments(node: Node, x: Array) -> tuple[Array, Array]:
    """E[x] and E[x²] over each element's group, for one of `_STANDARDIZING`."""
    axis, grouped = node.attrs["axis"] % x.ndim, x
    if node.op == "nn.group_norm":
        grouped, axes = x.reshape(*x.shape[:axis], node.attrs["num_groups"], -1), [-1]
    else:
        axes = [axis] if node.op == "nn.layer_norm" else [a for a in range(1, x.ndim) if a != axis]
    mean, square = (
        np.broadcast_to((grouped**n).mean(tuple(axes), keepdims=True), grouped.shape)
        for n in (1, 2)
    )
    return mean.reshape(x.shape), square.reshape(x.shape)


def _is_hazard(node: Node, operands: Sequence[Array], radii: Sequence[Array]) -> bool:
    if node.op == "divide" and node.inputs[0].dtype not in FLOATS:
        return bool(radii[1].any() or not operands[1].all())
    if node.op not in _INDEXED:
        return False
    x, indices, axis = *operands[:2], node.attrs["axis"]
    size = x.size if axis is None else x.shape[axis]
    least = 0 if node.op == "take" else -size
    unchecked = node.attrs.get("mode", "fast") == "fast"
    return bool(
        radii[1].any() or (unchecked and not least <= indices.min() <= indices.max() < size)
    )


def _near_trouble(node: Node, operands: Sequence[Array], radii: Sequence[Array]) -> Any:
    """Where the operands' errors reach a step, a pole or an overflow of the operation."""
    op, x, radius, dtype = node.op, operands[0], radii[0], node.outputs[0].dtype
    if op in _COMPARISONS:
        reach = radius + radii[1]
        return (reach > 0) & (np.abs(np.subtract(x, operands[1], dtype=float)) <= reach)
    if x.dtype.kind != "f":
        if dtype.startswith("int") and (op in _OVERFLOWING or _is_product(node)):
            return np.abs(_in_floats(node, operands)[0]) > np.iinfo(dtype).max
        return op == "mean" or "avg_pool" in op  # Integer means round in several ways.
    if op == "cast" and dtype == "bool":
        return (radius > 0) & (np.abs(x) <= radius)
    if op == "cast" and dtype not in FLOATS:
        low, high, limits = np.trunc(x - radius), np.trunc(x + radius), np.iinfo(dtype)
        return (low != high) | (low < limits.min) | (high >= limits.max + 1)
    if op in _STAIRS:
        return evaluate_node(node, [x - radius])[0] != evaluate_node(node, [x + radius])[0]
    if op == "tan":
        return np.abs(np.cos(x)) <= 2 * (radius + MARGIN * _UNIT[dtype] * np.abs(x))
    if op in ("sin", "cos", "exp"):
        return radius > 1
    if op in ("log", "rsqrt", "sqrt", "divide"):
        return (radii[-1] > 0) & (np.abs(operands[-1]) <= 2 * radii[-1])
    if op == "power":
        whole = (radii[1] == 0) & (operands[1] >= 0) & (operands[1] % 1 == 0)
        return ~whole & (x < 2 * radius)
    largest = float(np.finfo(dtype).max) if dtype in FLOATS else math.inf
    if op in _STANDARDIZING:
        mean, square = _moments(node, x)
        error = MARGIN * _variance_noise(node) * square
        lost = error > square - mean**2 + node.attrs["epsilon"]
        return lost | (square * _terms(node) > largest)
    if op == "variance":
        return _terms(node) * np.nanmax((x - operands[1]) ** 2, initial=0) > largest
    if op == "nn.batch_norm":  # A rewrite may scale the data and the mean apart.
        x, gamma, _, mean, _ = (np.nanmax(np.abs(o), initial=1) for o in operands)
        least = np.nanmin(operands[4], initial=1) + node.attrs["epsilon"]
        return (x + mean) * gamma / np.sqrt(abs(least)) > largest
    if _unit(node, False) and (terms := _terms(node)) > 1:  # A partial sum may overflow.
        factors = operands[:2] if _is_product(node) else operands[:1]
        sizes = (np.max(np.abs(o), where=np.isfinite(o), initial=0) for o in factors)
        if terms * math.prod(sizes) > largest:
            scale = 1 if _is_product(node) or op == "sum" else terms
            return scale * np.abs(evaluate_node(node, [*map(np.abs, operands)])[0]) > largest
    return False


def _reached(node: Node, operands: Sequence[Array], lost: Sequence[Array]) -> list[Any]:
    """For each result, where it depends on the elements of the operands that are `lost`."""
    if not any(mask.any() for mask in lost):
        return [False] * len(node.outputs)
    if node.op in _ELEMENTWISE:
        return [lost[0] | lost[-1]]
    if node.op == "where":
        return [lost[0] | np.where(operands[0], lost[1], lost[2])]
    interpolates = node.op in _RESIZES and node.attrs["method"] != "nearest_neighbor"
    has_holes = _is_product(node) and max(node.attrs.get("dilation", [1])) > 1
    if interpolates or has_holes or node.op.endswith("_transpose"):
        return [True]  # TVM may multiply by zeros that the reference skips, and 0 * NaN is NaN.
    marked = [np.where(mask, np.nan, x) for mask, x in zip(lost, operands, strict=True)]
    return [np.isnan(result) for result in _in_floats(node, marked)]


def _in_floats(node: Node, operands: Sequence[Array]) -> list[Array]:
    """The operation with all but its indices in float64, where nothing overflows."""

    def widened(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(value._replace(dtype="float64") for value in values)

    converted = [x.astype(float) for x in operands]
    if node.op in _INDEXED:
        converted[1] = np.nan_to_num(operands[1]).astype(np.int64)
    twin = node._replace(inputs=widened(node.inputs), outputs=widened(node.outputs))
    return evaluate_node(twin, converted)
