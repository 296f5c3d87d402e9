"""What the rules write with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relay_gym.compilers.tuning.tiled.convolving import CONVOLUTIONS
from relay_gym.compilers.tuning.tiled.simplifying import Folder
from relay_gym.graph.ir import Node, TensorType, Value
from relay_gym.graph.tracing.terms import Term, to_graph

Rule = Callable[..., Value | Sequence[Value] | None]
"""Takes a `Writer`, the node and its operands. None leaves the node as it is."""


class Writer(Folder):
    """It writes no operation twice."""

    def __init__(self, has_vnni: bool) -> None:
        super().__init__()
        self.has_vnni = has_vnni
        self._written: dict[object, tuple[Value, ...]] = {}
        self.convolved: set[int] = set()
        """The values that come from a convolution, and so can have their channels last."""
        self.dequantized: dict[int, Node] = {}
        """For each value that `qnn.dequantize` gives, that operation."""

    def append(
        self, op: str, operands: Sequence[Value], attrs: Mapping[str, Any], types: list[TensorType]
    ) -> tuple[Value, ...]:
        names = [(x.type, x.data.tobytes()) if _is_number(x) else x.id for x in operands]  # type: ignore[union-attr]
        if (key := (op, *names, repr(attrs))) not in self._written:
            results = self._written[key] = super().append(op, operands, attrs, types)
            mixes = op in CONVOLUTIONS and attrs["groups"] < attrs["channels"]
            if mixes or any(x.id in self.convolved for x in operands):
                self.convolved.update(value.id for value in results)
        return self._written[key]


def _is_number(value: Value) -> bool:
    return value.kind == "constant" and value.size == 1


def spelled(function: Callable[..., Term | list[Term] | None]) -> Rule:
    """The rule of a function that takes the node, and its operands as terms."""

    def rule(writer: Writer, node: Node, *operands: Value) -> Value | Sequence[Value] | None:
        terms = [Term(*value.type, "input", "x", varies=True) for value in operands]
        if (result := function(node, *terms)) is None:
            return None
        results = [result] if isinstance(result, Term) else result
        made = writer.extend(to_graph(terms, results, compact=False), operands)
        return made if made[1:] else made[0]

    return rule
