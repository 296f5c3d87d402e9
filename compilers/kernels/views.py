"""Where a tensor's elements lie in a flat buffer. Layouts, reshapes and slices are all strides."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.graph.ir import Array, Shape

Digits = tuple[tuple[int, int], ...]
"""One axis as a number in mixed radix: the extent and the stride of each digit, outermost first.

The channels of NCHW8c have two digits, and an axis of one element has none.
"""
Axes = tuple[Digits, ...]


class Unviewable(Exception):
    """No strides give that order of elements, so it needs a copy."""


class View(NamedTuple):
    """An index expression: a sum of loop counters and of looked-up numbers, each times a stride."""

    axes: Axes
    offset: Any = 0
    lookups: tuple[tuple[int, int], ...] = ()
    """For each index that comes from data: the formula's step that gives it, and its stride."""

    @staticmethod
    def plain(shape: Sequence[int]) -> View:
        return View(_reshaped((((math.prod(shape), 1),),), tuple(shape)))

    @staticmethod
    def blocked(shape: Sequence[int], block: int) -> View:
        """An image whose channels, axis 1, are stored in blocks that go innermost."""
        batch, channels, *image = shape
        if channels % block:
            raise Unviewable
        first, blocks, *rest, within = View.plain([batch, channels // block, *image, block]).axes
        return View((first, merged(blocks + within), *rest))

    @property
    def shape(self) -> Shape:
        return _shape(self.axes)

    @property
    def is_scattered(self) -> bool:
        """Whether neighbours along each of its last two axes lie far apart."""
        return min(self.innermost(-1)[1], self.innermost(-2)[1]) > 4

    def grouped(self, *groups: Iterable[int]) -> View:
        """Each group of axes as one. This also transposes, and drops axes of one element."""
        return View(_grouped(self.axes, *map(tuple, groups)), *self[1:])

    def flat(self) -> View:
        return self.grouped(range(len(self.axes)))

    def transposed(self, order: Iterable[int]) -> View:
        return self._replace(axes=tuple(self.axes[i] for i in order))

    def reshaped(self, shape: Sequence[int]) -> View:
        return View(_reshaped(self.axes, tuple(shape)), *self[1:])

    def broadcast(self, shape: Sequence[int]) -> View:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(axes, shape, strict=True)
        return self._replace(axes=tuple(axis or merged([(extent, 0)]) for axis, extent in pairs))

    def sliced(self, axis: int, taken: range) -> View:
        if taken == range(self.shape[axis]):
            return self
        (_, stride), *inner = self.axes[axis]
        unit = math.prod(extent for extent, _ in inner)
        if taken.step < 0 or (
            inner and (taken.step > 1 or taken.start % unit or len(taken) % unit)
        ):
            raise Unviewable
        digits = merged([(len(taken) // unit, stride * taken.step), *inner])
        axes = (*self.axes[:axis], digits, *self.axes[axis + 1 :])
        return self._replace(axes=axes, offset=self.offset + taken.start // unit * stride)

    def stepped(self, axis: int, start: int, *moves: tuple[int, int]) -> View:
        """With new last axes in place of one, each a count and a step along it, as a window has."""
        stride = self.stride(axis)
        new = (merged([(count, step * stride)]) for count, step in moves)
        axes = (*self.axes[:axis], *self.axes[axis + 1 :], *new)
        return self._replace(axes=axes, offset=self.offset + start * stride)

    def looked_up(self, axis: int, step: int, shape: Sequence[int]) -> View:
        """With axes of `shape` in place of one, along which a step of the formula finds a place."""
        new = (merged([(extent, 0)]) for extent in shape)
        axes = (*self.axes[:axis], *new, *self.axes[axis + 1 :])
        lookups = ((step, stride),) if (stride := self.stride(axis)) else ()
        return View(axes, self.offset, self.lookups + lookups)

    def in_words(self, axis: int, count: int) -> View:
        """Each `count` neighbours along an axis as one wider element."""
        axes = list(self.axes)
        axes[axis] = (*self.axes[axis][:-1], (self.run(axis) // count, count))
        if any(n % count for n in (self.run(axis), self.offset, *(s for a in axes for _, s in a))):
            raise Unviewable
        words = (merged((n, stride // count) for n, stride in digits) for digits in axes)
        return View(tuple(words), self.offset // count)

    def stride(self, axis: int) -> int:
        """Of an axis that has one."""
        if len(self.axes[axis]) > 1:
            raise Unviewable
        return self.axes[axis][0][1] if self.axes[axis] else 0

    def innermost(self, axis: int) -> tuple[int, int]:
        """The extent and the stride of an axis's last digit."""
        return self.axes[axis][-1] if self.axes[axis] else (1, 1)

    def run(self, axis: int) -> int:
        """How many elements of an axis lie side by side."""
        extent, stride = self.innermost(axis)
        return extent if stride == 1 else 1

    def of(self, buffer: Array) -> Array:
        """The tensor, from the array that holds it."""
        digits, flat = [digit for axis in self.axes for digit in axis], buffer.ravel()
        extents, strides = [e for e, _ in digits], [s * flat.itemsize for _, s in digits]
        strided = np.lib.stride_tricks.as_strided(flat[self.offset :], extents, strides)
        return strided.reshape(self.shape)


@functools.lru_cache(maxsize=1 << 14)
def _shape(axes: Axes) -> Shape:
    return tuple(math.prod(extent for extent, _ in axis) for axis in axes)


@functools.lru_cache(maxsize=1 << 14)
def _grouped(axes: Axes, *groups: tuple[int, ...]) -> Axes:
    return tuple(merged(digit for i in group for digit in axes[i]) for group in groups)


@functools.lru_cache(maxsize=1 << 14)
def _reshaped(old: Axes, shape: Shape) -> Axes:
    left, axes = list(merged(itertools.chain(*old))), []
    for wanted in shape:
        axis = []
        while wanted > 1:
            extent, stride = left.pop(0)
            if wanted % extent:
                if extent % wanted:
                    raise Unviewable
                left.insert(0, (extent // wanted, stride))
                extent, stride = wanted, stride * (extent // wanted)
            axis.append((extent, stride))
            wanted //= extent
        axes.append(tuple(axis))
    return tuple(axes)


def merged(digits: Iterable[tuple[int, int]]) -> Digits:
    """The same places in the fewest digits."""
    fewest: list[tuple[int, int]] = []
    for extent, stride in digits:
        if fewest and fewest[-1][1] == extent * stride:
            extent *= fewest.pop()[0]
        if extent > 1:
            fewest.append((extent, stride))
    return tuple(fewest)


def common_loops(axes: Iterable[Digits], extent: int) -> Shape:
    """The extents of nested loops that count through one axis of several views.

    Each digit of each view gets loops of its own, unless two views cut the axis at odds.
    """
    cuts = {1, extent}
    for digits in axes:
        cuts.update(itertools.accumulate((n for n, _ in reversed(digits)), operator.mul))
    agreed = [cut for cut in sorted(cuts) if all(max(cut, c) % min(cut, c) == 0 for c in cuts)]
    return tuple(outer // inner for inner, outer in itertools.pairwise(agreed))[::-1]


def largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(min(number, most), 0, -1) if number % n == 0)
