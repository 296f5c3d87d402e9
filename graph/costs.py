"""What computing a graph takes, worked out from its types before anything is allocated."""

from __future__ import annotations

from relay_gym.core.errors import TooLarge
from relay_gym.graph.ir import Graph, Node
from relay_gym.graph.operators import get_operator

MAX_ELEMENTS = 1 << 28
"""The largest tensor that the reference holds: 2 GB in float64."""
MAX_MEGABYTES = 16384
MAX_STEPS = 10**12
NOISY_RUNS = 3
"""How many runs with noise the oracle makes side by side."""


def check_sizes(graph: Graph) -> None:
    """Refuse a tensor past the limit, also one that exists only within an operation."""
    for value in graph.values:
        if value.size > MAX_ELEMENTS:
            raise TooLarge(f"{value.type} has more than the limit of {MAX_ELEMENTS} elements")
    for node in graph.nodes:
        if (size := _largest(node)) > MAX_ELEMENTS:
            raise TooLarge(
                f"{node.op} needs a tensor of {size} elements, and the limit is {MAX_ELEMENTS}"
            )


def check_evaluation(graph: Graph) -> None:
    """Refuse what one run of the reference, which frees each result after use, cannot afford."""
    check_sizes(graph)
    leaves = sum(value.size for value in graph.values if value.kind != "result")
    _check(graph, 8 * (leaves + _peak(graph, 1, 2)), MAX_MEGABYTES, MAX_STEPS)


def check_comparison(graph: Graph, megabytes: float, steps: float = MAX_STEPS) -> int:
    """Refuse what the oracle cannot afford, or else return the bytes that it needs.

    While a result is needed, it holds the reference, the noisy runs and a bound on the error.
    """
    check_sizes(graph)
    leaves = sum(value.size for value in graph.values if value.kind != "result")
    _check(graph, size := 8 * (leaves + _peak(graph, NOISY_RUNS + 2, 6)), megabytes, steps)
    return size


def _peak(graph: Graph, copies: int, temporaries: int) -> int:
    """The most elements at one time, with copies of each live result and of an operation's own."""
    live = peak = 0
    for node, done in zip(graph.nodes, last_uses(graph), strict=True):
        live += sum(value.size for value in node.outputs)
        peak = max(peak, copies * live + temporaries * _largest(node))
        live -= sum(graph.values[id_].size for id_ in done)
    return peak


def last_uses(graph: Graph) -> list[list[int]]:
    """For each operation, the ids of the results that nothing needs after it."""
    last = {v.id: at for at, node in enumerate(graph.nodes) for v in node.inputs + node.outputs}
    outputs = {value.id for value in graph.outputs}
    done: list[list[int]] = [[] for _ in graph.nodes]
    for id_, at in last.items():
        if id_ in graph.producers and id_ not in outputs:
            done[at].append(id_)
    return done


def _check(graph: Graph, size: int, megabytes: float, steps: float) -> None:
    if size > megabytes * 2**20:
        raise TooLarge(f"it needs about {size >> 20} MB, and the limit is {megabytes:g} MB")
    if (needed := sum(get_operator(n.op).effort(n).steps for n in graph.nodes)) > steps:
        raise TooLarge(f"it takes {needed:.2g} steps of arithmetic, and the limit is {steps:.2g}")


def _largest(node: Node) -> int:
    sizes = (value.size for value in node.inputs + node.outputs)
    return max(get_operator(node.op).effort(node).scratch, *sizes)
