"""Agents that know a tiling for each kernel. Those of Optimize-v1 need only observations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.agents.baselines import Climber
from relay_gym.agents.tasks import Agent
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.decisions import Action
from relay_gym.compilers.tuning.state import Guide, State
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


class Follower:
    """Takes a guide's first choice in the state of its environment, and so plays in no other."""

    def __init__(self, env: Env, guide: Guide = State.heuristic) -> None:
        self.env: Any = env.unwrapped
        self.guide = guide

    def __call__(self, observation: Observation, mask: Mask) -> int:
        draft: State = self.env.draft
        return draft.space.actions(self.env.passes)[draft.first_choice(self.guide)]


class Search(Climber):
    def guide_in(self, env: Env) -> Agent:
        return Follower(env)
