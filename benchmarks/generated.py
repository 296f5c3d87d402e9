"""The `generator://` datasets: graph N is the same in every process."""

from __future__ import annotations

import functools

from relay_gym.benchmarks.dataset import Dataset, NumberedDataset
from relay_gym.graph.ir import Graph

_DESCRIPTIONS = {
    "constrained": "Well-typed graphs that are steered towards diversity",
    "random": "Well-typed graphs from uniform random choices",
    "graphfuzz": "Well-typed graphs on random topologies",
}


@functools.cache
def datasets() -> list[Dataset]:
    return [
        NumberedDataset(f"generator://{name}-v0", functools.partial(_generate, name), description)
        for name, description in _DESCRIPTIONS.items()
    ]


def _generate(name: str, index: int) -> Graph:
    from relay_gym.graph.generators import generate_graph

    return generate_graph(name, index)
