"""The observation of v0: the graph, the current kernel, the choices, and what each action means.

Counts and sizes are given as log2 over 10, so that all features lie near the range 0 to 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from relay_gym.compilers.backends.plans import Access, Kernel, Machine, Schedule
from relay_gym.compilers.tuning import heuristic
from relay_gym.compilers.tuning.decisions import KEEP, Action
from relay_gym.compilers.tuning.loop_space import LoopSpace
from relay_gym.compilers.tuning.schedules import MAX_LOOPS, unrolled
from relay_gym.compilers.tuning.state import State
from relay_gym.envs.base import Observation
from relay_gym.graph.ir import Array, Graph, Node
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.operators.sets import V0_OPERATORS

MAX_NODES = 128
MAX_OPERANDS = 3
MAX_OPERATORS = 256
LARGEST = 8.0
_WORST_SCORE = -8.0

KERNEL_FEATURES = (
    "intensity",
    "operations",
    "reduction",
    "calls",
    "stages",
    "padded",
    "share",
    "progress",
)
LOOP_FEATURES = (
    "extent",
    "reduces",
    "vector_axis",
    "row_axis",
    "reads_in_order",
    "writes_in_order",
)
CANDIDATE_FEATURES = (
    "allowed", "has_effect", "value",
    "axis_reduces", "axis_extent", "writes_in_order", "reads_broadcast", "reads_gathered",
    "gathers_weight", "gathers_tensor", "register_filled", "odd_lanes", "ragged_vectors",
    "row_extent", "rows_share_vectors", "ragged_rows", "registers_used", "spills", "loads_per_sum",
    "unrolled", "advice",
)  # fmt: skip


def box(*shape: int, dtype: Any = np.float32) -> spaces.Box:
    return spaces.Box(-LARGEST, LARGEST, shape, dtype)


def node_spaces() -> dict[str, Any]:
    return {
        "operators": spaces.Box(0, MAX_OPERATORS, (MAX_NODES,), np.int32),
        "sizes": box(MAX_NODES),
        "edges": spaces.Box(0, MAX_NODES, (MAX_NODES, MAX_OPERANDS), np.int32),
    }


def observation_space(actions: int) -> spaces.Dict:
    return spaces.Dict(
        **node_spaces(),
        decision=box(len(LoopSpace.questions())),
        chosen=box(actions),
        kernel=box(len(KERNEL_FEATURES)),
        loops=box(MAX_LOOPS, len(LOOP_FEATURES)),
        candidates=box(actions, len(CANDIDATE_FEATURES)),
    )


def choice_arrays(state: State, actions: Mapping[Action, int]) -> dict[str, Array]:
    """The pending decision, and the choices for the whole graph and for this kernel."""
    plan, space = state.plan, state.space
    chosen = {Action("channels", plan.channels), *map(Action, space.decisions.names, state.values)}
    chosen |= {Action("pass", name) for name in plan.passes} | {Action("use", u) for u in plan.uses}
    return {
        "decision": np.array([name == state.decision for name in space.questions()], np.float32),
        "chosen": np.array([action in chosen for action in actions], np.float32),
    }


def observe(state: State, actions: Mapping[Action, int]) -> Observation:
    candidates = np.zeros((len(actions), len(CANDIDATE_FEATURES)))
    scores = np.array(state.heuristic())
    for action, score in zip(state.options, scores - scores.max(), strict=True):
        if action not in actions:
            continue
        features = _candidate(state, action) | {"advice": max(score, _WORST_SCORE) / 2}
        candidates[actions[action]] = [features.get(name, 0) for name in CANDIDATE_FEATURES]
    numbers = {**choice_arrays(state, actions), "candidates": candidates, **_kernel(state)}
    graph = {name: array.copy() for name, array in _graph(state.space.graph).items()}
    return graph | {k: a.astype(np.float32).clip(-LARGEST, LARGEST) for k, a in numbers.items()}


def _log(number: float) -> float:
    return math.log2(max(number, 1e-3)) / 10


@functools.lru_cache(maxsize=64)
def _graph(graph: Graph) -> dict[str, Array]:
    names = list(dict.fromkeys([*V0_OPERATORS, *OPERATORS.users]))[:MAX_OPERATORS]
    return node_arrays(graph.nodes, names)


def node_arrays(nodes: Sequence[Node], names: Sequence[str]) -> dict[str, Array]:
    """The first nodes. Operators and nodes are numbered from 1, and 0 stands for none."""
    nodes = nodes[:MAX_NODES]
    makers = {value.id: i for i, node in enumerate(nodes, 1) for value in node.outputs}
    operators, sizes = np.zeros(MAX_NODES, np.int32), np.zeros(MAX_NODES, np.float32)
    edges = np.zeros((MAX_NODES, MAX_OPERANDS), np.int32)
    for i, node in enumerate(nodes):
        operators[i] = names.index(node.op) + 1 if node.op in names else 0
        sizes[i] = _log(node.outputs[0].size)
        operands = [makers.get(value.id, 0) for value in node.inputs[:MAX_OPERANDS]]
        edges[i, : len(operands)] = operands
    return {"operators": operators, "sizes": sizes, "edges": edges}


def _kernel(state: State) -> dict[str, Array]:
    loops = np.zeros((MAX_LOOPS, len(LOOP_FEATURES)))
    if not (kernel := state.kernel):
        return {"kernel": np.zeros(len(KERNEL_FEATURES)), "loops": loops}
    chosen = dict(zip(Schedule._fields, state.values, strict=False))
    for i, loop in enumerate(kernel.loops[:MAX_LOOPS]):
        loops[i] = [
            _log(2 * loop.extent),
            loop.reduces,
            chosen.get("vector_axis") == i,
            chosen.get("row_axis") == i,
            sum(read.contiguous == i for read in kernel.reads) / max(len(kernel.reads), 1),
            kernel.write.contiguous == i,
        ]
    counts = kernel.intensity, kernel.operations, kernel.reduction, kernel.calls, kernel.stages
    share = kernel.work / sum(other.work for other in state.kernels)
    features = [*map(_log, counts), kernel.padded, share, state.position / len(state.kernels)]
    return {"kernel": np.array(features), "loops": loops}


def _candidate(state: State, action: Action) -> dict[str, float]:
    features: dict[str, float] = {"allowed": 1}
    if action.decision == "pass":
        features["has_effect"] = state.effect(action.value) is True
    elif isinstance(action.value, int) and not action.decision.endswith("axis"):
        features["value"] = math.log2(1 + max(action.value, 0)) / 2
    if state.kernel and action != KEEP:
        schedule = Schedule(*[*state.values, action.value])
        features |= _tile(state.kernel, schedule, state.space.machine)
    return features


def _tile(kernel: Kernel, schedule: Schedule, machine: Machine) -> dict[str, float]:
    """The schedule as it would stand, with its open decisions at their plainest."""
    axis, row_axis = schedule.vector_axis, schedule.row_axis
    extent = kernel.loops[axis].extent
    rows = 1 if row_axis is None else kernel.loops[row_axis].extent
    gathered = [read for read in kernel.reads if heuristic.gathers(read, schedule)]

    def share(test: Callable[[Access], bool]) -> float:
        return sum(map(test, kernel.reads)) / max(len(kernel.reads), 1)

    return {
        "axis_reduces": kernel.loops[axis].reduces,
        "axis_extent": _log(extent),
        "writes_in_order": kernel.write.contiguous == axis,
        "reads_broadcast": share(lambda read: axis not in read.loops),
        "reads_gathered": share(gathered.__contains__),
        "gathers_weight": any(read.source == "weight" for read in gathered),
        "gathers_tensor": any(read.source != "weight" for read in gathered),
        "register_filled": schedule.lanes / machine.lanes(kernel),
        "odd_lanes": schedule.lanes.bit_count() > 1,
        "ragged_vectors": extent % schedule.width > 0,
        "row_extent": _log(rows),
        "rows_share_vectors": rows > 1
        and share(lambda r: axis in r.loops and row_axis not in r.loops),
        "ragged_rows": rows % schedule.rows > 0,
        "registers_used": min(heuristic.registers(schedule) / machine.registers, 1),
        "spills": heuristic.registers(schedule) > machine.registers,
        "loads_per_sum": 4
        * _log(heuristic.loads(kernel, schedule) / (schedule.rows * schedule.vectors)),
        "unrolled": _log(unrolled(kernel, schedule)),
    }
