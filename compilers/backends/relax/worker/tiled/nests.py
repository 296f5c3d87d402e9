"""A whole kernel: the loops over threads and over blocks for the caches, around its stages."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import tirx

from relay_gym.compilers.backends.plans import Machine
from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Expr,
    Tensor,
    column_start,
    column_starts,
    divide,
    kind_of,
    least,
    modulo,
    most,
    read,
    splat,
    vector_type,
)
from relay_gym.compilers.backends.relax.worker.tiled.formulas import Context, Row
from relay_gym.compilers.backends.relax.worker.tiled.groups import Group, fill, reach, scans_of
from relay_gym.compilers.backends.relax.worker.tiled.products import (
    Panel,
    Span,
    multiply,
    pack_all,
    pack_one,
    widened,
)
from relay_gym.compilers.backends.relax.worker.tiled.sweeps import Sweeper
from relay_gym.compilers.backends.relax.worker.tiled.winograd import Winograd
from relay_gym.compilers.kernels.blocks import Blocks
from relay_gym.compilers.kernels.panels import Columns, argument_sizes, columns_of, stages_of
from relay_gym.compilers.kernels.stages import (
    STAGED,
    Fused,
    Operand,
    Product,
    Rows,
    Sweep,
    Tiling,
)
from relay_gym.compilers.kernels.views import View

_MOST_SCORES = 1 << 15
"""A block's scores and their softmax should stay in the second cache."""
_MOST_PACKED = 1 << 26
"""The windows of an image, written out, can be many times its size."""


def function_of(kernel: Fused, tiling: Tiling, machine: Machine) -> Any:
    """The TIR function. It takes flat buffers, the result last, and constants in their panels."""
    types = zip(argument_sizes(kernel, tiling), kernel.dtypes, strict=True)
    buffers = [
        tirx.decl_buffer((size,), vector_type(dtype, 1), f"a{i}", data_alignment=1, layout=None)
        for i, (size, dtype) in enumerate(types)
    ]
    context = Context(dict(enumerate(buffers)), machine.threads, kernel.fast_math)
    _Nest(context, kernel, _within_registers(kernel, tiling, machine.registers)).write()
    function = tirx.PrimFunc([*buffers[1:], buffers[0]], context.code.body())
    return function.with_attr("tirx.noalias", True)


def _within_registers(kernel: Fused, tiling: Tiling, registers: int) -> Tiling:
    rows, vectors, spare = tiling.rows, tiling.vectors, registers - tiling.registers
    if any(isinstance(s, Product) and s.dtype[0] != "f" and s.word < 4 for s in kernel.stages):
        # An integer product needs a register of its own, and LLVM would regroup unrolled sums.
        return tiling._replace(rows=max(rows - (spare < 1), 1), unroll=1)
    if spare < 3 and rows * vectors > 16:  # LLVM loads the next term early, and spills every sum.
        return tiling._replace(unroll=1)
    return tiling


