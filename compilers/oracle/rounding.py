"""How far a correct compiler's results may lie from the float64 reference, element by element.

The reference is run several times with noise, a few times larger than rounding, put into every
inexact operation. The spread of those runs bounds the error where the graph is smooth. Elements
where it is not (near a step or a pole, not finite, undefined), and all that depend on them, get
no bound. Each operator's `Numerics` say where that is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.oracle.requantizing import requantized_steps
from relay_gym.compilers.oracle.winograd import winograd_noise
from relay_gym.graph.costs import last_uses
from relay_gym.graph.ir import FLOATS, Array, Graph, Node, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.operators.numerics import MARGIN, NOISE, UNIT, Numerics, Site
from relay_gym.graph.reference import evaluate_node

_TINIEST = {"float16": 2.0**-24, "float32": 2.0**-126, "float64": 2.0**-126}
"""The error of an underflow. In float32 it may flush all subnormal numbers to 0."""
_FAST_MATH_UNIT = 1e-5


class Tolerances(NamedTuple):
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
    known = _leaves(graph, arguments)
    for node in graph.nodes:
        results = evaluate(node, [known[value.id] for value in node.inputs])
        known.update(zip((value.id for value in node.outputs), results, strict=True))
    return known


def _leaves(graph: Graph, arguments: Mapping[str, Array]) -> dict[int, Array]:
    known = {}
    for value in graph.values:
        if value.kind != "result":
            data = np.asarray(value.data if value.kind == "constant" else arguments[value.name])
            known[value.id] = data.astype(float, copy=False) if value.dtype in FLOATS else data
    return known


@np.errstate(all="ignore")
def error_bounds(
    graph: Graph,
    arguments: Mapping[str, Array],
    runs: int,
    fast_math: bool = False,
    half: bool = False,
    requantized: bool = False,
    winograd: int = 0,
) -> Tolerances:
    """The bounds from `runs` noisy runs. More runs widen the few that came out too narrow.

    With `half`, the compiler may keep any float32 value in float16. With `requantized`, it may
    compute in integers between `qnn.dequantize` and `qnn.quantize`. With `winograd`, it may use
    that method with tiles of this side.
    """
    exact = trace(graph, arguments)
    starts: list[dict[int, Array]] = [{}]
    if half:
        graph = graph.with_values(v._replace(dtype=halved(v.dtype)) for v in graph.values)
        starts = [_leaves(graph, arguments), _leaves(*_rounded(graph, arguments))]
    allowed = {id_: np.zeros(()) for id_ in exact}
    rng = np.random.default_rng(0)
    for start in itertools.islice(itertools.cycle(starts), runs):
        for id_, deviation in _deviations(graph, exact, start, rng, fast_math, winograd):
            allowed[id_] = np.maximum(allowed[id_], deviation, out=deviation)
    undefined = {v.id: _sized(v, _overflows(v, exact[v.id])) for v in graph.values}
    for value in graph.values:
        if value.kind != "result" and undefined[value.id].any():
            allowed[value.id] = np.where(undefined[value.id], np.inf, 0)
    hazardous, coarse = False, {}
    steps = requantized_steps(graph, exact) if requantized else {}
    for node in graph.nodes:
        traits = _traits(node)
        radii = [allowed[value.id] for value in node.inputs]
        site = Site(node, [exact[value.id] for value in node.inputs], radii, evaluate_node)
        hazard = bool(traits.hazard and traits.hazard(site))
        hazardous |= hazard
        near = hazard | _near_trouble(site)
        unbounded = _reached(site, [np.isinf(radius) for radius in radii])
        spoilt = _reached(site, [undefined[value.id] for value in node.inputs])
        # An approximation scales by a power of 2, which may overflow before its result does.
        headroom = 2 if fast_math and traits.approximated else 1
        for index, value in enumerate(node.outputs):
            radius = allowed[value.id]
            lost = _overflows(value, exact[value.id], radius, headroom) | near | unbounded[index]
            if value.dtype not in FLOATS:
                lost = lost | (radius != 0)
            if value.id in steps:  # It has a bound as an output, and none as an operand.
                coarse[value.id] = _sized(
                    value, np.where(unbounded[index], np.inf, steps[value.id])
                )
                lost = np.True_
            radius = np.where(lost, np.inf, radius) if np.any(lost) else radius
            allowed[value.id] = _sized(value, radius)
            if np.any(spoilt[index]):
                undefined[value.id] = undefined[value.id] | spoilt[index]
    return Tolerances(exact, allowed | coarse, undefined, hazardous)


def _deviations(
    graph: Graph,
    exact: Mapping[int, Array],
    start: Mapping[int, Array],
    rng: np.random.Generator,
    fast_math: bool,
    winograd: int,
) -> Iterator[tuple[int, Array]]:
    """One noisy run, from other leaves where `start` has them. It skips what no noise reaches."""

    def deviation(id_: int) -> tuple[int, Array]:
        found = np.asarray(np.subtract(noisy[id_], exact[id_], dtype=float))
        return id_, np.multiply(np.abs(found, out=found), MARGIN, out=found)

    noisy = dict(start)
    yield from map(deviation, start)
    for node, done in zip(graph.nodes, last_uses(graph), strict=True):
        if _unit(node, fast_math) or any(value.id in noisy for value in node.inputs):
            ids = [value.id for value in node.outputs]
            operands = [noisy.get(value.id, exact[value.id]) for value in node.inputs]
            results = _evaluate_noisily(node, operands, rng, fast_math, winograd)
            noisy.update(zip(ids, results, strict=True))
            yield from map(deviation, ids)
        for id_ in done:
            noisy.pop(id_, None)


def _sized(value: Value, data: Array) -> Array:
    """In the value's shape. What is the same everywhere takes no memory."""
    return data if data.shape == value.shape else np.broadcast_to(data, value.shape)


