"""The innermost loops of a product: tiles that are summed in registers."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    LINE,
    Code,
    Expr,
    Tensor,
    column_start,
    column_starts,
    converted,
    divide,
    kind_of,
    least,
    ramp,
    read,
    splat,
    vector_type,
)
from relay_gym.compilers.backends.relax.worker.tiled.transposing import is_crosswise, turn
from relay_gym.compilers.kernels.panels import Columns
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.kernels.views import View

_MOST_UNROLLED_SUMS = 12
"""LLVM unrolls a short loop by itself, and may then spill a larger tile."""
_FEWEST_ROWS_TO_WIDEN = 48
_TOLERATED_WASTE = 0.02
"""A last tile of rows gets code of its own if overlapping the one before would repeat more."""

Finish = Callable[[Expr, list[Expr]], None]
"""Takes a row, and the sum of each of its vectors."""


class Span(NamedTuple):
    """The rows of one block."""

    first: Expr
    last: Expr
    most: int
    """How many they are at most."""
    aligned: bool = True
    """Whether the block starts at a whole tile, and ends at one or at the last row."""


class Panel(NamedTuple):
    """The right operand of one tile of columns, as (terms, columns)."""

    tensor: Tensor
    starts: list[Expr]
    """Where each vector lies along the tensor's columns."""
    lanes: int
    packed: bool
    dtype: str = "float32"
    word: int = 1
    """These two are as in `Product`."""
    terms: Expr | None = None
    """How many of the terms count, if not all. They must lie in one run."""
    original: Tensor | None = None
    """That of which `tensor` is a wider copy."""

    @staticmethod
    def number(buffer: Any, index: Expr, terms: int, columns: Columns) -> Panel:
        """One of the panels that fill a buffer."""
        view = View.plain((terms, columns.width))._replace(offset=index * (terms * columns.width))
        starts = list(range(0, columns.width, columns.lanes))
        return Panel(Tensor(buffer, view), starts, columns.lanes, True)


def pack_all(code: Code, right: Tensor, columns: Columns, parallel: bool) -> Any:
    """A new buffer with the panels of (batch, terms, columns)."""
    batches, terms, _ = right.view.shape
    buffer = _panels(code, right, batches * columns.tiles * terms * columns.width)
    with code.loops((batches, columns.tiles), 2 * parallel) as (batch, tile):
        panel = Panel.number(buffer, batch * columns.tiles + tile, terms, columns)
        _copy(code, right.at(batch), column_starts(code, columns, tile), panel)
    return buffer


def pack_one(code: Code, right: Tensor, columns: Columns, starts: list[Expr]) -> Panel:
    """A new panel of (terms, columns), which stays in the cache until it is used."""
    terms = right.view.shape[0]
    panel = Panel.number(_panels(code, right, terms * columns.width), 0, terms, columns)
    _copy(code, right, starts, panel)
    return panel


def widened(code: Code, panel: Panel, rows: int) -> Panel:
    """Narrow weights are converted once, and not for each tile, if that many rows take them."""
    terms, sample = panel.tensor.view.shape[0], read(panel.tensor.buffer, 0)
    dtype = kind_of(_widened(sample, panel))[1]
    if not panel.packed or rows < _FEWEST_ROWS_TO_WIDEN or dtype == kind_of(sample)[1]:
        return panel
    view = panel.tensor.view._replace(offset=0)
    copy = Tensor(code.buffer("widened", math.prod(view.shape), 1, dtype), view)
    with code.loop("term", 0, terms) as term:
        for start in panel.starts:
            value = _widened(panel.tensor.at(term).load(start, panel.lanes), panel)
            copy.at(term).store(code, start, panel.lanes, value)
    return panel._replace(tensor=copy, original=panel.tensor)


def _panels(code: Code, right: Tensor, size: int) -> Any:
    return code.buffer("panels", size, 1, kind_of(read(right.buffer, 0))[1])


