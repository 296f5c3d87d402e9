"""The goal and the graph, as far as an observation of GraphBuild-v1 shows them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from relay_gym.envs.base import Observation
from relay_gym.envs.build.goal_observation import AVOID, PRESENT, UNKNOWN, WANTED, whole_numbers
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.envs.build.observation import DIMS, KINDS
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.construction import WINDOW, Construction, Vocabulary
from relay_gym.graph.ir import FLOATS, INTEGERS, Array, TensorType, Value

_DTYPES = (*FLOATS, "int32", "bool")
_RANK = len(KINDS) + len(_DTYPES)
_LATEST = -2


def read_goal(seen: Observation, passes: Sequence[str], vocabulary: Vocabulary) -> Goal:
    """A pass or an operator that the observation does not name is ""."""
    passes, operators = [*passes, ""], [*vocabulary.index, ""]
    rows = whole_numbers(seen)["goal"][:, :3].tolist()
    wanted, avoid = (
        tuple((passes[name - 1], operators[op - 1]) for kind, name, op in rows if kind == part)
        for part in (WANTED, AVOID)
    )
    return Goal(wanted, avoid)


def read_effects(seen: Observation, goal: Goal) -> frozenset[Effect] | None:
    """Those of the goal that the graph has, unless the reward has not asked."""
    states = whole_numbers(seen)["goal"][:, 3]
    pairs = zip(goal.wanted + goal.avoid, states, strict=False)
    return None if states[0] == UNKNOWN else frozenset(e for e, state in pairs if state == PRESENT)


def read_graph(seen: Observation, vocabulary: Vocabulary) -> Construction:
    """The same slots, types and edges, without attributes. Integer widths are guessed."""
    numbers, rows, builder = whole_numbers(seen), seen["tensors"], GraphBuilder()
    count = int(rows[:, : len(KINDS)].any(1).sum())
    if count == WINDOW:  # The slots have wrapped around, and the latest result tells where.
        count += 1 + int(max(np.flatnonzero(rows[:, _LATEST]), default=-1))
    ids = {number % WINDOW + 1: number for number in range(count)}
    for number in range(count - WINDOW):
        builder.adopt(Value(number, (), "bool", "parameter"))
    names = ["", *vocabulary.index, ""]
    for number in range(max(count - WINDOW, 0), count):
        slot = number % WINDOW
        kind, type_ = KINDS[rows[slot, : len(KINDS)].argmax()], _type_of(rows[slot])
        name, edges = names[numbers["operators"][slot]], numbers["edges"][slot]
        operands = [builder.values[ids[edge]] for edge in edges if edge]
        if type_.dtype in INTEGERS and operands and operands[0].dtype in INTEGERS:
            type_ = type_._replace(dtype=operands[0].dtype)
        last = builder.producers.get(number - 1)
        if not name:
            builder.adopt(Value(number, *type_, "input" if kind == "result" else kind))  # type: ignore[arg-type]
        elif last and last.op == name and last.inputs and not operands:  # A further result
            del builder.nodes[-1], builder.values[-len(last.outputs) :]
            builder.append(name, last.inputs, {}, [*(value.type for value in last.outputs), type_])
        else:
            builder.append(name, operands, {}, [type_])
    return Construction(vocabulary, int(numbers["choice"][3]), builder.build())


def _type_of(row: Array) -> TensorType:
    rank, squashed = round(8 * float(row[_RANK])), row[_RANK + 1 :][:DIMS].astype(float)
    dims = [round(2 ** (2 * size / (1 - size)) - 1) for size in squashed if size]
    shape = (1,) * (rank - len(dims)) + tuple(dims)
    return TensorType(shape, _DTYPES[row[len(KINDS) : _RANK].argmax()])
