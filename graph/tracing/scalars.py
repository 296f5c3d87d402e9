"""Functions of numbers that graphs lack, composed so as to keep their range and precision.

They must hold in the graph's own dtype, and after a compiler has cancelled `(1 + x) - 1`. So near
0, where the textbook formula loses its digits, each is a power series.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.tracing.terms import Term, as_term, call, cast, constant

Formula = Callable[..., Term]

exp, log, sqrt, tanh, sigmoid = (
    functools.partial(call, op) for op in ("exp", "log", "sqrt", "tanh", "sigmoid")
)
floor, trunc = (functools.partial(call, op) for op in ("floor", "trunc"))

_NEAR_ZERO = 0.25
_DIGITS = 26
"""The bits of a quotient that one step of a long division finds. Two such factors fit a float64."""
_MOST_STEPS = {"float16": 2, "float32": 11, "float64": 4}


def where(condition: Any, a: Any, b: Any, dtype: str = "") -> Term:
    """Without `dtype`, the result has that of the first branch that is a term."""
    dtype = dtype or (a if isinstance(a, Term) else b).dtype
    return call("where", as_term(condition, "bool"), as_term(a, dtype), as_term(b, dtype))


def xor(a: Term, b: Term) -> Any:
    return (a | b) & ~(a & b)


def number_in(x: Term) -> Any:
    """The value of a constant scalar, or None."""
    return x.data.item() if x.kind == "constant" and x.data is not None and not x.rank else None


def in_float32(formula: Formula) -> Formula:
    """As NumPy and PyTorch do, compute on float16 in float32, and round once."""

    def widened(x: Term, *rest: Any, **named: Any) -> Term:
        if x.dtype != "float16":
            return formula(x, *rest, **named)
        args = (cast(a, "float32") if isinstance(a, Term) else a for a in (x, *rest))
        return cast(formula(*args, **named), "float16")

    return widened


def _epsilon(x: Term) -> float:
    return float(np.finfo(x.dtype).eps)


def _polynomial(x: Term, coefficients: Sequence[float]) -> Any:
    return functools.reduce(lambda total, c: x * total + c, coefficients[::-1])


def _series(x: Term, coefficient: Callable[[int], float], largest: float) -> Any:
    """The sum of `coefficient(k) * x**k`, over the terms that count for `x` up to `largest`."""
    needed = (k for k in range(32) if abs(coefficient(k)) * largest**k > _epsilon(x) / 2)
    return _polynomial(x, [coefficient(k) for k in needed])


def _odd(x: Term, coefficient: Callable[[int], float], elsewhere: Term) -> Term:
    """An odd function, whose series has `coefficient(k)` at the power `2k + 1`."""
    return where(abs(x) < _NEAR_ZERO, x * _series(x * x, coefficient, _NEAR_ZERO**2), elsewhere)


@in_float32
def expm1(x: Term) -> Term:
    series = x * _series(x, lambda k: 1 / math.factorial(k + 1), _NEAR_ZERO)
    return where(abs(x) < _NEAR_ZERO, series, exp(x) - 1)


@in_float32
def log1p(x: Term) -> Term:
    """Near 0 it is `2 * arctanh(x / (2 + x))`, whose series is short."""
    ratio, largest = x / (2 + x), _NEAR_ZERO / (2 - _NEAR_ZERO)
    series = x / (1 + x * 0.5) * _series(ratio * ratio, lambda k: 1 / (2 * k + 1), largest**2)
    return where(abs(x) < _NEAR_ZERO, series, log(1 + x))


def _half_exponentials(x: Term) -> tuple[Any, Any]:
    """`exp(x) / 2` and `exp(-x) / 2`, which are finite for longer than `exp(x)` is."""
    root = exp(x * 0.5)
    return root / (2 / root), 0.5 / root / root


@in_float32
def sinh(x: Term) -> Term:
    rising, falling = _half_exponentials(x)
    return _odd(x, lambda k: 1 / math.factorial(2 * k + 1), rising - falling)


@in_float32
def cosh(x: Term) -> Any:
    rising, falling = _half_exponentials(x)
    return rising + falling


@in_float32
def arcsinh(x: Term) -> Term:
    size = abs(x)
    far = where(size > _epsilon(x) ** -0.5, log(size) + math.log(2), log(size + sqrt(x * x + 1)))
    return _odd(x, lambda k: math.comb(2 * k, k) / (-4) ** k / (2 * k + 1), call("sign", x) * far)


@in_float32
def arccosh(x: Term) -> Term:
    near = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return where(x > _epsilon(x) ** -0.5, log(x) + math.log(2), near)


@in_float32
def arctanh(x: Term) -> Term:
    return _odd(x, lambda k: 1 / (2 * k + 1), log((1 + x) / (1 - x)) * 0.5)


@in_float32
def logarithm(x: Term, base: int) -> Term:
    """It is a whole number at each power of the base, so that `floor` finds an exponent."""
    close = log(x) / math.log(base)
    whole = call("round", close)
    is_power = call("power", constant(base, x.dtype), whole).equals(x)
    return where(is_power & (abs(close - whole) <= abs(whole) * (4 * _epsilon(x))), whole, close)


@functools.cache
def _erfcx_fit(degree: int) -> list[float]:
    """`exp(x * x) * erfc(x) / t` as a polynomial in `2t - 1`, where `t = 3 / (3 + x)`."""
    from scipy.special import erfcx  # SciPy is slow to import, and few programs need it.

    chebyshev = np.polynomial.chebyshev
    fit = chebyshev.chebinterpolate(lambda u: erfcx(6 / (u + 1) - 3) * 2 / (u + 1), degree)
    return [float(c) for c in chebyshev.cheb2poly(fit)]


@in_float32
def erfc(x: Term) -> Term:
    t = 3 / (3 + x)
    scaled = t * _polynomial(2 * t - 1, _erfcx_fit(10 if x.dtype == "float32" else 22))
    return where(x > 0.5, exp(-x * x) * scaled, 1 - call("erf", x))


@in_float32
def hypot(a: Term, b: Term) -> Term:
    a, b = abs(a), abs(b)
    small, large = where(a < b, a, b), where(a < b, b, a)
    ratio = where(large.equals(0), small, small / large)
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, large * sqrt(1 + ratio * ratio))


@in_float32
def logaddexp(a: Term, b: Term) -> Any:
    return a.at_least(b) + log1p(exp(where(a.equals(b), 0, -abs(a - b))))


@in_float32
def softplus(x: Term) -> Any:
    return x.at_least(0) + log1p(exp(-abs(x)))


@in_float32
def mish(x: Term) -> Any:
    """`x * tanh(softplus(x))`. Beyond 20, the second factor is 1."""
    growth = exp(x.at_most(20))
    excess = growth * (growth + 2)
    return x * (excess / (excess + 2))


def round_to_even(x: Term) -> Term:
    tie = abs(x - trunc(x)).equals(0.5)
    return where(tie, 2 * call("round", x / 2), call("round", x))


def round_to_decimals(x: Term, decimals: int) -> Any:
    """It scales by a whole power of 10, since a tenth is inexact and would move the ties."""
    scale = 10.0 ** abs(decimals)
    return round_to_even(x * scale) / scale if decimals >= 0 else round_to_even(x / scale) * scale


def _by_nonzero(formula: Formula, a: Term, b: Term) -> Term:
    """NumPy makes 0 of an integer division by 0, on which a compiled graph would crash."""
    if number_in(b):
        return formula(a, b)
    return where(b.equals(0), 0, formula(a, where(b.equals(0), 1, b)))


def _divides_exactly(b: Term) -> bool:
    """Whether `b` is 1, 2, 4 and so on, by which a division neither rounds nor overflows."""
    number = number_in(b)
    return bool(number) and abs(number) >= 1 and abs(math.frexp(number)[0]) == 0.5


def fmod(a: Term, b: Term) -> Any:
    """`a - trunc(a / b) * b`, without rounding."""
    if not a.is_float:
        return _by_nonzero(lambda a, b: a - a / b * b, a, b)
    if _divides_exactly(b):
        return a - trunc(a / b) * b
    rest = cast(_long_division(abs(cast(a, "float64")), abs(cast(b, "float64")), a.dtype), a.dtype)
    return where(abs(a) < abs(b), a, where(a < 0, -rest, rest))


def _long_division(a: Term, b: Term, dtype: str) -> Term:
    """The remainder of two positive numbers of `dtype`. It is NaN if the steps are too few."""
    steps = _MOST_STEPS[dtype]
    if (number := number_in(b)) and math.isfinite(number):
        bits = np.finfo(dtype).maxexp - math.log2(number)
        steps = min(steps, max(math.ceil(bits / _DIGITS), 1))
    halves = [b]
    if dtype == "float64":
        exponent = floor(log(b) / math.log(2)) - (_DIGITS - 1)
        unit = call("power", constant(2.0), exponent.at_least(-1074))
        high = trunc(b / unit) * unit
        halves = [high, b - high]
    rest = a
    for step in reversed(range(steps)):
        scale = 2.0 ** (_DIGITS * step)
        multiple = trunc(rest / b / scale) * scale
        for half in halves:
            rest = rest - multiple * half
    return where(a / b <= 2.0 ** (_DIGITS * steps), where(rest < 0, rest + b, rest), math.nan)


def remainder(a: Term, b: Term) -> Term:
    """It has the sign of `b`."""
    rest = fmod(a, b)
    return where(rest.differs(0) & xor(rest < 0, b < 0), rest + b, rest)


def floor_divide(a: Term, b: Term) -> Any:
    """The floor of the exact quotient: `1 // 0.1` is 9, though `1 / 0.1` rounds to 10."""
    if not a.is_float:
        return _by_nonzero(lambda a, b: a / b - ((a / b * b).differs(a) & xor(a < 0, b < 0)), a, b)
    if _divides_exactly(b):
        quotient = floor(a / b)
    elif a.dtype == "float64":
        exact = call("round", (a - remainder(a, b)) / b)
        quotient = where((abs(a / b) >= 1) & (abs(a / b) < 2.0**53), exact, floor(a / b))
    else:
        quotient = cast(floor(cast(a, "float64") / cast(b, "float64")), a.dtype)
    underflows = quotient.equals(0) & a.differs(0) & xor(a < 0, b < 0)
    return where(abs(a).equals(math.inf) & b.differs(0), math.nan, where(underflows, -1, quotient))
