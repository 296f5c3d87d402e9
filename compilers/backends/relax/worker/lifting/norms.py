"""The lifting rules for the normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.backends.relax.worker.lifting.writer import Rule, Writer, twin
from relay_gym.graph.ir import Value


def _standardized(to: Writer, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    mean = to("mean", x, axis=axes, keepdims=True)
    variance = to("variance", x, mean, axis=axes, keepdims=True)
    return to("divide", to("subtract", x, mean), to("sqrt", to("add", variance, epsilon)))


def _affine(
    to: Writer, x: Value, gamma: Value, beta: Value, axes: Sequence[int], center: bool, scale: bool
) -> Value:
    x = to("multiply", x, to.along(gamma, axes, x)) if scale else x
    return to("add", x, to.along(beta, axes, x)) if center else x


def _batch_norm(
    to: Writer, x: Value, *weights: Value, momentum: float, training: bool, **attrs: Any
) -> list[Value]:
    if not training:
        return to.all("nn.batch_norm", x, *weights, **attrs)
    others = {"axis": [attrs["axis"]], "exclude": True}
    mean = to("mean", x, **others, keepdims=True)
    seen = [to.reshape(mean, weights[2].shape), to("variance", x, mean, **others)]
    running = [
        to("add", to("multiply", old, 1 - momentum), to("multiply", new, momentum))
        for old, new in zip(weights[2:], seen, strict=True)
    ]
    return [to("nn.batch_norm", x, *weights[:2], *seen, **attrs), *running]


def _layer_norm(
    to: Writer, x: Value, *weights: Value, axes: list[int], epsilon: float, **flags: bool
) -> Value:
    if len(axes) == 1:
        return to("nn.layer_norm", x, *weights, axis=axes[0], epsilon=epsilon, **flags)
    gamma, beta = weights
    return _affine(to, _standardized(to, x, axes, epsilon), gamma, beta, axes, **flags)


def _instance_norm(
    to: Writer, x: Value, *weights: Value, channel_axis: int, axes: list[int], **attrs: Any
) -> Value:
    rank = len(x.shape)
    if {axis % rank for axis in axes} == set(range(1, rank)) - {channel_axis % rank}:
        return to("nn.instance_norm", x, *weights, axis=channel_axis, **attrs)
    gamma, beta = weights
    normal = _standardized(to, x, axes, attrs.pop("epsilon"))
    return _affine(to, normal, gamma, beta, [channel_axis], **attrs)


def _group_norm(
    to: Writer, x: Value, *weights: Value, channel_axis: int, axes: list[int], **attrs: Any
) -> Value:
    """Relay's takes in every axis after the channels, and Relax's those that are named."""
    rank = len(x.shape)
    channel, axes = channel_axis % rank, sorted(axis % rank for axis in axes)
    if axes == list(range(channel + 1, rank)):
        return to("nn.group_norm", x, *weights, axis=channel, **attrs)
    order = [*(axis for axis in range(rank) if axis not in (channel, *axes)), channel, *axes]
    y = to("nn.group_norm", to("transpose", x, axes=order), *weights, axis=-1 - len(axes), **attrs)
    return to("transpose", y, axes=np.argsort(order).tolist())


NORM_RULES: dict[str, Rule] = {
    "nn.batch_norm": _batch_norm,
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _instance_norm,
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": twin("nn.rms_norm"),
}
