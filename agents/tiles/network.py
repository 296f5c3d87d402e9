"""The policy in PyTorch, and how `relay-gym train` goes on with it on real measurements."""

from __future__ import annotations

import itertools

import torch
from gymnasium import spaces
from torch import Tensor, nn

from relay_gym.agents.optimize import showcase
from relay_gym.agents.recipe import PPO, Recipe
from relay_gym.agents.tiles.model import LAYERS, shipped
from relay_gym.compilers.backends.plans import CHANNELS_LAST
from relay_gym.compilers.tuning.state import Action
from relay_gym.compilers.tuning.tiled.space import Cpu
from relay_gym.compilers.tuning.tiled.state import DECISIONS, all_actions
from relay_gym.envs.optimize.tiled_observation import CANDIDATE_FEATURES

_WIDTH = 96
_SURE = 7.0
"""The logit by which a new network prefers what the rules of thumb do before the tilings."""


class TileScorer(nn.ModuleList):
    """Scores an option by what it would mean, from a row of `model.policy_inputs`."""

    def __init__(self) -> None:
        sizes = (
            len(CANDIDATE_FEATURES) + len(DECISIONS) + len(Cpu._fields),
            *[_WIDTH] * (LAYERS - 1),
            1,
        )
        super().__init__(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))

    def forward(self, x: Tensor) -> Tensor:
        for i, layer in enumerate(self):
            x = layer(x.relu() if i else x)
        return x[..., 0]


class TileNetwork(nn.Module):
    """It starts as the shipped policy. Each action before the tilings has a logit of its own."""

    def __init__(self, space: spaces.Dict, actions: int) -> None:
        super().__init__()
        self.scorer = TileScorer()
        self.scorer.load_state_dict({k: torch.tensor(w) for k, w in shipped().weights.items()})
        habits = torch.full((actions,), -_SURE)
        for action, number in all_actions(()).items():
            liked = action.decision == "use" or action == Action("channels", CHANNELS_LAST)
            habits[number] = _SURE * liked
        self.habits = nn.Parameter(habits)
        inputs = sum(spaces.flatdim(space[name]) for name in _FOR_VALUES)
        self.value = nn.Sequential(nn.Linear(inputs, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 1))
        for weight in self.value[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        seen = {name: part.float() for name, part in seen.items()}
        candidates = seen["candidates"]
        offered = candidates.any(2)
        context = torch.cat([seen["decision"], seen["processor"]], 1)[offered.nonzero()[:, 0]]
        scores = self.scorer(torch.cat([candidates[offered], context], 1))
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
)
