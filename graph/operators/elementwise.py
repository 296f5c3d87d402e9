"""Operators that work on one element at a time, with NumPy's broadcasting."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.core.errors import TypeCheckError
from relay_gym.graph.choices import Call, Choice, Choices, Scope, among
from relay_gym.graph.ir import DTYPES, FLOATS, NUMBERS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Real, Text
from relay_gym.graph.operators.numerics import (
    EXACT,
    MARGIN,
    UNIT,
    Numerics,
    Site,
    by_element,
    pole,
    steps,
)
from relay_gym.graph.operators.registry import declare, require, same_type


def floats_only(rank: int, dtype: str) -> bool:
    """For `Operator.generated_for`."""
    return dtype in FLOATS


def numbers_only(rank: int, dtype: str) -> bool:
    """For `Operator.generated_for`."""
    return dtype != "bool"


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _erf(x: Array) -> Array:
    from scipy.special import erf  # SciPy is slow to import, and few graphs need it.

    return np.asarray(erf(x))


def _round(x: Array) -> Array:
    """Relay rounds a tie away from zero, where NumPy rounds it to even."""
    return np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.round(x))


def _divide(a: Array, b: Array) -> Array:
    """Integers divide as in C, towards zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    """An integer's negative power is cut towards zero, as a quotient is."""
    if a.dtype.kind == "f":
        return np.asarray(np.power(a, b))
    return np.where(b < 0, np.power(a, b % 2) * (np.abs(a) == 1), np.power(a, np.maximum(b, 0)))


def _lost_phase(site: Site) -> Any:
    return site.radii[0] > 1


def _lost_scale(site: Site) -> Any:
    """An exponential that is sure to underflow, as that of a mask does, is 0 all the same."""
    return _lost_phase(site) & (site.operands[0] + 2 * site.radii[0] > -1000)


def _near_tan_pole(site: Site) -> Any:
    x, unit = site.operands[0], UNIT[site.node.outputs[0].dtype]
    return np.abs(np.cos(x)) <= 2 * (site.radii[0] + MARGIN * unit * np.abs(x))


_of_floats = functools.partial(declare, dtypes=FLOATS)
_STAIRS = Numerics(exact=True, trouble=steps)
_WAVE = Numerics(saturating=True, trouble=_lost_phase)
_ARITHMETIC = Numerics(overflowing=True, keeps_whole=True, infinities=True)
_SIGNS = Numerics(exact=True, overflowing=True)
LOGICAL = Numerics(spread=by_element)

_of_floats("ceil", np.ceil, numerics=_STAIRS)
_of_floats("floor", np.floor, numerics=_STAIRS)
_of_floats("round", _round, numerics=_STAIRS)
_of_floats("trunc", np.trunc, numerics=_STAIRS)
_of_floats("cos", np.cos, numerics=_WAVE)
_of_floats("sin", np.sin, numerics=_WAVE)
_of_floats("tan", np.tan, numerics=Numerics(trouble=_near_tan_pole))
_of_floats("erf", _erf, numerics=Numerics(saturating=True, approximated=True))
_of_floats("tanh", np.tanh, numerics=Numerics(saturating=True, approximated=True))
_of_floats("sigmoid", _sigmoid, numerics=Numerics(saturating=True, infinities=True))
_of_floats(
    "exp", np.exp, numerics=Numerics(approximated=True, infinities=True, trouble=_lost_scale)
)
_of_floats(
    "log", np.log, numerics=Numerics(saturating=True, infinities=True, trouble=pole()), positive=[0]
)
_of_floats("sqrt", np.sqrt, numerics=Numerics(trouble=pole()), positive=[0])
_of_floats("rsqrt", lambda x: 1 / np.sqrt(x), numerics=Numerics(trouble=pole()), positive=[0])
declare("abs", np.abs, dtypes=NUMBERS, numerics=_SIGNS)
declare("negative", np.negative, dtypes=NUMBERS, numerics=_SIGNS)
declare("nn.relu", lambda x: np.maximum(x, 0), dtypes=NUMBERS, numerics=EXACT)
# TVM cannot compile the sign of an unsigned number.
declare("sign", np.sign, dtypes=NUMBERS, generated_for=lambda _, d: d[0] != "u", numerics=_STAIRS)
declare("copy", lambda x: x, numerics=EXACT)
declare("logical_not", np.logical_not, dtypes=["bool"], numerics=LOGICAL)


