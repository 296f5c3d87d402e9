"""What a kernel computes, and the tiling that says how.

Every stage fills a stack of matrices, (batch, rows, columns). A convolution's rows are its pixels,
its columns its channels, and its batch its groups. Vectors lie along the columns.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from relay_gym.compilers.kernels.views import View
from relay_gym.graph.operators.windows import Window

OPERATOR = "relay_gym.tiled"
"""The node of a call, in the graph that goes to the worker."""

STAGED = -1
"""In place of an argument: the padded copy of an image. Below it: what a stage hands the next."""

REDUCTIONS = ("sum", "max", "min", "prod")
"""The steps that make one number of a group of elements."""
SCANS = ("cumsum", "cumprod")
SCATTER = "scatter_elements"
"""The last step of a formula whose target looks up its rows, and so may meet one again."""
HIDDEN = -1e30
_WINOGRAD = {"winograd2": 2, "winograd4": 4}
OF_LIBM = ("erf", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
OF_FLOATS = (
    *("sqrt", "log", "exp", "tanh", "sigmoid", "power", "floor", "ceil", "trunc", "sin", "cos"),
    *("log2", "log10", *OF_LIBM),
)
OF_INTEGERS = (
    *("floor_divide", "floor_mod", "left_shift", "right_shift"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
)
ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "mod", "maximum", "minimum", "abs", "cast", "where"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_not", "logical_and", "logical_or", "logical_xor", *OF_FLOATS, *OF_INTEGERS),
)


class Operand(NamedTuple):
    argument: int
    view: View


class Step(NamedTuple):
    """One value of a formula: an operator on earlier steps, or one of three leaves.

    "own" is what the stage has computed, "number" is `number`, and "load" reads `source`. The
    operands of a load are the indices that its view looks up.
    """

    op: str
    operands: tuple[int, ...] = ()
    number: float = 0.0
    source: Operand | None = None
    dtype: str = "float32"


class Formula(NamedTuple):
    """What is done to each element of a stage. The last step goes to `target`."""

    steps: tuple[Step, ...]
    target: Operand

    @property
    def loads(self) -> list[Operand]:
        return [step.source for step in self.steps if step.source]

    @property
    def operands(self) -> list[Operand]:
        return [self.target, *self.loads]

    def viewed(self, change: Callable[[View], View]) -> Formula:
        def changed(operand: Operand) -> Operand:
            return operand._replace(view=change(operand.view))

        steps = (step._replace(source=step.source and changed(step.source)) for step in self.steps)
        return Formula(tuple(steps), changed(self.target))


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
    dtype: str = "float32"
    """That of the sums. An operand may be narrower."""
    word: int = 1
    """How many small integers each term of both operands is, held as one wider integer."""

    def swapped(self) -> Product:
        """The transposed product, whose vectors lie along this one's rows."""
        left, right = _swapped(self.right), _swapped(self.left)
        formula = self.formula.viewed(lambda view: view.transposed((0, 2, 1)))
        return self._replace(left=left, right=right, formula=formula)


class Sweep(NamedTuple):
    """A window over each channel by itself: a pool, or a depthwise convolution."""

    kind: Literal["max", "mean", "padded mean", "weighted"]
    image: Image
    formula: Formula
    right: Operand | None = None
    """The weights, as (1, taps, channels)."""


class Mask(NamedTuple):
    """A load of a formula that can make an element count for nothing, as attention's mask does."""

    step: int
    hiding: float
    """Its value there: 0 or 1, or `HIDDEN` for any float that is as low."""


class Rows(NamedTuple):
    """A formula alone: a copy, a lookup, a softmax, a norm, a window, a scan, a scatter.

    Its reductions and scans take groups of elements: `across` adjacent columns, of one row or,
    if it goes `down`, of all rows. A target that has no stride within a group is stored once.
    """

    formula: Formula
    across: int = 1
    down: bool = False
    planes: int = 1
    """Into how many parts its batch is cut, for each of which a padded copy is made and used."""
    mask: Mask | None = None
    """Between two products: the columns past the last that it lets through are skipped."""


Stage = Product | Sweep | Rows


class Fused(NamedTuple):
    """One kernel. Its stages either fill parts of the result, or hand their results on.

    Those that hand on run on a block of rows in turn, while that is in the cache. They are a
    convolution and a sweep, a padding and its windows, or products and formulas with equal rows.
    """

    stages: tuple[Stage, ...]
    sizes: tuple[int, ...]
    """The elements of each argument. The first is the result."""
    dtypes: tuple[str, ...]
    constant: tuple[bool, ...]
    fast_math: bool = False

    @property
    def hands_on(self) -> bool:
        return self.stages[0].formula.target.argument < 0

    @property
    def bytes(self) -> int:
        return sum(n * np.dtype(t).itemsize for n, t in zip(self.sizes, self.dtypes, strict=True))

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
    def registers(self) -> int:
        """Those that a tile needs: its sums, its shorter side, and one factor that passes."""
        return self.rows * self.vectors + min(self.rows, self.vectors) + 1

    @property
    def winograd(self) -> int:
        """The side of Winograd's output tile, or 0."""
        return _WINOGRAD.get(self.algorithm, 0)


def _swapped(operand: Operand) -> Operand:
    return operand._replace(view=operand.view.transposed((0, 2, 1)))
