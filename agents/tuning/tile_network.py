"""The agent of `Optimize-v1` in PyTorch, and how `train` goes on with it on real measurements."""

from __future__ import annotations

import torch
from gymnasium import spaces
from torch import Tensor, nn

from relay_gym.agents.recipe import PPO, Recipe
from relay_gym.agents.tuning.learning import WIDTH, TileScorer, pretrain
from relay_gym.agents.tuning.model import shipped
from relay_gym.agents.tuning.schedule_network import showcase
from relay_gym.compilers.backends.plans import CHANNELS_LAST
from relay_gym.compilers.tuning.decisions import Action
from relay_gym.compilers.tuning.tiled.space import TiledSpace

_SURE = 7.0
"""The logit by which a new network prefers what the rules of thumb do before the tilings."""


class TileNetwork(nn.Module):
    """It starts as the shipped policy. Each action before the tilings has a logit of its own."""

    def __init__(self, space: spaces.Dict, actions: int) -> None:
        super().__init__()
        self.scorer = TileScorer()
        self.scorer.load_state_dict({k: torch.tensor(w) for k, w in shipped().weights.items()})
        habits = torch.full((actions,), -_SURE)
        for action, number in TiledSpace.actions().items():
            liked = action.decision == "use" or action == Action("channels", CHANNELS_LAST)
            habits[number] = _SURE * liked
        self.habits = nn.Parameter(habits)
        inputs = sum(spaces.flatdim(space[name]) for name in _FOR_VALUES)
        self.value = nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
        for weight in self.value[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        seen = {name: part.float() for name, part in seen.items()}
        candidates = seen["candidates"]
        offered = candidates.any(2)
        context = torch.cat([seen["decision"], seen["processor"]], 1)[offered.nonzero()[:, 0]]
        scores = self.scorer.scores(torch.cat([candidates[offered], context], 1))
        tiles = offered.any(1, keepdim=True)
        logits = torch.where(tiles, _NEVER, self.habits).masked_scatter(offered, scores)
        return logits, self.value(torch.cat([seen[name] for name in _FOR_VALUES], 1))[:, 0]


_FOR_VALUES = ("decision", "chosen", "kernel", "processor")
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
