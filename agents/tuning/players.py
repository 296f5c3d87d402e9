"""Agents that know a tiling for each kernel, and play it from observations alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.agents.baselines import Climber
from relay_gym.agents.tasks import Agent
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.decisions import Action
from relay_gym.compilers.tuning.tiled import rules
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.compilers.tuning.tiled.tilings import Cpu
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.optimize.tiled_observation import read
from relay_gym.wrappers.forking import Env

Tiler = Callable[[Profile, Cpu, tuple[Any, ...]], Tiling]
"""A tiling for a kernel on a CPU, which starts with the given fields."""


def player(tiler: Tiler) -> Agent:
    """Before the tilings it runs no pass, uses all that it can, and puts the channels last."""
    numbers = TiledSpace.actions()

    def act(observation: Observation, mask: Mask) -> int:
        decision = TiledSpace.questions()[int(observation["decision"].argmax())]
        if decision not in Tiling._fields:
            offered = np.flatnonzero(mask[: len(numbers)])
            return int(offered[min(len(offered) - 1, 1)])
        profile, values, cpu = read(observation)
        return numbers[Action(decision, tiler(profile, cpu, values)[len(values)])]

    return act


def heuristic(env: Env, seed: int) -> Agent:
    return player(rules.by_rules)


def search(env: Env, seed: int) -> Agent:
    return Climber(env, seed, heuristic(env, seed))