def _choose_leaky_relu(scope: Scope, x: Value) -> Choices[Call]:
    return [x], {"alpha": (yield Choice("alpha", (0.01, 0.25, 0.5, 2.0)))}


declare(
    "nn.leaky_relu",
    lambda x, alpha: np.where(x > 0, x, alpha * x),
    attrs={"alpha": Real(0.25)},
    dtypes=FLOATS,
    choices=_choose_leaky_relu,
)


def _choose_clip(scope: Scope, x: Value) -> Choices[Call]:
    low = yield Choice("a_min", (-1.0, 0.0, 1.0))
    return [x], {"a_min": low, "a_max": (yield Choice("a_max", (low + 1, 6.0)))}


def clip_bounds(dtype: str, *bounds: float) -> list[Any]:
    """Bounds that clip alike, and that for integers are integers of the dtype."""
    if dtype in FLOATS:
        return list(bounds)
    return [int(min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max)) for bound in bounds]


def _clip(x: Array, a_min: float, a_max: float) -> Array:
    low, high = clip_bounds(x.dtype.name, a_min, a_max)
    return np.asarray(np.maximum(np.minimum(x, high), low))


declare(
    "clip",
    _clip,
    attrs={"a_min": Real(), "a_max": Real()},
    dtypes=NUMBERS,
    choices=_choose_clip,
)


def _choose_cast(scope: Scope, x: Value) -> Choices[Call]:
    targets = dict.fromkeys((*scope.bounds.dtypes, "int32", "int64", "bool"))
    return [x], {"dtype": (yield Choice("dtype", list(targets)))}


def _cast_unit(node: Node) -> float | None:
    narrows = UNIT.get(node.inputs[0].dtype, math.inf) < UNIT[node.outputs[0].dtype]
    return None if narrows else 0.0


def _cast_trouble(site: Site) -> Any:
    x, radius, dtype = site.operands[0], site.radii[0], site.node.outputs[0].dtype
    if x.dtype.kind != "f" or dtype in FLOATS:
        return False
    if dtype == "bool":
        return (radius > 0) & (np.abs(x) <= radius)
    low, high, limits = np.trunc(x - radius), np.trunc(x + radius), np.iinfo(dtype)
    return (low != high) | (low < limits.min) | (high >= limits.max + 1)


CAST = Numerics(unit=_cast_unit, infinities=True, trouble=_cast_trouble, spread=by_element)

declare(
    "cast",
    lambda x, dtype: x.astype(dtype),
    attrs={"dtype": Text(options=DTYPES)},
    infer=lambda x, dtype: TensorType(x.shape, dtype),
    choices=_choose_cast,
    numerics=CAST,
)

declare(
    "nn.dropout",  # At inference it passes its operand on, with a mask of ones.
    lambda x, rate: [x, np.ones_like(x)],
    attrs={"rate": Real(0.5)},
    infer=lambda x, rate: [same_type(x)] * 2,
    dtypes=FLOATS,
    returns_tuple=True,
    by_products=True,
    numerics=EXACT,
)


@functools.lru_cache(maxsize=4096)
def _broadcast(a: Shape, b: Shape) -> Shape | None:
    pairs = list(itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]
    return tuple(map(max, pairs)) if all(x == y or 1 in (x, y) for x, y in pairs) else None


def broadcast(a: Shape, b: Shape) -> Shape:
    """In a type rule: the shape to which both broadcast."""
    if (shape := _broadcast(a, b)) is None:
        raise TypeCheckError(f"the shapes {a} and {b} do not broadcast")
    return shape


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return _broadcast(shape, target) == target


