"""Where a tensor's elements lie in a flat buffer. Layouts, reshapes and slices are all strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.graph.ir import Array, Shape

Digits = tuple[tuple[int, int], ...]
"""One axis as a number in mixed radix: the extent and the stride of each digit, outermost first.

The channels of NCHW8c have two digits, and an axis of one element has none.
"""


class Unviewable(Exception):
    """No strides give that order of elements, so it needs a copy."""


class View(NamedTuple):
    axes: tuple[Digits, ...]
    offset: Any = 0

    @staticmethod
    def plain(shape: Sequence[int]) -> View:
        return View((merged([(math.prod(shape), 1)]),)).reshaped(shape)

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
        return tuple(math.prod(extent for extent, _ in axis) for axis in self.axes)

    def grouped(self, *groups: Iterable[int]) -> View:
        """Each group of axes as one. This also transposes, and drops axes of one element."""
        axes = (merged(digit for i in group for digit in self.axes[i]) for group in groups)
        return View(tuple(axes), self.offset)

    def transposed(self, order: Iterable[int]) -> View:
        return View(tuple(self.axes[i] for i in order), self.offset)

    def reshaped(self, shape: Sequence[int]) -> View:
        left, axes = list(merged(itertools.chain(*self.axes))), []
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
        return View(tuple(axes), self.offset)

    def broadcast(self, shape: Sequence[int]) -> View:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(axes, shape, strict=True)
        return View(tuple(axis or merged([(extent, 0)]) for axis, extent in pairs), self.offset)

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
        return View(axes, self.offset + taken.start // unit * stride)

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


def merged(digits: Iterable[tuple[int, int]]) -> Digits:
    """The same places in the fewest digits."""
    fewest: list[tuple[int, int]] = []
    for extent, stride in digits:
        if fewest and fewest[-1][1] == extent * stride:
            extent *= fewest.pop()[0]
        if extent > 1:
            fewest.append((extent, stride))
    return tuple(fewest)
