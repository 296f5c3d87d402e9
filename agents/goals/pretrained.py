"""The shipped agent of GraphBuild-v1. `make weights` trains it."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

from relay_gym.agents.goals.lookahead import Lookahead
from relay_gym.agents.goals.network import GoalNetwork
from relay_gym.agents.goals.predictor import Predictor
from relay_gym.agents.goals.predictor_training import train_predictor
from relay_gym.agents.learning.weights import load_network, save_weights
from relay_gym.agents.runs import load_policy
from relay_gym.agents.tasks import Agent
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.wrappers.forking import Env

WEIGHTS = Path(__file__).with_name("weights.npz")
PREDICTOR = WEIGHTS.with_name("predictor.npz")


def agent(env: Env, seed: int) -> Agent:
    ours: Any = env.unwrapped
    if ours.action_names != (known := GoalBuildEnv()).action_names:
        raise UsageError("the pretrained agent knows only the opset all-v1, with no max_passes")
    if ours.goal_passes != known.goal_passes:
        raise UsageError("the pretrained agent knows only the passes of the back end relax")
    return Lookahead(env, seed, network(), predictor())


@functools.cache
def network(path: Path = WEIGHTS) -> GoalNetwork:
    env: Any = GoalBuildEnv()
    with torch.random.fork_rng([]):
        return load_network(path, GoalNetwork(env.observation_space, len(env.action_names)))


@functools.cache
def predictor() -> Predictor:
    with torch.random.fork_rng([]):
        return load_network(PREDICTOR, Predictor())


def export(run: PathLike, path: PathLike) -> None:
    """Keep the network of a run."""
    save_weights(path, load_policy(run).network.state_dict(), small=True)


def export_predictor(folder: PathLike, weights: PathLike, path: PathLike) -> None:
    """Train a predictor in `folder` for the network in `weights`, and keep it."""
    save_weights(path, train_predictor(folder, network(Path(weights))).state_dict(), small=True)