class _Nest:
    def __init__(self, context: Context, kernel: Fused, tiling: Tiling) -> None:
        self.context, self.code, self.kernel, self.tiling = context, context.code, kernel, tiling
        self.parallel = tiling.split != "none"
        self.panels: dict[Operand | None, Any] = {}

    def write(self) -> None:
        stages = stages_of(self.kernel, self.tiling)
        first = stages[0]
        if isinstance(first, Product) and first.staged and not self.tiling.winograd:
            self._stage_image(first)
        for stage in stages:
            if not isinstance(stage, Rows) and stage.right:
                self._prepare(stage.right, columns_of(stage, self.tiling))
        match stages:
            case (Product() as product,) if self.tiling.winograd:
                winograd = Winograd(self.context, product, self.tiling)
                with self._tasks(1, winograd.rows, winograd.columns) as (_, span, tiles):
                    winograd.block(span, tiles)
            case (Product() as product, Sweep() as sweep):
                self._sweep(sweep, product)
            case (Sweep() as sweep,):
                self._sweep(sweep, None)
            case _ if stages[0].formula.target.argument == STAGED:
                self._planes(stages)  # type: ignore[arg-type]
            case _ if self.kernel.hands_on:
                self._products(stages)  # type: ignore[arg-type]
            case _:
                for stage in stages:
                    if isinstance(stage, Product):
                        self._products([stage])
                    elif isinstance(stage, Rows):
                        self.context.line = 0
                        lanes = self.tiling.lanes * self.tiling.vectors
                        fill(self.context, stage, lanes, self.parallel)

    @contextlib.contextmanager
    def _tasks(
        self, batches: int, rows: int, columns: Columns, unit: int | None = None
    ) -> Iterator[tuple[Expr, Span, tuple[Expr, Expr]]]:
        """Each task has a batch, a block of rows in tiles of `unit`, and some tiles of columns."""
        code, unit = self.code, unit or self.tiling.rows
        tiles = math.ceil(rows / unit)
        blocks = Blocks.of(batches, tiles, columns.tiles, self.tiling, self.context.threads)
        with code.loop("task", 0, blocks.tasks, self.parallel) as task:
            block, rest = code.let(modulo(task, blocks.in_batch)), divide(task, blocks.in_batch)
            batch, group = code.let(modulo(rest, batches)), code.let(divide(rest, batches))
            if blocks.groups == 1:
                group = 0
            first, last = (divide(i * tiles, blocks.in_batch) * unit for i in (block, block + 1))
            span = Span(code.let(first), code.let(least(last, rows)), blocks.height * unit)
            mine = (code.let(divide(i * columns.tiles, blocks.groups)) for i in (group, group + 1))
            yield batch, span, tuple(mine)

    def _planes(self, stages: Sequence[Rows]) -> None:
        """Pad one plane of a tensor at a time, and reduce its windows while it is in the cache."""
        planes, last = stages[0].planes, stages[0].formula.steps[-1]
        size = sum(math.prod(stage.formula.target.view.shape) for stage in stages[:-1]) // planes
        with self.code.loop("plane", 0, planes, self.parallel) as plane:
            self.context.buffers[STAGED] = self.code.buffer("padded", size, 1, last.dtype)
            self.context.skipped[STAGED] = plane * size
            for stage in stages:
                lanes = self.tiling.lanes * self.tiling.vectors
                fill(self.context, stage, lanes, self.parallel and planes == 1, plane)

    def _products(self, stages: Sequence[Product | Rows]) -> None:
        """Products, and the formulas before and after them, on each block of their rows."""
        code, context = self.code, self.context
        first = next(stage for stage in stages if isinstance(stage, Product))
        batches, rows, extent = first.formula.target.view.shape
        if len(stages) > 2 and not self.kernel.is_constant(first.right):  # It is attention.
            most = max(_MOST_SCORES // (extent * self.tiling.rows), 4)
            self.tiling = self.tiling._replace(block=min(self.tiling.block or most, most))
        masked = next((s for s in stages if isinstance(s, Rows) and s.mask), None)
        with self._tasks(batches, rows, columns_of(first, self.tiling)) as (batch, span, tiles):
            limit = masked and reach(context, masked, batch, span, self._columns(masked).lanes)
            for stage in stages:
                target, columns = stage.formula.target, columns_of(stage, self.tiling)
                context.line = columns.line
                if target.argument < 0:
                    extent, dtype = columns.extent, stage.formula.steps[-1].dtype
                    view = View.plain((rows, extent)).broadcast(target.view.shape)
                    scratch = Tensor(code.buffer("handed", span.most * extent, 1, dtype), view)
                    context.in_cache[target] = scratch.moved(span.first * -extent).bound(code)
                if isinstance(stage, Rows):
                    with code.loop("row", span.first, span.last) as row:
                        Group(
                            context, stage, (batch, row), (), self._columns(stage), 0, limit
                        ).write()
                    continue
                mine = tiles if len(stages) == 1 else (0, columns.tiles)
                if limit is not None and stage is first:
                    mine = 0, code.let(divide(limit + (columns.width - 1), columns.width))
                with code.loop("panel", *mine) as tile:
                    terms = None if stage is first else limit
                    self._multiply(stage, batch, span, tile, stage.left.argument < STAGED, terms)

    def _columns(self, stage: Rows) -> Columns:
        """Two vectors at once hide each other's wait."""
        extent = stage.formula.target.view.shape[2]
        lanes = Columns.of(extent, self.tiling.lanes).lanes
        if scans_of(stage):  # No vector may overlap the one before.
            return Columns.of(extent, math.gcd(lanes, extent), extent)
        is_wasteful = extent % (2 * lanes) and extent < 8 * lanes
        return Columns.of(extent, lanes * (1 if is_wasteful else 2), extent)

    def _multiply(
        self,
        stage: Product,
        batch: Expr,
        span: Span,
        tile: Expr,
        exact: bool = False,
        terms: Expr | None = None,
        writes: list[Expr] | None = None,
    ) -> None:
        """One tile of columns. `writes` are their places in the target, if it holds them alone."""
        columns = columns_of(stage, self.tiling)
        starts = column_starts(self.code, columns, tile)

        def finish(row: Expr, sums: list[Expr]) -> None:
            result = Row(self.context, stage.formula, (batch, row), columns.lanes)
            for start, place, value in zip(starts, writes or starts, sums, strict=True):
                result.finish(start, value, place)

        left = self.context.tensor(stage.left).at(batch)
        panel = self._panel(stage.right, columns, batch, tile, starts)
        panel = panel._replace(dtype=stage.dtype, word=stage.word, terms=terms)
        panel = widened(self.code, panel, span.most)
        multiply(self.code, left, panel, span, self.tiling, finish, exact, self.kernel.hands_on)

    def _sweep(self, stage: Sweep, before: Product | None) -> None:
        """A block is some lines of the result. A product `before` makes just what they need."""
        code, image, columns = self.code, stage.image, columns_of(stage, self.tiling)
        images, _, height, width = image.source.view.shape
        with self._tasks(images, image.height, columns, unit=1) as (number, lines, tiles):
            source = image.source.view.transposed((0, 2, 3, 1))
            if before:
                down = image.down
                top = most(lines.first * down.stride - down.before, 0)
                end = least((lines.last - 1) * down.stride + (down.span - down.before), height)
                count = min((lines.most - 1) * down.stride + down.span, height) * width
                first, last = (code.let((number * height + y) * width) for y in (top, end))
                span = Span(first, last, count, width % self.tiling.rows == 0)
                scratch = code.buffer("handed", count * columns.width)
                source = View.plain((images, height, width, columns.width))
                pixels = Tensor(scratch, source).moved(first * -columns.width).bound(code)
                handed = pixels._replace(view=pixels.view.grouped([], [0, 1, 2], [3]))
                self.context.in_cache[before.formula.target] = handed
            else:
                pixels = Tensor(self.context.buffers[image.source.argument], source)
            with code.loop("panel", *tiles) as tile:
                reads = writes = column_starts(code, columns, tile)
                if before:
                    reads = list(range(0, columns.width, columns.lanes))
                    self._multiply(before, 0, span, tile, writes=reads)
                weights = stage.right and self._panel(stage.right, columns, 0, tile, writes)
                sweeper = Sweeper(
                    self.context, stage, pixels.at(number), reads, writes, weights, columns.lanes
                )
                with code.loop("y", lines.first, lines.last) as y:
                    sweeper.line(number, y, self.tiling.rows)

    def _prepare(self, right: Operand, columns: Columns) -> None:
        """With one block of rows each panel is used once, and so is packed only then."""
        is_reused = self.tiling.block or self.kernel.hands_on
        if self.kernel.is_constant(right):
            self.panels[right] = self.context.buffers[right.argument]
        elif self.tiling.pack and is_reused and math.prod(right.view.shape) <= _MOST_PACKED:
            tensor = self.context.tensor(right)._replace(line=columns.line)
            self.panels[right] = pack_all(self.code, tensor, columns, self.parallel)

    def _panel(
        self, right: Operand, columns: Columns, batch: Expr, tile: Expr, starts: list[Expr]
    ) -> Panel:
        if right in self.panels:
            index = batch * columns.tiles + tile
            return Panel.number(self.panels[right], index, right.view.shape[1], columns)
        tensor = self.context.tensor(right).at(batch)
        if self.tiling.pack:
            return pack_one(self.code, tensor, columns, starts)
        return Panel(tensor, starts, columns.lanes, False)

    def _stage_image(self, stage: Product) -> None:
        """Copy an image, with zeros around it. Vectors lie along the copy's innermost axis."""
        assert stage.image and stage.staged
        code, image = self.code, stage.image
        source = self.context.tensor(image.source)
        dtype = kind_of(read(source.buffer, 0))[1]
        buffer = code.buffer("padded", math.prod(stage.staged.shape), 1, dtype)
        self.context.buffers[STAGED] = buffer
        last = stage.staged.run(1) > 1
        groups = ([0], [2], [3, 1]) if last else ([0, 1], [2], [3])
        source = source._replace(view=source.view.grouped(*groups))
        target = Tensor(buffer, stage.staged.grouped(*groups))
        (planes, lines, length), (_, height, width) = target.view.shape, source.view.shape
        margin = image.across.before * (stage.staged.shape[1] if last else 1)

        def copy(line: Tensor, start: int, count: int, origin: Tensor | None = None) -> None:
            if count:
                columns = Columns.of(count, self.tiling.lanes)
                with code.loop("vector", 0, columns.all_vectors) as vector:
                    at, lanes = code.let(column_start(columns, vector)), columns.lanes
                    value = origin.load(at, lanes) if origin else splat(0, lanes, dtype)
                    line.store(code, at + start, lanes, value)

        with code.loop("line", 0, planes * lines, self.parallel) as index:
            plane, y = code.let(divide(index, lines)), code.let(modulo(index, lines))
            line, y = target.at(plane, y).bound(code), y - image.down.before
            with code.when(tirx.all(y >= 0, y < height)):
                copy(line, 0, margin)
                copy(line, margin, width, source.at(plane, y).bound(code))
                copy(line, margin + width, length - margin - width)
            with code.otherwise():
                copy(line, 0, length)
