"""Operands that are contiguous down the rows, turned in registers a square at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Code,
    Expr,
    Tensor,
    column_start,
    kind_of,
    least,
    read,
)
from relay_gym.compilers.backends.relax.worker.tiled.formulas import Context
from relay_gym.compilers.kernels.panels import Columns
from relay_gym.compilers.kernels.stages import Formula
from relay_gym.compilers.kernels.views import View

_SIDE = 8
_ROWS = 16
"""They fill a line of the cache."""


def is_crosswise(view: View) -> bool:
    """Whether it is contiguous along its last axis but one, and strided along its last."""
    is_even = all(len(axis) == 1 and axis[0][0] >= 4 for axis in view.axes[-2:])
    return is_even and not view.lookups and view.stride(-2) == 1 and view.stride(-1) > 4


@contextlib.contextmanager
def each_row(
    context: Context,
    formula: Formula,
    at: Sequence[Expr],
    columns: Columns,
    tile: Expr,
    stores: bool,
) -> Iterator[Expr]:
    """The loop after the indices `at`. In it, crosswise operands are found in turned copies.

    If the formula `stores`, a row may come twice.
    """
    code, count = context.code, formula.target.view.shape[-2]
    crosswise = [x for x in formula.operands[not stores :] if is_crosswise(x.view)]
    side = min(Columns.of(count, _SIDE).lanes, columns.lanes)
    if not crosswise or side < 4:
        with code.loop("row", 0, count) as row:
            yield row
        return
    height, width = Columns.of(count, _ROWS).lanes, columns.width
    with code.loop("rows", 0, math.ceil(count / height)) as number:
        top = code.let(least(number * height, count - height), "top")
        origin, pairs = top * width + column_start(columns, tile), {}
        for operand in crosswise:
            tensor = context.tensor(operand)
            buffer = code.buffer("turned", height * width, 1, kind_of(read(tensor.buffer, 0))[1])
            axes = *[()] * len(at), ((count, width),), ((columns.extent, 1),)
            context.in_cache[operand] = copy = Tensor(buffer, View(axes, -origin)).bound(code)
            pairs[operand] = tensor.at(*at).bound(code), copy.at(*at)

        def turn_all(tensor: Tensor, copy: Tensor, inward: bool) -> None:
            across = tensor._replace(view=tensor.view.transposed((1, 0)))
            with code.loops((columns.vectors, columns.lanes // side, height // side)) as (v, i, j):
                x, y = code.let(column_start(columns, tile, v) + i * side), code.let(top + j * side)
                turn(code, *((across, x, y, copy) if inward else (copy, y, x, across)), side)

        for operand in (x for x in pairs if x != formula.target):
            turn_all(*pairs[operand], inward=True)
        with code.loop("row", top if stores else number * height, top + height) as row:
            yield row
        if formula.target in pairs:
            turn_all(*pairs[formula.target], inward=False)
    for operand in crosswise:
        context.in_cache.pop(operand, None)


def turn(code: Code, source: Tensor, row: Expr, column: Expr, target: Tensor, side: int) -> None:
    """Copy a square to its mirror image, by swapping the corners of ever smaller squares in it."""
    lines = [code.let(source.at(row + i).load(column, side)) for i in range(side)]
    for size in (side >> halvings for halvings in range(1, side.bit_length())):
        for i in (i for i in range(side) if not i & size):
            picks = [j - size + side if j & size else j for j in range(side)]
            pair = [lines[i], lines[i + size]]
            lines[i] = code.let(tirx.Shuffle(pair, picks))
            lines[i + size] = code.let(tirx.Shuffle(pair, [j + size for j in picks]))
    for i, line in enumerate(lines):
        target.at(column + i).store(code, row, side, line)
