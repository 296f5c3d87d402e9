"""Hide sizes of a generated graph from the compiler."""

from __future__ import annotations

import random

from relay_gym.graph.ir import Graph
from relay_gym.graph.sizes import both_sizes, marked

_ATTEMPTS = 12


def with_unknown_sizes(graph: Graph, most: int, seed: int) -> Graph:
    """The graph with up to `most` symbols, each of which leaves it well-typed at another size.

    Dimensions that are equal often must stay so: a symbol takes all of them, or else only one.
    """
    draw = random.Random(seed).random
    places = [(v.id, axis) for v in graph.inputs for axis, size in enumerate(v.shape) if size > 1]
    for id_, axis in sorted(places, key=lambda place: draw())[:_ATTEMPTS]:
        if len(graph.dims) >= most:
            break
        size = graph.values[id_].shape[axis]
        alike = {(i, a) for i, a in places if graph.values[i].shape[a] == size}
        for chosen in (alike, {(id_, axis)}):
            candidate = _named(graph, chosen, f"n{len(graph.dims)}")
            if len(both_sizes(candidate)[0].dims) > len(graph.dims):
                graph = candidate
                break
    return graph


def _named(graph: Graph, places: set[tuple[int, int]], name: str) -> Graph:
    """A dimension that has a name keeps it."""
    changed = []
    for value in graph.inputs:
        old = enumerate(value.symbols or [""] * len(value.shape))
        changed.append(marked(value, [s or name * ((value.id, a) in places) for a, s in old]))
    return graph.with_values(changed)
