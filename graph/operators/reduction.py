"""Operators that reduce along axes, and the softmaxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choices, Scope, flag, subset
from relay_gym.graph.ir import DTYPES, FLOATS, NUMBERS, Array, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Int, Ints
from relay_gym.graph.operators.numerics import EXACT, Numerics, Site, shrinkage
from relay_gym.graph.operators.registry import (
    at_least,
    choose_axis,
    declare,
    normal_axes,
    same_type_along,
    support,
)

REDUCTION_ATTRS = {"axis": Ints(None), "keepdims": Flag(False), "exclude": Flag(False)}


def reduced_axes(rank: int, axis: Shape | None, exclude: bool) -> Shape:
    """The axes that a reduction removes. With no axis named, it removes them all."""
    if not axis:
        return tuple(range(rank))
    named = normal_axes(axis, rank)
    return tuple(index for index in range(rank) if (index in named) != exclude)


def infer_reduction(x: Value, axis: Shape | None, keepdims: bool, exclude: bool) -> TensorType:
    axes = reduced_axes(len(x.shape), axis, exclude)
    dims = [1 if i in axes else dim for i, dim in enumerate(x.shape) if keepdims or i not in axes]
    return TensorType(tuple(dims), x.dtype)


def _choose_reduction(scope: Scope, x: Value) -> Choices[Call]:
    rank = len(x.shape)
    axes = yield from subset(
        "reduced", range(-rank, 0) if (yield flag("negative")) else range(rank)
    )
    exclude = len(axes) < rank and (yield flag("exclude"))
    return [x], {"axis": axes, "keepdims": (yield flag("keepdims")), "exclude": exclude}


def declare_reduction(
    name: str,
    function: Callable[..., Any],
    generated: Sequence[str],
    numerics: Numerics,
    dtypes: Sequence[str] = NUMBERS,
) -> None:
    def reference(x: Array, axis: Shape | None, keepdims: bool, exclude: bool) -> Any:
        return function(x, axis=reduced_axes(x.ndim, axis, exclude), keepdims=keepdims)

    declare(
        name,
        reference,
        attrs=REDUCTION_ATTRS,
        infer=infer_reduction,
        choices=_choose_reduction,
        dtypes=dtypes,
        generated_for=lambda rank, dtype: rank >= 1 and dtype in generated,
        numerics=numerics,
    )


# A sum of booleans is whether any is true.
declare_reduction("sum", np.sum, NUMBERS, Numerics(overflowing=True), DTYPES)
declare_reduction("max", np.max, NUMBERS, EXACT, DTYPES)
declare_reduction("min", np.min, NUMBERS, EXACT, DTYPES)
declare_reduction("mean", np.mean, FLOATS, Numerics(rounds_integers=True))


def _infer_variance(x: Value, mean: Value, unbiased: bool, **attrs: Any) -> TensorType:
    kept = infer_reduction(x, attrs["axis"], True, attrs["exclude"])
    support(mean.type == kept, f"the mean must have the type {kept}")
    return infer_reduction(x, **attrs)


def _variance(
    x: Array, mean: Array, axis: Shape | None, keepdims: bool, exclude: bool, unbiased: bool
) -> Any:
    total = np.sum((x - mean) ** 2, reduced_axes(x.ndim, axis, exclude), keepdims=keepdims)
    return total / (x.size // mean.size - unbiased)


def _choose_variance(scope: Scope, x: Value) -> Choices[Call]:
    _, attrs = yield from _choose_reduction(scope, x)
    kept = infer_reduction(x, attrs["axis"], True, attrs["exclude"])
    mean = yield from scope.weight(*kept)
    return [x, mean], attrs | {"unbiased": mean.size < x.size and (yield flag("unbiased"))}


def _squares_overflow(site: Site) -> Any:
    x, mean = site.operands
    return shrinkage(site.node) * np.nanmax((x - mean) ** 2, initial=0) > site.largest


declare(
    "variance",
    _variance,
    attrs=REDUCTION_ATTRS | {"unbiased": Flag(False)},
    infer=_infer_variance,
    numerics=Numerics(trouble=_squares_overflow),
    choices=_choose_variance,
    generated_for=lambda rank, dtype: rank >= 1,
    operands=2,
    mixes_dtypes=True,
    dtypes=FLOATS,
)


def _softmax(x: Array, axis: int) -> Array:
    result: Array = x - x.max(axis, keepdims=True)
    np.exp(result, out=result)
    result /= result.sum(axis, keepdims=True)
    return result


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


_SOFTMAX: dict[str, Any] = {
    "attrs": {"axis": Int(-1)},
    "infer": same_type_along,
    "choices": choose_axis,
    "dtypes": FLOATS,
    "ranks": at_least(1),
}
_EXPONENTIALS = Numerics(
    terms=lambda node: node.inputs[0].shape[node.attrs["axis"]],
    sums_operands=False,
    infinities=True,
)
declare(
    "nn.softmax",
    _softmax,
    numerics=replace(_EXPONENTIALS, approximated=True),
    **_SOFTMAX,
)
declare(
    "nn.log_softmax",
    _log_softmax,
    numerics=replace(_EXPONENTIALS, floor=lambda site, level: level),
    **_SOFTMAX,
)
