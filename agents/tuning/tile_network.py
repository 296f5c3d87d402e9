"""The agents of `Optimize-v1` and `-v2` in PyTorch, and how `train` goes on with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from relay_gym.agents.recipe import PPO, Recipe
from relay_gym.agents.tuning.learning import WIDTH, TileScorer, pretrain
from relay_gym.agents.tuning.model import shipped
from relay_gym.agents.tuning.schedule_network import showcase
from relay_gym.compilers.backends.plans import CHANNELS_LAST
from relay_gym.compilers.tuning.decisions import Action
from relay_gym.compilers.tuning.tiled.program_space import ProgramSpace
from relay_gym.compilers.tuning.tiled.space import TiledSpace

_SURE = 7.0
"""The logit by which a new network prefers what the rules of thumb do before the tilings."""


class TileNetwork(nn.Module):
    """It starts as the shipped policy. Each action before the tilings has a logit of its own."""

    kind: ClassVar[type[TiledSpace]] = TiledSpace
    for_values: ClassVar[tuple[str, ...]] = ("decision", "chosen", "kernel", "processor")

    def __init__(self, space: spaces.Dict, actions: int) -> None:
        super().__init__()
        self.scorer = TileScorer()
        self.scorer.load_state_dict({k: torch.tensor(w) for k, w in shipped().weights.items()})
        habits = torch.full((actions,), -_SURE)
        for action, number in self.kind.actions().items():
            liked = action.decision == "use" or action == Action("channels", CHANNELS_LAST)
            habits[number] = _SURE * liked
        self.habits = nn.Parameter(habits)
        self.known = [*map(self.kind.questions().index, TiledSpace.questions())]
        self.value = _perceptron(space, self.for_values)

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        seen = {name: part.float() for name, part in seen.items()}
        candidates = seen["candidates"]
        offered = candidates.any(2)
        context = torch.cat([seen["decision"][:, self.known], seen["processor"]], 1)
        rows = torch.cat([candidates[offered], context[offered.nonzero()[:, 0]]], 1)
        tiles = offered.any(1, keepdim=True)
        logits = torch.where(tiles, _NEVER, self.habits)
        values = self.value(_joined(seen, self.for_values))[:, 0]
        return logits.masked_scatter(offered, self.scorer.scores(rows)), values


class ProgramNetwork(TileNetwork):
    """A perceptron adds the logit of not storing a value. At first it stores every other one."""

    kind = ProgramSpace
    for_edges = ("value", "readers", "processor")
    for_values = (*TileNetwork.for_values, "value", "readers", "progress")

    def __init__(self, space: spaces.Dict, actions: int) -> None:
        super().__init__(space, actions)
        self.fusing = _perceptron(space, self.for_edges)
        self.edges = torch.zeros(actions)
        self.edges[
            [n for action, n in self.kind.actions().items() if action.decision == "edge"]
        ] = 1

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits, values = super().forward(seen)
        return logits + self.edges * self.fusing(4 * _joined(seen, self.for_edges)), values


def _perceptron(space: spaces.Dict, names: Sequence[str]) -> nn.Module:
    inputs, last = sum(spaces.flatdim(space[name]) for name in names), nn.Linear(WIDTH, 1)
    for weight in last.parameters():
        nn.init.zeros_(weight)
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), last)


def _joined(seen: dict[str, Tensor], names: Sequence[str]) -> Tensor:
    return torch.cat([seen[name].float().flatten(1) for name in names], 1)


_NEVER = -1e4
"""For `keep` during a tiling. Scores have no fixed level, and some lie below -50."""

RECIPE = Recipe(
    network=TileNetwork,
    steps=8_000,
    options={"baseline": "heuristic"},
    n_envs=4,
    episodes=24,
    greedy=True,
    ppo=PPO(n_steps=256, n_epochs=3, learning_rate=5e-5, gamma=1.0, gae_lambda=1.0),
    showcase=showcase,
    showcase_files=["plans.txt"],
    rivals=("heuristic", "pretrained"),
    pretrain=pretrain,
)
PROGRAM_RECIPE = dataclasses.replace(
    RECIPE,
    network=ProgramNetwork,
    steps=60_000,
    options={"reward": "model"},
    n_envs=16,
    episodes=16,
    ppo=PPO(n_steps=128, n_epochs=3, learning_rate=3e-4, gamma=1.0, gae_lambda=1.0),
)
