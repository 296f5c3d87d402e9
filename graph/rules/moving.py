"""The reckoning with axes and shapes that rules need to move one operator through another.

Each function raises `Mismatch`, or returns None, where the move would be wrong.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from relay_gym.graph.ir import Shape
from relay_gym.graph.rules.patterns import Use
from relay_gym.graph.rules.terms import (
    AGGREGATE,
    ALONG_ONE_AXIS,
    REDUCTIONS,
    Mismatch,
    Term,
    Type,
    concatenate,
    constant,
    op,
    taken_by,
)

_MOVABLE = (*REDUCTIONS, *ALONG_ONE_AXIS, "strided_slice", AGGREGATE)


def collapsed(outer: Term, inner: Term) -> Term | None:
    """A view of a view, or a slice of a concatenation, without the inner operation."""
    pair = outer.op.name, inner.op.name
    if inner.op.closed is not None:
        return None
    try:
        if pair == ("reshape", "reshape"):
            return inner.src[0].reshape(*outer.dims)
        if pair == ("transpose", "transpose"):
            first = inner.op.attr("axes")
            return inner.src[0].transpose(*[first[axis] for axis in outer.op.attr("axes")])
        if pair[0] != "strided_slice" or outer.op.axes != inner.op.axes:
            return None
        (axis,), taken = outer.op.axes, taken_by(outer.op)
        if pair[1] == "strided_slice":
            return inner.src[0].slice(
                axis, taken_by(inner.op)[taken.start : taken.stop : taken.step]
            )
        for part in inner.src if pair[1] == "concatenate" else ():
            size = part.dim(axis)
            if taken[0] >= 0 and taken[-1] < size:
                return part.slice(axis, taken)
            taken = range(taken.start - size, taken.stop - size, taken.step)
    except Mismatch:
        pass
    return None


def alike(axes: Shape, a: Term, b: Term) -> bool:
    """Whether neither is broadcast to the other along these axes."""
    return all(a.dim(axis) == b.dim(axis) for axis in axes)


def apart(first: Use, second: Use) -> bool:
    """Whether two operators work along different axes."""
    return set(first.axes).isdisjoint(second.axes)


def on_rows(use: Use, right: Term) -> bool:
    """Whether an operator on a product concerns only the left factor."""
    return -1 not in use.axes and right.flat(*(axis for axis in use.axes if axis != -2))


def on_columns(use: Use, left: Term) -> bool:
    """Whether an operator on a product concerns only the right factor."""
    return -2 not in use.axes and left.flat(*(axis for axis in use.axes if axis != -1))


def along(use: Use, axes: Sequence[int]) -> Use:
    """The same operator along other axes. Those of a pool are part of its layout."""
    if tuple(axes) != use.axes and use.op.name not in _MOVABLE:
        raise Mismatch
    return Use(use.op._replace(axes=tuple(sorted(axes))), use.rest)


def averages(use: Use) -> bool:
    """Whether a linear operator leaves a tensor of equal elements at that value."""
    return use.op.name == "mean" or (use.op.name.startswith("nn.avg") and is_inside(use))


def is_inside(use: Use) -> bool:
    """Whether no window of a pool or a convolution reaches beyond the data."""
    attrs = dict(use.op.attrs)
    return not any(attrs.get("padding", ())) and not attrs.get("ceil_mode")


def is_affine(norm: Use) -> bool:
    """Whether a layer norm ends with its scale and its bias, along the last axis."""
    return norm.axes == (-1,) and bool(norm.op.attr("scale") and norm.op.attr("center"))


def meets_data(use: Use) -> bool:
    """Whether each window of a maximum holds an element."""
    a = dict(use.op.attrs)
    if "pool_size" not in a:
        return True
    return (
        max(a["padding"]) < min(a["pool_size"]) and max(a["dilation"]) == 1 and not a["ceil_mode"]
    )


def of_ones(use: Use, x: Term) -> Term:
    """What a linear operator makes of ones, along its axes of `x`."""
    shape = [x.dim(axis) if axis in use.axes else 1 for axis in range(-x.rank, 0)]
    return use(op("broadcast_to", shape=shape)(x.like(1)))


# Transposes and reshapes


def order_of(transpose: Use) -> Shape:
    order: Shape = transpose.op.attr("axes")
    return order


def undone(transpose: Use) -> Shape:
    return tuple(map(order_of(transpose).index, range(len(order_of(transpose)))))


def turned(x: Term, order: Shape) -> Term:
    """An operand of an elementwise operator, transposed. A scalar needs nothing."""
    return x.transpose(*order) if x.rank else x


def before(use: Use, order: Shape) -> Use:
    """What does to a tensor what `use` does to its transpose."""
    return along(use, [order[axis] - len(order) for axis in use.axes])


def transposed_product(a: Term, b: Term, order: Shape) -> Term | None:
    """The product in another order of axes, from its transposed factors."""
    rank = len(order)
    if min(order[-2:]) < rank - 2:
        return None
    a, b = (
        x.transpose(*order) if x.rank > 2 else x.mT if order[-1] < order[-2] else x for x in (a, b)
    )
    return b @ a if order[-1] < order[-2] else a @ b


def _starts(type_: Type) -> list[tuple[int, int]]:
    """How many elements the axes before each axis, and at last all axes, make at both sizes."""
    sizes = zip(type_.shape, type_.other, strict=True)
    return list(
        itertools.accumulate(sizes, lambda a, b: (a[0] * b[0], a[1] * b[1]), initial=(1, 1))
    )


def regrouped(x: Term, old: Term, new: Term) -> Term:
    """`x`, which broadcasts to the shape of `old`, for use after a reshape to that of `new`."""
    if x.rank > old.rank:
        raise Mismatch
    own = (1,) * (old.rank - x.rank) + x.dims
    spans, starts = _starts(old.type), _starts(new.type)
    cuts = sorted(set(spans) & set(starts))
    kept: dict[tuple[int, int], bool] = {}
    for size, whole, start in zip(own, old.dims, spans, strict=False):
        group = max(cut for cut in cuts if cut <= start)
        if size not in (1, whole) or (
            whole != 1 and kept.setdefault(group, size != 1) != (size != 1)
        ):
            raise Mismatch
    dims = [
        size if kept.get(max(cut for cut in cuts if cut <= start)) else 1
        for size, start in zip(new.dims, starts, strict=False)
    ]
    return x.reshape(*dims) if x.rank else x


def across_reshape(use: Use, old: Term, new: Term) -> Use:
    """What does to `new` what `use` does to `old`, its reshape. Its axes must be whole in both."""
    olds, news = (list(itertools.pairwise(_starts(x.type))) for x in (old, new))
    spans = [olds[axis] for axis in use.axes]
    if any(span not in news or span[0] == span[1] for span in spans):
        raise Mismatch
    return along(use, [news.index(span) - new.rank for span in spans])


def before_reshape(use: Use, x: Term, node: Term) -> Term:
    """For `node`, which applies `use` to a reshape of `x`."""
    return across_reshape(use, node.src[0], x)(x).reshape(*node.dims)


def after_reshape(use: Use, x: Term, node: Term) -> Term | None:
    """For `node`, which reshapes what `use` makes of `x`."""
    moved, dims = across_reshape(use, node.src[0], node), list(node.dims)
    for old, new in zip(use.axes, moved.axes, strict=True):
        dims[new] = x.dims[old]
    return moved(x.reshape(*dims))


def reshaped_product(a: Term, b: Term, dims: Shape) -> Term | None:
    """The product in another shape, from reshaped factors."""
    if b.rank == 2 and dims[-1:] == (b.dim(-1),) and len(dims) > 1:
        return a.reshape(*dims[:-1], a.dim(-1)) @ b
    if a.dims[:-2] == b.dims[:-2] and dims[-2:] == (a.dim(-2), b.dim(-1)):
        return a.reshape(*dims[:-1], a.dim(-1)) @ b.reshape(*dims[:-2], *b.dims[-2:])
    is_vector = a.rank == b.rank == 2 and dims == (b.dim(-1), a.dim(-2)) and 1 in dims
    return b.mT @ a.mT if is_vector else None


def product_of_reshaped(x: Term, node: Term) -> Term | None:
    """For `node`, a product whose left factor is a reshape of `x`."""
    a, b = node.src
    if b.rank == 2 and x.rank and x.dim(-1) == a.dim(-1):
        return (x @ b).reshape(*node.dims)
    if a.dims[:-2] == b.dims[:-2] and x.dims[-2:] == (a.dim(-2), a.dim(-1)):
        return (x @ b.reshape(*x.dims[:-2], b.dim(-2), b.dim(-1))).reshape(*node.dims)
    return None


# Concatenations


def cut(x: Term, axis: int, sizes: Sequence[int]) -> list[Term]:
    """`x` in consecutive slices."""
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x.slice(axis, range(*pair)) for pair in ends]


def piecewise(
    product: Callable[[Term, Term], Term], parts: Sequence[Term], axis: int, x: Term, x_axis: int
) -> Term:
    """The sum of the products of each part, along `axis`, with its slice of `x`."""
    pieces = cut(x, x_axis, [part.dim(axis) for part in parts])
    return functools.reduce(Term.__add__, map(product, parts, pieces))


def rejoined(x: Term, first: Use, second: Use, axis: int) -> Term | None:
    """Two slices as one, if the second begins where the first ends."""
    a, b = taken_by(first.op), taken_by(second.op)
    meet = first.axes == second.axes == (axis,) and a.step == b.step == 1 and a.stop == b.start
    return x.slice(axis, range(a.start, b.stop)) if meet else None


def side_by_side(
    product: Callable[[Term], Term], weights: Sequence[Term], weight_axis: int, axis: int
) -> list[Term]:
    """Several products as slices of one with all their weights."""
    whole = product(concatenate(weight_axis, *weights))
    return cut(whole, axis, [weight.dim(weight_axis) for weight in weights])


# Products and convolutions. The latter have the layouts NC... and OI...


@functools.lru_cache(maxsize=16)
def identity(size: int, dtype: str) -> Term:
    if size > 4096:
        raise Mismatch
    return constant(np.eye(size, dtype=dtype))


def is_identity(x: Term) -> bool:
    data = x.data
    if data is None or data.ndim != 2 or data.shape[0] != data.shape[1]:
        return False
    return bool((data.diagonal() == 1).all()) and np.count_nonzero(data) == len(data)


def channel(conv: Use) -> int:
    """The axis of the data's channels, and of those that a kernel takes."""
    return conv.axes[0] - 1


