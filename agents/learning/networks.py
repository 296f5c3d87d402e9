"""Running a network that maps observations to logits and values, and the default such network."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from relay_gym.agents.learning.rollouts import Chooser, Move, Rollout
from relay_gym.envs.base import Mask

_WIDTH = 64


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """The networks are small, and PyTorch's idle threads would spin on the cores that TVM needs."""
    threads = torch.get_num_threads()
    if threads == 1 or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def stacked(observations: Sequence[Any]) -> Any:
    """A batch of arrays, or of dictionaries of arrays, as float tensors."""
    if isinstance(observations[0], Mapping):
        return {name: stacked([each[name] for each in observations]) for name in observations[0]}
    return torch.from_numpy(np.array(observations, np.float32))


def opinions(
    network: nn.Module, observations: Sequence[Any], masks: Sequence[Mask]
) -> tuple[Tensor, Tensor]:
    """For each observation, the log-probability of every action, and the value."""
    logits, values = network(stacked(observations))
    allowed = torch.from_numpy(np.array(masks))
    return logits.masked_fill(~allowed, -1e9).log_softmax(1), values.reshape(-1)


def sampler(network: nn.Module, rng: np.random.Generator, temperature: float = 1) -> Chooser:
    """At temperature 0 it takes the best action, and above 1 it strays more than in training."""

    def choose(rollouts: Sequence[Rollout]) -> list[Move]:
        seen = [rollout.observation for rollout in rollouts]
        return sampled_moves(network, seen, [each.mask() for each in rollouts], rng, temperature)

    return choose


def sampled_moves(
    network: nn.Module,
    observations: Sequence[Any],
    masks: Sequence[Mask],
    rng: np.random.Generator,
    temperature: float = 1,
) -> list[Move]:
    with torch.no_grad(), one_torch_thread():
        chances, values = (each.numpy() for each in opinions(network, observations, masks))
    # The best score under Gumbel noise is a sample.
    actions = (chances + temperature * rng.gumbel(size=chances.shape)).argmax(1).tolist()
    return [
        Move(observations[i], masks[i], action, float(chances[i, action]), float(values[i]))
        for i, action in enumerate(actions)
    ]


class NetworkAgent:
    """A network as an agent."""

    def __init__(self, network: nn.Module, seed: int = 0, temperature: float = 0) -> None:
        self._network, self._temperature = network, temperature
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def __call__(self, observation: Any, mask: Mask) -> int:
        masks = [np.asarray(mask, bool)]
        [move] = sampled_moves(self._network, [observation], masks, self._rng, self._temperature)
        return move.action


class Perceptron(nn.Module):
    """For a task that brings no network: two hidden layers for the policy, two for the value."""

    def __init__(self, observation_space: spaces.Space[Any], actions: int) -> None:
        super().__init__()
        size = spaces.flatdim(observation_space)
        self.policy, self.value = _layers(size, actions), _layers(size, 1)

    def forward(self, seen: Any) -> tuple[Tensor, Tensor]:
        parts = [seen[name] for name in sorted(seen)] if isinstance(seen, Mapping) else [seen]
        flat = torch.cat([part.reshape(len(part), -1) for part in parts], 1)
        flat = flat.sign() * flat.abs().log1p()  # Observations may have any scale.
        return self.policy(flat), self.value(flat)[:, 0]


def _layers(inputs: int, outputs: int) -> nn.Module:
    last = nn.Linear(_WIDTH, outputs)
    for weight in last.parameters():
        nn.init.zeros_(weight)  # The first policy is the uniform one.
    return nn.Sequential(
        nn.Linear(inputs, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), last
    )
