"""Agents that learn nothing: the uniform one, rules of thumb, and a search over whole episodes."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.runtime.pool import counted_tasks
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.optimize.observation import CANDIDATE_FEATURES
from relay_gym.envs.state import EnvState
from relay_gym.wrappers.forking import Env, fork

Agent = Callable[[Any, Mask], int]
"""From an observation and a mask to an action."""

SEARCH_CALLS = 64
"""How often `search` may ask the compiler in an episode."""


def uniform(env: Env, seed: int) -> Agent:
    rng = np.random.default_rng(seed)
    return lambda observation, mask: int(rng.choice(np.flatnonzero(mask)))


def new_operators(env: Env, seed: int) -> Agent:
    """For GraphBuild-v0: use the whole budget, on the operators that the graph has least."""
    rng = np.random.default_rng(seed)

    def act(observation: Observation, mask: Mask) -> int:
        uses = np.bincount(observation["operators"], minlength=len(mask))  # Action 0 has the most.
        cost = uses * (observation["choice"][0] == 0) + rng.random(len(mask))
        cost[0] = np.inf
        allowed = np.flatnonzero(mask)
        return int(allowed[cost[allowed].argmin()])

    return act


def advised(env: Env, seed: int) -> Agent:
    """For Optimize: follow the rules of thumb, whose advice the observation holds."""
    column = CANDIDATE_FEATURES.index("advice")
    return lambda seen, mask: int(np.where(mask, seen["candidates"][:, column], -np.inf).argmax())


class Planner(abc.ABC):
    """An agent that searches on forks of its environment, and then plays what it found."""

    def __init__(self, env: Env, seed: int) -> None:
        self.env, self.rng = env, np.random.default_rng(seed)
        self._expected: tuple[object, ...] = ()
        self._plan: list[int] = []

    @abc.abstractmethod
    def plan(self, observation: Any) -> Sequence[int]:
        """The actions from where `env` stands: at least one."""

    def __call__(self, observation: Any, mask: Mask) -> int:
        state: EnvState = self.env.get_wrapper_attr("state")
        episode = state.benchmark, state.seed, state.memory
        if not self._plan or self._expected != (*episode, *state.actions):
            self._plan = list(self.plan(observation))
        self._expected = (*episode, *state.actions, self._plan[0])
        return self._plan.pop(0)


class Climber(Planner):
    """Plays an episode by a guide. Then it changes one action of the best so far, and plays on.

    It starts no further episode after `SEARCH_CALLS` compiler calls, or as many episodes.
    """

    def __init__(self, env: Env, seed: int, guide: Agent | None = None) -> None:
        super().__init__(env, seed)
        self._stray = uniform(env, seed + 1)
        self._guide = guide or self._stray

    def plan(self, observation: Any) -> Sequence[int]:
        with counted_tasks() as calls:
            best = self._play([(fork(self.env), observation, 0.0)], [], self._guide)
            for _ in range(SEARCH_CALLS - 1):
                if calls.count >= SEARCH_CALLS:
                    break
                (points, actions), at = best, self.rng.integers(len(best[1]))
                other = self._play(points[: at + 1], actions[:at], self._stray)
                best = max(best, other, key=lambda path: path[0][-1][2])
        return best[1]

    def _play(
        self, points: list[tuple[Env, Any, float]], actions: list[int], agent: Agent
    ) -> tuple[list[tuple[Env, Any, float]], list[int]]:
        """Go on from the last point: a fork, its observation and its return. `agent` acts once."""
        over = False
        while not over:
            env, observation, total = points[-1]
            actions.append(agent(observation, env.get_wrapper_attr("action_masks")()))
            env, agent = fork(env), self._guide
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            points.append((env, observation, total + float(reward)))
            over = terminated or truncated
        return points, actions


def advised_climber(env: Env, seed: int) -> Agent:
    return Climber(env, seed, advised(env, seed))
