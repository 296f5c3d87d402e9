"""The agents that search on a copy of the program, and then play what they found."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

from relay_gym.agents.baselines import Planner
from relay_gym.agents.rewriting.annealing import annealed
from relay_gym.agents.rewriting.heuristic import optimized
from relay_gym.agents.tasks import Agent
from relay_gym.envs.rewrite.env import FINISH
from relay_gym.graph.rules.trail import Trail
from relay_gym.wrappers.forking import Env

TRIES_A_NODE = 30
"""How long `search` anneals, for each operation that the episode starts with."""

Method = Callable[[Trail, random.Random], Trail]


class Player(Planner):
    def __init__(self, env: Env, seed: int, method: Method) -> None:
        super().__init__(env, seed)
        self._method = method

    def plan(self, observation: Any) -> Sequence[int]:
        env: Any = self.env.unwrapped
        if env.offered:  # Someone else has picked a node.
            actions: list[int] = env.actions_for([max(env.offered, key=env.program.gain)])
            return actions
        start = Trail(env.program.copy(), env.moves_left)
        best = self._method(start, random.Random(int(self.rng.integers(1 << 31))))
        return [*env.actions_for(best.moves()), FINISH]


def searched(start: Trail, rng: random.Random) -> Trail:
    return annealed(optimized(start), TRIES_A_NODE * len(start.program.operations()), rng)


def heuristic(env: Env, seed: int) -> Agent:
    return Player(env, seed, lambda start, rng: optimized(start))


def search(env: Env, seed: int) -> Agent:
    return Player(env, seed, searched)
