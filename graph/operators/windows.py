"""What the spatial operators share: layouts, and windows that slide along an axis."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from relay_gym.core.errors import UnsupportedOperation
from relay_gym.graph.choices import Bounds, Choice, Choices, Table
from relay_gym.graph.ir import Array, Shape
from relay_gym.graph.operators.attributes import Attribute, Ints, Padding


def spatial(n: int) -> str:
    """The letters of `n` spatial axes."""
    return "DHW"[-n:]


@functools.lru_cache(maxsize=1024)
def permutation(source: str, target: str) -> Shape:
    """The axes that transpose a tensor from one layout to another."""
    if sorted(source) != sorted(target):
        raise UnsupportedOperation(f"the layout {source!r} is no order of the axes {target}")
    return tuple(source.index(letter) for letter in target)


def relaid(shape: Shape, source: str, target: str) -> Shape:
    """In a type rule: a shape in another layout."""
    if len(shape) != len(source):
        raise UnsupportedOperation(f"the layout {source} does not fit rank {len(shape)}")
    return tuple([shape[axis] for axis in permutation(source, target)])


def layout_choice(bounds: Bounds, n: int, batch: str = "N") -> Choice:
    first, last = f"{batch}C{spatial(n)}", f"{batch}{spatial(n)}C"
    return Choice("layout", (first, last) if bounds.channels_last else (first,))


def window_attrs(n: int) -> dict[str, Attribute]:
    return {
        "strides": Ints((1,) * n, least=1, bound="stride", length=n),
        "padding": Padding((0,) * 2 * n, length=2 * n),
        "dilation": Ints((1,) * n, least=1, bound="dilation", length=n),
    }


class Window(NamedTuple):
    """How a kernel moves along one axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    output_padding: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, dim: int, ceil_mode: bool = False) -> int:
        """How many places the window takes. In ceil mode the last may overhang the padding."""
        slack = dim + self.before + self.after - self.span
        return (slack + (self.stride - 1) * ceil_mode) // self.stride + 1

    def spread(self, dim: int) -> int:
        """The size of a transposed convolution's result."""
        return (dim - 1) * self.stride + self.span - self.before - self.after + self.output_padding

    def always_meets_data(self, dim: int, ceil_mode: bool) -> bool:
        count = self.count(dim, ceil_mode)
        places = range(count)
        edge = places if count < 32 else [*places[:16], *places[-16:]]
        starts = (place * self.stride - self.before for place in edge)
        return all(
            any(0 <= i < dim for i in range(s, s + self.span, self.dilation)) for s in starts
        )


def windows(
    kernel: Shape,
    strides: Shape,
    padding: Shape,
    dilation: Shape,
    output_padding: Shape | None = None,
    **_: Any,
) -> list[Window]:
    """The window of each spatial axis, from an operation's attributes."""
    n = len(kernel)
    columns = (kernel, strides, dilation, padding[:n], padding[n:], output_padding or (0,) * n)
    return list(map(Window, *columns))


def attrs_of(chosen: Sequence[Window]) -> dict[str, Shape]:
    _, strides, dilation, before, after, _ = zip(*chosen, strict=True)
    return {"strides": strides, "dilation": dilation, "padding": before + after}


def taps(
    chosen: Sequence[Window], counts: Sequence[int]
) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
    """Each position in the kernel, with the elements of the padded tensor that it meets."""
    for position in itertools.product(*(range(window.kernel) for window in chosen)):
        yield (
            position,
            tuple(
                slice(i * w.dilation, i * w.dilation + (count - 1) * w.stride + 1, w.stride)
                for i, w, count in zip(position, chosen, counts, strict=True)
            ),
        )


def transposed(x: Array, source: str, target: str) -> Array:
    return x.transpose(permutation(source, target))


def choose_windows(
    bounds: Bounds, kind: str, dims: Shape, others: int, weight_rest: int = 1
) -> Choices[tuple[list[Window], Shape]]:
    """A window for each of `dims`, and the sizes that result.

    `kind` is "convolution", "transposed", "floor" or "ceil"; the last two are poolings, whose
    windows always meet some data. The result, with `others` elements at each place, and a
    weight, with `weight_rest` elements at each tap, stay within the size bound.
    """
    chosen, sizes = [], list(dims)
    for axis, dim in enumerate(dims):
        room = bounds.size // (others * math.prod(sizes) // dim)
        largest = dim * bounds.stride + bounds.kernel * bounds.dilation + 2 * bounds.padding
        kernel = min(bounds.kernel, bounds.size // weight_rest)
        limits = (kernel, bounds.stride, bounds.dilation, bounds.padding)
        window = Window(*(yield from _table(kind, dim, min(room, largest), *limits).choose()))
        sizes[axis] = _size(kind, window, dim)
        weight_rest *= window.kernel
        chosen.append(window)
    return chosen, tuple(sizes)


def _size(kind: str, window: Window, dim: int) -> int:
    return window.spread(dim) if kind == "transposed" else window.count(dim, kind == "ceil")


@functools.lru_cache(maxsize=256)
def _table_of(rows: tuple[Window, ...]) -> Table:
    """Most sizes allow the same windows, and so share a table."""
    return Table(("kernel", "stride", "dilation", "padding", "padding", "output_padding"), rows)


@functools.lru_cache(maxsize=1024)
def _table(
    kind: str, dim: int, room: int, kernel: int, stride: int, dilation: int, padding: int
) -> Table:
    def allowed(window: Window) -> bool:
        if window.output_padding >= window.stride or not 1 <= _size(kind, window, dim) <= room:
            return False
        if kind == "transposed":  # More padding would crop whole taps, which TVM refuses.
            return max(window.before, window.after) < window.span
        fits = window.span <= dim + window.before + window.after
        return fits and (kind == "convolution" or window.always_meets_data(dim, kind == "ceil"))

    sizes = [range(1, most + 1) for most in (kernel, stride, dilation)]
    pads = [range(padding + 1)] * 2
    extra = range(stride if kind == "transposed" else 1)
    candidates = itertools.starmap(Window, itertools.product(*sizes, *pads, extra))
    return _table_of(tuple(filter(allowed, candidates)))
