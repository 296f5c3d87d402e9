"""The loops of a formula alone: a pass over a group of elements for each reduction, and a last."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Expr,
    across,
    column_start,
    divide,
    least,
    most,
    ramp,
    read,
    splat,
)
from relay_gym.compilers.backends.relax.worker.tiled.formulas import Context, Row
from relay_gym.compilers.backends.relax.worker.tiled.functions import EXACT, FAST
from relay_gym.compilers.backends.relax.worker.tiled.products import Span
from relay_gym.compilers.backends.relax.worker.tiled.transposing import each_row
from relay_gym.compilers.kernels.panels import Columns
from relay_gym.compilers.kernels.stages import (
    HIDDEN,
    REDUCTIONS,
    SCANS,
    SCATTER,
    Formula,
    Rows,
    Step,
)
from relay_gym.compilers.kernels.views import common_loops, largest_divisor

_COMBINED_BY = {"sum": "add", "max": "maximum", "min": "minimum", "prod": "multiply"}
_COMBINED_BY |= {"cumsum": "add", "cumprod": "multiply"}
_WIDEST_TILE, _WIDEST_SCATTERED_TILE, _WIDEST_GATHERED_TILE = 1024, 256, 64
_FEW_ROWS = 128
"""Up to this many rows are summed in registers, and as one run."""
_MOST_KEPT = 1 << 18
_TASKS_PER_THREAD = 16


def fill(context: Context, stage: Rows, lanes: int, parallel: bool, *plane: Expr) -> None:
    """A whole stage, or one of its planes, with a loop for each digit of its views."""
    if stage.formula.steps[-1].op == SCATTER:
        _scatter(context, stage.formula, lanes, parallel)
        return
    batches, rows, extent = stage.formula.target.view.shape
    shape: tuple[int, ...] = stage.planes, batches // stage.planes, rows, extent
    views = [operand.view.reshaped(shape) for operand in stage.formula.operands]
    outer, inner = (common_loops((view.axes[i] for view in views), shape[i]) for i in (1, 2))
    scatters, *loads = (stage.across == 1 and view.innermost(3)[1] > 4 for view in views)
    gathers = any(loads)
    if not stage.down:  # Rows that share the lines of a transposed operand follow each other.
        count = len(outer + inner) - (gathers or scatters)
        outer, inner = (outer + inner)[:count], (outer + inner)[count:]
    elif inner[-1] > _FEW_ROWS:
        run = largest_divisor(inner[-1], max(math.isqrt(rows), _FEW_ROWS))
        inner = (*inner[:-1], inner[-1] // run, run) if run > 1 else inner
    shape = *[stage.planes] * len(plane), *outer, *inner, extent
    stage = stage._replace(formula=stage.formula.viewed(lambda view: view.reshaped(shape)))
    columns, scans = Columns.of(extent, lanes, extent), scans_of(stage)
    if stage.across == 1:
        widest = _WIDEST_SCATTERED_TILE if scatters else _WIDEST_TILE
        widest = _WIDEST_GATHERED_TILE if gathers else widest
        widest = 1 if stage.down and rows <= _FEW_ROWS and not scans else widest
        tiles = math.ceil(max(extent / widest, parallel * context.threads / math.prod(outer)))
        columns = Columns.of(extent, lanes, math.ceil(columns.all_vectors / tiles))
    elif stage.across < extent or scans:  # No vector may overlap the one before.
        columns = Columns.of(extent, math.gcd(columns.lanes, extent), extent)
    counts = itertools.accumulate((*outer, columns.tiles), operator.mul)
    few = sum(count < _TASKS_PER_THREAD * context.threads for count in counts)
    with context.code.loops((*outer, columns.tiles), parallel * (few + 1)) as (*at, tile):
        Group(context, stage, (*plane, *at), inner, columns, tile).write()


def _scatter(context: Context, formula: Formula, lanes: int, parallel: bool) -> None:
    """The rows go in their order, and nothing is done twice."""
    code, (batches, rows, extent) = context.code, formula.target.view.shape
    vectors = extent // (lanes := math.gcd(lanes, extent))
    parts = largest_divisor(vectors, context.threads if parallel and batches == 1 else 1)
    with code.loops((batches, parts, rows), 2 * parallel) as (batch, part, index):
        row, share = Row(context, formula, (batch, index), lanes), vectors // parts
        with code.loop("vector", 0, share) as vector:
            column = code.let((part * share + vector) * lanes, "column")
            row.store(column, {}, column)


def _combiner(step: Step) -> Callable[..., Expr]:
    return EXACT[_COMBINED_BY[step.op]]


def scans_of(stage: Rows) -> list[int]:
    return [i for i, step in enumerate(stage.formula.steps) if step.op in SCANS]


def reach(context: Context, stage: Rows, batch: Expr, span: Span, lanes: int) -> Expr:
    """How many columns hold all that the mask lets through in some rows, in whole vectors.

    A row that is hidden throughout needs them all, since its softmax does not vanish.
    """
    assert stage.mask
    code, step = context.code, stage.formula.steps[stage.mask.step]
    assert step.source
    columns = Columns.of(step.source.view.shape[2], lanes)
    lanes, found = columns.lanes, code.buffer("reach", 1, 1, "int32")
    code.store(found, 0, splat(0, 1, "int32"))
    differ = any(stride for _, stride in step.source.view.axes[1])
    with code.loop("row", span.first, span.last if differ else span.first + 1) as row:
        line = context.tensor(step.source).at(batch, row).bound(code)
        code.store(last := code.buffer("last", 1, lanes, "int32"), 0, splat(0, lanes, "int32"))
        with code.loop("vector", 0, columns.all_vectors) as vector:
            mask = line.load(code.let(column_start(columns, vector)), lanes)
            hiding = splat(stage.mask.hiding, lanes, step.dtype)
            hides = (tirx.LE if stage.mask.hiding == HIDDEN else tirx.EQ)(mask, hiding)
            code.store(
                last, 0, tirx.Select(hides, read(last, 0), splat(vector + 1, lanes, "int32"))
            )
        vectors = code.let(across(code, tirx.Max, read(last, 0), lanes))
        vectors = tirx.Select(vectors > 0, vectors, splat(columns.all_vectors, 1, "int32"))
        code.store(found, 0, most(read(found, 0), vectors))
    return code.let(least(read(found, 0) * lanes, columns.extent), "reach")


class _Element(NamedTuple):
    """One vector of a group."""

    row: Row
    vector: Expr
    column: Expr
    known: dict[int, Expr]
    place: Expr
    """Where it is kept from pass to pass."""


class Group:
    """One tile of columns, at the indices `at` and in all rows that the loops `inner` count.

    With a `limit`, only that many columns are done.
    """

    def __init__(
        self,
        context: Context,
        stage: Rows,
        at: Sequence[Expr],
        inner: Sequence[int],
        columns: Columns,
        tile: Expr = 0,
        limit: Expr | None = None,
    ) -> None:
        self.context, self.code, self.stage = context, context.code, stage
        self.at, self.inner, self.columns, self.tile = at, inner, columns, tile
        self.steps, self.lanes = stage.formula.steps, columns.lanes
        self.vectors = columns.vectors
        if limit is not None:
            self.vectors = self.code.let(divide(limit + (self.lanes - 1), self.lanes))
        self.is_whole = 1 < stage.across == columns.extent
        """Whether all columns reduce together, so that one vector holds the totals."""
        axes = stage.formula.target.view.axes[len(at) :]
        self.shrinks = any(not stride for axis in axes for _, stride in axis)
        """Whether the result has one number for each group."""
        self.first_row = [0] * len(inner)
        self.totals: dict[int, Any] = {}
        """For each step that has one number for each group: the buffer of these."""
        self.kept: dict[int, Any] = {}
        """Likewise for dear steps that an earlier pass has computed for each element."""

    def write(self) -> None:
        for position, step in enumerate(self.steps):
            if step.op in REDUCTIONS:
                self._reduce(position)
            elif step.op in ("divide", "sqrt", "log") and self._follows_from_totals(position):
                self._derive(position)
        scans = {i: self._start(self.steps[i]) for i in scans_of(self.stage)}
        if self.shrinks and self.is_whole:
            row = Row(self.context, self.stage.formula, (*self.at, *self.first_row), 1)
            row.store(0, {i: read(buffer, 0) for i, buffer in self.totals.items()}, 0)
            return
        with self._elements(self.first_row if self.shrinks else (), stores=True) as element:
            row, vector, column, known, _ = element
            for position, buffer in scans.items():
                value = row.value(self.steps[position].operands[0], column, known)
                known[position] = self._scan(self.steps[position], buffer, vector, value)
            row.store(column, known, column)

    @contextlib.contextmanager
    def _elements(self, given: Sequence[Expr], stores: bool = False) -> Iterator[_Element]:
        """The loops that are left when the first of `inner` have the `given` indices."""
        code, formula, left = self.code, self.stage.formula, self.inner[len(given) :]
        turns = bool(left) and not scans_of(self.stage)
        with contextlib.ExitStack() as nest:
            indices = [*given, *nest.enter_context(code.loops(left[: len(left) - turns]))]
            if turns:
                at = *self.at, *indices
                loop = each_row(self.context, formula, at, self.columns, self.tile, stores)
                indices.append(nest.enter_context(loop))
            row = Row(self.context, formula, (*self.at, *indices), self.lanes)
            number = sum(i * math.prod(self.inner[n + 1 :]) for n, i in enumerate(indices))
            vector = nest.enter_context(code.loop("vector", 0, self.vectors))
            column = code.let(column_start(self.columns, self.tile, vector), "column")
            place = ramp((number * self.columns.vectors + vector) * self.lanes, self.lanes)
            known = {i: read(buffer, self._slot(vector)) for i, buffer in self.totals.items()}
            known |= {i: read(buffer, place) for i, buffer in self.kept.items()}
            yield _Element(row, vector, column, known, place)

    def _reduce(self, position: int) -> None:
        code, step, lanes = self.code, self.steps[position], self.lanes
        size, combine = math.prod(self.inner) * self.columns.width, _combiner(step)
        dear = self._dear(step.operands[0]) if size <= _MOST_KEPT and not self.shrinks else ()
        new = {i: code.buffer("kept", size, 1, self.steps[i].dtype) for i in dear}
        totals = self._start(step)
        with code.loops(self._partial_sums() if step.op == "sum" else ()) as first:
            sums = self._start(step) if first else totals
            with self._elements(first) as (row, vector, column, known, place):
                value = row.value(step.operands[0], column, known)
                for i, buffer in new.items():
                    code.store(buffer, place, known[i])
                if self.is_whole and self.columns.extent % lanes:  # The last vector overlaps.
                    is_new = ramp(column, lanes) >= vector * lanes
                    value = tirx.Select(is_new, value, self._neutral(step))
                value, slot = value if step.op == "sum" else code.opaque(value), self._slot(vector)
                code.store(sums, slot, combine(read(sums, slot), value))
            if first:
                with self._slots() as slot:
                    code.store(totals, slot, combine(read(totals, slot), read(sums, slot)))
        self._fold(totals, combine)
        self.totals[position] = totals
        self.kept |= new

    def _partial_sums(self) -> Sequence[int]:
        """The loops for each of whose turns a long sum is made apart, which loses fewer digits."""
        in_row = self.columns.vectors if self.is_whole else 1
        if math.prod(self.inner) * in_row <= _FEW_ROWS:
            return ()
        return self.inner if in_row >= 8 else self.inner[:-1]

    def _fold(self, totals: Any, combine: Callable[..., Expr]) -> None:
        """Give each column the total of those that reduce with it."""
        code, width, slot = self.code, self.stage.across, self._slot(0)
        if self.is_whole:
            total = across(code, combine, read(totals, slot), self.lanes)
            code.store(totals, slot, splat(code.let(total), self.lanes))
        elif width > 1:
            with code.loop("group", 0, self.columns.extent // width) as group:
                start = code.let(group * width)
                with code.loop("column", start + 1, start + width) as i:
                    code.store(totals, start, combine(read(totals, i), read(totals, start)))
                with code.loop("column", start + 1, start + width) as i:
                    code.store(totals, i, read(totals, start))

    def _scan(self, step: Step, totals: Any, vector: Expr, value: Expr) -> Expr:
        """Along a vector, each lane takes in the one before it, then the two, then the four."""
        code, lanes, combine = self.code, self.lanes, _combiner(step)
        for shift in (1 << i for i in range(lanes.bit_length() - 1) if self.is_whole):
            value, picks = code.opaque(value), list(range(lanes - shift, 2 * lanes - shift))
            value = combine(value, tirx.Shuffle([self._neutral(step), value], picks))
        total = code.let(combine(value, read(totals, slot := self._slot(vector))))
        spreads = self.is_whole and lanes > 1
        code.store(totals, slot, tirx.Shuffle([total], [lanes - 1] * lanes) if spreads else total)
        return total

    def _derive(self, position: int) -> None:
        """Compute a step once for each group. Where the totals are in registers, LLVM does that."""
        if self.is_whole or self.columns.vectors == 1:
            return
        buffer = self.code.buffer("derived", self.columns.width, 1, self.steps[position].dtype)
        with self._elements(self.first_row) as (row, vector, column, known, _):
            self.code.store(buffer, self._slot(vector), row.value(position, column, known))
        self.totals[position] = buffer

    def _start(self, step: Step) -> Any:
        size = self.lanes if self.is_whole else self.columns.width
        buffer = self.code.buffer("totals", size, 1, step.dtype)
        with self._slots() as slot:
            self.code.store(buffer, slot, self._neutral(step))
        return buffer

    @contextlib.contextmanager
    def _slots(self) -> Iterator[Expr]:
        with self.code.loop("vector", 0, 1 if self.is_whole else self.vectors) as vector:
            yield self._slot(vector)

    def _slot(self, vector: Expr) -> Expr:
        return ramp(0 if self.is_whole else vector * self.lanes, self.lanes)

    def _neutral(self, step: Step) -> Expr:
        ends: Any = -math.inf, math.inf
        if step.dtype[0] != "f":
            ends = (
                (0, 1)
                if step.dtype == "bool"
                else (np.iinfo(step.dtype).min, np.iinfo(step.dtype).max)
            )
        numbers = {"add": 0, "multiply": 1, "maximum": ends[0], "minimum": ends[1]}
        return splat(numbers[_COMBINED_BY[step.op]], self.lanes, step.dtype)

    def _follows_from_totals(self, position: int) -> bool:
        def follows(i: int) -> bool:
            step = self.steps[i]
            return i in self.totals or (
                not step.source and step.op not in SCANS and all(map(cached, step.operands))
            )

        cached = functools.cache(follows)
        return bool(self.totals) and follows(position)

    def _dear(self, position: int) -> list[int]:
        """The transcendental steps that a pass for this one computes, and no earlier pass did."""
        needed = {position}
        for i in range(position, -1, -1):
            if (
                i in needed
                and i not in self.totals
                and i not in self.kept
                and not self.steps[i].source
            ):
                needed.update(self.steps[i].operands)
        return [i for i in needed - {*self.totals, *self.kept} if self.steps[i].op in FAST]
