"""Operators that sort, or that find the place of a number. Equal numbers keep their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, among, axis_of, flag
from relay_gym.graph.ir import FLOATS, NUMBERS, Array, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Int, Text
from relay_gym.graph.operators.numerics import Numerics, Site
from relay_gym.graph.operators.reduction import REDUCTION_ATTRS, infer_reduction, reduced_axes
from relay_gym.graph.operators.registry import (
    at_least,
    declare,
    normal_axis,
    same_type,
    support,
    support_axis,
)
from relay_gym.graph.operators.shaping import with_dim

_INDICES = ("int32", "int64")


def as_rows(x: Array, axes: Shape) -> Array:
    """`x` with these axes merged into its last."""
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], -1)


def _searched(site: Site, x: Array) -> Array:
    shape, attrs = site.node.inputs[0].shape, site.node.attrs
    axes = reduced_axes(len(shape), attrs["axis"], attrs["exclude"])
    return as_rows(np.broadcast_to(x, shape), axes).reshape(*site.node.outputs[0].shape, -1)


def _choose_extreme(scope: Scope, x: Value) -> Choices[Call]:
    rank = len(x.shape)
    axis = yield Choice("axis", [*range(-rank, rank), None])
    return [x], {"axis": axis, "keepdims": (yield flag("keepdims"))}


def _extreme(name: str, find: Callable[..., Any], sign: int) -> None:
    def reference(
        x: Array, axis: Shape | None, keepdims: bool, exclude: bool, select_last_index: bool
    ) -> Any:
        axes = reduced_axes(x.ndim, axis, exclude)
        rows = as_rows(x, axes)
        at = rows.shape[-1] - 1 - find(rows[..., ::-1], -1) if select_last_index else find(rows, -1)
        return np.expand_dims(at, axes) if keepdims else at

    def infer(x: Value, select_last_index: bool, **attrs: Any) -> TensorType:
        return TensorType(infer_reduction(x, **attrs).shape, "int32")

    def contested(site: Site) -> Any:
        rows, radii = sign * _searched(site, site.operands[0].astype(float)), site.radii[0]
        radii = _searched(site, radii)
        rivals = rows + radii >= np.max(rows - radii, -1, keepdims=True)
        return (rivals.sum(-1) > 1) & (rivals & (radii > 0)).any(-1)

    declare(
        name,
        reference,
        attrs=REDUCTION_ATTRS | {"select_last_index": Flag(False)},
        infer=infer,
        choices=_choose_extreme,
        dtypes=NUMBERS,
        ranks=at_least(1),
        numerics=Numerics(
            exact=True,
            trouble=contested,
            spread=lambda site, lost: _searched(site, lost[0]).any(-1),
        ),
    )


_extreme("argmax", np.argmax, 1)
_extreme("argmin", np.argmin, -1)


def _argsort(x: Array, axis: int, is_ascend: bool, dtype: str = "") -> Array:
    if is_ascend:
        return np.argsort(x, axis, kind="stable")
    backwards = np.argsort(np.flip(x, axis), axis, kind="stable")
    return np.asarray(x.shape[axis] - 1 - np.flip(backwards, axis))


def _sort(x: Array, axis: int, is_ascend: bool, dtype: str = "") -> Array:
    return np.take_along_axis(x, _argsort(x, axis, is_ascend), axis)


def _near_ties(site: Site) -> Any:
    """The places in the sorted order that the errors can give to another element."""
    x, axis = site.operands[0].astype(float), site.node.attrs["axis"]
    ascending = site.node.attrs["is_ascend"]
    order = _argsort(x, axis, ascending)
    keys, radii = (
        np.moveaxis(np.take_along_axis(np.broadcast_to(a, x.shape), order, axis), axis, -1)
        for a in (x if ascending else -x, site.radii[0])
    )
    # An exact number beside an equal exact one keeps its place.
    highs, lows = (np.where(radii > 0, keys + s * radii, -s * np.inf) for s in (1, -1))
    near = np.zeros(keys.shape, bool)
    for high, low in ((highs, keys - radii), (keys + radii, lows)):
        near[..., 1:] |= np.maximum.accumulate(high, -1)[..., :-1] >= low[..., 1:]
        later = np.minimum.accumulate(low[..., ::-1], -1)[..., ::-1]
        near[..., :-1] |= high[..., :-1] >= later[..., 1:]
    return np.moveaxis(near[..., : site.node.outputs[0].shape[axis]], -1, axis)


def _whole_lanes(site: Site, lost: Sequence[Array]) -> Any:
    everywhere = np.broadcast_to(lost[0], site.node.inputs[0].shape)
    return everywhere.any(site.node.attrs["axis"], keepdims=True)


def _infer_sort(x: Value, axis: int, is_ascend: bool, dtype: str = "") -> TensorType:
    support_axis(axis, len(x.shape))
    return same_type(x)


def _choose_sort(scope: Scope, x: Value) -> Choices[Call]:
    return [x], {"axis": (yield axis_of(x)), "is_ascend": (yield flag("is_ascend"))}


def _choose_argsort(scope: Scope, x: Value) -> Choices[Call]:
    operands, attrs = yield from _choose_sort(scope, x)
    return operands, attrs | {"dtype": (yield Choice("dtype", _INDICES))}


_SORTING: dict[str, Any] = {
    "dtypes": NUMBERS,
    "ranks": at_least(1),
    # TVM's sorting routines take no other types.
    "generated_for": lambda rank, dtype: dtype in FLOATS + _INDICES,
}
_INDEX_TYPE = Text("int32", (*_INDICES, "float32", "float64"))
_PLACES = Numerics(exact=True, trouble=_near_ties, spread=_whole_lanes)

declare(
    "sort",
    _sort,
    attrs={"axis": Int(-1), "is_ascend": Flag(True)},
    infer=_infer_sort,
    choices=_choose_sort,
    numerics=Numerics(exact=True, spread=_whole_lanes),
    **_SORTING,
)
declare(
    "argsort",
    _argsort,
    attrs={"axis": Int(-1), "is_ascend": Flag(True), "dtype": _INDEX_TYPE},
    infer=lambda x, **attrs: TensorType(_infer_sort(x, **attrs).shape, attrs["dtype"]),
    choices=_choose_argsort,
    numerics=_PLACES,
    printed=["dtype"],
    **_SORTING,
)

_RETURNED = {"both": slice(2), "values": slice(1), "indices": slice(1, 2)}


def _infer_topk(
    x: Value, k: int, axis: int, ret_type: str, is_ascend: bool, dtype: str
) -> list[TensorType]:
    axis = normal_axis(axis, len(x.shape))
    support(k <= x.shape[axis], f"k must be at most {x.shape[axis]}")
    shape = with_dim(x.shape, axis, k) if k > 0 else x.shape
    return [TensorType(shape, x.dtype), TensorType(shape, dtype)][_RETURNED[ret_type]]


def _topk(x: Array, k: int, axis: int, ret_type: str, is_ascend: bool, dtype: str) -> list[Array]:
    """A `k` below 1 stands for all."""
    places = _argsort(x, axis, is_ascend).take(range(k if k > 0 else x.shape[axis]), axis)
    return [np.take_along_axis(x, places, axis), places][_RETURNED[ret_type]]


def _choose_topk(scope: Scope, x: Value) -> Choices[Call]:
    operands, attrs = yield from _choose_argsort(scope, x)
    k = yield among("k", range(1, x.shape[attrs["axis"]] + 1))
    return operands, attrs | {"k": k, "ret_type": (yield Choice("ret_type", list(_RETURNED)))}


declare(
    "topk",
    _topk,
    attrs={
        "k": Int(1),
        "axis": Int(-1),
        "ret_type": Text("both", tuple(_RETURNED)),
        "is_ascend": Flag(False),
        "dtype": _INDEX_TYPE,
    },
    infer=_infer_topk,
    choices=_choose_topk,
    numerics=_PLACES,
    returns_tuple=True,
    bare=lambda attrs: attrs["ret_type"] != "both",
    printed=["k", "dtype"],
    **_SORTING,
)


def _infer_searchsorted(edges: Value, x: Value, right: bool, dtype: str) -> TensorType:
    support(len(edges.shape) == 1, "a sorted sequence of more than one dimension is not supported")
    support(edges.dtype == x.dtype, "the operands must have one dtype")
    return TensorType(x.shape, dtype)


def _searchsorted(edges: Array, x: Array, right: bool, dtype: str) -> Any:
    return np.searchsorted(edges, x, "right" if right else "left")


def _choose_searchsorted(scope: Scope, x: Value) -> Choices[Call]:
    edges = scope.constant(np.arange((yield scope.dim(1)), dtype=x.dtype))
    return [edges, x], {"right": (yield flag("right")), "dtype": (yield Choice("dtype", _INDICES))}


def _near_edge(site: Site) -> Any:
    """A sequence that is not sorted gives no defined result."""
    (edges, x), reach = site.operands, site.radii[1] + site.radii[0].max()
    crossed = np.searchsorted(edges, x - reach, "left") != np.searchsorted(
        edges, x + reach, "right"
    )
    return (crossed & (reach > 0)) | (edges[1:] < edges[:-1]).any()


declare(
    "searchsorted",
    _searchsorted,
    attrs={"right": Flag(False), "dtype": Text("int32", _INDICES)},
    infer=_infer_searchsorted,
    choices=_choose_searchsorted,
    numerics=Numerics(
        exact=True, trouble=_near_edge, spread=lambda site, lost: lost[0].any() | lost[1]
    ),
    operands=2,
    main=1,
    mixes_dtypes=True,
    any_rank_in_relay=True,
    dtypes=NUMBERS,
    ranks=at_least(1),
    printed=["dtype"],
)
