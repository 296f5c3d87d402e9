"""Keep a program's unknown sizes unknown in its graph, wherever the graph can.

Lifting works with numbers. A size stays unknown if the program, lifted again at other sizes,
gives the same graph. Otherwise the graph has baked it in, and holds for that one size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from relay_gym.core.errors import Error
from relay_gym.graph.ir import Attrs, Graph, Node
from relay_gym.graph.sizes import MAX_SYMBOLS, marked, resized, static

Sizes = Mapping[str, int]
Symbols = Mapping[str, Sequence[str]]
"""For an input: the name of each unknown dimension, and "" for each of the others."""

_MOST_TRIED_ALONE = 4
_FAR = 1 << 12


def with_unknown_sizes(lifted: Callable[[Sizes], Graph], sizes: Sizes, symbols: Symbols) -> Graph:
    """`lifted(sizes)`, with as many of the symbols as it can keep."""
    graph = lifted(sizes)

    def at(moved: Sizes) -> Graph | None:
        with contextlib.suppress(Exception):  # The program need not be valid at other sizes.
            return lifted({**sizes, **moved})
        return None

    def keeping(names: Collection[str]) -> Graph | None:
        if not 0 < len(names) <= MAX_SYMBOLS:
            return None
        moved = {name: sizes[name] * factor for factor, name in enumerate(names, 2)}
        if not (other := at(moved)) or not (found := _common(graph, other, moved, symbols)):
            return None
        # Small multiples hide what depends on a remainder, as padding does, or on a threshold.
        for factor, step in ((1, 1), (_FAR, 0)):
            further = {name: size * factor + step for name, size in moved.items()}
            if (third := at(further)) and _common(graph, third, further, symbols) != found:
                return None
        return found

    found = keeping(sizes)
    if found is None and 1 < len(sizes) <= _MOST_TRIED_ALONE:
        found = keeping([name for name in sizes if keeping([name])])
    return found or graph


def _common(graph: Graph, other: Graph, moved: Sizes, symbols: Symbols) -> Graph | None:
    """The graph that is `graph` as it stands and `other` at the moved sizes, if there is one."""
    if len(graph.nodes) != len(other.nodes):
        return None
    pairs = [_alike(*pair) for pair in zip(graph.nodes, other.nodes, strict=True)]
    graph, other = (
        replace(each, nodes=tuple(pair[side] for pair in pairs))
        for side, each in enumerate((graph, other))
    )
    graph = graph.with_values(
        marked(value, [name * (name in moved) for name in symbols.get(value.name, ())])
        for value in graph.inputs
    )
    with contextlib.suppress(Error):
        return graph if static(resized(graph, moved)) == other else None
    return None


def _alike(*both: Node) -> tuple[Node, ...]:
    """Two reshapes with one `newshape`, in which 0 copies a size and -1 takes what is left."""
    if (
        any(node.op != "reshape" for node in both)
        or len({len(n.outputs[0].shape) for n in both}) > 1
    ):
        return both

    def size(axis: int, first: int, second: int) -> int:
        copied = [node.inputs[0].shape[axis : axis + 1] for node in both] == [(first,), (second,)]
        return first if first == second else 0 if copied else -1

    shapes = zip(*(node.outputs[0].shape for node in both), strict=True)
    newshape = tuple(size(axis, *pair) for axis, pair in enumerate(shapes))
    return tuple(node._replace(attrs=Attrs(node.attrs, newshape=newshape)) for node in both)
