"""What a kernel computes, and the tiling that says how.

Every stage fills a stack of matrices, (batch, rows, columns). A convolution's rows are its pixels,
its columns its channels, and its batch its groups. Vectors lie along the columns.
"""

from __future__ import annotations

import hashlib
from typing import Literal, NamedTuple

from relay_gym.compilers.kernels.views import View
from relay_gym.graph.operators.windows import Window

OPERATOR = "relay_gym.tiled"
"""The node of a call, in the graph that goes to the worker."""

STAGED = -1
"""In place of an argument: the padded copy of an image. Below it: what a stage hands the next."""

REDUCTIONS = ("sum", "max")
"""The steps that make one number of a row."""


class Operand(NamedTuple):
    argument: int
    view: View


class Step(NamedTuple):
    """One value of a formula: an operator on earlier steps, or one of three leaves.

    "own" is what the stage has computed, "number" is `number`, and "load" reads `source`.
    """

    op: str
    operands: tuple[int, ...] = ()
    number: float = 0.0
    source: Operand | None = None


class Formula(NamedTuple):
    """What is done to each element of a stage. The last step goes to `target`."""

    steps: tuple[Step, ...]
    target: Operand

    @property
    def loads(self) -> list[Operand]:
        return [step.source for step in self.steps if step.source]

    def swapped(self) -> Formula:
        """With rows for columns."""
        steps = (step._replace(source=step.source and _swapped(step.source)) for step in self.steps)
        return Formula(tuple(steps), _swapped(self.target))


class Image(NamedTuple):
    """A tensor (n, channels, height, width), and the windows that slide over it."""

    source: Operand
    down: Window
    across: Window
    height: int
    width: int
    """Of the result."""

    @property
    def padded_shape(self) -> tuple[int, ...]:
        batch, channels, height, width = self.source.view.shape
        (*_, top, bottom, _), (*_, left, right, _) = self.down, self.across
        return batch, channels, top + height + bottom, left + width + right

    @property
    def taps(self) -> int:
        return self.down.kernel * self.across.kernel


class Product(NamedTuple):
    """A matrix product, or a convolution written as one."""

    left: Operand
    """(batch, rows, terms)"""
    right: Operand
    """(batch, terms, columns)"""
    formula: Formula
    image: Image | None = None
    staged: View | None = None
    """The layout of the image's padded copy, if `left` reads one."""
    filters: View | None = None
    """`right` as (columns, channels, 3, 3), where Winograd's method applies."""

    def swapped(self) -> Product:
        """The transposed product, whose vectors lie along this one's rows."""
        left, right = _swapped(self.right), _swapped(self.left)
        return self._replace(left=left, right=right, formula=self.formula.swapped())


class Sweep(NamedTuple):
    """A window over each channel by itself: a pool, or a depthwise convolution."""

    kind: Literal["max", "mean", "padded mean", "weighted"]
    image: Image
    formula: Formula
    right: Operand | None = None
    """The weights, as (1, taps, channels)."""


class Rows(NamedTuple):
    """A formula alone, which may reduce along the rows: a softmax, a norm, a copy."""

    formula: Formula


Stage = Product | Sweep | Rows


class Fused(NamedTuple):
    """One kernel. Its stages run on a block of rows in turn, while that is in the cache.

    The forms are Product [Rows [Product]], Product Sweep, Sweep, and any number of Rows.
    """

    stages: tuple[Stage, ...]
    sizes: tuple[int, ...]
    """The elements of each argument. The first is the result."""
    constant: tuple[bool, ...]
    fast_math: bool = False

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]

    def is_constant(self, operand: Operand) -> bool:
        return operand.argument >= 0 and self.constant[operand.argument]


class Tiling(NamedTuple):
    """How a kernel runs. The defaults are the plainest way."""

    algorithm: str = "direct"
    """Or "transposed", "winograd2" or "winograd4"."""
    lanes: int = 1
    vectors: int = 1
    rows: int = 1
    """A tile is `rows` by `vectors` vectors of `lanes` elements, summed in registers."""
    split: str = "none"
    """What the threads share out: "rows", "columns" or "both"."""
    block: int = 0
    """How many tiles of rows meet all columns before the next do, or 0 for all of them."""
    pieces: int = 1
    """Into how many parts the sum is cut, so that a part of the right operand stays cached."""
    unroll: int = 1
    prefetch: bool = False
    """Whether the next panel of the right operand is fetched while this one is used."""
    pack: bool = False
    """Whether a right operand that is no constant is copied into panels at each run."""

    @property
    def winograd(self) -> int:
        """The side of Winograd's output tile, or 0."""
        return int(self.algorithm[-1]) if self.algorithm.startswith("winograd") else 0


def _swapped(operand: Operand) -> Operand:
    return operand._replace(view=operand.view.transposed((0, 2, 1)))
