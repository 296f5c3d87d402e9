"""Find the options that build a given graph.

An operator's choices only run forwards. So each operation is found by a local search: change one
option, complete the rest, and keep what comes closer to the operation that is wanted.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.core.errors import UsageError
from relay_gym.graph.choices import Choice, New
from relay_gym.graph.construction import Construction
from relay_gym.graph.ir import Graph, Node, Value

Step = tuple[Choice, Any]
"""A choice, and the option to take."""

_MOST_TRIES = 20_000


class _Attempt(NamedTuple):
    distance: float
    steps: tuple[Step, ...]
    construction: Construction


def retrace(construction: Construction, graph: Graph) -> Iterator[Step]:
    """The steps from between two operations to `graph`, which begins with those made so far."""
    ours: dict[int, Value] = {}  # by the ids in `graph`
    made = construction.builder.nodes
    if construction.operator is not None:
        raise UsageError("an operation is half made: finish it, or reset")
    for position, node in enumerate(graph.nodes):
        if position >= len(made):
            best = _search(construction, node, ours, position)
            construction = best.construction
            yield from best.steps
        twin = construction.builder.nodes[position]
        if twin.op != node.op or _distance(twin, node, ours):
            raise UsageError(
                f"the graph does not begin with the {len(made)} operations made so far"
            )
        pairs = zip(node.inputs + node.outputs, twin.inputs + twin.outputs, strict=True)
        ours.update((theirs.id, value) for theirs, value in pairs)
    if len(graph.nodes) < len(made):
        raise UsageError(f"the graph does not begin with the {len(made)} operations made so far")
    if {ours.get(value.id) for value in graph.outputs} != set(construction.graph().outputs):
        raise UsageError(
            "actions build only graphs whose outputs are the results that nothing uses"
        )


def _search(start: Construction, node: Node, ours: dict[int, Value], position: int) -> _Attempt:
    what = f"operation {position}, {node.op},"
    if start.choice is None:
        raise UsageError(f"{what} is beyond the budget of operators")
    operators = [
        option for option in start.choice.options if getattr(option, "name", "") == node.op
    ]
    if not operators:
        raise UsageError(f"{what} is not among the operators that can be chosen there")
    operands = {ours.get(value.id) or value.kind for value in node.inputs}
    rng, tries = random.Random(0), itertools.count()

    def useful(choice: Choice) -> Sequence[Any]:
        if choice.name not in ("main", "operand"):
            return choice.options
        fitting = [o for o in choice.options if (o.value if isinstance(o, New) else o) in operands]
        return fitting or choice.options[:1]

    def attempt(fixed: Sequence[Step], later: Sequence[Step] = ()) -> _Attempt:
        """After `fixed`, a choice is answered like the next of its name in `later`, if any."""
        construction, steps, later = start.copy(), list(fixed), list(later)
        done = [construction.take(option) for _, option in fixed][-1]
        while done is None:
            choice = construction.choice
            assert choice is not None
            like = next((step for step in later if step[0].name == choice.name), None)
            if like:
                later.remove(like)
            options = useful(choice)
            steps.append((choice, like[1] if like and like[1] in options else rng.choice(options)))
            done = construction.take(steps[-1][1])
        return _Attempt(_distance(done, node, ours), tuple(steps), construction)

    while next(tries) < _MOST_TRIES:
        best, at = attempt([(start.choice, operators[0])]), 1
        while best.distance and at < 2 * len(best.steps):  # Two sweeps, and then a new start.
            index, at = at % len(best.steps) or 1, at + 1
            (choice, taken), steps = best.steps[index], best.steps
            for option in useful(choice):
                if option != taken and best.distance and next(tries) < _MOST_TRIES:
                    other = attempt([*steps[:index], (choice, option)], steps[index + 1 :])
                    best = other if other.distance <= best.distance else best
        if not best.distance:
            return best
        if len(best.steps) == 1:
            break
    raise UsageError(
        f"no actions were found for {what} whose attributes, shapes or constants are likely outside"
        " what the choices offer within the bounds"
    )


def _distance(made: Node, wanted: Node, ours: dict[int, Value]) -> float:
    """0 if the operations are the same. `ours` has the values that earlier ones have matched."""
    total = sum(_differences(value, wanted.attrs[name]) for name, value in made.attrs.items())
    total += 4 * abs(len(made.inputs) - len(wanted.inputs))
    taken = set(ours.values())
    for value, theirs in zip(made.inputs, wanted.inputs, strict=False):
        if theirs.id in ours:
            total += 4 * (value != ours[theirs.id])
            continue
        total += 4 * (value in taken or value.kind != theirs.kind) + (value.dtype != theirs.dtype)
        total += _differences(value.shape, theirs.shape)
        if value.kind == theirs.kind == "constant":
            total += 0.25 * (not np.array_equal(np.asarray(value.data), np.asarray(theirs.data)))
    return total


def _differences(a: Any, b: Any) -> float:
    """Earlier entries of a list weigh a little more, as they are chosen first."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        pairs = enumerate(zip(a, b, strict=False))
        return 2 * abs(len(a) - len(b)) + sum(
            _differences(*p) * (1 + 1 / (2 + i)) for i, p in pairs
        )
    return float(a != b)