def is_dense(conv: Use) -> bool:
    return bool(conv.op.attr("groups") == 1)


def is_pointwise(conv: Use, kernel: Term) -> bool:
    return kernel.flat(*conv.axes) and is_inside(conv) and max(conv.op.attr("strides")) == 1


def passes(use: Use, conv: Use, kernel: Term) -> bool:
    """Whether a linear operator can come before a convolution as well as after it."""
    free = (-kernel.rank, *(conv.axes if is_pointwise(conv, kernel) else ()))
    return set(use.axes) <= set(free)


def taken_axis(conv: Use, kernel: Term) -> int:
    """The kernel's axis with an entry for each channel of the data: its first, if depthwise."""
    if not is_dense(conv) and kernel.dims[:2] != (conv.op.attr("groups"), 1):
        raise Mismatch
    return channel(conv) if is_dense(conv) else -kernel.rank


def convolved_bias(conv: Use, bias: Term, kernel: Term) -> Term:
    """What a convolution without padding makes of one number for each channel."""
    terms = kernel * per_channel(bias, channel(conv), taken_axis(conv, kernel))
    return per_channel(terms.sum(channel(conv), *conv.axes), -kernel.rank, channel(conv))


def per_channel(s: Term, old: int, new: int) -> Term:
    """A vector along the axis `old` of an image or a kernel, moved to the axis `new`."""
    if not s.flat(*(axis for axis in range(-s.rank, 0) if axis != old)):
        raise Mismatch
    return s.reshape(s.dim(old), *[1] * (-1 - new)) if s.rank else s


