"""A 3x3 convolution by Winograd's method. Its rows are tiles of the image.

The method mixes all that a tile reads, so the rounding error of one huge number reaches results
that do not depend on it. A tile whose numbers differ too much in size is therefore summed directly.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Code,
    Expr,
    Tensor,
    across,
    column_start,
    divide,
    least,
    modulo,
    read,
    splat,
)
from relay_gym.compilers.backends.relax.worker.tiled.formulas import Context, Row
from relay_gym.compilers.backends.relax.worker.tiled.products import Panel, Span, multiply
from relay_gym.compilers.kernels.panels import Columns, columns_of
from relay_gym.compilers.kernels.stages import Product, Tiling
from relay_gym.compilers.kernels.views import View
from relay_gym.compilers.kernels.winograd import transforms
from relay_gym.graph.ir import Array

_STAGGER = 16
"""Left free after the channels of each product, or all would fall in the same sets of the cache."""
_WIDEST_RANGE = 2.0**18
"""The sum of squares of a tile, over that of one of its pixels. A number can then be 512 times as
large as its neighbours, and they keep about five digits."""


class Winograd:
    def __init__(self, context: Context, stage: Product, tiling: Tiling) -> None:
        assert stage.image
        self.context, self.code, self.stage, self.tiling = context, context.code, stage, tiling
        self.image, self.size, self.span = stage.image, tiling.winograd, tiling.winograd + 2
        self.source = context.tensor(self.image.source)
        self.source = self.source._replace(view=self.source.view.transposed((0, 2, 3, 1)))
        self.columns, self.channels = columns_of(stage, tiling), self.source.view.shape[3]
        self.down, self.across = (math.ceil(n / self.size) for n in self.image[3:])
        self.rows = self.source.view.shape[0] * self.down * self.across

    def block(self, span: Span, tiles: tuple[Expr, Expr]) -> None:
        """Transform some rows. Then, for each tile of columns, multiply and transform back."""
        code, columns, products = self.code, self.columns, self.span**2
        data = self._scratch("data", span, self.channels + _STAGGER)
        data = data._replace(view=data.view.sliced(2, range(self.channels)))
        results = self._scratch("products", span, columns.width)
        excess = code.buffer("excess", span.most)
        with code.loop("row", span.first, span.last) as row:
            code.store(excess, row - span.first, self._transform(row, data.at(row).bound(code)))
        with code.loop("panel", *tiles) as tile:
            with code.loop("product", 0, products) as product:
                panel = self._panel(tile * products + product)

                def keep(row: Expr, sums: list[Expr]) -> None:
                    for slot, value in zip(panel.starts, sums, strict=True):
                        results.at(row, product).store(code, slot, columns.lanes, value)

                left = Tensor(data.buffer, data.view.transposed((1, 0, 2))).at(product)
                multiply(code, left, panel, span, self.tiling, keep, exact=True)
            with code.loop("row", span.first, span.last) as row:
                self._finish(row, tile, functools.partial(self._transform_back, results.at(row)))
        # This has loops of its own, since a branch in those above would cost a tenth of the speed.
        with code.loop("row", span.first, span.last) as row:
            with code.when(read(excess, row - span.first) <= 0.0):  # A NaN is not.
                pass
            with code.otherwise(), code.loop("panel", *tiles) as tile:
                self._finish(row, tile, functools.partial(self._sum_directly, row, tile))

    def _panel(self, number: Expr) -> Panel:
        filters = self.context.buffers[self.stage.right.argument]
        return Panel.number(filters, number, self.channels, self.columns)

    def _scratch(self, name: str, span: Span, width: int) -> Tensor:
        """(rows, products, width), of which only the rows of the span exist."""
        each = self.span**2 * width
        view = View.plain((self.rows, self.span**2, width))
        return Tensor(self.code.buffer(name, span.most * each), view).moved(span.first * -each)

    def _corner(self, row: Expr) -> list[Expr]:
        """The image of a tile, and its first pixel in the result."""
        line, x = divide(row, self.across), modulo(row, self.across)
        number, y = divide(line, self.down), modulo(line, self.down)
        return [self.code.let(index) for index in (number, y * self.size, x * self.size)]

    def _fetch(self, number: Expr, y: Expr, x: Expr, channel: Expr, lanes: int) -> Expr:
        """From the image with its padding."""
        _, height, width, _ = self.source.view.shape
        y, x = y - self.image.down.before, x - self.image.across.before
        inside = tirx.all(tirx.GE(y, 0), tirx.LT(y, height), tirx.GE(x, 0), tirx.LT(x, width))
        value = self.source.at(number, y, x).load(channel, lanes)
        return tirx.if_then_else(inside, value, splat(0.0, lanes))

    def _transform(self, row: Expr, data: Tensor) -> Expr:
        """Returns a number that is at most 0 if the tile's range is narrow enough."""
        code, span = self.code, self.span
        channels = Columns.of(self.channels, self.tiling.lanes)
        lanes, (number, top, left) = channels.lanes, self._corner(row)
        probes = list(itertools.product(self._probes(top, 0), self._probes(left, 1)))
        squares = code.buffer("squares", 1 + len(probes), lanes)
        for slot in range(1 + len(probes)):
            code.store(squares, slot, splat(0.0, lanes))
        with code.loop("vector", 0, channels.all_vectors) as vector:
            channel = code.let(column_start(channels, vector), "channel")

            def fetch(slot: int, *pixels: tuple[Expr, Expr]) -> list[Expr]:
                values = [code.let(self._fetch(number, y, x, channel, lanes)) for y, x in pixels]
                total = functools.reduce(operator.add, (value * value for value in values))
                code.store(squares, slot, total + read(squares, slot))
                return values

            def keep(y: Expr, x: int, value: Expr) -> None:
                data.at(y * span + x).store(code, channel, lanes, value)

            def column(x: Expr) -> list[Expr]:
                return fetch(0, *((top + y, left + x) for y in range(span)))

            _both_ways(code, transforms(self.size).data, column, keep, lanes)
            for slot, pixel in enumerate(probes, 1):
                fetch(slot, pixel)
        whole, *parts = (
            across(code, operator.add, read(squares, slot), lanes)
            for slot in range(1 + len(probes))
        )
        return whole - functools.reduce(least, parts) * _WIDEST_RANGE

    def _probes(self, start: Expr, axis: int) -> list[Expr]:
        """Places along an axis of a tile, such that the window of each result holds one."""
        window = (self.image.down, self.image.across)[axis]
        last = window.before + self.source.view.shape[1 + axis] - 1 + max(window.after - 2, 0)
        return [self.code.let(least(start + i, last)) for i in range(2, 2 + self.size // 2)]

    def _sum_directly(self, row: Expr, tile: Expr, vector: Expr, pixels: Any) -> None:
        """With the filters as they were given, whose panels follow the transformed ones."""
        code, size, lanes = self.code, self.size, self.columns.lanes
        number, top, left = self._corner(row)
        with code.loop("y", 0, size) as y:
            for x in range(size):
                code.store(pixels, y * size + x, splat(0.0, lanes))
            with code.loop("tap", 0, 9) as tap, code.loop("channel", 0, self.channels) as channel:
                panel = self._panel(self.columns.tiles * self.span**2 + tile * 9 + tap)
                weight = code.let(panel.tensor.at(channel).load(vector * lanes, lanes))
                for x in range(size):
                    at = top + y + divide(tap, 3), left + x + modulo(tap, 3)
                    value = splat(self._fetch(number, *at, channel, 1), lanes)
                    code.store(pixels, y * size + x, value * weight + read(pixels, y * size + x))

    def _transform_back(self, results: Tensor, vector: Expr, pixels: Any) -> None:
        code, lanes, results = self.code, self.columns.lanes, results.bound(self.code)

        def products(x: Expr) -> list[Expr]:
            places = (results.at(y * self.span + x) for y in range(self.span))
            return [code.let(place.load(vector * lanes, lanes)) for place in places]

        def keep(y: Expr, x: int, value: Expr) -> None:
            code.store(pixels, y * self.size + x, value)

        _both_ways(code, transforms(self.size).result, products, keep, lanes)

    def _finish(self, row: Expr, tile: Expr, fill: Callable[[Expr, Any], None]) -> None:
        """`fill` puts the sums of one vector of columns into a buffer of the tile's pixels."""
        code, size, image, lanes = self.code, self.size, self.image, self.columns.lanes
        number, top, left = self._corner(row)
        with code.loop("vector", 0, self.columns.vectors) as vector:
            fill(vector, pixels := code.buffer("pixels", size * size, lanes))
            column = code.let(column_start(self.columns, tile, vector), "column")
            with (
                code.loop("y", 0, least(image.height - top, size)) as y,
                code.loop("x", 0, least(image.width - left, size)) as x,
            ):
                pixel = code.let((number * image.height + top + y) * image.width + left + x)
                result = Row(self.context, self.stage.formula, (0, pixel), lanes)
                result.finish(column, read(pixels, y * size + x))


def _both_ways(
    code: Code,
    matrix: Array,
    column: Callable[[Expr], list[Expr]],
    keep: Callable[[Expr, int, Expr], None],
    lanes: int,
) -> None:
    """Apply a matrix down a square of vectors, and then across it."""
    made, taken = matrix.shape
    half = code.buffer("half", made * taken, lanes)
    with code.loop("x", 0, taken) as x:
        for y, value in enumerate(_combinations(code, matrix, column(x))):
            code.store(half, y * taken + x, value)
    with code.loop("y", 0, made) as y:
        values = [code.let(read(half, y * taken + x)) for x in range(taken)]
        for x, value in enumerate(_combinations(code, matrix, values)):
            keep(y, x, value)


def _combinations(code: Code, matrix: Array, values: Sequence[Expr]) -> list[Expr]:
    """A matrix times some vectors. Terms that need no multiplication start each sum."""

    def combination(weights: Sequence[float]) -> Any:
        terms = sorted(zip(weights, values, strict=True), key=lambda term: term[0] != 1)
        products = (value if w == 1 else value * float(w) for w, value in terms if w)
        return functools.reduce(lambda total, term: operator.add(term, total), products)

    return [code.let(combination(weights)) for weights in matrix]
