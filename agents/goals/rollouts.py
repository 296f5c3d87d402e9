"""Play many episodes of GraphBuild-v1 side by side, with one call of the network for each step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relay_gym.agents.policy import one_torch_thread
from relay_gym.agents.threaded import Threads
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.envs.base import Info, Mask, Observation
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.envs.build.goals import Goal
from relay_gym.graph.ir import Graph


class Move(NamedTuple):
    observation: Observation
    mask: Mask
    action: int
    log_chance: float = 0.0


@dataclasses.dataclass
class Rollout:
    """An episode, which has taken `moves` and now sees `observation`."""

    env: GoalBuildEnv
    observation: Observation
    moves: list[Move] = dataclasses.field(default_factory=list)
    info: Info = dataclasses.field(default_factory=dict)
    is_over: bool = False

    def fork(self) -> Rollout:
        return dataclasses.replace(self, env=self.env.fork(), moves=[*self.moves])

    def take(self, move: Move) -> None:
        self.moves.append(move)
        self.observation, _, self.is_over, _, self.info = self.env.step(move.action)


def play(
    network: nn.Module,
    rollouts: Sequence[Rollout],
    rng: np.random.Generator,
    temperature: float = 1,
) -> None:
    """Play each to its end. Their calls of TVM overlap."""
    threads, parts = Threads(), current_pool().size
    try:
        while live := [rollout for rollout in rollouts if not rollout.is_over]:
            masks = np.stack([rollout.env.action_masks() for rollout in live])
            with torch.no_grad():
                logits, _ = network(stacked([rollout.observation for rollout in live]))
            chances = log_chances(logits, torch.from_numpy(masks)).numpy()
            actions = (chances + temperature * rng.gumbel(size=masks.shape)).argmax(1)
            turns = [
                (rollout, Move(rollout.observation, masks[i], int(action), chances[i, action]))
                for i, (rollout, action) in enumerate(zip(live, actions, strict=True))
            ]
            threads.map(_take_all, [turns[part::parts] for part in range(parts)])
    finally:
        threads.close()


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
        options = {"benchmark": start, "goal": goal}
        observation, _ = env.reset(seed=int(rng.integers(1 << 31)), options=options)
        rollouts.append(Rollout(env.fork(), observation))
    with one_torch_thread():
        play(network, rollouts, rng, temperature)
    return [rollout.env.graph for rollout in rollouts]


def best_action(network: nn.Module, observation: Observation, mask: Mask) -> int:
    with torch.no_grad(), one_torch_thread():
        logits, _ = network(stacked([observation]))
    return int(np.where(mask, logits[0].numpy(), -np.inf).argmax())


def _take_all(turns: Iterable[tuple[Rollout, Move]]) -> None:
    for rollout, move in turns:
        rollout.take(move)


def stacked(observations: Sequence[Observation]) -> dict[str, Tensor]:
    return {
        name: torch.from_numpy(np.array([each[name] for each in observations]))
        for name in observations[0]
    }


def log_chances(logits: Tensor, masks: Tensor) -> Tensor:
    return logits.masked_fill(~masks, -1e9).log_softmax(1)
