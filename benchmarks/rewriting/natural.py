"""Programs as people write them, in NumPy. Each family draws its sizes, and is then traced."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.tracing import EdgeList, relay, trace_unchecked

nn = relay.nn
Example = tuple[Any, ...]
"""A function, and then the shape of each of its inputs."""

FAMILIES: dict[str, dict[str, Callable[[Draw], Example]]] = {"train": {}, "valid": {}, "test": {}}


def natural_graph(split: str, family: str, number: int) -> Graph:
    draw = Draw(np.random.default_rng([zlib.crc32(family.encode()), number]))
    function, *shapes = FAMILIES[split][family](draw)
    return trace_unchecked(function, *(draw.weight(*shape) for shape in shapes))


class Draw:
    """Sizes, weights and layers at random."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def size(self, least: int, most: int) -> int:
        """A power of two, or one and a half times that."""
        sizes = [base << shift for shift in range(12) for base in (2, 3)]
        return int(self.rng.choice([size for size in sizes if least <= size <= most]))

    def weight(self, *shape: int) -> Array:
        taken = math.prod(shape[1:]) if len(shape) == 4 else shape[0]
        return self.rng.standard_normal(shape, np.float32) / math.sqrt(taken)

    def linear(self, taken: int, made: int) -> Callable[[Any], Any]:
        weight, bias = self.weight(taken, made), self.weight(made)
        return lambda x: x @ weight + bias

    def conv(self, taken: int, made: int, side: int = 1) -> Callable[[Any], Any]:
        kernel = self.weight(made, taken, side, side)
        return lambda x: nn.conv2d(x, kernel, padding=side // 2)

    def norm(self, channels: int) -> Callable[[Any], Any]:
        statistics = self.rng.uniform(0.5, 1.5, (4, channels)).astype(np.float32)
        return lambda x: nn.batch_norm(x, *statistics)[0]

    def edges(self) -> EdgeList:
        vertices = self.size(512, 2048)
        ends = self.rng.integers(vertices, size=(2, vertices * self.size(3, 8)))
        return EdgeList(ends[0], ends[1], vertices)


def _family(split: str) -> Callable[[Callable[[Draw], Example]], None]:
    return lambda make: FAMILIES[split].update({make.__name__.replace("_", "-"): make})


def _heads(x: Any, count: int) -> Any:
    return x.reshape(len(x), count, -1).transpose(1, 0, 2)


def _attend(q: Any, k: Any, v: Any) -> Any:
    return nn.softmax(q @ k.mT / math.sqrt(q.shape[-1])) @ v


# Filters, least squares and chains of products


@_family("train")
def chain(d: Draw) -> Example:
    sizes = [d.size(16, 512) for _ in range(6)]
    return lambda a, b, c, e, f: a @ b @ c @ e @ f, *itertools.pairwise(sizes)


@_family("train")
def markov_steps(d: Draw) -> Example:
    states = d.size(128, 384)
    return lambda p, start: p @ p @ p @ start, (states, states), (states, d.size(2, 16))


@_family("train")
def portfolio_risk(d: Draw) -> Example:
    assets, factors = d.size(256, 768), d.size(16, 64)

    def risk(weights: Any, loadings: Any, covariance: Any) -> Any:
        return weights.T @ (loadings @ covariance @ loadings.T) @ weights

    return risk, (assets, d.size(4, 16)), (assets, factors), (factors, factors)


@_family("train")
def low_pass(d: Draw) -> Example:
    side, kept = d.size(128, 384), d.size(16, 64)
    basis = d.weight(side, side)
    return lambda image: (basis @ image @ basis.T)[:kept, :kept], (side, side)


@_family("valid")
def matrix_factorization(d: Draw) -> Example:
    rows, columns, rank = d.size(256, 512), d.size(256, 512), d.size(16, 48)

    def update(v: Any, w: Any, h: Any) -> Any:
        return w * (v @ h.T) / (w @ h @ h.T)

    return update, (rows, columns), (rows, rank), (rank, columns)


@_family("valid")
def kernel_mean(d: Draw) -> Example:
    width = d.size(32, 128)
    return lambda x, y: (x @ y.T).mean(1), (d.size(256, 768), width), (d.size(256, 768), width)


@_family("test")
def kalman_update(d: Draw) -> Example:
    states, seen = d.size(128, 384), d.size(8, 48)
    h = d.weight(seen, states)

    def update(x: Any, p: Any, gain: Any, z: Any) -> Any:
        return x + gain @ (z - h @ x), p - gain @ h @ p

    return update, (states, 1), (states, states), (states, seen), (seen, 1)


@_family("test")
def least_squares(d: Draw) -> Example:
    rows, columns, targets = d.size(256, 1024), d.size(96, 256), d.size(2, 16)

    def step(a: Any, b: Any, x: Any) -> Any:
        return x - 0.1 * (a.T @ a @ x - a.T @ b + 0.01 * x)

    return step, (rows, columns), (rows, targets), (columns, targets)


# Graph networks


@_family("train")
def sage(d: Draw) -> Example:
    edges, taken, made = d.edges(), d.size(128, 256), d.size(16, 48)
    layer = d.linear(2 * taken, made)

    def forward(x: Any) -> Any:
        return nn.relu(layer(np.concatenate([x, edges.mean(edges.source(x)).array], 1)))

    return forward, (edges.vertices, taken)


@_family("train")
def gat(d: Draw) -> Example:
    edges, taken, made = d.edges(), d.size(16, 32), d.size(64, 192)
    weight, left, right = d.weight(taken, made), d.weight(made), d.weight(made)

    def forward(x: Any) -> Any:
        source, destination = edges.source(h := x @ weight), edges.destination(h)
        scores = nn.leaky_relu(source @ left + destination @ right, alpha=0.2)
        return edges.sum(edges.softmax(scores) * source)

    return forward, (edges.vertices, taken)


@_family("valid")
def edge_messages(d: Draw) -> Example:
    edges, width = d.edges(), d.size(48, 128)
    layer = d.linear(2 * width, width)

    def forward(x: Any) -> Any:
        ends = np.concatenate([edges.source(x), edges.destination(x)], 1)
        return edges.sum(nn.relu(layer(ends)))

    return forward, (edges.vertices, width)


@_family("test")
def gcn(d: Draw) -> Example:
    edges, taken, hidden = d.edges(), d.size(16, 64), d.size(96, 256)
    first, second = d.weight(taken, hidden), d.weight(hidden, d.size(8, 32))
    norm = edges.in_degrees.clip(1).astype(np.float32) ** -0.5

    def layer(x: Any, weight: Array) -> Any:
        return edges.sum(edges.source(x @ weight) * edges.source(norm)) * edges.destination(norm)

    return lambda x: layer(nn.relu(layer(x, first).array), second), (edges.vertices, taken)


# Adapters and attention


@_family("train")
def mlp(d: Draw) -> Example:
    width = d.size(128, 256)
    first, second = d.linear(width, 4 * width), d.linear(4 * width, width)
    return lambda x: x + second(nn.relu(first(x))), (d.size(32, 128), width)


@_family("train")
def lora(d: Draw) -> Example:
    width, rank = d.size(128, 512), d.size(8, 64)
    layer, down, up = d.linear(width, width), d.weight(width, rank), d.weight(rank, width)
    return lambda x: layer(x) + x @ down @ up * (16 / rank), (d.size(32, 256), width)


@_family("train")
def last_token(d: Draw) -> Example:
    width = d.size(96, 256)
    layer, head = d.linear(width, width), d.linear(width, d.size(512, 2048))
    return lambda x: head(x + nn.relu(layer(x)))[-1], (d.size(16, 96), width)


@_family("train")
def class_attention(d: Draw) -> Example:
    width = d.size(96, 256)
    q, k, v, out = (d.linear(width, width) for _ in range(4))
    return lambda x: out(_attend(q(x), k(x), v(x)))[0], (d.size(64, 256), width)


@_family("valid")
def swapped_adapter(d: Draw) -> Example:
    width, rank = d.size(256, 768), d.size(8, 32)
    weight = d.weight(width, width)
    shapes = (d.size(4, 32), width), (width, rank), (rank, width)
    return lambda x, down, up: x @ (weight + 0.5 * down @ up), *shapes


@_family("valid")
def latent_attention(d: Draw) -> Example:
    heads, latent, width = d.size(4, 8), d.size(64, 128), d.size(32, 64)
    keys, values = d.weight(heads, latent, width), d.weight(heads, latent, width)
    shapes = (heads, 1, width), (d.size(256, 1024), latent)
    return lambda query, cache: _attend(query, cache @ keys, cache @ values), *shapes


@_family("test")
def linear_attention(d: Draw) -> Example:
    heads = d.size(2, 4)
    layers = [d.linear(32 * heads, 32 * heads) for _ in range(3)]

    def forward(x: Any) -> Any:
        q, k, v = (_heads(layer(x), heads) for layer in layers)
        scores = (nn.relu(q) + 1) @ (nn.relu(k) + 1).mT
        return scores @ v / scores.sum(-1, keepdims=True)

    return forward, (d.size(256, 768), 32 * heads)


@_family("test")
def pooled_tokens(d: Draw) -> Example:
    width = d.size(96, 256)
    layer, projection = d.linear(width, width), d.linear(width, d.size(256, 768))
    shape = d.size(2, 4), d.size(48, 128), width
    return lambda x: projection(np.tanh(layer(x))).mean(1), shape


# Convolutions


@_family("train")
def transition(d: Draw) -> Example:
    channels, side = d.size(64, 256), d.size(16, 32)
    norm, conv = d.norm(channels), d.conv(channels, channels // 2)

    def forward(x: Any) -> Any:
        return nn.avg_pool2d(conv(nn.relu(norm(x))), pool_size=2, strides=2)

    return forward, (1, channels, side, side)


@_family("train")
def inception(d: Draw) -> Example:
    channels, side = d.size(64, 192), d.size(12, 24)
    widths = [d.size(16, 64) for _ in range(3)]
    branches = [(d.conv(channels, width), d.norm(width)) for width in widths]

    def forward(x: Any) -> Any:
        return np.concatenate([nn.relu(norm(conv(x))) for conv, norm in branches], 1)

    return forward, (1, channels, side, side)


@_family("valid")
def decoder(d: Draw) -> Example:
    channels, side = d.size(64, 192), d.size(12, 24)
    conv, norm = d.conv(channels, channels // 2), d.norm(channels // 2)

    def forward(x: Any) -> Any:
        return nn.relu(norm(conv(nn.upsampling(x, scale_h=2, scale_w=2))))

    return forward, (1, channels, side, side)


@_family("test")
def repvgg(d: Draw) -> Example:
    channels, side = d.size(32, 96), d.size(16, 32)
    wide, narrow = d.conv(channels, channels, 3), d.conv(channels, channels)
    a, b, c = (d.norm(channels) for _ in range(3))
    return lambda x: nn.relu(a(wide(x)) + b(narrow(x)) + c(x)), (1, channels, side, side)


@_family("test")
def conv_classifier(d: Draw) -> Example:
    channels, classes, side = d.size(64, 256), d.size(96, 512), d.size(8, 16)
    conv, norm = d.conv(channels, classes), d.norm(classes)
    return lambda x: nn.global_avg_pool2d(norm(conv(nn.relu(x)))), (1, channels, side, side)
