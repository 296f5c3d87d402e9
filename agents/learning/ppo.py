"""PPO under masks. The same update also imitates, so that a run can start from a teacher."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relay_gym.agents.learning.networks import opinions, sampler
from relay_gym.agents.learning.rollouts import Move, Rollout, advance
from relay_gym.agents.recipe import PPO


class Example(NamedTuple):
    """A move to reinforce by its `advantage`, or a teacher's to imitate with some weight."""

    move: Move
    advantage: float = 0.0
    value: float = 0.0
    """What the critic should have said. A teacher's move trains only the policy."""
    imitation: float = 0.0


def learn(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    envs: Sequence[Any],
    ppo: PPO,
    rng: np.random.Generator,
) -> Iterator[list[float]]:
    """Play `n_steps` in each environment and update, without end. Yields the episodes' returns."""
    choose = sampler(network, rng)
    rollouts = [Rollout.start(env, int(rng.integers(1 << 31))) for env in envs]
    while True:
        ended = []
        for _ in range(ppo.n_steps):
            advance(choose, rollouts)
            ended += [rollout for rollout in rollouts if rollout.is_over]
            rollouts = [Rollout.start(each.env) if each.is_over else each for each in rollouts]
        update(network, optimizer, _examples(network, [*ended, *rollouts], ppo), ppo, rng)
        for rollout in rollouts:  # It goes on, and keeps its rewards for its return.
            rollout.moves.clear()
        yield [rollout.total for rollout in ended]


def update(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    examples: Sequence[Example],
    ppo: PPO,
    rng: np.random.Generator,
) -> None:
    """`n_epochs` passes of gradient descent over the examples, at `ppo.learning_rate`."""
    for group in optimizer.param_groups:
        group["lr"] = ppo.learning_rate
    batches = math.ceil(len(examples) / ppo.batch_size)
    for _ in range(ppo.n_epochs if examples else 0):
        for batch in np.array_split(rng.permutation(len(examples)), batches):
            optimizer.zero_grad()
            torch.autograd.backward(_loss(network, [examples[i] for i in batch], ppo))
            nn.utils.clip_grad_norm_(network.parameters(), ppo.max_grad_norm)
            optimizer.step()


def _loss(network: nn.Module, examples: Sequence[Example], ppo: PPO) -> Tensor:
    observations, masks, actions, then, _ = zip(*(each.move for each in examples), strict=True)
    advantage, target, imitation = torch.tensor([each[1:] for each in examples]).float().T
    chances, values = opinions(network, observations, masks)
    now = chances[torch.arange(len(actions)), torch.tensor(actions)]
    ratio = (now - torch.tensor(then)).exp()
    clipped = ratio.clamp(1 - ppo.clip_range, 1 + ppo.clip_range)
    gain = torch.minimum(ratio * advantage, clipped * advantage)
    entropy = -(chances.exp() * chances).sum(1)
    own = gain + ppo.ent_coef * entropy - ppo.vf_coef * (values - target) ** 2
    return -torch.where(imitation > 0, imitation * now, own).mean()


def _examples(network: nn.Module, rollouts: Sequence[Rollout], ppo: PPO) -> list[Example]:
    """Generalised advantage estimation. The critic stands in for what was not played."""
    moves, advantages = [], []
    for rollout in rollouts:
        advantage, later = 0.0, 0.0
        if not rollout.terminated:
            with torch.no_grad():
                later = opinions(network, [rollout.observation], [rollout.mask()])[1].item()
        for move, reward in zip(reversed(rollout.moves), reversed(rollout.rewards), strict=False):
            surprise = reward + ppo.gamma * later - move.value
            advantage, later = surprise + ppo.gamma * ppo.gae_lambda * advantage, move.value
            moves.append(move)
            advantages.append(advantage)
    mean, spread = float(np.mean(advantages)), float(np.std(advantages)) + 1e-8
    return [
        Example(move, (advantage - mean) / spread, move.value + advantage)
        for move, advantage in zip(moves, advantages, strict=True)
    ]
