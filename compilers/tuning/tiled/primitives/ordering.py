"""Sorts and searches, which TVM does. It cannot order NaNs, so they get keys that it can."""

from __future__ import annotations

import math

from relay_gym.compilers.tuning.tiled.primitives.writing import Rule, spelled
from relay_gym.graph.ir import Node
from relay_gym.graph.tracing.scalars import where
from relay_gym.graph.tracing.terms import Term, cast, constant, unfolded

_INFINITY = 1e300
"""The key of a float32's infinity. That of a NaN is the real one."""


def _key(x: Term) -> Term:
    return where(x.differs(x), constant(math.inf), cast(x, "float64").at_most(_INFINITY))


def _number(key: Term) -> Term:
    return where(key > _INFINITY, constant(math.nan, "float32"), cast(key, "float32"))


def _by_keys(node: Node, *operands: Term) -> list[Term] | None:
    if operands[0].dtype != "float32":
        return None
    results = unfolded(node.op, *map(_key, operands), **node.attrs)
    return [
        x if x.dtype == y.dtype else _number(x) for x, y in zip(results, node.outputs, strict=True)
    ]


RULES: dict[str, Rule] = dict.fromkeys(
    ["argsort", "searchsorted", "sort", "topk"], spelled(_by_keys)
)
