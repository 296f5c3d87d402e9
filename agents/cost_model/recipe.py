"""The agent for Layout: the cost model's network, trained by reinforcement on rewards alone."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from relay_gym.agents.cost_model.checkpoint import CHECKPOINT
from relay_gym.agents.cost_model.model import Settings, claim_model
from relay_gym.agents.cost_model.network import CostNetwork
from relay_gym.agents.cost_model.training import fit
from relay_gym.agents.recipe import PPO, Listener, Recipe
from relay_gym.benchmarks.tpugraphs import SHIPPED_FAMILIES, Scaler, find_files


class LayoutNetwork(nn.Module):
    """The lower a configuration's predicted cost, the likelier its pick."""

    def __init__(self, observation_space: spaces.Dict, actions: int, width: int = 16) -> None:
        super().__init__()
        boxes: Any = observation_space
        features, settings = boxes["node_features"].shape[-1], boxes["configs"].shape[-1]
        unscaled = Scaler(np.zeros(features), np.full(features, 2.0))  # They are logarithms.
        self.costs = CostNetwork(unscaled, settings, width, layers=1)
        self.can_finish = actions > boxes["picked"].shape[0]
        self.critic = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        scores = self.costs.score_observations(seen)
        if self.can_finish:  # That is never better than a pick.
            scores = torch.cat([scores.detach().amax(1, keepdim=True) + 10, scores], dim=1)
        progress = [seen["picked"].mean(1), seen["config_mask"].mean(1), seen["runtimes"].amin(1)]
        return -scores, self.critic(torch.stack(progress, dim=1))[:, 0]


def pretrain(folder: Path, listener: Listener) -> None:
    """The shipped agent learns from run times, which teach far more than rewards do."""
    settings, checkpoint = Settings(members=3, steps=2000, batch=32), folder / CHECKPOINT

    def report(step: int, loss: float) -> None:
        listener(step / settings.steps, f"{loss=:.3f}")

    with claim_model(folder):
        graphs = find_files(f"tpugraphs://{SHIPPED_FAMILIES}/train")
        fit(graphs, settings, progress=report, checkpoint=checkpoint).save(folder)
        checkpoint.unlink(missing_ok=True)


RANK_RECIPE = Recipe(
    network=LayoutNetwork,
    steps=24_000,
    options={"max_nodes": 64, "max_configurable": 16},
    episodes=96,
    # The best pick is the fastest that is left, so there is little to plan.
    ppo=PPO(n_steps=32, batch_size=128, n_epochs=3, learning_rate=3e-3, gamma=0.5),
    greedy=True,
)

SEARCH_RECIPE = dataclasses.replace(
    RANK_RECIPE,
    steps=12_000,
    options={**RANK_RECIPE.options, "sample": 32, "budget": 2},
    ppo=PPO(n_steps=16, batch_size=64, n_epochs=2, learning_rate=3e-3, gamma=1.0),
    rivals=("heuristic", "pretrained"),
    pretrain=pretrain,
)
