"""The observation of Optimize-v2: that of v1, and what storing the pending value or not means."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from relay_gym.compilers.tuning.decisions import Action
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.fusing import Fusion
from relay_gym.compilers.tuning.tiled.program_space import ProgramSpace
from relay_gym.envs.base import Observation
from relay_gym.envs.optimize import tiled_observation
from relay_gym.envs.optimize.estimates import Work, work_of
from relay_gym.envs.optimize.observation import MAX_NODES, box
from relay_gym.envs.optimize.tiled_observation import as_logs, graph_arrays, kernel_arrays
from relay_gym.graph.ir import Array, Graph

VALUE_FEATURES = "elements", "readers", "visits", "follows_product", "large_operands"
_IS_STAGES = np.array(Work._fields) == "stages"


def observation_space(actions: int) -> spaces.Dict:
    return spaces.Dict(
        tiled_observation.observation_space(actions).spaces
        | {
            "decision": box(len(ProgramSpace.questions())),
            "pending": spaces.Box(0, MAX_NODES, (1,), np.int32),
            "value": box(len(VALUE_FEATURES)),
            "readers": box(3, len(Work._fields)),
        }
    )


def observe(state: State, actions: Mapping[Action, int]) -> Observation:
    space, plan = state.space, state.plan
    assert isinstance(space, ProgramSpace)
    fusion = space.fusion(plan)
    shown, numbers = space.remembered(("shown", plan.passes), lambda: _graph(fusion.flow.graph))
    groups = np.zeros(MAX_NODES, np.int32)
    groups[: len(numbers)] = [numbers.get((fusion.homes.get(id_) or [-1])[0], 0) for id_ in numbers]
    pending = numbers.get(state.kernel.value.id, 0) if state.phase == "edge" else 0
    return {
        **{name: array.copy() for name, array in shown.items()},
        **kernel_arrays(state, actions),
        **_edge_arrays(fusion if state.phase == "edge" else None),
        "groups": groups,
        "pending": np.array([pending], np.int32),
    }


def _graph(graph: Graph) -> tuple[dict[str, Array], dict[int, int]]:
    """Its arrays, and the number of each node that they show by the id of its result."""
    numbers = {node.outputs[0].id: i for i, node in enumerate(graph.nodes[:MAX_NODES], 1)}
    return graph_arrays(graph.nodes), numbers


def _edge_arrays(fusion: Fusion | None) -> dict[str, Array]:
    """The readers' work if the value is stored, if it is not, and the growth for each element."""
    value = np.zeros(len(VALUE_FEATURES), np.float32)
    readers = np.zeros((3, len(Work._fields)), np.float32)
    if fusion and (edge := fusion.edge):
        size, follows = edge.value.size, edge.value.id in fusion.flow.follows_anchor
        large = sum(operand.size >= size for operand in edge.node.inputs)
        value[:] = *as_logs([size, len(edge.after), edge.visits / size]), follows, min(large, 4) / 2
        work = [[work_of(reader.call.kernel) for reader in x] for x in (edge.before, edge.after)]
        before, after = np.array(work).sum(1)
        growth = (after - before) / np.where(_IS_STAGES, 1, size)
        readers[:] = as_logs([before, after, abs(growth)])
        readers[2] *= np.sign(growth)
    return {"value": value, "readers": readers}
