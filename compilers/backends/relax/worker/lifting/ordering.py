"""The lifting rules for sorts, searches and scans."""

from __future__ import annotations

from typing import Any

from relay_gym.compilers.backends.relax.worker.lifting.writer import Rule, Writer, twin
from relay_gym.graph.ir import Value


def _extreme(op: str) -> Rule:
    """Relax answers in int64, and Relay in int32."""

    def rule(to: Writer, x: Value, axis: int | None, keepdims: bool) -> Value:
        return to.cast(to(op, x, axis=None if axis is None else [axis], keepdims=keepdims), "int64")

    return rule


def _sort(op: str) -> Rule:
    return lambda to, x, descending, **attrs: to(op, x, is_ascend=not descending, **attrs)


def _topk(to: Writer, x: Value, largest: bool, **attrs: Any) -> Value | list[Value]:
    results = to.all("topk", x, is_ascend=not largest, **attrs)
    return results if attrs["ret_type"] == "both" else results[0]


def _bucketize(to: Writer, x: Value, edges: Value, out_int32: bool, right: bool) -> Value:
    return to("searchsorted", edges, x, right=right, dtype="int32" if out_int32 else "int64")


def _median(to: Writer, x: Value, axis: list[int] | None, keepdims: bool) -> Value | list[Value]:
    """The lower of two middles. Along one axis, its position comes too."""
    if not axis:
        middle = to("take", to("sort", to.reshape(x, [x.size])), to.constant((x.size - 1) // 2))
        return to.reshape(middle, [1] * len(x.shape) * keepdims)
    middle = to.constant([(x.shape[axis[0]] - 1) // 2] if keepdims else (x.shape[axis[0]] - 1) // 2)
    ordered = to("sort", x, axis=axis[0]), to("argsort", x, axis=axis[0], dtype="int64")
    return [to("take", each, middle, axis=axis[0]) for each in ordered]


ORDERING_RULES: dict[str, Rule] = {
    "argmax": _extreme("argmax"),
    "argmin": _extreme("argmin"),
    "argsort": _sort("argsort"),
    "bucketize": _bucketize,
    "cumprod": twin("cumprod"),
    "cumsum": twin("cumsum"),
    "median": _median,
    "sort": _sort("sort"),
    "topk": _topk,
}