def padded(small: Use, kernel: Term, large: Use, other: Term) -> Term:
    """The kernel with zeros around it, so that `large`, whose kernel is `other`, can apply it."""
    n = len(small.axes)
    pairs = zip(small.op.attr("padding"), large.op.attr("padding"), strict=True)
    zeros = [wide - narrow for narrow, wide in pairs]
    if small.op.changed(padding=large.op.attr("padding")) != large.op or min(zeros) < 0:
        raise Mismatch
    if max(small.op.attr("dilation")) > 1:
        raise Mismatch
    widths = [(0, 0), (0, 0), *zip(zeros[:n], zeros[n:], strict=True)]
    result: Term = op("nn.pad", pad_width=widths)(kernel, kernel.like(0)) if any(zeros) else kernel
    if result.dims != other.dims:
        raise Mismatch
    return result


def unpadded(conv: Use, pad: Use) -> Use:
    """The convolution that needs no zeros around its kernel."""
    first, second, *widths = pad.op.attr("pad_width")
    zeros = [side for sides in zip(*widths, strict=True) for side in sides]
    padding = tuple(wide - n for wide, n in zip(conv.op.attr("padding"), zeros, strict=True))
    plain = pad.op.attr("pad_mode") == "constant" and pad.rest[0].is_all(0)
    if not plain or any(first + second) or min(*padding, *zeros) < 0:
        raise Mismatch
    if max(conv.op.attr("dilation")) > 1:
        raise Mismatch
    return Use(conv.op.changed(padding=padding))


def copying_kernel(conv: Use, x: Term, kernel: Term) -> Term:
    """The kernel with which a convolution gives its data back."""
    n, groups, channels = len(conv.axes), conv.op.attr("groups"), x.dim(channel(conv))
    if max(conv.op.attr("strides")) > 1 or kernel.dims[0] != channels:
        raise Mismatch
    ones = identity(channels // groups, x.type.dtype)
    ones = op("tile", reps=(groups, 1))(ones) if groups > 1 else ones
    bare = Use(conv.op.changed(padding=(0,) * 2 * n))
    return padded(bare, ones.reshape(channels, -1, *[1] * n), conv, kernel)


def composed(outer: Use, w: Term, inner: Use, v: Term, x: Term) -> Term | None:
    """Two dense convolutions as one, if either is pointwise."""
    if not (is_dense(outer) and is_dense(inner)):
        return None
    made, middle, taken = w.dims[0], v.dims[0], v.dims[1]
    if is_pointwise(outer, w):
        kernel = w.reshape(made, middle) @ v.reshape(middle, -1)
        return inner(x, kernel.reshape(made, *v.dims[1:]))
    if is_pointwise(inner, v):
        kernel = v.reshape(middle, taken).mT @ w.reshape(made, middle, -1)
        return outer(x, kernel.reshape(made, taken, *w.dims[2:]))
    return None
