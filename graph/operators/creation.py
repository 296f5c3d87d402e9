"""Operators that make a tensor from its type alone, and the mask of a triangle."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, flag
from relay_gym.graph.ir import DTYPES, FLOATS, INTEGERS, NUMBERS, Array, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Int, Ints, Real, Text
from relay_gym.graph.operators.elementwise import CAST, numbers_only
from relay_gym.graph.operators.numerics import EXACT, Numerics, Site
from relay_gym.graph.operators.registry import at_least, declare, require, same_type, support

_SHAPE = Ints(least=1)
_UNREAD = Numerics(exact=True, spread=lambda site, lost: False)


def _choose_type(scope: Scope, x: Value) -> Choices[Call]:
    yield from ()
    return [], {"shape": x.shape, "dtype": x.dtype}


def _filled(name: str, function: Callable[..., Array]) -> None:
    declare(
        name,
        lambda shape, dtype: function(shape),
        attrs={"shape": _SHAPE, "dtype": Text(options=DTYPES)},
        infer=TensorType,
        choices=_choose_type,
        operands=0,
        numerics=EXACT,
    )
    declare(f"{name}_like", lambda x: function(x.shape), numerics=_UNREAD)


_filled("zeros", np.zeros)
_filled("ones", np.ones)


def _choose_full(scope: Scope, x: Value) -> Choices[Call]:
    return [(yield from scope.weight((), x.dtype))], {"shape": x.shape, "dtype": x.dtype}


def _infer_full(fill: Value, shape: Shape, dtype: str) -> TensorType:
    require(fill.shape == (), "the fill value must be a scalar")
    return TensorType(shape, dtype or fill.dtype)


declare(
    "full",
    lambda fill, shape, dtype: np.full(shape, fill),
    attrs={"shape": _SHAPE, "dtype": Text("", ("", *DTYPES))},
    infer=_infer_full,
    choices=_choose_full,
    numerics=CAST,
)


def _choose_full_like(scope: Scope, x: Value) -> Choices[Call]:
    return [x, (yield from scope.weight((), x.dtype))], {}


def _as_full(site: Site) -> Site:
    node = site.node._replace(inputs=site.node.inputs[1:])
    return Site(node, site.operands[1:], site.radii[1:], site.evaluate)


declare(
    "full_like",
    lambda x, fill: np.full(x.shape, fill),
    infer=lambda x, fill: _infer_full(fill, x.shape, x.dtype),
    choices=_choose_full_like,
    operands=2,
    mixes_dtypes=True,
    numerics=Numerics(
        trouble=lambda site: CAST.trouble and CAST.trouble(_as_full(site)),
        spread=lambda site, lost: lost[1],
    ),
)


def arange_bounds(start: float, stop: float, step: float, dtype: str) -> list[Any]:
    """The three as Relay holds them, in the result's type."""
    limits: Any = np.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype)
    for bound in (start, stop, step):
        fits = float(limits.min) <= bound <= float(limits.max)
        support(fits and (dtype in FLOATS or bound % 1 == 0), f"{bound} is no {dtype}")
    return [np.array(bound, dtype).item() for bound in (start, stop, step)]


def _infer_arange(**attrs: Any) -> TensorType:
    start, stop, step = arange_bounds(**attrs)
    support(step != 0, "the step cannot be 0")
    support(abs((stop - start) / step) < 1 << 31, "the range is too long")
    return TensorType((math.ceil((stop - start) / step),), attrs["dtype"])


def _arange(**attrs: Any) -> Array:
    start, _, step = arange_bounds(**attrs)
    return np.asarray(start + step * np.arange(*_infer_arange(**attrs).shape))


def _choose_arange(scope: Scope, x: Value) -> Choices[Call]:
    """As long as the last axis of `x`, so that the two can be combined."""
    steps = [1, 2, *[-1, 0.5] * (x.dtype in FLOATS)]  # Relax miscounts descending integers.
    start, step = (yield Choice("begin", (0, 1))), (yield Choice("stride", steps))
    count = min(x.shape[-1], 60)  # The range must fit the narrowest type.
    return [], {"start": start, "stop": start + count * step, "step": step, "dtype": x.dtype}


def _arange_rounds(site: Site, level: float) -> float:
    return float(level * max(abs(site.node.attrs[end]) for end in ("start", "stop")))


declare(
    "arange",
    _arange,
    attrs={
        "start": Real(0.0),
        "stop": Real(),
        "step": Real(1.0),
        "dtype": Text("float32", NUMBERS),
    },
    infer=_infer_arange,
    choices=_choose_arange,
    operands=0,
    dtypes=NUMBERS,
    ranks=at_least(1),
    numerics=Numerics(terms=lambda node: 1, floor=_arange_rounds),
    printed=["dtype"],
    scalars=["start", "stop", "step"],
)


def _choose_diagonal(rows: int, columns: int) -> Choice:
    return Choice("diagonal", range(max(-rows, -2), min(columns, 2) + 1))


def _choose_eye(scope: Scope, x: Value) -> Choices[Call]:
    n, m = x.shape[-2:]
    return [], {"n": n, "m": m, "k": (yield _choose_diagonal(n, m)), "dtype": x.dtype}


declare(
    "eye",
    lambda n, m, k, dtype: np.eye(n, m, k),
    attrs={"n": Int(least=1), "m": Int(least=1), "k": Int(0), "dtype": Text("float32", DTYPES)},
    infer=lambda n, m, k, dtype: TensorType((n, m), dtype),
    choices=_choose_eye,
    operands=0,
    ranks=at_least(2),
    generated_for=numbers_only,
    numerics=EXACT,
)


def _infer_trilu(x: Value, k: Value, upper: bool) -> TensorType:
    support(k.shape == () and k.dtype in INTEGERS, "k must be an integer scalar")
    return same_type(x)


def _trilu(x: Array, k: Array, upper: bool) -> Array:
    rows, columns = np.arange(x.shape[-2])[:, None], np.arange(x.shape[-1])
    return np.where(columns - rows >= k if upper else columns - rows <= k, x, np.zeros_like(x))


def _choose_trilu(scope: Scope, x: Value) -> Choices[Call]:
    k = scope.constant(np.array((yield _choose_diagonal(*x.shape[-2:])), "int32"))
    return [x, k], {"upper": (yield flag("upper"))}


declare(
    "trilu",
    _trilu,
    attrs={"upper": Flag(True)},
    infer=_infer_trilu,
    choices=_choose_trilu,
    operands=2,
    ranks=at_least(2),
    mixes_dtypes=True,
    numerics=Numerics(
        exact=True, indices=[1], spread=lambda site, lost: True if lost[1].any() else None
    ),
    relay_attrs="relay.attrs.TriluAttrs",
)
