"""A 3x3 convolution by Winograd's method. Its rows are tiles of the image."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Code,
    Expr,
    Tensor,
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
        with code.loop("row", span.first, span.last) as row:
            self._transform(row, data.at(row).bound(code))
        with code.loop("panel", *tiles) as tile:
            with code.loop("product", 0, products) as product:
                filters = self.context.buffers[self.stage.right.argument]
                panel = Panel.number(filters, tile * products + product, self.channels, columns)

                def keep(row: Expr, sums: list[Expr]) -> None:
                    for slot, value in zip(panel.starts, sums, strict=True):
                        results.at(row, product).store(code, slot, columns.lanes, value)

                left = Tensor(data.buffer, data.view.transposed((1, 0, 2))).at(product)
                multiply(code, left, panel, span, self.tiling, keep, exact=True)
            with code.loop("row", span.first, span.last) as row:
                self._transform_back(row, results.at(row).bound(code), tile)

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

    def _transform(self, row: Expr, data: Tensor) -> None:
        code, span, (_, height, width, _) = self.code, self.span, self.source.view.shape
        channels = Columns.of(self.channels, self.tiling.lanes)
        lanes, (number, top, left) = channels.lanes, self._corner(row)
        top, left = (
            code.let(top - self.image.down.before),
            code.let(left - self.image.across.before),
        )
        with code.loop("vector", 0, channels.all_vectors) as vector:
            channel = code.let(column_start(channels, vector), "channel")

            def fetch(y: Expr, x: Expr) -> Expr:
                y, x = top + y, left + x
                inside = tirx.all(y.astype("uint32") < height, x.astype("uint32") < width)
                value = self.source.at(number, y, x).load(channel, lanes)
                return tirx.if_then_else(inside, value, splat(0.0, lanes))

            def keep(y: Expr, x: int, value: Expr) -> None:
                data.at(y * span + x).store(code, channel, lanes, value)

            _both_ways(code, transforms(self.size).data, fetch, keep, lanes)

    def _transform_back(self, row: Expr, results: Tensor, tile: Expr) -> None:
        code, size, image, lanes = self.code, self.size, self.image, self.columns.lanes
        number, top, left = self._corner(row)
        with code.loop("vector", 0, self.columns.vectors) as vector:
            pixels = code.buffer("pixels", size * size, lanes)
            _both_ways(
                code,
                transforms(size).result,
                lambda y, x: results.at(y * self.span + x).load(vector * lanes, lanes),
                lambda y, x, value: code.store(pixels, y * size + x, value),
                lanes,
            )
            column = code.let(column_start(self.columns, tile, vector), "column")
            with (
                code.loop("y", 0, least(image.height - top, size)) as y,
                code.loop("x", 0, least(image.width - left, size)) as x,
            ):
                pixel = code.let((number * image.height + top + y) * image.width + left + x)
                result = Row(self.context, self.stage.formula, 0, pixel, lanes)
                result.finish(column, read(pixels, y * size + x))


def _both_ways(
    code: Code,
    matrix: Array,
    fetch: Callable[[Expr, Expr], Expr],
    keep: Callable[[Expr, int, Expr], None],
    lanes: int,
) -> None:
    """Apply a matrix down a square of vectors, and then across it."""
    made, taken = matrix.shape
    half = code.buffer("half", made * taken, lanes)
    with code.loop("x", 0, taken) as x:
        values = [code.let(fetch(y, x)) for y in range(taken)]
        for y, value in enumerate(_combinations(code, matrix, values)):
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
