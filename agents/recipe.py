"""How an agent is trained on one environment."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium

from relay_gym.core.errors import look_up

if TYPE_CHECKING:
    from torch import nn

RECIPES = {
    "relay_gym/GraphBuild-v0": "relay_gym.agents.build:RECIPE",
    "relay_gym/GraphBuild-v1": "relay_gym.agents.goals.learning:RECIPE",
    "relay_gym/Optimize-v0": "relay_gym.agents.optimize:RECIPE",
    "relay_gym/Optimize-v1": "relay_gym.agents.tiles.network:RECIPE",
    "relay_gym/Layout-v0": "relay_gym.agents.layout:RECIPE",
    "relay_gym/Layout-v1": "relay_gym.agents.layout:SEARCH_RECIPE",
}
"""Where the recipe for each environment stands."""

ENVIRONMENTS = {
    "build": "relay_gym/GraphBuild-v0",
    "optimize": "relay_gym/Optimize-v0",
    "layout": "relay_gym/Layout-v0",
}
"""Short names. Stored runs hold them, so they keep their meaning."""


class Round(NamedTuple):
    """After one update: the steps of the run so far, and the returns of the latest episodes."""

    steps: int
    returns: Sequence[float]


@dataclass(frozen=True)
class Recipe:
    """The defaults of `train` for one environment."""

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
    learner: Callable[[Any, Any, int], Iterator[Round]] | None = None
    """In place of MaskablePPO: trains from the `Settings`, the policy and the steps so far."""
    greedy: bool = False
    """Whether evaluation takes the policy's best action, and not a sample."""
    product: Callable[[Any], Hashable] = lambda env: (env.state.benchmark, env.state.actions)
    """What a finished environment made. `distinct_share` counts these."""
    showcase: Callable[[Sequence[Any], Path], Mapping[str, Any]] | None = None
    """Given the agent's finished environments and the run's folder, writes what is worth a look,
    and returns more fields for the results."""
    rivals: Sequence[str] = ()
    """The agents beside which `train` scores the run at its end."""
    test_options: Mapping[str, Any] = field(default_factory=dict)
    """The environment's keywords that differ in an evaluation."""
    showcase_files: Sequence[str] = ()
    """What `showcase` writes, as glob patterns."""


def environment_id(name: str) -> str:
    """The id for a short name, or for an id with or without its "relay_gym/"."""
    ids = {each.removeprefix("relay_gym/"): each for each in RECIPES}
    bare = name.removeprefix("relay_gym/") if isinstance(name, str) else name
    return look_up("environment", bare, ENVIRONMENTS | ids)


def get_recipe(name: str) -> Recipe:
    module, _, attribute = RECIPES[environment_id(name)].partition(":")
    recipe: Recipe = getattr(importlib.import_module(module), attribute)
    return recipe
