"""Graphs that a network builds for some goals, with no call of TVM."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import nn

from relay_gym.agents.learning.networks import sampler
from relay_gym.agents.learning.rollouts import Rollout, play
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.envs.build.goals import Goal
from relay_gym.graph.ir import Graph


def build(
    network: nn.Module,
    goals: Sequence[Goal],
    starts: Sequence[Graph | None],
    rng: np.random.Generator,
    temperature: float = 1,
) -> list[Graph]:
    """A sampled try at each goal, with no call of TVM. With no start, it gets a witness's."""
    budget = 1 + 2 * max(len(goal.passes) for goal in goals)
    env, rollouts = GoalBuildEnv(reward="validity", max_ops=budget), []
    for goal, start in zip(goals, starts, strict=True):
        seed = int(rng.integers(1 << 31))
        rollouts.append(Rollout.start(env, seed, benchmark=start, goal=goal).fork())
    play(sampler(network, rng, temperature), rollouts)
    return [rollout.env.graph for rollout in rollouts]
