"""Products, running sums and products, truth over axes, and the standard deviation."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, flag
from relay_gym.graph.ir import FLOATS, NUMBERS, Array, Node, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Int, Text
from relay_gym.graph.operators.numerics import NOISE, UNIT, Numerics, Site, shrinkage
from relay_gym.graph.operators.reduction import declare_reduction
from relay_gym.graph.operators.registry import at_least, declare, support_axis


def _on_floats(site: Site, x: Array) -> Array:
    """The operation on other data, with no overflow of integers."""
    result = site.node.outputs[0]._replace(dtype="float64")
    return site.evaluate(site.node._replace(outputs=(result,)), [x.astype(float)])[0]


def _partial_product_leaves_range(site: Site) -> Any:
    """In some order of the factors it overflows, or underflows and then grows again."""
    size, dtype = np.abs(site.operands[0].astype(float)), site.node.outputs[0].dtype
    most = _on_floats(site, np.maximum(size + site.radii[0], 1))
    if dtype not in FLOATS:
        return dtype.startswith("int") and most > np.iinfo(dtype).max
    least = _on_floats(site, np.where(size > 0, np.minimum(size, 1), 1))
    return (most > site.largest / 2) | (least < 2 * float(np.finfo(dtype).tiny))


_PRODUCT = Numerics(trouble=_partial_product_leaves_range)
declare_reduction("prod", np.prod, NUMBERS, _PRODUCT)


def _any_lost(site: Site, lost: Sequence[Array]) -> Array:
    everywhere = np.broadcast_to(lost[0], site.node.inputs[0].shape)
    return site.evaluate(site.node._replace(op="any"), [everywhere])[0]


_TRUTH = Numerics(exact=True, spread=_any_lost)
declare_reduction("any", np.any, ("bool",), _TRUTH, dtypes=["bool"])
declare_reduction("all", np.all, ("bool",), _TRUTH, dtypes=["bool"])


def _squares_overflow(site: Site) -> Any:
    x = site.operands[0]
    largest = np.max(np.abs(x), where=np.isfinite(x), initial=0)
    return 4 * shrinkage(site.node) * max(largest, 1) ** 2 > site.largest


def _mean_rounds(site: Site, level: float) -> Any:
    """An error of the mean passes whole into a small deviation, whose square may underflow."""
    size = site.evaluate(site.node._replace(op="max"), [np.abs(site.operands[0])])[0]
    return level * size + NOISE * np.sqrt(UNIT[site.node.dtype] * np.finfo(site.node.dtype).tiny)


_DEVIATION = Numerics(trouble=_squares_overflow, floor=_mean_rounds)
declare_reduction("std", np.std, FLOATS, _DEVIATION, dtypes=FLOATS)


def _infer_scan(x: Value, axis: int | None, dtype: str, exclusive: bool) -> TensorType:
    if axis is not None:
        support_axis(axis, len(x.shape))
    return TensorType((x.size,) if axis is None else x.shape, dtype or x.dtype)


def _choose_scan(scope: Scope, x: Value) -> Choices[Call]:
    rank = len(x.shape)
    axis = yield Choice("axis", [*range(-rank, rank), None])
    return [x], {"axis": axis, "exclusive": (yield flag("exclusive"))}


def _scanned(node: Node) -> int:
    x, axis = node.inputs[0], node.attrs["axis"]
    return x.size if axis is None else int(x.shape[axis])


def _scan(name: str, step: np.ufunc, numerics: Numerics) -> None:
    def reference(x: Array, axis: int | None, dtype: str, exclusive: bool) -> Array:
        """With no axis it runs over the flattened tensor. Each term is first cast to `dtype`."""
        rows = x.ravel() if axis is None else np.moveaxis(x, axis, -1)
        if dtype:
            rows = rows.astype(float if dtype in FLOATS else dtype)
        if exclusive:
            rows = np.insert(rows[..., :-1], 0, step.identity, -1)
        return np.moveaxis(step.accumulate(rows, -1), -1, axis or 0)

    declare(
        name,
        reference,
        attrs={"axis": Int(None), "dtype": Text("", ("", *NUMBERS)), "exclusive": Flag(False)},
        infer=_infer_scan,
        choices=_choose_scan,
        ranks=at_least(1),
        generated_for=lambda rank, dtype: dtype != "bool",
        numerics=dataclasses.replace(numerics, terms=_scanned),
        relay_attrs="relay.attrs.ScanopAttrs",
    )


_scan("cumsum", np.add, Numerics(overflowing=True))
_scan("cumprod", np.multiply, _PRODUCT)
