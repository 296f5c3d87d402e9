"""The elementwise operators of a formula, on vectors. LLVM would call libm for each lane."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import Code, Expr, is_number, splat


def _keeping_nans(extreme: Callable[..., Expr], x: Expr, y: Expr) -> Expr:
    """Of a NaN and a number, `tirx.Max` and `tirx.Min` give the second, which is `x` here."""
    if is_number(y):
        return extreme(y, x)
    return tirx.Select(tirx.EQ(y, y), extreme(y, x), y)


EXACT: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": functools.partial(_keeping_nans, tirx.Max),
    "minimum": functools.partial(_keeping_nans, tirx.Min),
    "abs": tirx.abs,
    "sqrt": tirx.sqrt,
    "log": tirx.log,
    "exp": tirx.exp,
    "erf": tirx.erf,
    "tanh": tirx.tanh,
    "sigmoid": tirx.sigmoid,
}

_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest whole number in the lowest bits."""
_LN2_HEAD = 355 / 512
"""Short enough that its product with an exponent is exact."""
_ERF_IS_ONE = 3.5


def _exp(code: Code, x: Expr) -> Expr:
    """2ⁿ times a polynomial of the rest. It is 0 below -87.7, and infinite above 88.4."""
    x = code.let(_clamped(x, -88.0, 89.0))
    shifted = code.let(x * (1 / math.log(2)) + (_ROUNDER + 127))
    n = code.let(shifted - (_ROUNDER + 127))
    rest = code.let(n * (_LN2_HEAD - math.log(2)) + (n * -_LN2_HEAD + x))
    bits = tirx.reinterpret(str(x.ty.dtype).replace("float", "uint"), shifted)
    return _horner(_exp_series(), rest) * tirx.reinterpret(str(x.ty.dtype), bits << 23)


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
    "erf": _erf,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
}
"""Each is within 6e-6: `exp` relative to its result, and the others relative to 1."""


@functools.cache
def _exp_series() -> list[float]:
    reach = math.log(2) / 2
    series = Chebyshev.interpolate(np.exp, 5, (-reach, reach)).convert(kind=Polynomial)
    return [1.0, *map(float, series.coef[1:])]


@functools.cache
def _erf_series() -> list[float]:
    """Of erf(x) / x, in x² moved to the range from -1 to 1."""

    def quotient(t: float) -> float:
        x = _ERF_IS_ONE * math.sqrt((t + 1) / 2)
        return math.erf(x) / x

    series = Chebyshev.interpolate(np.vectorize(quotient), 11).convert(kind=Polynomial).coef
    series[0] += (1 + 3e-7) / _ERF_IS_ONE - series.sum()  # So that the ends reach 1.
    return list(map(float, series))


def _horner(coefficients: Sequence[float], x: Expr) -> Expr:
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1])


def _clamped(x: Expr, low: float, high: float) -> Expr:
    lanes = x.ty.dtype.lanes
    return tirx.Min(splat(high, lanes), tirx.Max(splat(low, lanes), x))
