"""The shipped agent of GraphBuild-v1. `make weights` trains it."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from relay_gym.agents.baselines import Agent
from relay_gym.agents.goals.lookahead import Lookahead
from relay_gym.agents.goals.network import GoalNetwork
from relay_gym.agents.runs import load_policy
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike, atomic_writer
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.wrappers.forking import Env

WEIGHTS = Path(__file__).with_name("weights.npz")
VERSION = 1


def agent(env: Env, seed: int) -> Agent:
    ours: Any = env.unwrapped
    if ours.action_names != (known := GoalBuildEnv()).action_names:
        raise UsageError("the pretrained agent knows only the opset all-v1, with no max_passes")
    if ours.goal_passes != known.goal_passes:
        raise UsageError("the pretrained agent knows only the passes of the back end relax")
    return Lookahead(env, seed, network())


@functools.cache
def network() -> GoalNetwork:
    env: Any = GoalBuildEnv()
    with torch.random.fork_rng([]), np.load(WEIGHTS) as saved:
        trained = GoalNetwork(env.observation_space, len(env.action_names))
        trained.load_state_dict(
            {name: torch.from_numpy(saved[name]) for name in trained.state_dict()}
        )
    return trained.requires_grad_(False)


def export(run: PathLike, path: PathLike) -> None:
    """Keep the weights of a run, as float16."""
    weights = load_policy(run).features_extractor.network.state_dict()  # type: ignore[union-attr]
    arrays: dict[str, Any] = {name: weight.half().numpy() for name, weight in weights.items()}
    with atomic_writer(path) as file:
        np.savez_compressed(file, version=VERSION, **arrays)
