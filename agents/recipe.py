"""How an agent is trained on one environment."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
from torch import nn

from relay_gym.core.errors import look_up

ENVIRONMENTS = {name: f"relay_gym.agents.{name}" for name in ("build", "optimize", "layout")}


@dataclass(frozen=True)
class Recipe:
    """The defaults of `train` for one environment. Each module of `ENVIRONMENTS` holds one."""

    env_id: str
    network: Callable[[gymnasium.spaces.Dict, int], nn.Module]
    """From the observation space and the number of actions, a module that maps a batch of
    observations (a dict of float tensors) to logits (batch, actions) and values (batch,)."""
    steps: int
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the environment."""
    benchmarks: str | None = None
    """A dataset. Training draws from its train split, and evaluation walks its test split."""
    n_envs: int = 16
    episodes: int = 100
    """How many episodes an evaluation plays with each policy."""
    ppo: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for `MaskablePPO`."""
    greedy: bool = False
    """Whether evaluation takes the policy's best action, and not a sample."""
    product: Callable[[Any], Hashable] = lambda env: (env.state.benchmark, env.state.actions)
    """What a finished environment made. `distinct_share` counts these."""
    showcase: Callable[[Sequence[Any], Path], Mapping[str, Any]] | None = None
    """Given the agent's finished environments and the run's folder, writes what is worth a look,
    and returns more fields for the results."""


def get_recipe(name: str) -> Recipe:
    recipe: Recipe = importlib.import_module(look_up("environment", name, ENVIRONMENTS)).RECIPE
    return recipe
