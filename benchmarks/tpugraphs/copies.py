"""Follow layouts through a graph of upstream's format, to see where they must change."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relay_gym.benchmarks.tpugraphs.preprocess import Subgraph, signed_exp
from relay_gym.graph.ir import Array

WIDTHS = (140, 18)
"""Of a layout file whose columns mean what they do upstream."""
LOG_SIZE_LIMIT = 40
"""No tensor is larger. Beyond it, a predicted time would overflow."""
SHAPE = slice(21, 27)
"""The columns of a node that hold its dimensions."""
CONVOLUTION, DOT = 26, 34

_IS_ROOT, _SIZE, _LAYOUT = 0, 28, slice(134, 136)
_OUTPUT, _INPUT, _KERNEL = range(3)
_LEAVES = (24, 63)
_ELEMENTWISE = (1, 2, 17, 20, 25, 27, 32, 37, 50, 52, 54, 57, 58, 59, 60, 66, 81, 83, 94, 95, 96)


class Copies(NamedTuple):
    """As in XLA, an elementwise operator keeps the layout that it gets, and kernels are free.

    A layout is known by its two innermost axes, since upstream's files name no more.
    """

    counts: Array
    """(configurations, nodes, 3): the copies of a node's result that others need, whether the
    node's output differs from its input in layout, and whether its two matrices have one order."""
    inner: Array
    """(configurations, nodes, 3, 2): the two innermost sizes of a node's output, input and kernel.
    Only a configurable node has the last two."""
    sizes: Array
    """(nodes, 3): the elements of those three tensors."""

    @classmethod
    def of(cls, graph: Subgraph, settings: Array) -> Copies:
        """`settings` are (configurations, configurable nodes, 18), in `signed_log`."""
        nodes, set_nodes = np.arange(len(graph.opcodes)), graph.configurable
        shapes = signed_exp(graph.features[:, SHAPE]).clip(0, 2**30)
        written = signed_exp(graph.features[:, _LAYOUT]).clip(0, 5).astype(np.int8)
        consumers, producers = graph.edges[graph.edges[:, 0].argsort(kind="stable")].T
        operand = np.arange(len(consumers)) - consumers.searchsorted(consumers)
        roles = np.where(operand < 2, _INPUT + operand, _OUTPUT)
        tensors = np.tile(nodes[:, None], 3)
        tensors[consumers[operand < 2], roles[operand < 2]] = producers[operand < 2]

        follows = np.isin(graph.opcodes, _ELEMENTWISE) & (shapes == shapes[tensors[:, 1]]).all(1)
        follows[set_nodes] = False
        source = np.where(follows, tensors[:, _INPUT], nodes)
        for _ in range(len(nodes).bit_length()):
            source = source[source]

        chosen = signed_exp(settings.reshape(*settings.shape[:2], 3, 6)[..., :2]).clip(-1, 5)
        axes = np.tile(written[tensors], (len(settings), 1, 1, 1))
        axes[:, set_nodes] = np.where(chosen < 0, axes[:, set_nodes], chosen)
        axes[:, follows] = axes[:, source[follows], :1]
        layouts = axes[..., 0] * 6 + axes[..., 1]

        is_set = np.isin(nodes, set_nodes)
        stored = np.isin(graph.opcodes[producers], _LEAVES) & (roles == _KERNEL) & is_set[consumers]
        as_written = written[:, 0] * 6 + written[:, 1]
        asks = (is_set[consumers] & (operand < 2)) | follows[consumers]
        wanted = np.where(asks, layouts[:, consumers, roles], as_written[producers])
        needed = np.zeros((len(nodes), len(settings)), np.int64)  # A bit for each layout.
        np.bitwise_or.at(needed, producers[~stored], 1 << wanted.T[~stored].astype(np.int64))
        roots = graph.features[:, _IS_ROOT] > 0
        needed[roots] |= 1 << as_written[roots, None].astype(np.int64)
        between = np.bitwise_count(needed.T & ~(1 << layouts[..., _OUTPUT].astype(np.int64)))

        is_dot = is_set & (graph.opcodes == DOT)
        multiplies = is_dot | (is_set & (graph.opcodes == CONVOLUTION))
        within = multiplies & (layouts[..., _OUTPUT] != layouts[..., _INPUT])
        alike = is_dot & (layouts[..., _KERNEL] == layouts[..., _INPUT])
        known = is_set[:, None] | (np.arange(3) == _OUTPUT)
        inner = shapes[tensors[..., None], axes] * known[..., None]
        sizes = np.expm1(graph.features[tensors, _SIZE].clip(0, LOG_SIZE_LIMIT))
        return cls(np.stack([between, within, alike], axis=2), inner, sizes)
