"""Operators that repeat, stack and reverse tensors."""

from __future__ import annotations

import math

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, axis_of, flag
from relay_gym.graph.ir import Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Int, Ints
from relay_gym.graph.operators.numerics import EXACT
from relay_gym.graph.operators.registry import (
    at_least,
    choose_axis,
    declare,
    normal_axis,
    same_type_along,
    support,
)
from relay_gym.graph.operators.shaping import with_dim


def _infer_tile(x: Value, reps: Shape) -> TensorType:
    support(reps, "reps cannot be empty")
    missing = len(reps) - len(x.shape)
    pairs = zip((1,) * missing + x.shape, (1,) * -missing + reps, strict=True)
    return TensorType(tuple(dim * times for dim, times in pairs), x.dtype)


def _times(scope: Scope, size: int) -> Choice:
    return Choice("scale", range(1, min(3, scope.bounds.size // size) + 1))


def _choose_tile(scope: Scope, x: Value) -> Choices[Call]:
    reps: list[int] = []
    for _ in range((yield Choice("rank", range(1, min(len(x.shape) + 1, scope.bounds.rank) + 1)))):
        reps.append((yield _times(scope, x.size * math.prod(reps))))
    return [x], {"reps": reps}


declare(
    "tile",
    lambda x, reps: np.tile(x, reps),
    attrs={"reps": Ints(least=1)},
    infer=_infer_tile,
    choices=_choose_tile,
    numerics=EXACT,
)


def _infer_repeat(x: Value, repeats: int, axis: int) -> TensorType:
    axis = normal_axis(axis, len(x.shape))
    return TensorType(with_dim(x.shape, axis, x.shape[axis] * repeats), x.dtype)


def _choose_repeat(scope: Scope, x: Value) -> Choices[Call]:
    return [x], {"axis": (yield axis_of(x)), "repeats": (yield _times(scope, x.size))}


declare(
    "repeat",
    lambda x, repeats, axis: x.repeat(repeats, axis),
    attrs={"repeats": Int(least=1), "axis": Int(0)},
    infer=_infer_repeat,
    choices=_choose_repeat,
    printed=["axis"],
    ranks=at_least(1),
    numerics=EXACT,
)


def _infer_stack(*parts: Value, axis: int) -> TensorType:
    shape = parts[0].shape
    support(all(part.shape == shape for part in parts), "the operands must have one shape")
    axis = normal_axis(axis, len(shape) + 1)
    return TensorType((*shape[:axis], len(parts), *shape[axis:]), parts[0].dtype)


def _choose_stack(scope: Scope, x: Value) -> Choices[Call]:
    axis, parts = (yield Choice("axis", range(-len(x.shape) - 1, len(x.shape) + 1))), [x]
    most = min(scope.bounds.variadic, scope.bounds.size // x.size)
    while len(parts) < most and (len(parts) < 2 or (yield flag("more"))):
        parts.append((yield from scope.weight(x.shape, x.dtype)))
    return parts, {"axis": axis}


declare(
    "stack",
    lambda *parts, axis: np.stack(parts, axis),
    attrs={"axis": Int(0)},
    infer=_infer_stack,
    choices=_choose_stack,
    operands=None,
    adds_axis=True,
    numerics=EXACT,
)


declare(
    "reverse",
    lambda x, axis: np.flip(x, axis),
    attrs={"axis": Int(0)},
    infer=same_type_along,
    choices=choose_axis,
    printed=["axis"],
    ranks=at_least(1),
    numerics=EXACT,
)
