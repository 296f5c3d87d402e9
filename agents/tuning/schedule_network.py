"""The agent of `Optimize-v0`: its network, and how it is trained."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from relay_gym.agents.recipe import PPO, Recipe
from relay_gym.compilers.tuning.loop_space import LoopSpace
from relay_gym.core.storage import write_file
from relay_gym.envs.optimize import Optimize
from relay_gym.envs.optimize.observation import MAX_OPERATORS

_WIDTH = 32
_TYPICAL_RETURN = 3.0
_NAMED = ("graph", "channels", "pack", "padding")
"""The decisions whose options are names. A loop's number means nothing in another kernel."""


class ScheduleNetwork(nn.Module):
    """Scores each action by a linear function of what it would mean.

    A measurement costs a second, so there are few to learn from. Such a function needs few, and
    carries over to kernels that it has not seen. Smaller terms depend on the decision and on
    the kernel.
    """

    stored_as: ClassVar = {
        "action_biases": "habits",
        "feature_weights": "tastes",
        "shared_weights": "common_tastes",
    }
    """The names of these parameters in a checkpoint."""

    def __init__(self, space: spaces.Dict, actions: int) -> None:
        super().__init__()
        size = {name: box.shape[-1] for name, box in space.items() if box.shape}
        context = size["decision"] + size["kernel"]
        self.action_biases = nn.Parameter(torch.zeros(len(_NAMED), actions))
        self.feature_weights = nn.Parameter(torch.zeros(size["decision"], size["candidates"]))
        self.shared_weights = nn.Parameter(torch.zeros(size["candidates"]))
        self.named = list(map(LoopSpace.questions().index, _NAMED))
        self.correction = nn.Sequential(
            nn.Linear(context, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, size["candidates"])
        )
        for weight in self.correction[-1].parameters():
            nn.init.zeros_(weight)
        self.operators = nn.EmbeddingBag(MAX_OPERATORS + 1, 8, padding_idx=0)
        inputs = context + actions + size["candidates"] + 8 + 4
        self.value = nn.Sequential(
            nn.Linear(inputs, 2 * _WIDTH), nn.Tanh(), nn.Linear(2 * _WIDTH, 1)
        )

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        decision, candidates = seen["decision"], seen["candidates"]
        context = torch.cat([decision, seen["kernel"]], 1)
        weights = (
            self.shared_weights
            + 0.3 * decision @ self.feature_weights
            + 0.05 * self.correction(context)
        )
        biases = 0.3 * decision[:, self.named] @ self.action_biases
        logits = biases + torch.einsum("baf,bf->ba", candidates, weights)
        typical = candidates.sum(1) / candidates[:, :, 0].sum(1, keepdim=True).clamp(min=1)
        graph = [self.operators(seen["operators"].long()), seen["sizes"][:, :4]]
        value = self.value(torch.cat([context, seen["chosen"], typical, *graph], 1))
        return logits, _TYPICAL_RETURN * value[:, 0]


def showcase(envs: Sequence[Optimize], folder: Path) -> dict[str, Any]:
    """What the agent chose for each benchmark."""
    plans = (
        f"{env.benchmark}: return {env.episode_reward:.2f}\n{env.draft.describe()}\n"
        for env in envs
    )
    write_file(folder / "plans.txt", "\n".join(plans))
    return {}


RECIPE = Recipe(
    network=ScheduleNetwork,
    steps=10_000,
    n_envs=4,
    episodes=13,
    greedy=True,
    ppo=PPO(
        n_steps=192,
        n_epochs=6,
        learning_rate=1e-2,
        clip_range=0.3,
        gamma=1.0,
        gae_lambda=1.0,
        ent_coef=0.05,
    ),
    showcase=showcase,
    showcase_files=["plans.txt"],
)
