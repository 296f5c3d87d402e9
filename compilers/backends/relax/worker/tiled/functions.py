"""The elementwise operators of a formula, on vectors. LLVM would call libm for each lane."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Code,
    Expr,
    converted,
    fenced,
    is_number,
    kind_of,
    splat,
    vector_type,
)
from relay_gym.compilers.kernels.stages import OF_FLOATS, OF_LIBM, SCATTER


def _keeping_nans(extreme: Callable[..., Expr], x: Expr, y: Expr) -> Expr:
    """Of a NaN and a number, `tirx.Max` and `tirx.Min` give the second, which is `x` here."""
    if is_number(y):
        return extreme(y, x)
    return tirx.Select(tirx.EQ(y, y), extreme(y, x), y)


def _wrapping(op: Callable[..., Expr], x: Expr, y: Expr) -> Expr:
    """TVM tells LLVM that wide integers never overflow, which would let it drop an index's clamp.

    So they are computed twice as wide and cut, of which LLVM makes the plain instruction.
    """
    dtype = np.dtype(kind_of(x)[1])
    if dtype.kind == "f" or dtype.itemsize < 4:
        return op(x, y)
    wide = "u" * (dtype.kind == "u" and op is tirx.Mul) + f"int{16 * dtype.itemsize}"
    return converted(op(converted(x, wide), converted(y, wide)), dtype.name)


def _subtract(*operands: Expr) -> Expr:
    """It is not fused with a product, or a softmax's largest score less itself would not be 0."""
    if kind_of(operands[0])[1][0] != "f":
        return _wrapping(tirx.Sub, *operands)
    return tirx.Sub(*(x if is_number(x) else fenced(x) for x in operands))


def _test(relation: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda x, y: converted(relation(x, y), "uint8")


def _by_lane(name: str, x: Expr) -> Expr:
    """A function of C's library. TVM knows no form of it for vectors."""
    lanes, dtype = kind_of(x)
    parts = [tirx.Shuffle([x], [i]) for i in range(lanes)] if lanes > 1 else [x]
    parts = [tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), x) for x in parts]
    return tirx.Shuffle(parts, list(range(lanes))) if lanes > 1 else parts[0]


def is_zero(x: Expr) -> Expr:
    return tirx.EQ(x, splat(0, *kind_of(x)))


def _truncated(x: Expr, dtype: str) -> Expr:
    """A float that does not fit gives the least integer, as on x86. LLVM would assume it fits."""
    x, ends = converted(x, max(kind_of(x)[1], "float32")), np.iinfo(dtype)
    low, high, least = (splat(n, *kind_of(x)) for n in (ends.min - 1, ends.max + 1, ends.min))
    return converted(tirx.Select(tirx.And(x > low, x < high), x, least), dtype)


def cast(x: Expr, dtype: str) -> Expr:
    if kind_of(x)[1][0] == "f" and "int" in dtype:
        x = _truncated(x, next(t for t in ("int32", "int64", "uint64") if np.can_cast(dtype, t)))
    return converted(tirx.Not(is_zero(x)) if dtype == "bool" else x, vector_type(dtype, 1))


