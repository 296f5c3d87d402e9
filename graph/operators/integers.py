"""Division with a remainder, shifts, and bitwise operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, New, Scope
from relay_gym.graph.ir import FLOATS, INTEGERS, NUMBERS, Array, Value
from relay_gym.graph.operators.elementwise import (
    DIVISION,
    LOGICAL,
    choose_binary,
    declare_binary,
)
from relay_gym.graph.operators.numerics import MARGIN, UNIT, Numerics, Site, by_element
from relay_gym.graph.operators.registry import declare

_EACH = "each"
"""The option of a constant with a number of its own for each element."""


def _choose_constant(scope: Scope, x: Value, name: str, numbers: list[int]) -> Choices[Call]:
    """Any other second operand might make the result undefined."""
    taken = yield Choice(name, [*numbers, _EACH])
    if taken == _EACH:
        return [x, scope.new(New.CONSTANT, x.shape, x.dtype, positive=True)], {}
    return [x, scope.constant(np.array(taken, x.dtype))], {}


def _choose_divisor(scope: Scope, x: Value) -> Choices[Call]:
    if x.dtype in FLOATS:
        return choose_binary(scope, x)
    return _choose_constant(scope, x, "divisor", [2, 3, *[-2, -3] * x.dtype.startswith("int")])


def _near_whole_quotient(site: Site) -> Any:
    (a, b), (reach_a, reach_b) = site.operands, site.radii
    if a.dtype.kind != "f":
        return False
    quotient = a / b
    size = np.abs(quotient)
    reach = 2 * (reach_a + size * reach_b) / np.abs(b) + MARGIN * UNIT[site.node.dtype] * size
    return ~(np.abs(quotient - np.round(quotient)) >= reach) | (np.abs(b) <= 2 * reach_b)


_REMAINDER = Numerics(
    overflowing=True, trouble=_near_whole_quotient, hazard=DIVISION.hazard, spread=by_element
)


def _division(name: str, function: Callable[..., Any]) -> None:
    declare_binary(
        name, function, dtypes=NUMBERS, choices=_choose_divisor, positive=[1], numerics=_REMAINDER
    )


_division("floor_divide", np.floor_divide)
_division("floor_mod", np.mod)
_division("mod", np.fmod)


def _shifts_too_far(site: Site) -> Any:
    amount = site.operands[1]
    return (amount < 0) | (amount >= np.iinfo(site.node.dtype).bits)


def _shifts_out(site: Site) -> Any:
    """As with a product, a signed result must fit its type."""
    x, amount = site.operands
    lost = (x << amount >> amount != x) & site.node.dtype.startswith("int")
    return lost | _shifts_too_far(site)


def _shift(name: str, function: Callable[[Array, Array], Array], trouble: Any) -> None:
    declare_binary(
        name,
        function,
        dtypes=INTEGERS,
        choices=lambda scope, x: _choose_constant(scope, x, "shift", [0, 1, 2, 5]),
        numerics=Numerics(trouble=trouble, spread=by_element),
    )


_shift("left_shift", np.left_shift, _shifts_out)
_shift("right_shift", np.right_shift, _shifts_too_far)

declare("bitwise_not", np.invert, dtypes=(*INTEGERS, "bool"), numerics=LOGICAL)
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    declare_binary(_name, getattr(np, _name), dtypes=(*INTEGERS, "bool"), numerics=LOGICAL)