def _copy(code: Code, right: Tensor, starts: list[Expr], panel: Panel) -> None:
    terms, lanes, right = right.view.shape[0], panel.lanes, right.bound(code)
    squares = Columns.of(terms, min(lanes, 8))
    if not is_crosswise(right.view) or (side := squares.lanes) < 4:
        with code.loop("term", 0, terms) as term:
            source = right.at(term).bound(code)
            for start, slot in zip(starts, panel.starts, strict=True):
                panel.tensor.at(term).store(code, slot, lanes, source.load(start, lanes))
        return
    right = right._replace(view=right.view.transposed((1, 0)))
    for start, slot in zip(starts, panel.starts, strict=True):
        with code.loops((lanes // side, squares.all_vectors)) as (part, square):
            term, target = code.let(column_start(squares, square)), panel.tensor.moved(slot - start)
            turn(code, right, start + part * side, term, target, side)


def multiply(
    code: Code,
    left: Tensor,
    right: Panel,
    span: Span,
    tiling: Tiling,
    finish: Finish,
    exact: bool = False,
    apart: bool = False,
) -> None:
    """The rows of `span` of (rows, terms) times a panel. With `exact`, no other row is read.

    With `apart`, the sums do not compete for registers with what other stages keep there.
    """
    (total, terms), lanes, vectors = left.view.shape, right.lanes, len(right.starts)
    rows, pieces = min(tiling.rows, total), tiling.pieces if terms % tiling.pieces == 0 else 1
    if right.terms is not None:
        pieces, tiling = 1, tiling._replace(unroll=math.gcd(tiling.unroll, 2, tiling.lanes))
    rest, width = total % rows, lanes * vectors
    has_tail = rest and span.aligned and (exact or rows - rest > _TOLERATED_WASTE * total)
    whole = span.aligned and not rest
    left, right = left.bound(code), right._replace(tensor=right.tensor.bound(code))
    tile = code.buffer("tile", rows * vectors, lanes, right.dtype)
    partial = code.buffer("partial", span.most * width, 1, right.dtype) if pieces > 1 else None
    count = code.let(divide(span.last - span.first + (rows - 1), rows), "tiles")
    with code.loop("piece", 0, pieces) as piece, code.loop("tile", 0, count) as number:
        start = code.let(span.first + number * rows, "start")
        at = start if whole or has_tail else code.let(least(start, total - rows), "at")
        in_one_run = len(left.view.axes[0]) < 2 or (whole and left.view.innermost(0)[0] % rows == 0)
        share = math.ceil(width / math.ceil(span.most / rows))
        ahead = (terms // pieces) * ((piece + 1) * width + least(number * share, width))
        weights = right.original or right.tensor
        end = int(weights.buffer.shape[0]) - terms // pieces * share
        ahead = _Ahead(weights.buffer, code.let(least(weights.view.offset + ahead, end)), share)

        def sum_up(height: int) -> None:
            with code.apart() if apart else contextlib.nullcontext():
                lines = _lines(code, left, at, height, in_one_run)
                wanted = ahead if tiling.prefetch and right.packed else None
                how = tiling.unroll, wanted, apart and height * vectors > _MOST_UNROLLED_SUMS
                sums = _sums(code, lines, right, piece, terms // pieces, *how)
                for i in range(height * vectors):
                    code.store(tile, i, read(sums, i))

        if has_tail:
            with code.when(start + rows <= total):
                sum_up(rows)
            with code.otherwise():
                sum_up(rest)
        else:
            sum_up(rows)
        with code.loop("row", 0, rows if whole else least(span.last - start, rows)) as i:
            row, slot = code.let(start + i, "row"), i if at is start else i + start - at
            values = [read(tile, slot * vectors + v) for v in range(vectors)]
            if partial is None:
                finish(row, values)
                return
            slots = [
                ramp(((row - span.first) * vectors + v) * lanes, lanes) for v in range(vectors)
            ]
            zero = splat(0, lanes, right.dtype)
            before = (tirx.if_then_else(piece > 0, read(partial, s), zero) for s in slots)
            values = [code.let(value + old) for value, old in zip(values, before, strict=True)]
            with code.when(piece < pieces - 1):
                for slot, value in zip(slots, values, strict=True):
                    code.store(partial, slot, value)
            with code.otherwise():
                finish(row, values)


class _Ahead(NamedTuple):
    """This tile's share of the next piece: where it starts, and its elements for each term."""

    buffer: Any
    start: Expr
    share: int


def _lines(code: Code, left: Tensor, first: Expr, rows: int, in_one_run: bool) -> list[Tensor]:
    """The rows of a tile. Where they lie at equal steps, one register addresses them all."""
    if not in_one_run:
        return [left.at(first + i).bound(code) for i in range(rows)]
    line = left.at(first).bound(code)
    return [line.moved(i * left.view.innermost(0)[1]) for i in range(rows)]


def _sums(
    code: Code,
    lines: list[Tensor],
    right: Panel,
    piece: Expr,
    terms: int,
    unroll: int,
    ahead: _Ahead | None,
    is_rolled: bool,
) -> Any:
    """Sum one piece of the terms. Within a run, both operands advance by constant steps."""
    lanes, vectors, panel = right.lanes, len(right.starts), right.tensor
    (left_run, left_step), (right_run, right_step) = (
        t.view.innermost(0) for t in (lines[0], panel)
    )
    run = math.gcd(terms, left_run, right_run)
    unroll = math.gcd(unroll, run)
    sums = code.buffer("sums", len(lines) * vectors, lanes, right.dtype)
    for i in range(len(lines) * vectors):
        code.store(sums, i, splat(0, lanes, right.dtype))
    with code.loop("run", 0, terms // run) as outer:
        first = code.let(piece * terms + outer * run, "first")
        left_at = code.let(lines[0].moved(-lines[0].view.offset).at(first).view.offset)
        right_at = panel.at(first).bound(code)
        steps = divide(run if right.terms is None else right.terms, unroll)
        if is_rolled and isinstance(steps, int) and steps > 1:
            steps = code.hidden(steps)
        with code.loop("term", 0, steps) as step:
            if ahead:
                start = ahead.start + (outer * run + step * unroll) * ahead.share
                for line in range(0, unroll * ahead.share, LINE):
                    _prefetch(code, ahead.buffer, start + line)
            near = code.let(left_at + step * (unroll * left_step))
            for u in range(unroll):
                term = right_at.moved(step * (unroll * right_step) + u * right_step)
                numbers = (read(x.buffer, near + x.view.offset + u * left_step) for x in lines)
                lefts = [splat(_widened(number, right), lanes) for number in numbers]
                rights = [_widened(term.load(at, lanes), right) for at in right.starts]
                _outer_product(code, sums, lefts, rights, _ADDING[right.word])
    return sums


def _widened(factor: Expr, panel: Panel) -> Expr:
    """In the type of the sums. A pair of int8 becomes a pair of int16."""
    lanes, dtype = kind_of(factor)
    if panel.word == 1:
        return converted(factor, panel.dtype)
    if dtype != "int16":
        return factor
    halves = converted(tirx.reinterpret(f"int8x{2 * lanes}", factor), "int16")
    return tirx.reinterpret(vector_type("int32", lanes), halves)


def _outer_product(
    code: Code, sums: Any, lefts: list[Expr], rights: list[Expr], adding: Callable[..., Expr]
) -> None:
    """Add each product to its sum. The shorter side stays in registers while the other passes."""
    tall = len(lefts) >= len(rights)
    kept = [code.let(factor) for factor in (rights if tall else lefts)]
    for i, passing in enumerate(lefts if tall else rights):
        factor = code.let(passing)
        for j, other in enumerate(kept):
            slot = i * len(rights) + j if tall else j * len(rights) + i
            code.store(sums, slot, adding(factor, other, read(sums, slot)))


def _adding_words(word: int, x: Expr, y: Expr, total: Expr) -> Expr:
    """The products of the small integers in each lane. Of pairs, LLVM makes one instruction."""
    count, kinds = word * kind_of(x)[0], (kind_of(each)[1] for each in (x, y))
    parts = (f"{kind.removesuffix('32')}{32 // word}x{count}" for kind in kinds)
    products = tirx.Mul(*(converted(z, "int32") for z in map(tirx.reinterpret, parts, (x, y))))
    shares = (tirx.Shuffle([products], list(range(i, count, word))) for i in range(word))
    return functools.reduce(tirx.Add, shares) + total


def _adding_quads(x: Expr, y: Expr, total: Expr) -> Expr:
    """VNNI takes the bytes without a sign first."""
    lanes, dtype = kind_of(x)
    if lanes < 4:
        return _adding_words(4, x, y, total)
    ordered = (x, y) if dtype == "uint32" else (y, x)
    factors = (tirx.reinterpret(f"int8x{4 * lanes}", each) for each in ordered)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return tirx.call_llvm_pure_intrin(vector_type("int32", lanes), name, total, *factors)


_ADDING: dict[int, Callable[..., Expr]] = {
    1: lambda x, y, total: x * y + total,
    2: functools.partial(_adding_words, 2),
    4: _adding_quads,
}


def _prefetch(code: Code, buffer: Any, index: Expr) -> None:
    """Into the second cache."""
    address = tirx.address_of(read(buffer, index))
    code.add(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 2, 1)))
