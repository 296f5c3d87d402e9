"""Scaled dot-product attention, on tensors of the shape (batch, sequence, heads, features)."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope
from relay_gym.graph.ir import FLOATS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Real, Text
from relay_gym.graph.operators.numerics import Effort, Numerics, Site
from relay_gym.graph.operators.registry import declare, exactly, require

_MASKS = ("", "TopLeft", "BottomRight")


def visible(queries: int, keys: int, causal_mask: str) -> Array:
    """Which keys each query attends to."""
    offsets = {"": keys, "TopLeft": 0, "BottomRight": abs(keys - queries)}
    return np.tri(queries, keys, offsets[causal_mask], bool)


def score_scale(features: int, attrs: Mapping[str, Any]) -> float:
    return float(features**-0.5 if attrs["scale"] is None else attrs["scale"])


def _infer_attention(q: Value, k: Value, v: Value, *bias: Value, **_: Any) -> TensorType:
    require(len(k.shape) == len(v.shape) == 4, "the keys and values must have rank 4")
    (batch, queries, heads, features), keys = q.shape, k.shape[1]
    require(k.shape == (batch, keys, heads, features), "the keys do not fit the queries")
    require(v.shape[:3] == k.shape[:3], "the values do not fit the keys")
    scores = (batch, heads, queries, keys)
    require(all(b.shape == scores for b in bias), f"the bias must have the shape {scores}")
    return TensorType((*q.shape[:3], v.shape[3]), q.dtype)


def _attention(q: Array, k: Array, v: Array, *bias: Array, **attrs: Any) -> Array:
    scores = q.swapaxes(1, 2) @ k.transpose(0, 2, 3, 1) * score_scale(q.shape[3], attrs) + sum(bias)
    scores = np.where(visible(q.shape[1], k.shape[1], attrs["causal_mask"]), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ v.swapaxes(1, 2)).swapaxes(1, 2)


def _effort(node: Node) -> Effort:
    q, k, v = (value.shape for value in node.inputs[:3])
    scores = q[0] * q[1] * q[2] * k[1]
    return Effort(scores, scores * (q[3] + v[3]))


def _past_the_mask(site: Site, lost: Sequence[Array]) -> Array:
    """For `spread`: a compiler may add the mask to the scores, which hides no NaN."""
    marked = [np.where(mask, np.nan, x) for mask, x in zip(lost, site.operands, strict=True)]
    return np.asarray(np.isnan(_attention(*marked, **{**site.node.attrs, "causal_mask": ""})))


def _choose_attention(scope: Scope, q: Value, biased: bool) -> Choices[Call]:
    batch, queries, heads, features = q.shape
    per_key = batch * heads * max(queries, features)

    def fits(shape: Shape) -> bool:
        alike = shape[:1] + shape[2:] == (batch, heads, features)
        return alike and per_key * shape[1] <= scope.bounds.size

    def new_shape() -> Choices[Shape]:
        return batch, (yield scope.dim(per_key)), heads, features

    k = yield from scope.operand(q.dtype, fits, new_shape)
    operands = [q, k, (yield from scope.weight(k.shape, q.dtype))]
    if biased:
        operands.append((yield from scope.weight((batch, heads, queries, k.shape[1]), q.dtype)))
    scale = yield Choice("scale", (None, 0.5))
    return operands, {"scale": scale, "causal_mask": (yield Choice("mode", _MASKS))}


for _biased in (False, True):
    declare(
        "nn.attention" + "_bias" * _biased,
        _attention,
        attrs={"scale": Real(None), "causal_mask": Text("", _MASKS)},
        infer=_infer_attention,
        choices=functools.partial(_choose_attention, biased=_biased),
        operands=3 + _biased,
        dtypes=FLOATS,
        ranks=exactly(4),
        effort=_effort,
        numerics=Numerics(
            terms=lambda node: sum(node.inputs[1].shape[1::2]),
            approximated=True,
            spread=_past_the_mask,
        ),
    )
