"""The observation of Optimize-v1: facts about the graph, the CPU, the kernel and each action."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.decisions import KEEP, Action
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.features import Features, features
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.rewriting import Partition
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, Cpu, cpu_of
from relay_gym.envs.base import Observation
from relay_gym.envs.optimize.observation import (
    LARGEST,
    MAX_NODES,
    box,
    choice_arrays,
    node_arrays,
    node_spaces,
)
from relay_gym.graph.ir import Array, Node
from relay_gym.graph.operators.sets import OPSETS, V0_OPERATORS

OPERATOR_NAMES = tuple(dict.fromkeys([*V0_OPERATORS, *OPSETS["all-v1"]]))
"""`operators` holds 1 more than a place in here, and 0 for any other operator."""
CANDIDATE_FEATURES = Features._fields
_SCALE = 4.0


def observation_space(actions: int) -> spaces.Dict:
    return spaces.Dict(
        **node_spaces(),
        groups=spaces.Box(0, MAX_NODES, (MAX_NODES,), np.int32),
        nodes_left_out=box(1),
        processor=box(len(Cpu._fields), dtype=np.float64),
        decision=box(len(TiledSpace.questions())),
        chosen=box(actions),
        kernel=box(len(Profile._fields), dtype=np.float64),
        progress=box(3),
        candidates=box(actions, len(CANDIDATE_FEATURES)),
    )


def observe(state: State, actions: Mapping[Action, int]) -> Observation:
    assert isinstance(state.space, TiledSpace)
    graph = _graph(state.space.partition(state.plan))
    return {name: array.copy() for name, array in graph.items()} | kernel_arrays(state, actions)


def kernel_arrays(state: State, actions: Mapping[Action, int]) -> dict[str, Array]:
    """All but the graph."""
    job, cpu = None if state.phase == "edge" else state.kernel, cpu_of(state.space.machine)
    candidates = np.zeros((len(actions), len(CANDIDATE_FEATURES)), np.float32)
    progress = np.zeros(3, np.float32)
    if job:
        share = job.work / sum(other.work for other in state.kernels)
        progress[:] = math.log2(job.calls) / 10, share, state.position / len(state.kernels)
    if job and state.phase == "kernels":
        rows = [actions[action] for action in state.options if action != KEEP]
        candidates[rows] = candidate_rows(job.profile, state.values, cpu)
    return {
        "processor": as_logs(cpu),
        **choice_arrays(state, actions),
        "kernel": as_logs(job.profile if job else [0] * len(Profile._fields)),
        "progress": progress,
        "candidates": candidates,
    }


@functools.lru_cache(maxsize=1 << 14)
def candidate_rows(profile: Profile, values: tuple[Any, ...], cpu: Cpu) -> Array:
    """For each option: the tiling as it would stand: whole vectors, and else the plainest."""
    tilings = [(*values, option) for option in TILINGS.options(profile, values, cpu)]
    if not values:
        tilings = [(*start, TILINGS.options(profile, start, cpu)[-1]) for start in tilings]
    rows = np.array([features(profile, Tiling(*start), cpu) for start in tilings], np.float32)
    return np.asarray(np.clip(rows / _SCALE, -LARGEST, LARGEST))


def as_logs(counts: ArrayLike) -> Array:
    return np.asarray(np.log2(np.add(counts, 1)) / 10)


def read(observation: Observation) -> tuple[Profile, tuple[Any, ...], Cpu]:
    """The kernel, the first fields of its tiling, and the CPU, exactly."""
    kernel, cpu = (
        np.rint(2 ** (10 * observation[key].astype(float)) - 1) for key in ("kernel", "processor")
    )
    actions = list(TiledSpace.actions())
    chosen = (actions[i] for i in np.flatnonzero(observation["chosen"][: len(actions)]))
    values = tuple(value for decision, value in chosen if decision in Tiling._fields)
    return Profile(*map(int, kernel)), values, Cpu(*map(int, cpu))


@functools.lru_cache(maxsize=16)
def _graph(partition: Partition) -> dict[str, Array]:
    nodes = partition.grouping.graph.nodes
    numbers = {
        node.outputs[0].id: number
        for number, id_ in enumerate(partition.plain, 1)
        for node in partition.groups[id_].nodes.values()
    }
    groups = np.zeros(MAX_NODES, np.int32)
    shown = [min(numbers.get(node.outputs[0].id, 0), MAX_NODES) for node in nodes[:MAX_NODES]]
    groups[: len(shown)] = shown
    return {**graph_arrays(nodes), "groups": groups}


def graph_arrays(nodes: Sequence[Node]) -> dict[str, Array]:
    left_out = as_logs([len(nodes[MAX_NODES:])]).astype(np.float32)
    return {**node_arrays(nodes, OPERATOR_NAMES), "nodes_left_out": left_out}
