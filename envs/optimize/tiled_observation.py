"""The observation of Optimize-v1: facts about the graph, the CPU, the kernel and each action."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.state import KEEP, Action
from relay_gym.compilers.tuning.tiled.features import Features, features
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.rewriting import Partition
from relay_gym.compilers.tuning.tiled.space import Cpu, options
from relay_gym.compilers.tuning.tiled.state import DECISIONS, DesignState, all_actions
from relay_gym.envs.base import Observation
from relay_gym.envs.optimize.observation import MAX_NODES, MAX_OPERANDS, MAX_OPERATORS, node_arrays
from relay_gym.graph.ir import Array
from relay_gym.graph.operators.sets import OPSETS, V0_OPERATORS

OPERATOR_NAMES = tuple(dict.fromkeys([*V0_OPERATORS, *OPSETS["all-v1"]]))
"""`operators` holds 1 more than a place in here, and 0 for any other operator."""
CANDIDATE_FEATURES = Features._fields
_LARGEST = 8.0
_SCALE = 4.0


def observation_space(actions: int) -> spaces.Dict:
    def box(*shape: int, dtype: Any = np.float32) -> spaces.Box:
        return spaces.Box(-_LARGEST, _LARGEST, shape, dtype)

    return spaces.Dict(
        operators=spaces.Box(0, MAX_OPERATORS, (MAX_NODES,), np.int32),
        sizes=box(MAX_NODES),
        edges=spaces.Box(0, MAX_NODES, (MAX_NODES, MAX_OPERANDS), np.int32),
        groups=spaces.Box(0, MAX_NODES, (MAX_NODES,), np.int32),
        nodes_left_out=box(1),
        processor=box(len(Cpu._fields), dtype=np.float64),
        decision=box(len(DECISIONS)),
        chosen=box(actions),
        kernel=box(len(Profile._fields), dtype=np.float64),
        progress=box(3),
        candidates=box(actions, len(CANDIDATE_FEATURES)),
    )


def observe(state: DesignState, actions: Mapping[Action, int]) -> Observation:
    plan, job, cpu = state.plan, state.kernel, state.cpu
    chosen = [Action("pass", name) for name in plan.passes] + [Action("use", u) for u in plan.uses]
    chosen += map(Action, Tiling._fields, state.values)
    flags = np.zeros(len(actions), np.float32)
    flags[[actions[action] for action in chosen if action in actions]] = 1
    candidates = np.zeros((len(actions), len(CANDIDATE_FEATURES)), np.float32)
    progress = np.zeros(3, np.float32)
    if job:
        share = job.work / sum(other.work for other in state.kernels)
        progress[:] = math.log2(job.calls) / 10, share, state.position / len(state.kernels)
    if job and state.phase == "kernels":
        rows = [actions[action] for action in state.options if action != KEEP]
        candidates[rows] = candidate_rows(job.profile, state.values, cpu)
    graph = _graph(state.measurer.partition(plan))
    return {
        **{name: array.copy() for name, array in graph.items()},
        "processor": as_logs(cpu),
        "decision": np.array([name == state.decision for name in DECISIONS], np.float32),
        "chosen": flags,
        "kernel": as_logs(job.profile if job else [0] * len(Profile._fields)),
        "progress": progress,
        "candidates": candidates,
    }


@functools.lru_cache(maxsize=1 << 14)
def candidate_rows(profile: Profile, values: tuple[Any, ...], cpu: Cpu) -> Array:
    """For each option: the tiling as it would stand: whole vectors, and else the plainest."""
    tilings = [(*values, option) for option in options(profile, values, cpu)]
    if not values:
        tilings = [(*start, options(profile, start, cpu)[-1]) for start in tilings]
    rows = np.array([features(profile, Tiling(*start), cpu) for start in tilings], np.float32)
    return np.asarray(np.clip(rows / _SCALE, -_LARGEST, _LARGEST))


def as_logs(counts: Sequence[int]) -> Array:
    return np.asarray(np.log2(np.add(counts, 1)) / 10)


def read(observation: Observation) -> tuple[Profile, tuple[Any, ...], Cpu]:
    """The kernel, the first fields of its tiling, and the CPU, exactly."""
    kernel, cpu = (
        np.rint(2 ** (10 * observation[key].astype(float)) - 1) for key in ("kernel", "processor")
    )
    actions = list(all_actions(()))
    chosen = (actions[i] for i in np.flatnonzero(observation["chosen"][: len(actions)]))
    values = tuple(value for decision, value in chosen if decision in Tiling._fields)
    return Profile(*map(int, kernel)), values, Cpu(*map(int, cpu))


@functools.lru_cache(maxsize=16)
def _graph(partition: Partition) -> dict[str, Array]:
    nodes = partition.grouping.graph.nodes
    numbers = {
        node.outputs[0].id: number
        for number, id_ in enumerate(partition.plain, 1)
        for chain in partition.groups[id_]
        for node in chain.nodes
    }
    groups = np.zeros(MAX_NODES, np.int32)
    shown = [min(numbers.get(node.outputs[0].id, 0), MAX_NODES) for node in nodes[:MAX_NODES]]
    groups[: len(shown)] = shown
    left_out = as_logs([len(nodes) - len(shown)]).astype(np.float32)
    return {**node_arrays(nodes, OPERATOR_NAMES), "groups": groups, "nodes_left_out": left_out}
