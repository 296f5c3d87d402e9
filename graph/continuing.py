"""Hold a program that someone wrote out to the rules by which a construction continues a graph."""

from __future__ import annotations

import re

from relay_gym.core.errors import UsageError
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.choices import New, Scope
from relay_gym.graph.construction import Vocabulary
from relay_gym.graph.ir import Graph, Node, Value

_WITHOUT_DATA = re.compile(r"constant_\d+_*")
"""How the parser names a constant whose values are not in the text."""


def continued(start: Graph, written: Graph, budget: int, vocabulary: Vocabulary) -> Graph:
    """`start` itself, and then those operations of `written` that it lacks.

    `written` must hold all of `start`'s, in any order. Its other arguments become weights, and
    its constants without values get some. The outputs are the results that nothing uses.
    """
    ours: dict[int, Value] = {}  # by the ids in `written`
    missing, added = list(start.nodes), []
    for node in written.nodes:
        twin = next((each for each in missing if _is_copy(node, each, ours)), None)
        if twin is None:
            added.append(node)
            continue
        missing = [each for each in missing if each is not twin]
        pairs = zip(node.inputs + node.outputs, twin.inputs + twin.outputs, strict=True)
        ours.update((theirs.id, value) for theirs, value in pairs)
    if missing:
        raise UsageError(f"the starting program's {missing[0].op} is missing or changed")
    if len(added) > budget:
        raise UsageError(f"{len(added)} operations are added, and the budget is {budget}")
    builder = GraphBuilder(start)
    for node in added:
        _append(builder, node, ours, vocabulary)
    return builder.build()


def _is_copy(node: Node, original: Node, ours: dict[int, Value]) -> bool:
    def stands_for(theirs: Value, value: Value) -> bool:
        if theirs.id in ours:
            return ours[theirs.id] == value
        if value.kind == "constant":
            return _is_constant(theirs) and theirs.type == value.type and _agree(theirs, value)
        return value.kind != "result" and (theirs.name, theirs.type) == (value.name, value.type)

    return (
        (node.op, node.attrs) == (original.op, original.attrs)
        and len(node.inputs) == len(original.inputs)
        and all(map(stands_for, node.inputs, original.inputs))
    )


def _is_constant(value: Value) -> bool:
    return value.kind == "constant" or _WITHOUT_DATA.fullmatch(value.name) is not None


def _agree(a: Value, b: Value) -> bool:
    return a.data is None or b.data is None or a.data.tobytes() == b.data.tobytes()


def _append(
    builder: GraphBuilder, node: Node, ours: dict[int, Value], vocabulary: Vocabulary
) -> None:
    if node.op not in vocabulary.index:
        raise UsageError(f"{node.op} is not among the operators that may be added")
    for value in node.inputs + node.outputs:
        if value.id not in ours and not vocabulary.admits(value):
            bounds = f"rank {vocabulary.bounds.rank} and {vocabulary.bounds.size:,} elements"
            raise UsageError(f"{node.op} has a {value.type}, and the limits are {bounds}")
    for value in node.inputs:
        if value.id not in ours:
            ours[value.id] = _leaf(builder, value, vocabulary)
    operands = [ours[value.id] for value in node.inputs]
    creates = not operands or node.op == "full"
    if not creates and all(value.kind in ("parameter", "constant") for value in operands):
        raise UsageError(f"{node.op} takes neither an input nor a result of the program")
    results = builder.append(node.op, operands, node.attrs, [v.type for v in node.outputs])
    ours.update((theirs.id, value) for theirs, value in zip(node.outputs, results, strict=True))


def _leaf(builder: GraphBuilder, value: Value, vocabulary: Vocabulary) -> Value:
    if value.kind == "constant":
        return builder.adopt(value)
    if _is_constant(value):
        scope = Scope(vocabulary.bounds, (), len(builder.values))
        return builder.adopt(scope.new(New.CONSTANT, *value.type))
    for known in builder.values:
        if (known.name, known.type) == (value.name, value.type):
            return known
    kind = "parameter" if builder.nodes else value.kind
    return builder.adopt(Value(value.id, *value.type, kind, value.name))
