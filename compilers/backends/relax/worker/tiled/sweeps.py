"""Pools and depthwise convolutions. Padding is never made: taps outside the image are skipped."""

from __future__ import annotations

import itertools
import math

from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Expr,
    Tensor,
    divide,
    least,
    most,
    read,
    splat,
)
from relay_gym.compilers.backends.relax.worker.tiled.formulas import Context, Row
from relay_gym.compilers.backends.relax.worker.tiled.functions import EXACT
from relay_gym.compilers.backends.relax.worker.tiled.products import Panel
from relay_gym.compilers.kernels.stages import Sweep

_MOST_UNROLLED_TAPS = 7


class Sweeper:
    """Writes one tile of channels of one image. `source` is that image, as (y, x, channels)."""

    def __init__(
        self,
        context: Context,
        stage: Sweep,
        source: Tensor,
        reads: list[Expr],
        writes: list[Expr],
        weights: Panel | None,
        lanes: int,
    ) -> None:
        self.context, self.code, self.stage, self.image = context, context.code, stage, stage.image
        self.source, self.weights, self.lanes = source.bound(context.code), weights, lanes
        self.reads, self.writes = reads, writes
        """Where each vector starts among the channels of the source, and of the result."""

    def line(self, number: Expr, y: Expr, most_pixels: int) -> None:
        """Line `y` of the image `number`. Tiles that meet no edge share their code."""
        code, image, down = self.code, self.image, self.image.down
        top = code.let(y * down.stride - down.before, "top")
        taps = 0, down.kernel
        if down.before or (image.height - 1) * down.stride + down.span > self.source.view.shape[0]:
            room = most(self.source.view.shape[0] - top + (down.dilation - 1), 0)
            first = code.let(divide(most(down.dilation - 1 - top, 0), down.dilation))
            taps = first, code.let(most(least(divide(room, down.dilation), down.kernel), first))
        size = math.ceil(image.width / math.ceil(image.width / most_pixels))
        tiles = [range(x, min(x + size, image.width)) for x in range(0, image.width, size)]
        for inside, group in itertools.groupby(tiles, lambda tile: tuple(map(self._taps, tile))):
            alike = list(group)
            with code.loop("tile", 0, len(alike)) as i:
                x = code.let(alike[0].start + i * size, "x")
                row = (number * image.height + y) * image.width + x
                self._tile(top, taps, x, inside, code.let(row, "row"))

    def _taps(self, x: int) -> tuple[int, ...]:
        """The taps across that meet the image, for one pixel of the result."""
        kernel, stride, dilation, before, *_ = self.image.across
        width = self.source.view.shape[1]
        return tuple(k for k in range(kernel) if 0 <= x * stride - before + k * dilation < width)

    def _tile(
        self,
        top: Expr,
        taps: tuple[Expr, Expr],
        x: Expr,
        inside: tuple[tuple[int, ...], ...],
        row: Expr,
    ) -> None:
        code, lanes, kind, vectors = self.code, self.lanes, self.stage.kind, len(self.reads)
        down, across = self.image.down, self.image.across
        sums = code.buffer("sums", len(inside) * vectors, lanes)
        for slot in range(len(inside) * vectors):
            code.store(sums, slot, splat(-math.inf if kind == "max" else 0.0, lanes))
        rolled = across.kernel > _MOST_UNROLLED_TAPS and min(map(len, inside)) == across.kernel
        with (
            code.loop("down", *taps) as j,
            code.loop("across", 0, across.kernel if rolled else 1) as start,
        ):
            line = self.source.at(top + j * down.dilation)
            first = line.at(x * across.stride + start * across.dilation).bound(code)
            pixel_step = line.view.innermost(0)[1]
            for v, k in itertools.product(range(vectors), range(1 if rolled else across.kernel)):
                if weights := self.weights:
                    tap = weights.tensor.at(j * across.kernel + start + k)
                    weight = code.let(tap.load(weights.starts[v], lanes), "weight")
                for i in (i for i, met in enumerate(inside) if k in met):
                    offset = i * across.stride - across.before + k * across.dilation
                    value = first.moved(offset * pixel_step).load(self.reads[v], lanes)
                    old = read(sums, i * vectors + v)
                    value = value * weight if weights else value
                    new = EXACT["maximum"](value, old) if kind == "max" else value + old
                    code.store(sums, i * vectors + v, new)
        tile = code.buffer("tile", len(inside) * vectors, lanes)
        for slot in range(len(inside) * vectors):
            value = read(sums, slot)
            if kind.endswith("mean"):
                met = len(inside[slot // vectors]) * (taps[1] - taps[0])
                count = self.image.taps if kind == "padded mean" else most(met, 1)
                value = value / splat(tirx.Cast("float32", count), lanes)
            code.store(tile, slot, value)
        with code.loop("pixel", 0, len(inside)) as i:
            result = Row(self.context, self.stage.formula, (0, row + i), lanes)
            for v, column in enumerate(self.writes):
                result.finish(column, read(tile, i * vectors + v))