EXACT: dict[str, Callable[..., Expr]] = {
    "add": functools.partial(_wrapping, tirx.Add),
    "subtract": _subtract,
    "multiply": functools.partial(_wrapping, tirx.Mul),
    "divide": tirx.Div,
    "mod": tirx.Mod,
    "floor_divide": tirx.FloorDiv,
    "floor_mod": tirx.FloorMod,
    "maximum": functools.partial(_keeping_nans, tirx.Max),
    "minimum": functools.partial(_keeping_nans, tirx.Min),
    "equal": _test(tirx.EQ),
    "not_equal": _test(lambda x, y: tirx.Not(tirx.EQ(x, y))),
    "less": _test(tirx.LT),
    "less_equal": _test(tirx.LE),
    "greater": _test(tirx.GT),
    "greater_equal": _test(tirx.GE),
    "where": lambda truth, x, y: tirx.Select(is_zero(truth), y, x),
    "logical_not": lambda x: converted(is_zero(x), "uint8"),
    SCATTER: lambda x: x,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    **{
        f"{kind}_{name}": getattr(tirx, f"bitwise_{name}")
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    **{name: getattr(tirx, name) for name in ("abs", "bitwise_not", *OF_FLOATS)},
    **{name: functools.partial(_by_lane, name) for name in ("tanh", *OF_LIBM)},
}

_ROUNDER = 1.5 * 2**23
"""Adding it to a float32 leaves the nearest whole number in the lowest bits."""
_LN2_HEAD = 355 / 512
"""Short enough that its product with an exponent is exact."""
_ERF_IS_ONE = 3.5
_TINY, _HUGE = 2.0**-100, float(np.finfo(np.float32).max)
_ROOT_OF_HALF = int(np.sqrt(np.float32(0.5)).view(np.int32))


def _exp(code: Code, x: Expr) -> Expr:
    """2ⁿ times a polynomial of the rest. It is 0 below -87.7, and infinite above 88.4."""
    x = code.let(_clamped(x, -88.0, 89.0))
    shifted = code.let(x * (1 / math.log(2)) + (_ROUNDER + 127))
    n = code.let(shifted - (_ROUNDER + 127))
    rest = code.let(n * (_LN2_HEAD - math.log(2)) + (n * -_LN2_HEAD + x))
    bits = tirx.reinterpret(str(x.ty.dtype).replace("float", "uint"), shifted)
    return _horner(_exp_series(), rest) * tirx.reinterpret(str(x.ty.dtype), bits << 23)


def _log(code: Code, x: Expr) -> Expr:
    """n log 2 for the exponent n, and a series of atanh for the rest, which lies near 1."""
    lanes, _ = kind_of(x)
    floats, integers = (vector_type(dtype, lanes) for dtype in ("float32", "int32"))
    scaled = code.opaque(tirx.Select(x < _TINY, x * 2.0**32, x))
    bits = code.opaque(tirx.reinterpret(integers, scaled))
    n = code.opaque((bits - _ROOT_OF_HALF) >> 23)
    rest = code.opaque(tirx.reinterpret(floats, bits - (n << 23)))
    s = code.opaque((rest - 1.0) / (rest + 1.0))
    series = s * _horner([2 / k for k in range(1, 11, 2)], code.let(s * s))
    exponent = code.opaque(tirx.Cast(floats, tirx.Select(x < _TINY, n - 32, n)))
    result = code.opaque(exponent * math.log(2) + series + tirx.Sub(x, x))  # It keeps a NaN.
    for is_special, number in (x < 0.0, math.nan), (is_zero(x), -math.inf), (x > _HUGE, math.inf):
        result = code.opaque(tirx.Select(is_special, splat(number, lanes), result))
    return result


def _wave(lead: float, code: Code, x: Expr) -> Expr:
    """The sine, `lead` half turns ahead. Whole ones come off in float64, which holds to 1e9."""
    turns = code.opaque(converted(x, "float64") * (1 / math.pi) + lead)
    whole = code.opaque(tirx.floor(turns + 0.5))
    sign = (whole - tirx.floor(whole * 0.5) * 2.0) * -2.0 + 1.0
    rest = code.opaque(converted((turns - whole) * sign * math.pi, "float32"))
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    return rest * _horner(series, code.let(rest * rest))


def _erf(code: Code, x: Expr) -> Expr:
    x = code.let(_clamped(x, -_ERF_IS_ONE, _ERF_IS_ONE))
    t = code.let(x * x * (2 / _ERF_IS_ONE**2) + -1.0)
    square = code.let(t * t)  # Two short chains of multiply-adds wait less than a long one.
    even, odd = (_horner(_erf_series()[first::2], square) for first in (0, 1))
    return _clamped(x * (odd * t + even), -1.0, 1.0)


def _sigmoid(code: Code, x: Expr) -> Expr:
    return 1.0 / (_exp(code, x * -1.0) + 1.0)


def _tanh(code: Code, x: Expr) -> Expr:
    """Near 0 the sigmoid has no digits to spare, and the series needs only two terms."""
    square, far = code.let(x * x), _sigmoid(code, x * 2.0) * 2.0 + -1.0
    return tirx.Select(square < 2.0**-8, x * (square * (-1 / 3) + 1.0), far)


FAST: dict[str, Callable[[Code, Expr], Expr]] = {
    "exp": _exp,
    "log": _log,
    "sin": functools.partial(_wave, 0.0),
    "cos": functools.partial(_wave, 0.5),
    "erf": _erf,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
}
"""For float32. `erf` is within 2e-6, and the others lose a last digit or two."""


@functools.cache
def _exp_series() -> list[float]:
    reach = math.log(2) / 2
    series = Chebyshev.interpolate(np.exp, 6, (-reach, reach)).convert(kind=Polynomial)
    return [1.0, *map(float, series.coef[1:])]


@functools.cache
def _erf_series() -> list[float]:
    """Of erf(x) / x, in x² moved to the range from -1 to 1."""

    def quotient(t: float) -> float:
        x = _ERF_IS_ONE * math.sqrt((t + 1) / 2)
        return math.erf(x) / x

    series = Chebyshev.interpolate(np.vectorize(quotient), 14).convert(kind=Polynomial).coef
    series[0] += (1 + 3e-7) / _ERF_IS_ONE - series.sum()  # So that the ends reach 1.
    return list(map(float, series))


def _horner(coefficients: Sequence[float], x: Expr) -> Expr:
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1])


def _clamped(x: Expr, low: float, high: float) -> Expr:
    lanes = x.ty.dtype.lanes
    return tirx.Min(splat(high, lanes), tirx.Max(splat(low, lanes), x))
