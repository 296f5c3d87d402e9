"""`programs-v0`: whole programs of 3 to 30 operators, generated or from models.

The families of model blocks that `valid` and `test` hold are not in `train`.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from relay_gym.benchmarks.suites.blocks import Weights
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.tracing.terms import Term, apply, call, leaf, to_graph

T = TypeVar("T")
Family = Callable[["Draw"], Term | tuple[Term, ...]]

FAMILIES: dict[str, dict[str, Family]] = {"train": {}, "valid": {}, "test": {}}
_NUMBERS = {"train": range(20), "valid": range(2), "test": range(2)}
_GENERATED = {"train": range(12, 372), "valid": range(6), "test": range(6, 12)}
_IMAGES = (14, 128), (16, 96), (20, 64), (28, 48), (32, 48), (40, 32), (56, 24)


def loaders() -> dict[str, dict[str, Callable[[], Graph]]]:
    """For each split, by name. Families take turns, so that any stretch of it is a mix."""
    found: dict[str, dict[str, Callable[[], Graph]]] = {}
    for split, families in FAMILIES.items():
        numbers = dict.fromkeys(families.values(), _NUMBERS[split]) | {generated: _GENERATED[split]}
        places = {(f, n): i / len(each) for f, each in numbers.items() for i, n in enumerate(each)}
        found[split] = {
            f"{family.__name__.replace('_', '-')}-{n}": functools.partial(_graph, family, n)
            for family, n in sorted(places, key=places.__getitem__)
        }
    return found


def _graph(family: Family, number: int) -> Graph:
    results = family(draw := Draw(zlib.crc32(family.__name__.encode()) + number))
    return to_graph(draw.inputs, results if isinstance(results, tuple) else [results])


class Draw:
    """Sizes, inputs and layers at random. Tokens have their features last, and images are NCHW."""

    def __init__(self, seed: int) -> None:
        self.rng, self.new, self.inputs = (
            np.random.default_rng([seed, 1]),
            Weights(seed),
            list[Term](),
        )

    def pick(self, *options: T) -> T:
        return options[self.rng.integers(len(options))]

    def input(self, *shape: int) -> Term:
        self.inputs.append(Term(shape, "float32", "input", "x", varies=True))
        return self.inputs[-1]

    def tokens(self, *rows: int) -> Term:
        count = self.pick(*rows or (100, 128, 197, 256, 300, 384))
        return self.input(count, self.pick(96, 128, 160, 192, 256))

    def image(self) -> Term:
        side, channels = self.pick(*_IMAGES)
        return self.input(self.pick(1, 1, 2), channels, side, side)

    def weight(self, data: Array) -> Term:
        return leaf("parameter", "w", data)

    def affine(self, size: int) -> tuple[Term, Term]:
        return self.weight(self.new.scale(size)), self.weight(self.new.shift(size))

    def dense(self, x: Term, width: int = 0) -> Term:
        return call("nn.dense", x, self.weight(self.new.matrix(width or x.shape[-1], x.shape[-1])))

    def linear(self, x: Term, width: int = 0) -> Term:
        return self.dense(x, width) + self.weight(self.new.shift(width or x.shape[-1]))

    def conv(self, x: Term, channels: int = 0, side: int = 1, groups: int = 1, **more: int) -> Term:
        shape = channels or x.shape[1], x.shape[1] // groups, *[side] * (x.rank - 2)
        filters, more = self.weight(self.new.matrix(*shape)), {"padding": side // 2} | more
        return call(f"nn.conv{x.rank - 2}d", x, filters, groups=groups, **more)

    def depthwise(self, x: Term, side: int = 3, **more: int) -> Term:
        return self.conv(x, 0, side, x.shape[1], **more)

    def batch_norm(self, x: Term) -> Term:
        return call("nn.batch_norm", x, *self.affine(x.shape[1]), *self.affine(x.shape[1])[::-1])

    def group_norm(self, x: Term) -> Term:
        return call("nn.group_norm", x, *self.affine(x.shape[1]), num_groups=self.pick(4, 8))

    def layer_norm(self, x: Term, axis: int = -1) -> Term:
        return call("nn.layer_norm", x, *self.affine(x.shape[axis]), axis=axis)

    def rms_norm(self, x: Term) -> Term:
        return call("nn.rms_norm", x, self.affine(x.shape[-1])[0])

    def act(self, x: Term) -> Term:
        return call(self.pick("nn.relu", "nn.relu", "nn.gelu", "nn.silu", "tanh"), x)

    def excited(self, x: Term) -> Term:
        """Squeeze and excitation."""
        squeezed = relu(self.conv(over("mean", x, 2, 3), x.shape[1] // 4))
        return x * sigmoid(self.conv(squeezed, x.shape[1]))


relu, sigmoid, tanh, silu, softmax = (
    functools.partial(call, op) for op in ("nn.relu", "sigmoid", "tanh", "nn.silu", "nn.softmax")
)


def over(op: str, x: Term, *axes: int) -> Term:
    return call(op, x, axis=axes, keepdims=True)


def _shaped(x: Term, *shape: int) -> Term:
    return call("reshape", x, newshape=shape)


def _turned(x: Term, *axes: int) -> Term:
    return call("transpose", x, axes=axes or (1, 0))


def _parts(x: Term, count: int, axis: int = -1) -> list[Term]:
    return apply("split", x, indices_or_sections=count, axis=axis)


def _heads(x: Term) -> Term:
    return _turned(_shaped(x, x.shape[0], -1, 32), 1, 0, 2)


def _scores(query: Term, key: Term) -> Term:
    return call("nn.batch_matmul", query, key, transpose_b=True) * math.sqrt(1 / query.shape[-1])


def _attended(scores: Term, value: Term) -> Term:
    return _shaped(_turned(call("matmul", softmax(scores), value), 1, 0, 2), scores.shape[1], -1)


# Generated programs: each step takes the latest tensor, and one before it that has its shape.

_Step = Callable[[Draw, Term, Term], Term]
_ANY: tuple[_Step, ...] = (
    lambda d, x, old: d.act(x) + old,
    lambda d, x, old: old * sigmoid(x),
    lambda d, x, old: d.act(x + d.input(*x.shape)),
    lambda d, x, old: x - over("mean", x, d.pick(1, -1, -2)),
    lambda d, x, old: x / call("sqrt", over("mean", x * x, d.pick(1, -1)) + 0.1),
    lambda d, x, old: (y := d.act(x)) * tanh(over("max", y, d.pick(1, -1))),
)
_FOR_TOKENS: tuple[_Step, ...] = (
    *[lambda d, x, old: d.act(d.linear(x, d.pick(0, 32, 64, 128, 256, 384)))] * 2,
    lambda d, x, old: d.linear(x) + old,
    lambda d, x, old: d.dense(d.dense(x, d.pick(8, 16, 32)), x.shape[-1]) + old,
    lambda d, x, old: silu(d.dense(x)) * d.dense(old),
    lambda d, x, old: d.pick(d.layer_norm, d.rms_norm)(x),
    lambda d, x, old: softmax(x, axis=d.pick(0, 1)) * old,
    lambda d, x, old: call("matmul", softmax(call("nn.dense", x, old) / x.shape[-1]), old),
    lambda d, x, old: call("matmul", x, call("matmul", _turned(tanh(old)), x) / x.shape[0]),
    lambda d, x, old: _turned(x),
)
_FOR_IMAGES: tuple[_Step, ...] = (
    *[lambda d, x, old: d.act(d.batch_norm(d.conv(x, d.pick(0, 32, 64), d.pick(1, 1, 3))))] * 2,
    lambda d, x, old: relu(d.conv(x, 0, d.pick(1, 3)) + old),
    lambda d, x, old: d.act(d.depthwise(x, d.pick(3, 5))),
    lambda d, x, old: d.act(d.pick(d.group_norm, d.batch_norm)(x)),
    lambda d, x, old: d.conv(call("concatenate", x, old, axis=1), x.shape[1]),
    lambda d, x, old: x * sigmoid(d.conv(over("mean", x, 2, 3))),
    lambda d, x, old: call(
        f"nn.{d.pick('max', 'avg')}_pool2d", x, pool_size=3, padding=1, strides=d.pick(1, 2)
    ),
)


def generated(d: Draw) -> tuple[Term, ...]:
    made = [d.pick(d.tokens, d.image)()]
    own = _FOR_TOKENS if made[0].rank == 2 else _FOR_IMAGES
    for step in range(d.pick(3, 4, 5)):
        old = d.pick(*(each for each in made if each.shape == made[-1].shape))
        made.append(d.pick(*own, *_ANY * (step != 1))(d, made[-1], old))
    last = d.pick(made[-1], made[-1], over("mean", made[-1], d.pick(1, -1)))
    return d.pick((last,), (last,), (last, over("max", d.pick(*made[1:-1]), -1)))


def _family(split: str) -> Callable[[Family], None]:
    return lambda family: FAMILIES[split].update({family.__name__: family})


@_family("train")
def feed_forward(d: Draw) -> Term:
    x = d.tokens()
    return x + d.linear(d.act(d.linear(d.layer_norm(x), 4 * x.shape[1])), x.shape[1])


@_family("train")
def self_attention(d: Draw) -> Term:
    query, key, value = map(_heads, _parts(d.linear(x := d.tokens(), 3 * x.shape[1]), 3))
    return d.layer_norm(x + d.linear(_attended(_scores(query, key), value)))


@_family("train")
def masked_attention(d: Draw) -> Term:
    query = d.input(d.pick(4, 6, 8, 12), d.pick(64, 100, 128, 197), d.pick(32, 64))
    key, value, count = d.input(*query.shape), d.input(*query.shape), query.shape[1]
    mask = d.weight(np.triu(np.full((count, count), -1e4, np.float32), 1))
    return _attended(_scores(query, key) + mask, value)


@_family("train")
def lstm_cell(d: Draw) -> tuple[Term, ...]:
    x = d.tokens(32, 48, 64, 128)
    gates = d.linear(x, 4 * x.shape[1]) + d.dense(d.input(*x.shape), 4 * x.shape[1])
    admit, forget, fresh, emit = _parts(gates, 4)
    cell = sigmoid(forget) * d.input(*x.shape) + sigmoid(admit) * tanh(fresh)
    return sigmoid(emit) * tanh(cell), cell


@_family("train")
def token_mixer(d: Draw) -> Term:
    x = d.tokens()
    return x + _turned(d.linear(d.act(d.linear(_turned(d.layer_norm(x)), 128)), x.shape[0]))


@_family("train")
def cross_entropy(d: Draw) -> Term:
    logits = d.linear(d.rms_norm(d.tokens()), d.pick(100, 256, 1000))
    return over("sum", call("nn.log_softmax", logits) * d.input(*logits.shape), 1)


@_family("train")
def radial_basis(d: Draw) -> Term:
    x = d.tokens(256, 384, 512)
    y = d.input(d.pick(128, 256, 500), x.shape[1])
    squares = over("sum", x * x, 1) + _turned(over("sum", y * y, 1))
    return d.dense(call("exp", (call("nn.dense", x, y) * 2 - squares) / x.shape[1]), 16)


@_family("train")
def basic_block(d: Draw) -> Term:
    x = d.image()
    return relu(x + d.batch_norm(d.conv(relu(d.batch_norm(d.conv(x, 0, 3))), 0, 3)))


@_family("train")
def inverted_residual(d: Draw) -> Term:
    wide = d.act(d.batch_norm(d.conv(x := d.image(), d.pick(3, 4, 6) * x.shape[1])))
    return x + d.batch_norm(d.conv(d.act(d.batch_norm(d.depthwise(wide))), x.shape[1]))


@_family("train")
def inception(d: Draw) -> Term:
    pooled = call("nn.max_pool2d", x := d.image(), pool_size=3, padding=1)
    branches = d.conv(x, 32), d.conv(relu(d.conv(x, 16)), 32, 3), d.conv(pooled, 16)
    return call("concatenate", *map(relu, branches), axis=1)


@_family("train")
def decoder(d: Draw) -> Term:
    x = d.image()
    filters = d.weight(d.new.matrix(x.shape[1], 16, 2, 2))
    larger = relu(d.group_norm(call("nn.conv2d_transpose", x, filters, strides=2)))
    return sigmoid(d.conv(larger + d.input(*larger.shape), 8, 3))


@_family("train")
def wavenet(d: Draw) -> tuple[Term, ...]:
    x = d.input(1, d.pick(32, 48, 64), d.pick(500, 1024, 2000))
    value, gate = _parts(d.conv(x, 2 * x.shape[1], 3, dilation=2, padding=2), 2, 1)
    gated = tanh(value) * sigmoid(gate)
    return x + d.conv(gated), d.conv(gated)


@_family("valid")
def gru_cell(d: Draw) -> Term:
    x = d.tokens(32, 64, 128)
    old = d.input(*x.shape)
    (a, b, c), (e, f, g) = (_parts(d.linear(each, 3 * x.shape[1]), 3) for each in (x, old))
    fresh = tanh(c + sigmoid(a + e) * g)
    return fresh + sigmoid(b + f) * (old - fresh)


@_family("valid")
def linear_attention(d: Draw) -> Term:
    x = d.layer_norm(d.tokens())
    query, key = (relu(d.dense(x, 64)) + 0.1 for _ in range(2))
    summary = call("matmul", _turned(key), d.dense(x))
    return call("matmul", query, summary) / call("nn.dense", query, over("sum", key, 0))


@_family("valid")
def additive_attention(d: Draw) -> Term:
    queries, keys = d.dense(d.tokens(32, 49, 64), 64), d.dense(memory := d.tokens(49, 64, 100), 64)
    scores = d.dense(tanh(_shaped(queries, -1, 1, 64) + keys), 1)
    return call("matmul", softmax(_shaped(scores, queries.shape[0], -1)), memory)


@_family("valid")
def dense_layer(d: Draw) -> Term:
    narrow = d.conv(relu(d.batch_norm(x := d.image())), 64)
    grown = call("concatenate", x, d.conv(relu(d.batch_norm(narrow)), 16, 3), axis=1)
    return call("nn.avg_pool2d", d.conv(relu(d.batch_norm(grown)), 32), pool_size=2, strides=2)


@_family("valid")
def efficient_block(d: Draw) -> Term:
    wide = silu(d.batch_norm(d.conv(x := d.image(), 4 * x.shape[1])))
    return x + d.batch_norm(d.conv(d.excited(silu(d.depthwise(wide, 5))), x.shape[1]))


@_family("test")
def gated_feed_forward(d: Draw) -> Term:
    normal, width = d.rms_norm(x := d.tokens()), 3 * x.shape[1]
    return x + d.dense(silu(d.dense(normal, width)) * d.dense(normal, width), x.shape[1])


@_family("test")
def cross_attention(d: Draw) -> Term:
    x, memory = d.tokens(), d.layer_norm(d.tokens(49, 77, 128))
    key, value = (_heads(d.dense(memory, x.shape[1])) for _ in range(2))
    return x + d.linear(_attended(_scores(_heads(d.dense(d.layer_norm(x))), key), value))


@_family("test")
def convnext_block(d: Draw) -> Term:
    pixels = d.layer_norm(_turned(d.depthwise(x := d.image(), 7), 0, 2, 3, 1))
    mixed = d.linear(call("nn.gelu", d.linear(pixels, 4 * x.shape[1])), x.shape[1])
    return x + _turned(mixed * d.affine(x.shape[1])[0], 0, 3, 1, 2)


@_family("test")
def diffusion_block(d: Draw) -> Term:
    inner = d.conv(silu(d.group_norm(x := d.image())), 0, 3)
    step = _shaped(d.linear(silu(d.input(x.shape[0], 128)), x.shape[1]), x.shape[0], -1, 1, 1)
    return x + d.conv(silu(d.group_norm(inner + step)), 0, 3)


@_family("test")
def spatial_attention(d: Draw) -> Term:
    y = d.excited(d.batch_norm(d.conv(x := d.image())))
    summary = call("concatenate", over("mean", y, 1), over("max", y, 1), axis=1)
    return relu(x + y * sigmoid(d.conv(summary, 1, 7)))
