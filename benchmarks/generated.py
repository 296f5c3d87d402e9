"""The `generator://` datasets: graph N is the same in every process."""

from __future__ import annotations

import functools

from relay_gym.benchmarks.dataset import Dataset, NumberedDataset
from relay_gym.graph.ir import Graph

_DATASETS = {
    "constrained-v0": ("all", "Well-typed graphs that are steered towards diversity"),
    "constrained-v1": ("all-v1", "Graphs of every operator, with repeated work and dead code"),
    "random-v0": ("all", "Well-typed graphs from uniform random choices"),
    "graphfuzz-v0": ("all", "Well-typed graphs on random topologies"),
}


@functools.cache
def datasets() -> list[Dataset]:
    return [
        NumberedDataset(f"generator://{name}", functools.partial(_generate, name, opset), about)
        for name, (opset, about) in _DATASETS.items()
    ]


def _generate(name: str, opset: str, index: int) -> Graph:
    from relay_gym.graph.generators import generate_graph

    return generate_graph(name.partition("-")[0], index, opset)
