"""Typed graphs with Relay's operators: building, printing, parsing and evaluating them."""

from relay_gym.graph.ir import Graph


def _picture(graph: Graph) -> bytes:
    from relay_gym.graph.picture import to_png  # Matplotlib is slow to import.

    return to_png(graph)


Graph._repr_png_ = _picture  # type: ignore[attr-defined]  # Jupyter then shows a graph's picture.
