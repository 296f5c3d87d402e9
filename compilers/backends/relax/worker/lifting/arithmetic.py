"""The lifting rules for elementwise functions, products, and operators that make tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from relay_gym.compilers.backends.relax.worker.lifting.writer import Rule, Writer, twin
from relay_gym.graph.ir import FLOATS, Value


def _on_floats(op: str) -> Rule:
    """Relax lets an integer through an operator that rounds."""
    return lambda to, x: to(op, x) if x.dtype in FLOATS else x


def _round(to: Writer, x: Value) -> Value:
    """Relax rounds a tie to even, and Relay away from zero."""
    if x.dtype not in FLOATS:
        return x
    is_tie = to("equal", to("abs", to("subtract", x, to("trunc", x))), 0.5)
    even = to("multiply", to("round", to("multiply", x, 0.5)), 2)
    return to("where", is_tie, even, to("round", x))


def _logical(op: str) -> Rule:
    """Relax takes any dtype, in which all but 0 is true."""
    return lambda to, *operands: to(op, *(to.cast(x, "bool") for x in operands))


def _conversion(op: str) -> Rule:
    """Relay works in float32, with zero points in int32."""

    def rule(to: Writer, x: Value, scale: Value, zero: Value, **attrs: Any) -> Value:
        x = to.cast(x, "float32") if x.dtype in FLOATS else x
        return to(op, x, to.cast(scale, "float32"), to.cast(zero, "int32"), **attrs)

    return rule


def _filled(op: str) -> Rule:
    return lambda to, shape, dtype: to(op, shape=to.sizes(shape), dtype=dtype)


def _filled_like(op: str) -> Rule:
    def rule(to: Writer, like: Value, *fill: Value, dtype: str | None) -> Value:
        return to(op, to.cast(like, dtype), *fill)

    return rule


def _arange(to: Writer, start: float, stop: float, step: float, dtype: str) -> Value:
    return to("arange", start=start, stop=stop, step=step, dtype=dtype)


def _eye(to: Writer, n: int, m: int, k: int, dtype: str) -> Value:
    return to("eye", n=n, m=m, k=k, dtype=dtype)


def _trilu(upper: bool) -> Rule:
    def rule(to: Writer, x: Value, k: Value | int) -> Value:
        return to("trilu", x, k if isinstance(k, Value) else to.constant(k), upper=upper)

    return rule


def _hamming_window(
    to: Writer, size: int, periodic: bool, alpha: float, beta: float, dtype: str
) -> Value:
    angles = 2 * np.pi * np.arange(size) / max(size - (not periodic), 1)
    return to.constant(alpha - beta * np.cos(angles), dtype)


_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    cos cosh divide equal erf exp floor_divide floor_mod greater greater_equal isfinite isinf isnan
    left_shift less less_equal log log_add_exp matmul maximum minimum mod multiply negative
    not_equal power right_shift rsqrt sigmoid sign sin sinh sqrt square subtract tan tanh where
""".split()  # noqa: SIM905

ARITHMETIC_RULES: dict[str, Rule] = {
    **{name: twin(name) for name in _SAME_NAME},
    **{name: _on_floats(name) for name in ("ceil", "floor", "trunc")},
    **{f"logical_{name}": _logical(f"logical_{name}") for name in ("and", "not", "or", "xor")},
    **{name: _filled(name) for name in ("ones", "zeros")},
    **{name: _filled_like(name) for name in ("full_like", "ones_like", "zeros_like")},
    "arange": _arange,
    "astype": twin("cast"),
    "clip": lambda to, x, low, high: to("clip", x, a_min=low, a_max=high),
    "dequantize": _conversion("qnn.dequantize"),
    "einsum": lambda to, operands, subscripts: to("einsum", *operands, equation=subscripts),
    "ewise_fma": lambda to, a, b, c: to("add", to("multiply", a, b), c),
    "eye": _eye,
    "eye_like": lambda to, x, k, dtype: _eye(to, x.shape[0], x.shape[1], k, dtype or x.dtype),
    "full": lambda to, shape, fill, dtype: to("full", fill, shape=to.sizes(shape), dtype=dtype),
    "hamming_window": _hamming_window,
    "outer": lambda to, a, b: to("multiply", to("expand_dims", a, axis=1), b),
    "quantize": _conversion("qnn.quantize"),
    "round": _round,
    "tril": _trilu(upper=False),
    "triu": _trilu(upper=True),
    "wrap_param": lambda to, x, dtype: to.cast(x, dtype),
}
