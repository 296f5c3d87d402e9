"""A kernel in a few whole numbers: all that options, rules and models know of it."""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

from relay_gym.compilers.kernels.stages import REDUCTIONS, Formula, Fused, Product, Rows, Sweep
from relay_gym.compilers.kernels.views import View

_COSTS = {"exp": 12, "sigmoid": 18, "tanh": 20, "erf": 22, "log": 80, "divide": 7, "sqrt": 9}
_COSTS |= {"own": 0, "number": 0}


class Form(enum.IntEnum):
    ROWS = 0
    SWEEP = 1
    PRODUCT = 2
    PRODUCT_ROWS = 3
    ATTENTION = 4
    """Or any other chain of products."""
    PRODUCT_SWEEP = 5
    MASKED_ATTENTION = 6


class Profile(NamedTuple):
    """Of the main stage, unless a name says otherwise. A run is of elements side by side."""

    form: int
    batch: int
    rows: int
    columns: int
    terms: int
    footprint: int
    """Kilobytes of weights in the whole program."""
    result_run: int
    """Along the columns."""
    result_run_down: int
    """Along the rows."""
    steps: int
    """Vector instructions of all formulas, for each vector of the result."""
    gathers: int
    """The formulas' operands that are scattered along the columns."""
    gathers_down: int
    reductions: int
    left_size: int = 0
    left_run: int = 0
    """How many terms the left operand takes at one stride."""
    left_step: int = 0
    """That stride."""
    left_line: int = 0
    """How many rows it takes at one stride."""
    left_row_step: int = 0
    right_constant: int = 0
    right_run: int = 0
    right_step: int = 0
    """From term to term, forwards or backwards."""
    staged: int = 0
    winograd: int = 0
    """Whether that method applies."""
    taps: int = 0
    stride: int = 0
    height: int = 0
    width: int = 0
    """Of the first stage's result, if it is an image."""
    channel_run: int = 0
    """Of the image that it reads."""
    later_taps: int = 0
    later_stride: int = 0
    later_size: int = 0
    """The lines of the sweep that follows, or the terms of later products for each element."""

    @property
    def sizes(self) -> str:
        names = "batch", "rows", "columns", "terms"
        return " ".join(
            f"{name}={getattr(self, name)}" for name in names if getattr(self, name) > 1
        )

    @property
    def sweeps(self) -> bool:
        return self.form in (Form.SWEEP, Form.PRODUCT_SWEEP)

    @property
    def multiplies(self) -> bool:
        return self.form >= Form.PRODUCT

    @property
    def images(self) -> int:
        return self.rows // max(self.height * self.width, 1)

    @property
    def operations(self) -> int:
        """Multiply-adds and other steps, by the direct method."""
        later = self.later_taps if self.sweeps else self.later_size
        later //= max(self.later_stride, 1) ** 2
        return self.batch * self.rows * self.columns * (self.terms + later + self.steps + 1)


@functools.lru_cache(maxsize=4096)
def profile_of(kernel: Fused, footprint: int) -> Profile:
    """`footprint` is in bytes."""
    main = kernel.stages[-kernel.hands_on]
    first = next((stage for stage in kernel.stages if not isinstance(stage, Rows)), main)
    last, formulas = kernel.stages[-1], [stage.formula for stage in kernel.stages]
    batch, rows, columns = first.formula.target.view.shape
    sums = [
        s.right.view.shape[1] * math.prod(s.formula.target.view.shape)
        for s in kernel.stages
        if isinstance(s, Product)
    ]
    if isinstance(first, Rows):
        batch, rows = 1, batch * rows
    elif sums and not kernel.hands_on:  # The other phases count as more batches like the first.
        batch, last, formulas = batch * round(sum(sums) / sums[0]), first, [first.formula]
    steps = [step for formula in formulas for step in formula.steps]
    result = last.formula.target.view
    profile = Profile(
        form=_form(kernel),
        batch=batch,
        rows=rows,
        columns=columns,
        terms=0,
        footprint=footprint >> 10,
        result_run=result.run(2),
        result_run_down=result.run(1),
        steps=sum(_COSTS.get(step.op, 1) for step in steps),
        gathers=sum(_gathers(formula, 2) for formula in formulas),
        gathers_down=sum(_gathers(formula, 1) for formula in formulas),
        reductions=sum(step.op in REDUCTIONS for step in steps),
    )
    if isinstance(first, Rows):
        return profile
    if image := first.image:
        profile = profile._replace(
            terms=image.taps,
            left_size=math.prod(image.source.view.shape),
            taps=image.taps,
            stride=image.across.stride,
            height=image.height,
            width=image.width,
            channel_run=image.source.view.run(1),
        )
    if first.right:
        rights = [stage.right for stage in kernel.stages if not isinstance(stage, Rows)]
        profile = profile._replace(
            right_constant=all(kernel.is_constant(right) for right in rights if right),
            right_run=first.right.view.run(2),
            right_step=abs(first.right.view.innermost(1)[1]),
        )
    if isinstance(first, Sweep):
        return profile._replace(right_constant=first.right is None or profile.right_constant)
    left = first.left.view
    profile = profile._replace(
        terms=left.shape[2],
        left_size=profile.left_size or math.prod(left.shape),
        left_run=left.innermost(2)[0],
        left_step=left.innermost(2)[1],
        left_line=left.innermost(1)[0],
        left_row_step=left.innermost(1)[1],
        staged=bool(first.staged),
        winograd=bool(first.filters) and len(kernel.stages) == 1,
    )
    if isinstance(last, Sweep):
        later = {"later_taps": last.image.taps, "later_stride": last.image.down.stride}
        profile = profile._replace(later_size=last.image.height, **later)
    elif kernel.hands_on:
        profile = profile._replace(later_size=sum(sums[1:]) // (batch * rows * columns))
    return Profile(*map(int, profile))


def _form(kernel: Fused) -> Form:
    products = sum(isinstance(stage, Product) for stage in kernel.stages)
    if isinstance(kernel.stages[-1], Sweep):
        return Form.PRODUCT_SWEEP if products else Form.SWEEP
    if not (kernel.hands_on and products):
        return Form.PRODUCT if products else Form.ROWS
    if any(isinstance(stage, Rows) and stage.mask for stage in kernel.stages):
        return Form.MASKED_ATTENTION
    return Form.ATTENTION if products > 1 else Form.PRODUCT_ROWS


def _gathers(formula: Formula, axis: int) -> int:
    def scattered(view: View) -> bool:
        return view.innermost(axis)[1] > 1

    return sum(scattered(operand.view) for operand in formula.loads if operand.argument >= 0)
