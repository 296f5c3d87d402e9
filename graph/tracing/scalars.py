"""Functions of numbers that graphs lack or TVM computes roughly, composed to keep their precision.

They must hold in the graph's own dtype, and after a compiler has cancelled `(1 + x) - 1`. So near
0, where the textbook formula loses its digits, each is a power series.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.tracing.terms import Term, as_term, call, cast

Formula = Callable[..., Term]

exp, log, sqrt, tanh, sigmoid, trunc, xor = (
    functools.partial(call, op)
    for op in ("exp", "log", "sqrt", "tanh", "sigmoid", "trunc", "logical_xor")
)

_NEAR_ZERO = 0.25


def where(condition: Any, a: Any, b: Any, dtype: str = "") -> Term:
    """Without `dtype`, the result has that of the first branch that is a term."""
    dtype = dtype or (a if isinstance(a, Term) else b).dtype
    return call("where", as_term(condition, "bool"), as_term(a, dtype), as_term(b, dtype))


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


def _polynomial(x: Term, coefficients: Sequence[Any]) -> Any:
    return functools.reduce(lambda total, c: x * total + c, coefficients[::-1])


def _series(x: Term, coefficient: Callable[[int], float], largest: float) -> Any:
    """The sum of `coefficient(k) * x**k`, over the terms that count for `x` up to `largest`."""
    least = np.finfo(x.dtype).eps / 2
    needed = (k for k in range(32) if abs(coefficient(k)) * largest**k > least)
    return _polynomial(x, [coefficient(k) for k in needed])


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


@in_float32
def arctanh(x: Term) -> Term:
    series = x * _series(x * x, lambda k: 1 / (2 * k + 1), _NEAR_ZERO**2)
    return where(abs(x) < _NEAR_ZERO, series, call("atanh", x))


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


def _of_integers(op: str, a: Term, b: Term) -> Term:
    """NumPy makes 0 of an integer division by 0, on which a compiled graph would crash."""
    if number_in(b):
        return call(op, a, b)
    return where(b.equals(0), 0, call(op, a, where(b.equals(0), 1, b)))


def fmod(a: Term, b: Term) -> Term:
    return call("mod", a, b) if a.is_float else _of_integers("mod", a, b)


def _other_sign(rest: Term, b: Term) -> Any:
    return rest.differs(0) & xor(rest < 0, b < 0)


def remainder(a: Term, b: Term) -> Term:
    """It has the sign of `b`. Of floats, TVM's `mod` is exact, and its `floor_mod` is not."""
    if not a.is_float:
        return _of_integers("floor_mod", a, b)
    rest = fmod(a, b)
    return where(_other_sign(rest, b), rest + b, rest)


@in_float32
def floor_divide(a: Term, b: Term) -> Any:
    """The floor of the exact quotient: `1 // 0.1` is 9, though `1 / 0.1` rounds to 10."""
    if not a.is_float:
        return _of_integers("floor_divide", a, b)
    rest = fmod(a, b)
    return where(b.equals(0), a / b, call("round", (a - rest) / b) - _other_sign(rest, b))
