"""The agent of `Optimize-v0`: its network, how it is trained, and how it guides a search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from relay_gym.agents.recipe import PPO, Recipe
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.tuning.state import DECISIONS, ScheduleState, all_actions
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike, write_file
from relay_gym.envs.optimize import OptimizeEnv
from relay_gym.envs.optimize.observation import MAX_OPERATORS, observe

_WIDTH = 32
_TYPICAL_RETURN = 3.0
_NAMED = ("pass", "channels", "pack", "padding")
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
        self.named = [index for index, name in enumerate(DECISIONS) if name in _NAMED]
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


class PolicyGuide:
    """The policy of a training run, as a guide for `tuning.tune`."""

    def __init__(self, folder: PathLike, env: OptimizeEnv) -> None:
        settings = Settings.load(folder)
        if settings.env != OptimizeEnv.env_id:
            raise UsageError(f"{folder} holds a policy for {settings.env}, not for optimize")
        self.policy = load_policy(folder)
        self.passes = settings.passes or ()
        """Those that the policy knows. It never takes another."""
        if not {*self.passes} <= {*get_backend(env.settings["backend"]).all_passes}:
            raise UsageError(f"the policy in {folder} was trained on another back end")

    def __call__(self, state: ScheduleState) -> list[float]:
        numbers = all_actions(self.passes)
        logits = self.policy.logits([observe(state, numbers)])[0]
        return [float(logits[numbers[a]]) if a in numbers else -math.inf for a in state.options]


def showcase(envs: Sequence[OptimizeEnv], folder: Path) -> dict[str, Any]:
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
