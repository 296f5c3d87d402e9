"""The layers that `kernels-v1` is made of, as graphs with seeded weights."""

from __future__ import annotations

import math
import zlib
from typing import Any

from relay_gym.benchmarks.suites.blocks import Weights
from relay_gym.benchmarks.suites.kernels_v1 import Spec
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Graph, Value


def graph_of(spec: Spec) -> Graph:
    layers = Layers(zlib.crc32(repr(spec).encode()))
    return layers.builder.build([getattr(layers, spec[0])(*spec[1:])])


class Layers:
    """An `image` is its letters, its batch size, its side and its channels."""

    def __init__(self, seed: int) -> None:
        self.builder, self._new = GraphBuilder(), Weights(seed)

    def conv(
        self, image: Spec, outputs: int, kernel: int, stride: int, ending: str, groups: int = 1
    ) -> Value:
        """With a batch norm. `ending` is an activation, "skip" for a residual one, or empty."""
        return self._conv(self._image(image), image[0], outputs, kernel, stride, ending, groups)

    def depthwise(self, image: Spec, kernel: int, stride: int, ending: str) -> Value:
        return self.conv(image, image[3], kernel, stride, ending, groups=image[3])

    def expand(self, image: Spec, outputs: int, kernel: int, stride: int, ending: str) -> Value:
        """The start of an inverted residual block: a 1x1 convolution, and a depthwise one."""
        x = self.conv(image, outputs, 1, 1, ending)
        return self._conv(x, image[0], outputs, kernel, stride, ending, outputs)

    def stem(self, image: Spec, outputs: int, kernel: int, stride: int, window: int) -> Value:
        return self._pool(
            self.conv(image, outputs, kernel, stride, "relu"), image[0], "max", window, 2
        )

    def pool(self, image: Spec, kind: str, window: int, stride: int) -> Value:
        return self._pool(self._image(image), image[0], kind, window, stride)

    def dense(self, rows: int, inputs: int, outputs: int, ending: str) -> Value:
        """`ending` may also be "norm": a residual connection, and then a layer norm."""
        x = self.builder.input("x", (rows, inputs))
        x = self.builder.call("nn.dense", x, self._weight(self._new.matrix(outputs, inputs)))
        x = self.builder.call("nn.bias_add", x, self._weight(self._new.shift(outputs)))
        return self._ended(x, ending)

    def matmul(self, batch: int, rows: int, terms: int, columns: int, transposed: bool) -> Value:
        """Of two inputs."""
        shape = (batch, columns, terms) if transposed else (batch, terms, columns)
        operands = self.builder.input("x", (batch, rows, terms)), self.builder.input("y", shape)
        return self.builder.call("nn.batch_matmul", *operands, transpose_b=transposed)

    def attention(self, heads: int, tokens: int, width: int) -> Value:
        b = self.builder
        query, key, value = (b.input(name, (heads, tokens, width)) for name in "qkv")
        scores = b.call("nn.batch_matmul", query, key, transpose_b=True)
        weights = b.call("nn.softmax", b.call("multiply", scores, b.constant(1 / math.sqrt(width))))
        return b.call("nn.batch_matmul", weights, value, transpose_b=False)

    def rows(self, rows: int, width: int, ending: str) -> Value:
        return self._ended(self.builder.input("x", (rows, width)), ending)

    def _image(self, image: Spec) -> Value:
        letters, batch, side, channels = image
        sizes = {"N": batch, "C": channels, "H": side, "W": side}
        return self.builder.input("x", [sizes[letter] for letter in letters])

    def _weight(self, data: Any) -> Value:
        return self.builder.parameter(f"w{len(self.builder.values)}", data.shape, data=data)

    def _conv(
        self,
        x: Value,
        letters: str,
        outputs: int,
        kernel: int,
        stride: int,
        ending: str,
        groups: int,
    ) -> Value:
        new, axis = self._new, letters.index("C")
        filters = new.matrix(outputs, x.shape[axis] // groups, kernel, kernel)
        order, axes = ("OIHW", (0, 1, 2, 3)) if axis == 1 else ("HWIO", (2, 3, 1, 0))
        attrs = {"strides": stride, "padding": (kernel - 1) // 2, "groups": groups}
        weight = self._weight(filters.transpose(axes))
        x = self.builder.call(
            "nn.conv2d", x, weight, data_layout=letters, kernel_layout=order, **attrs
        )
        vectors = (
            self._weight(make(outputs)) for make in (new.scale, new.shift, new.shift, new.scale)
        )
        return self._ended(self.builder.call("nn.batch_norm", x, *vectors, axis=axis), ending)

    def _pool(self, x: Value, letters: str, kind: str, window: int, stride: int) -> Value:
        attrs = {"pool_size": window, "strides": stride, "padding": (window - 1) // 2}
        return self.builder.call(f"nn.{kind}_pool2d", x, layout=letters, **attrs)

    def _ended(self, x: Value, ending: str) -> Value:
        b = self.builder
        if ending in ("skip", "norm"):
            x = b.call("add", x, b.input("skip", x.shape))
        if ending == "norm":
            vectors = (
                self._weight(make(x.shape[-1])) for make in (self._new.scale, self._new.shift)
            )
            return b.call("nn.layer_norm", x, *vectors)
        return b.call("nn." + ending.replace("skip", "relu"), x) if ending else x
