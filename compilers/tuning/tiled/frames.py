"""Which loops of a stage make its batch, its rows and its columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from relay_gym.compilers.kernels.stages import REDUCTIONS, SCANS, Formula, Rows
from relay_gym.compilers.kernels.views import Unviewable, View, common_loops, largest_divisor
from relay_gym.graph.ir import Shape

Frame = Callable[[View], View]
"""From a view with an element for each turn of the loops, to (batch, rows, columns)."""

LONGEST_ROW = 4096
_LANES = 8
"""A frame does not depend on the CPU, so it is chosen for vectors of a usual width."""


def framed(shape: Shape, *groups: Iterable[int]) -> Frame:
    return lambda view: view.reshaped(shape).grouped(*groups)


def overflows_a_set(count: int, stride: float) -> bool:
    """Whether so many elements at that stride fall in more lines than a set of the cache holds."""
    return count > 8 and stride % 512 == 0


@functools.lru_cache(maxsize=1 << 12)
def best_loops(formula: Formula, groups: View, planes: int = 1) -> Rows:
    """The stage of a formula whose views are flat, with the columns that suit vectors best.

    `groups` has no stride along what is reduced or scanned. The outermost loop counts `planes`.
    """
    if groups.shape[0] % planes:
        raise Unviewable
    loops = _Loops(formula, groups, planes)
    columns = min(loops.rows_of_columns(), key=loops.cost, default=[])
    others = [i for i in loops.free if i not in columns]
    down = [i for i in others if i in loops.reduced]
    kept = sorted((i for i in others if i not in down), key=loops.least_stride, reverse=True)
    batch, rows = (kept, down) if down else ([], kept)
    across = math.prod(loops.shape[i] for i in columns if i in loops.reduced)
    frame = framed(loops.shape, [*range(planes > 1), *batch], rows, columns)
    if planes > 1 and not loops.holds_planes_apart():
        raise Unviewable
    return Rows(formula.viewed(frame), across, bool(down), planes)


class _Loops:
    def __init__(self, formula: Formula, groups: View, planes: int) -> None:
        views, size = [x.view for x in formula.operands], groups.shape[0] // planes
        digits = (view.reshaped((planes, size)).axes[1] for view in (groups, *views))
        shape = [planes] * (planes > 1)
        for extent in common_loops(digits, size):
            row = largest_divisor(extent, LONGEST_ROW)
            shape += [extent // row, row] if extent > row > 64 else [extent]
        self.free = range(planes > 1, len(shape))
        self.shape, self.formula = tuple(shape), formula
        self.views = [view.reshaped(shape) for view in views]
        self.strides = [[axis[-1][1] for axis in view.axes] for view in self.views]
        groups = groups.reshaped(shape)
        self.reduced = [i for i in range(len(shape)) if not groups.stride(i)]
        self.scans = any(step.op in SCANS for step in formula.steps)
        reductions = sum(step.op in REDUCTIONS for step in formula.steps)
        self.shrinks = any(not self.strides[0][i] for i in self.reduced)
        self.passes = reductions + (not self.shrinks)

    def rows_of_columns(self) -> Iterator[list[int]]:
        """From each loop outwards, as far as all views that are read in it step evenly."""
        for first in reversed(self.free):
            if self.scans and first in self.reduced[:-1]:
                continue
            yield (columns := [first])
            while (outer := self._continuation(columns)) is not None:
                yield (columns := [outer, *columns])

    def cost(self, columns: list[int]) -> float:
        """Roughly, the cycles for each element."""
        extent, inner = math.prod(self.shape[i] for i in columns), columns[-1]
        lanes: float = min(_LANES, 1 << extent.bit_length() - 1)
        is_whole = all(i in self.reduced for i in columns)
        if inner in self.reduced and (self.scans or not is_whole):
            lanes = math.gcd(int(lanes), extent)
        lanes = extent / math.ceil(extent / lanes)
        total = len(self.formula.steps) / 2 / lanes + 6 / extent
        group = math.prod(self.shape[i] for i in self.reduced)
        rows = [i for i in self.reduced if i not in columns][-1:] if self.reduced else self.free
        rows = [i for i in rows if self.shape[i] >= 4 and inner not in self.reduced]
        for number, (view, strides) in enumerate(zip(self.views, self.strides, strict=True)):
            stride = strides[inner] if len(view.axes[inner]) == 1 else math.inf
            if stride <= (4 if number else 1) and (stride == 1 or not view.lookups):
                cost = (1 if stride < 2 else 1.5 * stride) / lanes
            elif any(strides[i] == 1 for i in rows) and lanes > 3 and not view.lookups:
                cost = 0.6  # It is turned in squares.
            else:
                cost = 5 if overflows_a_set(extent, stride) else 1.3 if number else 1.5
            total += cost * (self.passes if number else 1 / group if self.shrinks else 1)
        if inner in self.reduced:
            folded = math.prod(self.shape[i] for i in columns if i in self.reduced)
            total += (16 if is_whole else 3 * folded) / group
        return total

    def holds_planes_apart(self) -> bool:
        """Whether the first loop takes the planes of the padded copy in their order."""
        views = (
            v for v, x in zip(self.views, self.formula.operands, strict=True) if x.argument < 0
        )
        return 0 not in self.reduced and all(view.stride(0) for view in views)

    def least_stride(self, loop: int) -> int:
        """Among the views that move in all loops, or else the target's."""
        full = [strides for strides in self.strides[1:] if all(strides)]
        return min(strides[loop] for strides in (self.strides[0], *full))

    def _continuation(self, columns: Sequence[int]) -> int | None:
        last = columns[0]
        for outer in reversed(self.free):
            joins = outer in self.reduced and last not in self.reduced
            if outer in columns or joins or (self.scans and last in self.reduced):
                continue
            mixes = last in self.reduced and outer not in self.reduced
            views = self.views[self.shrinks and mixes :]
            is_even = all(len(view.grouped([outer, last]).axes[0]) == 1 for view in views)
            if is_even and math.prod(self.shape[i] for i in (outer, *columns)) <= LONGEST_ROW:
                return outer
        return None
