"""How an operator behaves under rounding. The oracle derives its tolerances from these traits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from relay_gym.graph.ir import Array, Node

UNIT = {"float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-48}
"""The largest relative error of one rounding."""
NOISE = 2.0
"""The standard deviation of the oracle's noise, in units of the largest error of one rounding."""
MARGIN = 4.0
"""A tolerance, in units of the largest deviation that the noise caused."""


class Site(NamedTuple):
    """One operation on the reference's operands, each of which may be off by up to its radius."""

    node: Node
    operands: Sequence[Array]
    radii: Sequence[Array]
    evaluate: Callable[[Node, Sequence[Array]], list[Array]]

    @property
    def largest(self) -> float:
        """The largest finite number of the result's type, which must be a float."""
        return float(np.finfo(self.node.outputs[0].dtype).max)


class Effort(NamedTuple):
    """What an operation takes beyond reading its operands and writing its results."""

    scratch: int = 0
    """The elements of the largest tensor that it makes on the way."""
    steps: int = 0
    """Its multiplications or comparisons."""


def shrinkage(node: Node) -> int:
    """For `Numerics.terms`: how many elements of the first operand there are to one result."""
    return -(-node.inputs[0].size // node.outputs[0].size)


@dataclass(frozen=True)
class Numerics:
    """The defaults describe a smooth operator that rounds once."""

    exact: bool = False
    """Whether it only moves, picks or compares numbers."""
    unit: Callable[[Node], float | None] | None = None
    """The relative error of one rounding, where that is not the dtype's."""
    terms: Callable[[Node], int] = shrinkage
    """How many numbers it sums for each element of its result, at most."""
    product: bool = False
    """Whether those are products of its first two operands."""
    saturating: bool = False
    """Whether its usual formula is accurate relative to 1, not to a small result."""
    approximated: bool = False
    """Whether fast math replaces its exponentials."""
    shaken: int | None = None
    """How many operands get noise, if not all: an exponent must stay a whole number."""
    floor: Callable[[Site, float], Any] | None = None
    """An absolute error of the result beyond its rounding, given the level of the noise."""
    overflowing: bool = False
    """Whether signed integers can overflow in it, which is undefined."""
    rounds_integers: bool | Callable[[Node], bool] = False
    """Whether compilers may round its integer results in several ways."""
    trouble: Callable[[Site], Any] | None = None
    """A mask of the results that errors of the operands can change by any amount, as at `steps`
    or a `pole`. One array serves all results."""
    hazard: Callable[[Site], bool] | None = None
    """Whether the operands, such as an index or a divisor, may even crash a run."""
    indices: Sequence[int] = ()
    """The operands that hold indices."""
    spread: Callable[[Site, Sequence[Array]], Any] | None = None
    """A mask of the results that depend on the masked elements of the operands. Without it, or if
    it gives None, those elements are made NaN, and the reference shows where they go."""
    sums_operands: bool = True
    """False if the terms are made of the operands, and cannot cancel, as in a softmax."""
    keeps_whole: bool = False
    """Whether it is exact on whole numbers, if its type holds the result."""
    infinities: bool = False
    """Whether every compiler treats infinities in it as the reference does."""

    @property
    def takes_infinity(self) -> bool:
        return self.exact or self.infinities


EXACT = Numerics(exact=True)
UNDECLARED = Numerics(terms=lambda node: min(node.inputs[0].size, 256))
"""For an operator that says nothing: it may sum many numbers."""


def steps(site: Site) -> Any:
    """For `trouble`: an elementwise operator that is constant between steps."""
    (x, *others), radius = site.operands, site.radii[0]
    low, high = (site.evaluate(site.node, [x + r, *others])[0] for r in (-radius, radius))
    return low != high


def pole(*places: float, operand: int = 0) -> Callable[[Site], Any]:
    """For `trouble`: an elementwise operator with poles, or ends of its domain; by default at 0."""

    def near(site: Site) -> Any:
        x, radius = site.operands[operand], site.radii[operand]
        distance = np.min([np.abs(x - float(place)) for place in places or (0,)], axis=0)
        return (radius > 0) & (distance <= 2 * radius)

    return near


def by_element(site: Site, lost: Sequence[Array]) -> Any:
    """For `spread`: an elementwise operator that may turn NaN into a number, or takes no floats."""
    return lost[0] | lost[-1]


def everywhere(site: Site, lost: Sequence[Array]) -> bool:
    """For `spread`: any result may depend on any element."""
    return True
