"""Seeded networks of twelve families, small enough to run in under a millisecond."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from relay_gym.core.errors import unknown, whole_number
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Graph, Value

_SIDES = (8, 12, 16)
_CHANNELS = (4, 8, 12, 16, 24)
_ROWS = (12, 24, 32, 56)
_UNITS = (20, 32, 64, 72, 96, 160)


class _Net:
    """A builder of layers that draws their sizes."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.builder, self._rng = GraphBuilder(), rng
        self.call = self.builder.call

    def pick(self, options: Sequence[int]) -> int:
        return int(self._rng.choice(options))

    def times(self, least: int, most: int) -> range:
        return range(self._rng.integers(least, most + 1))

    def image(self, sides: Sequence[int] = _SIDES) -> Value:
        side = self.pick(sides)
        return self.builder.input("x", (1, side, side, self.pick(_CHANNELS)))

    def rows(self) -> Value:
        return self.builder.input("x", (self.pick(_ROWS), self.pick(_UNITS)))

    def conv(self, x: Value, size: int, channels: int = 0, **attrs: Any) -> Value:
        shape = (size, size, x.shape[3] // attrs.get("groups", 1), channels or self.pick(_CHANNELS))
        attrs |= {"data_layout": "NHWC", "kernel_layout": "HWIO", "padding": [size // 2] * 4}
        return self.call("nn.conv2d", x, self._weight(shape), **attrs)

    def dense(self, x: Value, units: int = 0) -> Value:
        return self.call("nn.dense", x, self._weight((units or self.pick(_UNITS), x.shape[1])))

    def relu(self, x: Value) -> Value:
        return self.call("nn.relu", x)

    def gate(self, x: Value) -> Value:
        return self.call("clip", x, a_min=0.0, a_max=1.0)

    def halve(self, x: Value) -> Value:
        return self.call("nn.max_pool2d", x, pool_size=(2, 2), strides=(2, 2), layout="NHWC")

    def join(self, *parts: Value) -> Value:
        return self.call("concatenate", *parts, axis=3)

    def feed_forward(self, x: Value) -> Value:
        return self.dense(self.relu(self.dense(x)), x.shape[1])

    def _weight(self, shape: Sequence[int]) -> Value:
        return self.builder.parameter(f"w{len(self.builder.values)}", shape)


def _plain(net: _Net) -> None:
    x = net.image()
    for _ in net.times(5, 8):
        x = net.relu(net.conv(x, net.pick((1, 3, 3))))
        if x.shape[1] > 8 and net.pick((0, 0, 1)):
            x = net.halve(x)


def _residual(net: _Net) -> None:
    x = net.image()
    for _ in net.times(3, 4):
        if x.shape[1] > 8 and net.pick((0, 1)):
            x = net.conv(x, 1, strides=(2, 2))
        x = net.relu(net.call("add", net.conv(net.relu(net.conv(x, 3)), 3, x.shape[3]), x))


def _inception(net: _Net) -> None:
    x = net.image(_SIDES[:2])
    for _ in net.times(1, 2):
        width = net.pick((4, 8))
        towers = [net.conv(net.relu(net.conv(x, 1, width)), size, width) for size in (3, 5)]
        x = net.relu(net.conv(net.join(net.conv(x, 1, width), *towers), 1))


def _separable(net: _Net) -> None:
    x = net.conv(net.image(), 3)
    for _ in net.times(3, 4):
        y = net.gate(net.conv(x, 1))
        y = net.conv(net.conv(y, 3, y.shape[3], groups=y.shape[3]), 1)
        x = net.call("add", y, x) if y.shape == x.shape else y


def _bottleneck(net: _Net) -> None:
    x = net.conv(net.image(), 1, net.pick((16, 24)))
    for _ in net.times(2, 3):
        width = net.pick((4, 8, 12))
        y = net.relu(net.conv(net.relu(net.conv(x, 1, width)), 3, width))
        x = net.relu(net.call("add", net.conv(y, 1, x.shape[3]), x))


def _densenet(net: _Net) -> None:
    growth = net.pick((4, 8))
    x = net.conv(net.image(), 3, 8)
    for _ in net.times(3, 4):
        x = net.join(x, net.conv(net.relu(net.conv(net.relu(x), 1)), 3, growth))
    net.conv(x, 1)


def _unet(net: _Net) -> None:
    def level(x: Value, depth: int) -> Value:
        x = net.relu(net.conv(x, 3, net.pick((4, 8, 12))))
        if not depth:
            return net.relu(net.conv(x, 3))
        below = net.conv(level(net.halve(x), depth - 1), 1, x.shape[3])
        below = net.call("nn.upsampling", below, scale_h=2.0, scale_w=2.0, layout="NHWC")
        return net.relu(net.conv(net.join(x, below), 3))

    net.conv(level(net.image(_SIDES[1:]), net.pick((1, 2))), 1)


def _perceptron(net: _Net) -> None:
    x = net.rows()
    for _ in net.times(6, 10):
        x = net.relu(net.dense(x))


def _gated(net: _Net) -> None:
    x = net.rows()
    for _ in net.times(2, 4):
        y = net.dense(x)
        y = net.call("multiply", y, net.gate(net.dense(x, y.shape[1])))
        x = net.call("add", x, net.dense(y, x.shape[1]))


def _attention(net: _Net) -> None:
    x = net.rows()
    for _ in net.times(1, 2):
        width = net.pick(_UNITS)
        query, key, value = (net.dense(x, width) for _ in range(3))
        weights = net.call("nn.softmax", net.call("nn.dense", query, key))
        mixed = net.call("nn.dense", weights, net.call("transpose", value))
        x = net.call("add", x, net.dense(mixed, x.shape[1]))
        x = net.call("add", x, net.feed_forward(x))


def _recurrent(net: _Net) -> None:
    x = net.rows()
    state = net.dense(x)
    for _ in net.times(2, 3):
        gate, news = (
            net.call("add", net.dense(x, state.shape[1]), net.dense(state, state.shape[1]))
            for _ in range(2)
        )
        step = net.call("multiply", net.gate(gate), net.call("subtract", net.relu(news), state))
        state = net.call("add", state, step)


def _mixer(net: _Net) -> None:
    x = net.rows()
    for _ in net.times(2, 3):
        across = net.feed_forward(net.call("transpose", x))
        x = net.call("add", x, net.call("transpose", across))
        x = net.call("add", x, net.feed_forward(x))


_SPLITS: dict[str, tuple[Callable[[_Net], None], ...]] = {
    "train": (_plain, _residual, _inception, _separable, _perceptron, _gated, _attention),
    "valid": (_bottleneck, _recurrent),
    "test": (_densenet, _unet, _mixer),
}
_BUILDERS = {build.__name__[1:]: build for builders in _SPLITS.values() for build in builders}

FAMILIES = {build.__name__[1:]: split for split, each in _SPLITS.items() for build in each}
"""The one split in which each family occurs."""


def family_network(family: str, number: int) -> Graph:
    """A family's network of that number. Its depth and sizes are drawn."""
    if family not in FAMILIES:
        raise unknown("family", family, FAMILIES)
    seed = [zlib.crc32(family.encode()), whole_number("number", number, 0)]
    net = _Net(np.random.default_rng(seed))
    _BUILDERS[family](net)
    return net.builder.build()


def small_network(number: int) -> Graph:
    """A seeded network of three to six layers, as in `layout-cpu-shipped`.

    Three in four are convolutional, some with shortcuts. The others are perceptrons.
    """
    net = _Net(rng := np.random.default_rng([whole_number("number", number, 0), 0x1A70]))
    convolutional, side = rng.random() < 0.75, net.pick((12, 16, 28, 40))
    if convolutional:
        x = net.builder.input("x", (1, side, side, net.pick((3, 8, 16, 32))))
    else:
        x = net.builder.input("x", rng.choice([16, 64, 160], 2))
    for _ in net.times(3, 6):
        if convolutional:
            size, stride = net.pick((1, 3, 3)), 2 if x.shape[1] > 8 and rng.random() < 0.25 else 1
            y = net.conv(x, size, net.pick((8, 16, 32, 64)), strides=(stride, stride))
        else:
            y = net.dense(x, net.pick((32, 96, 192, 384)))
        x = net.relu(net.call("add", y, x) if y.shape == x.shape else y)
    return net.builder.build()


def family_networks(count: int) -> Iterator[tuple[str, Graph]]:
    """`count` distinct networks, of each family in turn, with names such as `test/unet007`."""
    seen: set[Graph] = set()
    for number in itertools.count():
        for family, split in FAMILIES.items():
            if len(seen) == count:
                return
            if (graph := family_network(family, number)) not in seen:
                seen.add(graph)
                yield f"{split}/{family}{number:03}", graph
