"""What a model needs of a graph: scaled features, the part that matters, and segments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.benchmarks.tpugraphs.measurements import Measurements
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.graph.ir import Array

SEGMENT_NODES = 1000
"""The default threshold of a segment's size."""


def signed_log(values: ArrayLike) -> Array:
    """sign(x) log(1 + |x|) in float32: features range from -1 to a billion."""
    floats = np.asarray(values, np.float32)
    scaled: Array = np.copysign(np.log(1 + np.abs(floats)), floats)  # `log1p` is not vectorised.
    return scaled


def signed_exp(logs: Array) -> Array:
    """The whole numbers of which `signed_log` gave these."""
    values: Array = np.rint(np.copysign(np.expm1(np.abs(logs)), logs))
    return values


class Scaler(NamedTuple):
    """Standardises columns. One that was constant when fitted is only shifted."""

    mean: Array
    deviation: Array

    @classmethod
    def fit(cls, tables: Iterable[Array]) -> Scaler:
        """The statistics of all rows of the tables, which are read one at a time."""
        count, mean, squares = 0, np.zeros(1), np.zeros(1)
        for table in tables:
            if count and table.shape[1] != len(mean):
                raise UsageError(f"node features are both {len(mean)} and {table.shape[1]} wide")
            rows = len(table)
            shift = table.mean(0, dtype=np.float64) - mean
            squares = squares + rows * table.var(0, dtype=np.float64)
            squares += shift**2 * rows * count / (count + rows)
            count += rows
            mean = mean + shift * rows / count
        if not count:
            raise UsageError("standardising needs a train split, and there is none")
        deviation = np.sqrt(squares / count)
        return cls(mean, np.where(deviation > 1e-6 * np.maximum(1, np.abs(mean)), deviation, 1.0))

    def __call__(self, table: Array) -> Array:
        if table.shape[1] != len(self.mean):
            raise UsageError(f"node features are both {len(self.mean)} and {table.shape[1]} wide")
        scaled: Array = ((table - self.mean) / self.deviation).astype(np.float32)
        return scaled


def segment_bounds(nodes: int, threshold: int = SEGMENT_NODES) -> Array:
    """The boundaries of contiguous segments, from 0 to `nodes`. None is over the threshold."""
    parts = nodes // whole_number("threshold", threshold, 1) + 1
    return np.append(np.arange(0, nodes, nodes // parts + 1), nodes)


class SegmentIndex:
    """Numbers every (graph, configuration, segment) of some graphs, from 0 and without gaps."""

    def __init__(self, graphs: Iterable[Measurements], threshold: int = SEGMENT_NODES) -> None:
        sizes = [(g.num_configs, len(segment_bounds(g.num_nodes, threshold)) - 1) for g in graphs]
        self._sizes = sizes
        self.offsets: Sequence[int] = np.cumsum([0, *(c * s for c, s in sizes)]).tolist()
        """Each graph's first number, and last the count of all."""

    def __len__(self) -> int:
        return self.offsets[-1]

    def __call__(self, graph: int, config: int, segment: int) -> int:
        graph = whole_number("graph", graph, 0, len(self._sizes) - 1)
        configs, segments = self._sizes[graph]
        config = whole_number("config", config, 0, configs - 1)
        segment = whole_number("segment", segment, 0, segments - 1)
        return self.offsets[graph] + config * segments + segment


class Subgraph(NamedTuple):
    """Some nodes of a graph, numbered anew, and the edges among them."""

    features: Array
    """In `signed_log`."""
    opcodes: Array
    edges: Array
    configurable: Array
    """The nodes that have settings."""
    columns: Array
    """For each of those, the `nodes` index under which `Measurements.configs` has its settings."""


def settable_nodes(graph: Measurements) -> tuple[Array, Array]:
    """The nodes that a configuration sets, and their columns. A tile size sets every node."""
    if graph.kind == "tile":
        return np.arange(graph.num_nodes), np.zeros(graph.num_nodes, np.int64)
    return graph.configurable, np.arange(len(graph.configurable))


def with_neighbours(graph: Measurements, nodes: Array) -> Array:
    """`nodes` with their producers and consumers, in order."""
    kept = np.zeros(graph.num_nodes, bool)
    kept[nodes] = True
    kept[graph.edges[kept[graph.edges[:, 0]] | kept[graph.edges[:, 1]]]] = True
    return np.flatnonzero(kept)


def subgraph(graph: Measurements, nodes: Array, settable: Array | slice = slice(None)) -> Subgraph:
    """The part with these nodes. `settable` keeps only some of the `settable_nodes` as such."""
    number = np.full(graph.num_nodes, -1)
    number[nodes] = np.arange(len(nodes))
    edges = number[graph.edges]
    configurable, columns = (array[settable] for array in settable_nodes(graph))
    inside = number[configurable] >= 0
    return Subgraph(
        signed_log(graph.node_features[nodes]),
        graph.opcodes[nodes],
        edges[(edges[:, 0] >= 0) & (edges[:, 1] >= 0)],
        number[configurable[inside]],
        columns[inside],
    )


def pruned_segments(
    graph: Measurements, threshold: int = SEGMENT_NODES, hops: int = 1
) -> list[Array]:
    """The configurable nodes and those within `hops` edges of them, cut into segments."""
    nodes = settable_nodes(graph)[0]
    for _ in range(hops):
        nodes = with_neighbours(graph, nodes)
    return np.split(nodes, segment_bounds(len(nodes), threshold)[1:-1])