def _choose_partner(scope: Scope, shape: Shape, dtype: str) -> Choices[Value]:
    """An operand that broadcasts with `shape` within the bounds."""
    bounds = scope.bounds

    def fits(other: Shape) -> bool:
        both = _broadcast(shape, other)
        return both is not None and math.prod(both) <= bounds.size

    def new_shape() -> Choices[Shape]:
        size, dims = math.prod(shape), []
        for axis in range(-(yield Choice("rank", range(bounds.rank + 1))), 0):
            if -axis <= len(shape) and shape[axis] > 1:
                dims.append((yield among("dim", (1, shape[axis]))))
            else:
                dims.append((yield scope.dim(size)))
                size *= dims[-1]
        return tuple(dims)

    return scope.operand(dtype, fits, new_shape)


def choose_binary(scope: Scope, x: Value) -> Choices[Call]:
    return [x, (yield from _choose_partner(scope, x.shape, x.dtype))], {}


def declare_binary(
    name: str, function: Callable[..., Any], result: str = "", **details: Any
) -> None:
    def infer(a: Value, b: Value) -> TensorType:
        return TensorType(broadcast(a.shape, b.shape), result or a.dtype)

    usual = {"choices": choose_binary, "generated_for": numbers_only, "configurations": 2048}
    declare(name, function, infer=infer, operands=2, **(usual | details))


def _divides_by_zero(site: Site) -> bool:
    divisor = site.operands[1]
    return divisor.dtype.kind != "f" and bool(site.radii[1].any() or not divisor.all())


def _near_division_pole(site: Site) -> Any:
    """The sign of a divisor of 0 is not to be relied on, so only 0 / 0 has a sure result."""
    dividend, divisor = site.operands
    return pole(operand=1)(site) | ((divisor == 0) & (dividend != 0))


def _near_power_pole(site: Site) -> Any:
    (base, exponent), radii = site.operands, site.radii
    whole = (radii[1] == 0) & (exponent >= 0) & (exponent % 1 == 0)
    return ~whole & (base < 2 * radii[0])


def _near_tie(site: Site) -> Any:
    (a, b), reach = site.operands, site.radii[0] + site.radii[1]
    return (reach > 0) & (np.abs(np.subtract(a, b, dtype=float)) <= reach)


DIVISION = Numerics(
    overflowing=True,
    infinities=True,
    trouble=_near_division_pole,
    hazard=_divides_by_zero,
    spread=by_element,
)
_POWER = Numerics(shaken=1, overflowing=True, trouble=_near_power_pole, spread=by_element)
_COMPARISON = Numerics(exact=True, trouble=_near_tie, spread=by_element)

declare_binary("add", np.add, dtypes=NUMBERS, numerics=_ARITHMETIC)
declare_binary("subtract", np.subtract, dtypes=NUMBERS, numerics=_ARITHMETIC)
declare_binary("multiply", np.multiply, numerics=_ARITHMETIC)
declare_binary("maximum", np.maximum, numerics=EXACT)
declare_binary("minimum", np.minimum, numerics=EXACT)
# An integer division by zero is undefined, so generated graphs divide floats only.
declare_binary("divide", _divide, dtypes=NUMBERS, generated_for=floats_only, numerics=DIVISION)
declare_binary(
    "power", _power, dtypes=NUMBERS, generated_for=floats_only, positive=[0], numerics=_POWER
)
for _name in ("logical_and", "logical_or", "logical_xor"):
    declare_binary(
        _name, getattr(np, _name), dtypes=["bool"], generated_for=lambda *_: True, numerics=LOGICAL
    )
for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    declare_binary(_name, getattr(np, _name), result="bool", numerics=_COMPARISON)


def _infer_where(condition: Value, a: Value, b: Value) -> TensorType:
    require(a.dtype == b.dtype, "both branches must have one dtype")
    return TensorType(broadcast(condition.shape, broadcast(a.shape, b.shape)), a.dtype)


def _choose_where(scope: Scope, x: Value) -> Choices[Call]:
    other = yield from _choose_partner(scope, x.shape, x.dtype)
    condition = yield from _choose_partner(scope, broadcast(x.shape, other.shape), "bool")
    return [condition, x, other], {}


declare(
    "where",
    np.where,
    infer=_infer_where,
    choices=_choose_where,
    operands=3,
    main=1,
    mixes_dtypes=True,
    numerics=Numerics(
        exact=True, spread=lambda site, lost: lost[0] | np.where(site.operands[0], *lost[1:])
    ),
    configurations=2048,
)
