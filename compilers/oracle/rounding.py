"""How far a correct compiler's results may lie from the float64 reference, element by element.

The reference is run side by side with a few noisy copies of itself. The noise is a few times
larger than rounding, and is put into every inexact operation. The spread of those runs bounds the
error where the graph is smooth. Elements where it is not (near a step, a pole or an overflow), and
all that depend on them, get no bound. Each operator's `Numerics` say where that is.

An infinity or a NaN on which all runs agree is as exact as any number, so a mask hides nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.kernels.winograd import transforms
from relay_gym.compilers.oracle.requantizing import requantized_steps
from relay_gym.compilers.oracle.winograd import takes_winograd, winograd_noise
from relay_gym.graph.costs import NOISY_RUNS, last_uses
from relay_gym.graph.ir import FLOATS, Array, Graph, Node, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.operators.numerics import MARGIN, NOISE, UNIT, Numerics, Site
from relay_gym.graph.reference import evaluate_exactly, evaluate_node, leaf_data

TINIEST = {"float16": 2.0**-24, "float32": 2.0**-126, "float64": 2.0**-126}
"""The error of an underflow. In float32 it may flush all subnormal numbers to 0."""
_FAST_MATH_UNIT = 1e-5
_MOST_NOISE = 2.0**-6
"""However long a sum is, a compiler must keep its first digit, in a wider type if need be."""
_MOST_BIAS = 2.0**-9
"""Equal numbers err alike, and a mean keeps that error. So some of the noise points one way."""
_NOWHERE = np.zeros((), bool)


class Liberties(NamedTuple):
    """What a compiler may do besides rounding. `Expectation` describes each."""

    fast_math: bool = False
    half: bool = False
    strict_nan: bool = True
    requantized: bool = False
    winograd: int = 0


class Tolerances(NamedTuple):
    """By the id of each output: its reference, and the error allowed, which may be infinite."""

    exact: Mapping[int, Array]
    allowed: Mapping[int, Array]
    hazardous: bool
    """Whether an index or an integer divisor is undefined, so that a run may even crash."""

    def widened(self, other: Tolerances) -> Tolerances:
        allowed = {id_: np.maximum(a, other.allowed[id_]) for id_, a in self.allowed.items()}
        return Tolerances(self.exact, allowed, self.hazardous or other.hazardous)


class UsualError(NamedTuple):
    share: float = 0
    """The noise in a tensor as a share of its size, if no operation magnifies any."""
    depth: int = 0
    """The most sums on any way to it."""


class _Tensor(NamedTuple):
    exact: Array
    runs: Sequence[Array] = ()
    """What the noisy runs give, or nothing if no noise reaches it."""
    radius: Array = np.zeros(())
    far: Array = _NOWHERE
    """Where it may have overflowed to an infinity, as the sum of two masks does."""


@np.errstate(all="ignore")
def error_bounds(
    graph: Graph, arguments: Mapping[str, Array], liberties: Liberties, seed: int
) -> Tolerances:
    """The bounds from one draw of noise. It keeps only the tensors that are still needed."""
    typed = graph
    if liberties.half:
        typed = graph.with_values(v._replace(dtype=halved(v.dtype)) for v in graph.values)
    steps = requantized_steps(graph, arguments) if liberties.requantized else {}
    live: dict[int, _Tensor] = {}
    rng, hazardous, coarse = np.random.default_rng(seed), False, {}

    def fetch(value: Value) -> _Tensor:
        if value.kind == "result":
            return live[value.id]
        exact = leaf_data(value, arguments)
        if (dtype := typed.values[value.id].dtype) == value.dtype:
            return _Tensor(exact)
        runs = [exact, *[exact.astype(dtype).astype(float)] * (NOISY_RUNS - 1)]
        return _Tensor(exact, runs, _spread_of(runs, exact))

    for original, node, done in zip(graph.nodes, typed.nodes, last_uses(graph), strict=True):
        operands = [fetch(value) for value in original.inputs]
        site = Site(node, [x.exact for x in operands], [x.radius for x in operands], evaluate_node)
        exact = evaluate_node(original, site.operands)
        runs = _noisy_runs(node, operands, exact[0], rng, liberties)
        hazard = bool((is_hazard := _traits(node).hazard) and is_hazard(site))
        hazardous |= hazard
        results = _bounded(site, operands, exact, runs, hazard | _near_trouble(site), liberties)
        live.update(zip((value.id for value in node.outputs), results, strict=True))
        if (id_ := node.outputs[0].id) in steps:  # It has a bound as an output, and as no operand.
            unbounded = _reached(site, [np.isinf(x.radius) for x in operands])[0]
            coarse[id_] = np.where(unbounded, np.inf, steps[id_])
            live[id_] = live[id_]._replace(radius=np.full(exact[0].shape, np.inf))
        for id_ in done:
            del live[id_]
    outputs = {value.id: fetch(value) for value in graph.outputs}
    allowed = {
        id_: np.broadcast_to(coarse.get(id_, _except(x.far, x.radius)), x.exact.shape)
        for id_, x in outputs.items()
    }
    return Tolerances({id_: x.exact for id_, x in outputs.items()}, allowed, hazardous)


@np.errstate(all="ignore")
def noisy_outputs(
    graph: Graph, arguments: Mapping[str, Array], liberties: Liberties, seed: int
) -> list[Array]:
    """One noisy run on its own. It goes through steps as a compiled program does, either way."""
    rng = np.random.default_rng(seed)

    def again(node: Node, operands: list[Array], results: list[Array]) -> list[Array]:
        unit = _unit(node, liberties.fast_math)
        if not unit or _is_whole(node, operands, results[0]):
            return results
        return _evaluate_noisily(node, operands, unit, rng, liberties)

    return evaluate_exactly(graph, arguments, again)


def usual_errors(graph: Graph, liberties: Liberties) -> list[UsualError]:
    """Those of the outputs, worked out from the types alone."""
    errors = [UsualError()] * len(graph.values)
    for node in graph.nodes:
        terms = _traits(node).terms(node) if (unit := _unit(node, False)) else 1
        if liberties.winograd and takes_winograd(node):
            unit *= transforms(liberties.winograd).amplification
        own = NOISE * max(unit * math.sqrt(terms), _unit(node, liberties.fast_math))
        shares, depths = zip(UsualError(), *(errors[v.id] for v in node.inputs), strict=True)
        for value in node.outputs:
            errors[value.id] = UsualError(math.hypot(max(shares), own), max(depths) + (terms > 1))
    return [errors[value.id] for value in graph.outputs]


def halved(dtype: str) -> str:
    return "float16" if dtype == "float32" else dtype


def _traits(node: Node) -> Numerics:
    return get_operator(node.op).numerics


def _largest(dtype: str) -> float:
    return float(np.finfo(dtype).max)


def _peak(x: Array) -> float:
    """The largest magnitude, or NaN."""
    return float(np.maximum(x.max(), -x.min()))


def _except(lost: Any, radius: Array) -> Array:
    return np.where(lost, np.inf, radius) if np.any(lost) else radius


def _noisy_runs(
    node: Node,
    operands: Sequence[_Tensor],
    exact: Array,
    rng: np.random.Generator,
    liberties: Liberties,
) -> list[list[Array]]:
    """The results of each run, or none if they would all be exact."""
    unit = _unit(node, liberties.fast_math)
    is_quiet = not any(x.runs for x in operands)
    if is_quiet and (not unit or _is_whole(node, [x.exact for x in operands], exact)):
        return []
    each = zip(*(x.runs or [x.exact] * NOISY_RUNS for x in operands), strict=True)
    return [
        _evaluate_noisily(node, run, unit, rng, liberties) if unit else evaluate_node(node, run)
        for run in (each if operands else [()] * NOISY_RUNS)
    ]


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


def _is_whole(node: Node, operands: Sequence[Array], result: Array) -> bool:
    """Whether it makes whole numbers of whole numbers without rounding, as 1 - mask does."""
    return (
        _traits(node).keeps_whole
        and all(np.array_equal(x, np.trunc(x)) for x in operands)
        and np.array_equal(result, result.astype(node.outputs[0].dtype))
    )


def _evaluate_noisily(
    node: Node,
    operands: Sequence[Array],
    unit: float,
    rng: np.random.Generator,
    liberties: Liberties,
) -> list[Array]:
    """Noise in the operands stands for cancellation within the operation, or across a rewrite."""
    traits, dtype = _traits(node), node.outputs[0].dtype
    level = min(NOISE * unit * math.sqrt(traits.terms(node)), max(NOISE * unit, _MOST_NOISE))
    growth = math.sqrt(traits.terms(node)) if traits.sums_operands else 1

    def shaken(x: Array, level: float, floor: Any = 0.0) -> Array:
        if x.dtype.kind != "f":
            return x
        bias = 0.5 * min(1, _MOST_BIAS / level) * rng.standard_normal()
        noise = level * np.abs(x) + floor
        noise *= rng.normal(bias, 1, x.shape)
        noise += x
        if _peak(x) < (largest := _largest(dtype)):
            return np.asarray(noise)
        is_mask = np.isinf(x) | ((np.abs(x) == largest) & traits.takes_infinity)
        return np.where(is_mask, x, noise)

    count = 1 if traits.product else traits.shaken or len(operands)
    noisy = [shaken(x, min(level, NOISE * unit * growth)) for x in operands[:count]]
    first, *others = evaluate_node(node, [*noisy, *operands[count:]])
    floor: Any = NOISE * TINIEST[dtype] * growth * (traits.approximated or first != 0)
    if traits.saturating:
        floor = NOISE * unit
    elif traits.floor:
        floor = floor + traits.floor(Site(node, operands, (), evaluate_node), level)
    if liberties.winograd:
        floor = floor + winograd_noise(node, operands, liberties.winograd)
    return [shaken(first, level, floor), *others]


def _spread_of(runs: Sequence[Array], exact: Array) -> Array:
    """The radius that the runs show. It is infinite where only some give an infinity or a NaN."""

    def deviation(run: Array) -> Array:
        found = np.abs(np.subtract(run, exact, dtype=float))
        if np.isnan(found.max()):
            same = (run == exact) | (np.isnan(run) & np.isnan(exact))
            return np.where(same, 0, np.where(np.isnan(found), np.inf, found))
        return np.asarray(found)

    widest: Array = functools.reduce(np.maximum, map(deviation, runs), np.zeros(()))
    return np.asarray(MARGIN * widest)


def _bounded(
    site: Site,
    operands: Sequence[_Tensor],
    exact: Sequence[Array],
    runs: Sequence[Sequence[Array]],
    near: Any,
    liberties: Liberties,
) -> list[_Tensor]:
    """The results, with no bound where they are `near` trouble or depend on what has none."""
    node, traits = site.node, _traits(site.node)
    doubtful = [np.isinf(x.radius) for x in operands]
    nans = [np.isnan(x.exact) for x in operands]
    if not traits.takes_infinity:
        doubtful = [d | x.far | np.isinf(x.exact) for d, x in zip(doubtful, operands, strict=True)]
    unbounded = _reached(site, doubtful)
    # Only a test or a comparison makes a definite number of a NaN.
    is_test = traits.exact and node.outputs[0].dtype == "bool"
    after_nan = _reached(site, [] if is_test else nans)
    saturated = exact
    if traits.takes_infinity and any(x.far.any() for x in operands):
        overflowed = [np.where(x.far, x.exact * np.inf, x.exact) for x in operands]
        typed = (x.astype(y.dtype) for x, y in zip(overflowed, site.operands, strict=True))
        saturated = evaluate_node(node, list(typed))
    results = []
    for index, (value, result) in enumerate(zip(node.outputs, exact, strict=True)):
        own = [run[index] for run in runs]
        radius, far = _spread_of(own, result), _NOWHERE
        lost = near | unbounded[index] | (after_nan[index] & ~np.isnan(result))
        if saturated is not exact:
            far = np.isinf(saturated[index]) & (saturated[index] * result > 0)
            lost = lost | (~far & (_spread_of([saturated[index]], result) > MARGIN * radius))
        if value.dtype not in FLOATS:
            lost = lost | (radius != 0)
        elif not _peak(result) + radius.max() <= _largest(value.dtype) / 2:
            far, beyond = _beyond_range(node, value, result, radius, far, liberties)
            lost = lost | beyond
        radius = np.broadcast_to(_except(lost, radius), value.shape)
        results.append(_Tensor(result, own, radius, np.asarray(far & np.isfinite(result))))
    return results


def _beyond_range(
    node: Node, value: Value, result: Array, radius: Array, far: Array, liberties: Liberties
) -> tuple[Array, Array]:
    """Where a result is at worst an infinity of its own sign, and where it may be anything."""
    traits = _traits(node)
    # An approximation scales by a power of 2, which may overflow before its result does.
    headroom = 2 if liberties.fast_math and traits.approximated else 1
    over = headroom * np.abs(result) + radius > _largest(value.dtype)
    lost = np.isnan(result) & (not liberties.strict_nan)
    if traits.approximated or not traits.takes_infinity:
        return far, lost | over
    return far | over, lost | (over & (2 * radius > np.abs(result)))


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
    sums = traits.sums_operands and _unit(node, False)
    if sums and not traits.trouble and (terms := traits.terms(node)) > 1:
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
