"""Logarithms to other bases, the inverse and hyperbolic functions, and tests for special floats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.graph.ir import FLOATS, NUMBERS, TensorType
from relay_gym.graph.operators.elementwise import declare_binary
from relay_gym.graph.operators.numerics import Numerics, Site, by_element, pole
from relay_gym.graph.operators.registry import declare


def _lost_growth(site: Site) -> Any:
    """The usual formulas take exp(|x|), which overflows a little before the result does."""
    x, radius = site.operands[0], site.radii[0]
    return (radius > 1) | (np.exp(np.abs(x) + radius) > site.largest / 2)


# TVM's LLVM target has these functions for no float16, which would stop many generated graphs.
_WIDE: dict[str, Any] = {"dtypes": FLOATS, "generated_for": lambda rank, dtype: dtype != "float16"}
_LOGARITHM = Numerics(saturating=True, trouble=pole())
_ENDS_AT_ONE = Numerics(saturating=True, trouble=pole(-1, 1))
_GROWING = Numerics(saturating=True, trouble=_lost_growth)

declare("log2", np.log2, dtypes=FLOATS, positive=[0], numerics=_LOGARITHM)
declare("log10", np.log10, dtypes=FLOATS, positive=[0], numerics=_LOGARITHM)
declare("asin", np.arcsin, **_WIDE, numerics=_ENDS_AT_ONE)
declare("acos", np.arccos, **_WIDE, numerics=_ENDS_AT_ONE)
declare("atan", np.arctan, **_WIDE, numerics=Numerics(saturating=True))
declare("sinh", np.sinh, **_WIDE, numerics=_GROWING)
declare("cosh", np.cosh, **_WIDE, numerics=_GROWING)
declare("asinh", np.arcsinh, **_WIDE, numerics=Numerics(saturating=True))
declare("acosh", np.arccosh, **_WIDE, positive=[0], numerics=_ENDS_AT_ONE)
declare("atanh", np.arctanh, dtypes=FLOATS, numerics=_ENDS_AT_ONE)
declare("square", np.square, dtypes=NUMBERS, numerics=Numerics(overflowing=True))


def _test(name: str, function: Callable[..., Any]) -> None:
    declare(
        name,
        function,
        infer=lambda x: TensorType(x.shape, "bool"),
        dtypes=FLOATS,
        numerics=Numerics(exact=True, spread=by_element),
    )


_test("isnan", np.isnan)
_test("isinf", np.isinf)
_test("isfinite", np.isfinite)


def _near_cut(site: Site) -> Any:
    """The angle jumps across the negative half of the x axis, where the sign of a 0 decides it."""
    (y, x), radii = site.operands, site.radii
    return (np.abs(y) <= 2 * radii[0]) & (x <= 2 * radii[1])


def _exponentials_leave_range(site: Site) -> Any:
    """Relax defines it as log(exp(a) + exp(b))."""
    return np.exp(np.abs(np.maximum(*site.operands))) > site.largest / 8


declare_binary("atan2", np.arctan2, **_WIDE, numerics=Numerics(saturating=True, trouble=_near_cut))
declare_binary(
    "log_add_exp",
    np.logaddexp,
    dtypes=FLOATS,
    numerics=Numerics(saturating=True, approximated=True, trouble=_exponentials_leave_range),
)
