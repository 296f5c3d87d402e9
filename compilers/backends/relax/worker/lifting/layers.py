"""The lifting rules for activations, attention, padding and losses."""

from __future__ import annotations

from typing import Any

import numpy as np

from relay_gym.compilers.backends.relax.worker.lifting.writer import Rule, Writer, twin
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.graph.ir import Value


def _pad(to: Writer, x: Value, pad_width: list[int], pad_value: float, pad_mode: str) -> Value:
    pairs = np.reshape(pad_width, (-1, 2)).tolist()
    if pad_mode != "circular":
        mode = "edge" if pad_mode == "replicate" else pad_mode
        return to("nn.pad", x, pad_value, pad_width=pairs, pad_mode=mode)
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            indices = to.constant(np.arange(-before, x.shape[axis] + after))
            x = to("take", x, indices, axis=axis, mode="wrap")
    return x


def _prelu(to: Writer, x: Value, alpha: Value, axis: int) -> Value:
    axis %= len(x.shape)
    return to("nn.prelu", x, to.broadcast(alpha, [x.shape[axis]]), axis=axis)


def _nll_loss(
    to: Writer, x: Value, targets: Value, *weights: Value, reduction: str, ignore_index: int
) -> Value:
    axis = min(1, len(x.shape) - 1)
    classes = to.constant(np.arange(x.shape[axis]), targets.dtype)
    wanted = to("expand_dims", targets, axis=axis)
    chosen = to("equal", wanted, to.along(classes, [axis], x))
    chosen = to("logical_and", chosen, to("not_equal", to.cast(wanted, "int64"), ignore_index))
    weight = to.along(weights[0], [axis], x) if weights else to.constant(1, x.dtype)
    losses = to("where", chosen, to("negative", to("multiply", x, weight)), 0)
    if reduction == "none":
        return to("sum", losses, axis=[axis])
    if reduction == "sum":
        return to("sum", losses)
    return to("divide", to("sum", losses), to("sum", to("where", chosen, weight, 0)))


def _cross_entropy(to: Writer, x: Value, labels: Value) -> Value:
    total = to("sum", to("multiply", x, labels))
    return to("divide", total, -x.shape[0] if len(x.shape) > 1 else -1)


def _dropout(to: Writer, x: Value, rate: float) -> list[Value]:
    y = to("nn.dropout", x, rate=rate)
    return [y, to("ones_like", x)]


def _attention(to: Writer, *operands: Value, window_size: int | None, **attrs: Any) -> Value:
    if window_size is not None:
        raise Unsupported("a graph cannot hold an attention with a window_size")
    return to("nn.attention_bias" if len(operands) == 4 else "nn.attention", *operands, **attrs)


_SAME_NAME = "batch_flatten gelu gelu_tanh log_softmax relu selu silu softmax softplus".split()  # noqa: SIM905

LAYER_RULES: dict[str, Rule] = {
    **{f"nn.{name}": twin(f"nn.{name}") for name in _SAME_NAME},
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.cross_entropy_with_logits": _cross_entropy,
    "nn.dropout": _dropout,
    "nn.leakyrelu": twin("nn.leaky_relu"),
    "nn.nll_loss": _nll_loss,
    "nn.pad": _pad,
    "nn.prelu": _prelu,
}
