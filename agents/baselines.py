"""Agents that learn nothing: the uniform one, rules of thumb, and a search over whole episodes."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.agents.learning.rollouts import Rollout, advance, one_by_one
from relay_gym.agents.tasks import Agent
from relay_gym.compilers.runtime.calls import calls_left, counted_calls
from relay_gym.core.errors import BudgetSpent
from relay_gym.envs.base import Mask, MaskedEnv, Observation
from relay_gym.envs.optimize.observation import CANDIDATE_FEATURES
from relay_gym.wrappers.forking import Env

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
        self._expected: object = None
        self._plan: list[int] = []

    @abc.abstractmethod
    def plan(self, observation: Any) -> Sequence[int]:
        """The actions from where `env` stands: at least one."""

    def reset(self) -> None:
        self._plan = []

    def __call__(self, observation: Any, mask: Mask) -> int:
        if not self._plan or not mask[self._plan[0]] or self._expected != self._position():
            self._plan = list(self.plan(observation))
        self._expected = self._position(self._plan[0])
        return self._plan.pop(0)

    def _position(self, *ahead: int) -> object:
        """Our environments say where they stand, so advice that was not taken is noticed."""
        if not isinstance(inner := self.env.unwrapped, MaskedEnv):
            return None
        state = inner.state
        return state.benchmark, state.seed, state.memory, *state.actions, *ahead


class Climber(Planner):
    """Plays an episode by a guide. Then it changes one action of the best so far, and plays on.

    It starts no further episode after `SEARCH_CALLS` compiler calls, or as many episodes. Under a
    budget of calls, it keeps enough of them to play what it found.
    """

    def __init__(self, env: Env, seed: int, guide: Agent | None = None) -> None:
        super().__init__(env, seed)
        self._stray = uniform(env, seed + 1)
        self._guide = guide or self._stray
        self._is_spent = False

    def reset(self) -> None:
        self._plan, self._is_spent = [], False

    def plan(self, observation: Any) -> Sequence[int]:
        start, left = Rollout(self.env, observation), calls_left()
        first_try = None if left is None else 0 if self._is_spent else left // 2
        best: list[tuple[Rollout, int]] = []
        with counted_calls(first_try) as calls, contextlib.suppress(BudgetSpent):
            best = self._play([(start, 0)])
            for _ in range(SEARCH_CALLS - 1):
                if calls.count >= SEARCH_CALLS:
                    break
                calls.limit = None if left is None else left - best[-1][1]
                other = self._play(best[: self.rng.integers(len(best) - 1) + 1], self._stray)
                if left is None or other[-1][1] <= left - calls.count:
                    best = max(best, other, key=lambda path: path[-1][0].total)
        self._is_spent = left is not None and not best
        moves = best[-1][0].moves if best else one_by_one(self.guide_in(self.env))([start])
        return [move.action for move in moves]

    def guide_in(self, env: Env) -> Agent:
        """The guide, for one step in a fork."""
        return self._guide

    def _play(
        self, path: list[tuple[Rollout, int]], agent: Agent | None = None
    ) -> list[tuple[Rollout, int]]:
        """Go on from the last point: a fork, and the calls that led to it. `agent` acts once."""
        while not path[-1][0].is_over:
            rollout = path[-1][0].fork()
            with counted_calls() as calls:
                advance(one_by_one(agent or self.guide_in(rollout.env)), [rollout])
            path, agent = [*path, (rollout, path[-1][1] + calls.count)], None
        return path


def advised_climber(env: Env, seed: int) -> Agent:
    return Climber(env, seed, advised(env, seed))
