"""The pieces that `kernels-v0` is made of, as NumPy-style functions with seeded weights.

Each function here takes the weights and its sizes, and returns a program and its inputs' shapes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.graph.ir import Shape
from relay_gym.graph.tracing import relay

Block = tuple[Callable[..., Any], list[Shape]]

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "": lambda x: x,
    "relu": relay.nn.relu,
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * 0.5 * (1 + relay.erf(x * math.sqrt(0.5))),
}


class Weights:
    """Seeded weights that keep a block's values near 1."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def matrix(self, *shape: int) -> Any:
        return self._rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))

    def scale(self, size: int) -> Any:
        return 0.5 + self._rng.random(size, np.float32)

    def shift(self, size: int) -> Any:
        return 0.1 * self._rng.standard_normal(size, np.float32)


def _batch_norm(new: Weights, channels: int) -> Callable[[Any], Any]:
    gamma, beta, mean, variance = (
        make(channels) for make in (new.scale, new.shift, new.shift, new.scale)
    )
    return lambda x: relay.nn.batch_norm(x, gamma, beta, mean, variance)[0]


def _layer_norm(new: Weights, width: int) -> Callable[[Any], Any]:
    gamma, beta = new.scale(width), new.shift(width)
    return lambda x: relay.nn.layer_norm(x, gamma, beta)


def _linear(new: Weights, inputs: int, outputs: int) -> Callable[[Any], Any]:
    weight, bias = new.matrix(outputs, inputs), new.shift(outputs)
    return lambda x: relay.nn.bias_add(relay.nn.dense(x, weight), bias)


def convolution(
    new: Weights,
    size: int,
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    activation: str = "relu",
    groups: int = 1,
) -> Block:
    """A convolution, a batch norm and an activation."""
    weight = new.matrix(outputs, inputs // groups, kernel, kernel)
    normalize = _batch_norm(new, outputs)

    def program(x: Any) -> Any:
        x = relay.nn.conv2d(x, weight, strides=stride, padding=kernel // 2, groups=groups)
        return _ACTIVATIONS[activation](normalize(x))

    return program, [(1, inputs, size, size)]


def pointwise(new: Weights, size: int, inputs: int, outputs: int) -> Block:
    """In MobileNetV2, a 1x1 convolution has an activation only where it widens."""
    return convolution(new, size, inputs, outputs, 1, activation="relu6" * (outputs > inputs))


def depthwise(new: Weights, size: int, channels: int, stride: int) -> Block:
    return convolution(new, size, channels, channels, 3, stride, "relu6", groups=channels)


def separable(new: Weights, size: int, inputs: int, outputs: int, stride: int) -> Block:
    first, shapes = depthwise(new, size, inputs, stride)
    second, _ = pointwise(new, size // stride, inputs, outputs)
    return lambda x: second(first(x)), shapes


def inverted_residual(new: Weights, size: int, channels: int) -> Block:
    widen, shapes = pointwise(new, size, channels, 6 * channels)
    narrow, _ = separable(new, size, 6 * channels, channels, 1)
    return lambda x: x + narrow(widen(x)), shapes


def residual(new: Weights, size: int, inputs: int, outputs: int) -> Block:
    """The end of ResNet's basic block."""
    convolve, shapes = convolution(new, size, inputs, outputs, 3, activation="")
    return lambda x, skip: relay.nn.relu(convolve(x) + skip), [*shapes, (1, outputs, size, size)]


def norm_and_pool(new: Weights, size: int, channels: int) -> Block:
    """What follows ResNet's first convolution."""
    normalize = _batch_norm(new, channels)

    def program(x: Any) -> Any:
        return relay.nn.max_pool2d(relay.nn.relu(normalize(x)), pool_size=3, strides=2, padding=1)

    return program, [(1, channels, size, size)]


def pool_and_convolve(new: Weights, size: int, inputs: int, outputs: int) -> Block:
    convolve, _ = convolution(new, size // 2, inputs, outputs, 3)
    shapes: list[Shape] = [(1, inputs, size, size)]
    return lambda x: convolve(relay.nn.max_pool2d(x, pool_size=2, strides=2)), shapes


def classifier(new: Weights, size: int, inputs: int, channels: int) -> Block:
    """MobileNetV2's last convolution, its pool and its dense layer."""
    widen, shapes = pointwise(new, size, inputs, channels)
    linear = _linear(new, channels, 1000)
    return lambda x: linear(relay.nn.global_avg_pool2d(widen(x)).reshape(1, channels)), shapes


def dense(new: Weights, rows: int, inputs: int, outputs: int, activation: str = "") -> Block:
    linear = _linear(new, inputs, outputs)
    return lambda x: _ACTIVATIONS[activation](linear(x)), [(rows, inputs)]


def dense_then_norm(new: Weights, rows: int, inputs: int, outputs: int) -> Block:
    """BERT normalises after it has added the skip connection."""
    linear, normalize = _linear(new, inputs, outputs), _layer_norm(new, outputs)
    return lambda x, skip: normalize(linear(x) + skip), [(rows, inputs), (rows, outputs)]


def norm_then_dense(
    new: Weights, rows: int, inputs: int, outputs: int, activation: str = ""
) -> Block:
    """ViT normalises first."""
    linear, normalize = _linear(new, inputs, outputs), _layer_norm(new, inputs)
    return lambda x: _ACTIVATIONS[activation](linear(normalize(x))), [(rows, inputs)]


def attention_weights(new: Weights, heads: int, tokens: int, width: int) -> Block:
    def program(query: Any, key: Any) -> Any:
        return relay.nn.softmax(query @ key.mT / math.sqrt(width))

    return program, [(heads, tokens, width)] * 2


def attention_values(new: Weights, heads: int, tokens: int, width: int) -> Block:
    def program(scores: Any, value: Any) -> Any:
        return relay.nn.softmax(scores) @ value

    return program, [(heads, tokens, tokens), (heads, tokens, width)]


def attention(new: Weights, heads: int, tokens: int, width: int) -> Block:
    weigh, shapes = attention_weights(new, heads, tokens, width)
    return lambda query, key, value: weigh(query, key) @ value, [*shapes, shapes[0]]


def lstm_cell(new: Weights, rows: int, inputs: int, width: int) -> Block:
    from_input, from_hidden = _linear(new, inputs, 4 * width), _linear(new, width, 4 * width)

    def program(x: Any, hidden: Any, cell: Any) -> Any:
        admit, forget, fresh, emit = np.split(from_input(x) + from_hidden(hidden), 4, axis=1)
        cell = relay.sigmoid(forget) * cell + relay.sigmoid(admit) * np.tanh(fresh)
        return relay.sigmoid(emit) * np.tanh(cell), cell

    return program, [(rows, inputs), (rows, width), (rows, width)]