def halved(dtype: str) -> str:
    return "float16" if dtype == "float32" else dtype


def _rounded(graph: Graph, arguments: Mapping[str, Array]) -> tuple[Graph, dict[str, Array]]:
    """The constants and the arguments, rounded to the types that the graph gives them."""
    constants = (v._replace(data=np.asarray(v.data, v.dtype)) for v in graph.constants)
    given = graph.inputs + graph.parameters
    return graph.with_values(constants), {v.name: arguments[v.name].astype(v.dtype) for v in given}


def _overflows(value: Value, data: Array, radius: Any = 0.0, headroom: int = 1) -> Array:
    if value.dtype in FLOATS:
        largest = float(np.finfo(value.dtype).max)
        if not headroom * max(data.max(), -data.min()) + np.max(radius) <= largest:
            return np.asarray(~(headroom * np.abs(data) + radius <= largest))
    return np.zeros((), bool)


def _traits(node: Node) -> Numerics:
    return get_operator(node.op).numerics


def _unit(node: Node, fast_math: bool) -> float:
    """The relative error of one rounding in the operation, or 0 if it is exact."""
    traits, dtype = _traits(node), node.outputs[0].dtype
    if traits.exact or dtype not in FLOATS:
        return 0.0
    if traits.unit and (unit := traits.unit(node)) is not None:
        return unit
    unit = max([UNIT[dtype], *(UNIT.get(value.dtype, 0) for value in node.inputs[:1])])
    if any(isinstance(item, float) for item in node.attrs.values()):
        unit = max(unit, UNIT["float32"])  # TVM keeps such numbers in 32 bits.
    return max(8 * unit, _FAST_MATH_UNIT) if fast_math and traits.approximated else unit


def _evaluate_noisily(
    node: Node, operands: Sequence[Array], rng: np.random.Generator, fast_math: bool, winograd: int
) -> list[Array]:
    """Noise in the operands stands for cancellation within the operation, or across a rewrite."""
    if not (unit := _unit(node, fast_math)):
        return evaluate_node(node, operands)
    traits = _traits(node)
    growth = math.sqrt(traits.terms(node))
    level = NOISE * unit * growth

    def shaken(x: Array, floor: Any = 0.0) -> Array:
        if x.dtype.kind != "f":
            return x
        bias = 0.5 * rng.standard_normal()  # Equal numbers err alike, and a mean keeps that error.
        noise = level * np.abs(x) + floor
        noise *= rng.normal(bias, 1, x.shape)
        noise += x
        return np.asarray(noise)

    count = 1 if traits.product else traits.shaken or len(operands)
    first, *others = evaluate_node(node, [*map(shaken, operands[:count]), *operands[count:]])
    if traits.saturating:
        floor: Any = NOISE * unit
    elif traits.floor:
        floor = traits.floor(Site(node, operands, (), evaluate_node), level)
    else:
        floor = NOISE * _TINIEST[node.outputs[0].dtype] * growth * (first != 0)
    if winograd:
        floor = floor + winograd_noise(node, operands, winograd)
    return [shaken(first, floor), *others]


def _near_trouble(site: Site) -> Any:
    """Where the operands' errors reach a step, a pole or an overflow of the operation."""
    node, operands, *_ = site
    traits, dtype = _traits(node), node.outputs[0].dtype
    near = traits.trouble(site) if traits.trouble else False
    if dtype.startswith("int") and (traits.overflowing or traits.product):
        return near | (np.abs(_in_floats(node, operands)[0]) > np.iinfo(dtype).max)
    if dtype not in FLOATS:
        rounds = traits.rounds_integers
        return near | (rounds(node) if callable(rounds) else rounds)
    if not traits.trouble and _unit(node, False) and (terms := traits.terms(node)) > 1:
        factors = operands[: 2 if traits.product else 1]  # A partial sum may overflow.
        sizes = (float(np.max(np.abs(o), where=np.isfinite(o), initial=0)) for o in factors)
        if terms * math.prod(sizes) > site.largest:
            scale = 1 if traits.product or traits.overflowing else terms  # A mean divides last.
            return scale * np.abs(evaluate_node(node, [*map(np.abs, operands)])[0]) > site.largest
    return near


def _reached(site: Site, lost: Sequence[Array]) -> list[Any]:
    """For each result, where it depends on the elements of the operands that are `lost`."""
    node, spread = site.node, _traits(site.node).spread
    if not any(mask.any() for mask in lost):
        return [False] * len(node.outputs)
    if spread and (reached := spread(site, lost)) is not None:
        return [reached] * len(node.outputs)
    marked = [np.where(mask, np.nan, x) for mask, x in zip(lost, site.operands, strict=True)]
    return [np.isnan(result) for result in _in_floats(node, marked)]


def _in_floats(node: Node, operands: Sequence[Array]) -> list[Array]:
    """The operation with all but its indices in float64, where nothing overflows."""

    def widened(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(value._replace(dtype="float64") for value in values)

    converted = [x.astype(float) for x in operands]
    for index in _traits(node).indices:
        converted[index] = np.nan_to_num(operands[index]).astype(np.int64)
    twin = node._replace(inputs=widened(node.inputs), outputs=widened(node.outputs))
    return evaluate_node(twin, converted)
